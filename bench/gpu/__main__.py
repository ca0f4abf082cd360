"""Runs the GPU benchmarks, each in a process of its own, since a kernel's fault spoils its process.
Writes gpu.json and attention.png again after each."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from bench.gpu.cases import AIMS, CASES, machine
from bench.gpu.picture import draw
from ctfast.base.atomic import replacing
from ctfast.kernels.launching import INTERPRETED

_WORKER = [sys.executable, "-m", "bench.gpu.cases"]


def _line(name: str, result: dict[str, Any]) -> str:
    if "ctfast" not in result:
        return f"{name}: {json.dumps(result)}"
    timed = {who: x for who, x in result.items() if isinstance(x, dict) and "ms" in x}
    lines = (
        f"  {who:<32}{x['ms']:>10.2f} ms {x['ms'] / timed['ctfast']['ms']:>7.2f}x "
        f"{x['tflops']:>8.2f} TFLOP/s {x['peak_gib'] or 0:>6.1f} GiB"
        for who, x in timed.items()
    )
    kernels = (f"    {ms:>9.3f} ms  {kernel}" for kernel, ms in result.get("kernels", {}).items())
    title = f"{name} {result['shape']}, difference {result['difference']:.1e}"
    return "\n".join([title, *lines, *kernels])


def _apart(name: str, small: bool, seconds: float) -> dict[str, Any]:
    """A case's results, or what ended it."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "result.json")
        log = Path(folder, "errors")
        command = [*_WORKER, name, str(path), *["--small"] * small]
        try:
            with log.open("w") as errors:
                status = subprocess.run(command, stderr=errors, timeout=seconds).returncode
        except subprocess.TimeoutExpired:
            return {"error": f"not done after {seconds:.0f} s"}
        if status:
            return {"error": f"ended with the status {status}", "log": log.read_text()[-2000:]}
        return json.loads(path.read_text())


def _write(report: dict[str, Any], folder: Path) -> None:
    with replacing(folder / "gpu.json") as partial:
        partial.write_text(json.dumps(report, indent=1))


def _options(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default=Path("gpu-results"), help="a folder for the results")
    add("--small", action="store_true", help="tiny shapes; works with TRITON_INTERPRET=1")
    add("--only", nargs="+", default=[""], metavar="TEXT", help="cases whose names hold one")
    add("--seconds", type=float, default=3600, help="the limit for all cases together")
    add("--case-seconds", type=float, default=240, help="the limit for one")
    options = parser.parse_args(arguments)
    if not (options.small if INTERPRETED else torch.cuda.is_available()):
        parser.error("this needs a GPU, or else --small and TRITON_INTERPRET=1")
    options.names = [name for name in CASES if any(text in name for text in options.only)]
    if not options.names:
        parser.error(f"no case has such a name; there are: {'; '.join(CASES)}")
    return options


def main(arguments: list[str] | None = None) -> int:
    options = _options(arguments)
    end = time.monotonic() + options.seconds
    cases = {name: {"error": "not reached in time"} for name in options.names}
    report = machine() | {"small": options.small, "aims": AIMS, "cases": cases}
    options.out.mkdir(parents=True, exist_ok=True)
    _write(report, options.out)
    for name in cases:
        if (left := end - time.monotonic()) <= 0:
            break
        cases[name] = result = _apart(name, options.small, min(left, options.case_seconds))
        _write(report, options.out)
        print(_line(name, result), flush=True)
        if "curves" in result:
            draw(report, options.out / "attention.png")
    return any("error" in result for result in cases.values())


if __name__ == "__main__":
    sys.exit(main())
