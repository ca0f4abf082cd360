"""Compiles the Triton kernels, through their real launchers, for a GPU that need not be there.

    python tests/compile_kernels.py sm_90 [JOB ...]

bench/gpu/launches.py says what a JOB is. Prints a line of JSON for each binary. TRITON_INTERPRET
must not be set.
"""

import json
import re
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

from bench.gpu import binaries
from bench.gpu.launches import compiled


def resources(binary):
    if "cubin" in binary.asm:
        registers, spilled, _ = binaries.read(binary, instructions=False)
        tensor_cores = bool(re.search(r"\b(wg)?mma\.", binary.asm["ptx"]))
    else:
        text = binary.asm["amdgcn"]
        patterns = r"\.vgpr_count:\s*(\d+)", r"\.private_segment_fixed_size:\s*(\d+)"
        registers, spilled = (int(re.search(pattern, text)[1]) for pattern in patterns)
        tensor_cores = "v_mfma" in text
    return {
        "registers": registers,
        "spilled": spilled,
        "shared": binary.metadata.shared,
        "tensor_cores": tensor_cores,
        "copies_ahead": "cp.async" in binary.asm.get("ptx", ""),
    }


if __name__ == "__main__":
    for job in sys.argv[2:]:
        for kernel, binary in compiled(sys.argv[1], job).binaries.values():
            print(json.dumps({"case": job, "kernel": kernel, **resources(binary)}), flush=True)
