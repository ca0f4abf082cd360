"""Compiles the Triton kernels, through their real launchers, for a GPU that need not be there.

    python tests/compile_kernels.py sm_90 [SHAPE:PRECISION ...]

SHAPE is a benchmark shape, a head width for attention alone, or "draws" for G-computation.
PRECISION is a type's name, or "tf32". Prints a line of JSON for each binary. TRITON_INTERPRET must
not be set.
"""

import json
import re
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import triton

sys.path.append(str(Path(__file__).parents[1]))

from bench.gpu.stand_in import DEVICE, standing_in
from bench.shapes import SHAPES, new_trainer, random_batch, train_step
from bench.tables import fit_table, random_table
from ctfast.engine.backends.interface import Branches, Cache, Dropout, Mask
from ctfast.engine.backends.triton import Triton
from ctfast.engine.nn.heads import open_backbone
from ctfast.engine.nn.plan_head import PlanHead, Sizes, linear_part, plan_part
from ctfast.kernels.plan_head import unroll


def resources(binary):
    if "cubin" in binary.asm:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            Path(file.name).write_bytes(binary.asm["cubin"])
            dump = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
            text = subprocess.check_output(dump, text=True)
        patterns = r"REG:(\d+)", r"STACK:(\d+)"
        tensor_cores = bool(re.search(r"\b(wg)?mma\.", binary.asm["ptx"]))
    else:
        text = binary.asm["amdgcn"]
        patterns = r"\.vgpr_count:\s*(\d+)", r"\.private_segment_fixed_size:\s*(\d+)"
        tensor_cores = "v_mfma" in text
    registers, spilled = (int(re.search(pattern, text)[1]) for pattern in patterns)
    return {
        "registers": registers,
        "spilled": spilled,
        "shared": binary.metadata.shared,
        "tensor_cores": tensor_cores,
        "copies_ahead": "cp.async" in binary.asm.get("ptx", ""),
    }


def zeros(*shape, **options):
    return torch.zeros(shape, device=DEVICE, **options)


def launch_network(name, dtype):
    shape, backend = SHAPES[name], Triton(dtype)
    config = shape.config
    trainer, batch = new_trainer(shape, backend, DEVICE), random_batch(shape, DEVICE)
    train_step(trainer, batch)

    trunk = open_backbone(config, trainer.backbone.weights)[0]
    cache = Cache(zeros(1, config.cached, Cache.capacity(shape.steps)), batch.streams.static[:1])
    units = zeros(16, dtype=torch.int64)
    inputs = tuple(x[0, :16] for x in batch.streams.values[:2])
    backend.decode_step(config, trunk, Branches.at(cache, units, units + 1, 4), inputs)

    width = 32 if config.hidden <= 32 else 64
    sizes = Sizes(config.representation, 8, 4, config.treatments, config.targets, width, 24)
    weights = zeros(plan_part(sizes).size, requires_grad=True), zeros(linear_part(sizes).size)
    head = PlanHead(sizes, *weights, zeros(config.targets, 5))
    phi, values = zeros(16, config.representation), zeros(16, 12)
    unroll(head, phi, values, zeros(16, 5, config.treatments)).sum().backward()


def launch_draws():
    warnings.simplefilter("ignore")
    table = random_table(8, 5, 2)
    model = fit_table(table, method="g-computation", epochs=1, device=DEVICE, backend="triton")
    model.predict(table, {"usual": "natural"}, 2)


def launch_attention(width, dtype):
    q, counts = (
        zeros(1, 1, 256, width, dtype=dtype, requires_grad=True),
        zeros(1, dtype=torch.int64),
    )
    dropout = Dropout(0.1, zeros(2, dtype=torch.int64))
    out = Triton().attention(
        q, q, q, zeros(2, 31, width), Mask(counts, counts, None, dropout=dropout)
    )
    out.sum().backward()


if __name__ == "__main__":
    for case in sys.argv[2:]:
        name, precision = case.split(":")
        torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
        dtype = torch.float32 if precision == "tf32" else getattr(torch, precision)
        with standing_in(sys.argv[1]) as tally:
            if name.isdigit():
                launch_attention(int(name), dtype)
            elif name == "draws":
                launch_draws()
            else:
                launch_network(name, dtype)
        for kernel, binary in tally.binaries.values():
            print(json.dumps({"case": case, "kernel": kernel, **resources(binary)}), flush=True)
