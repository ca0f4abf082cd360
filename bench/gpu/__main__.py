"""Runs the GPU benchmarks, and writes the card, the versions and the figures as JSON."""

import argparse
import json
import platform
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import triton

import ctfast
from bench.gpu.attention import attention_case, sweep
from bench.gpu.meter import Meter
from bench.gpu.step import length_case, step_case
from ctfast.backends.gpu import INTERPRETED
from ctfast.kernels import tiles

Cases = dict[str, Callable[[], dict[str, Any]]]
TARGETS = {
    "attention, gpu-long": "at most 1.5 times the time of plain causal attention",
    "step, gpu-long": "fits on one card",
    "step, 131,072 steps": "fits on one card",
    "step, tumour": "5 times faster than the compiled reference",
    "step, the reference's longest": "10 times faster than the compiled reference",
}


def _cases(meter: Meter) -> Cases:
    """Those that compile the reference come last, since they take longest."""
    return {
        "attention, gpu-long": lambda: attention_case(meter),
        "step, gpu-long": lambda: length_case(meter, 16, 4096, recompute=False),
        "step, 131,072 steps": lambda: length_case(meter, 1, 131_072, recompute=True),
        "step, tumour": lambda: step_case(meter, "tumour", torch.float32),
        "step, the reference's longest": lambda: step_case(meter, "gpu-long", meter.half),
    }


def _sweeps(meter: Meter, entries: list[str]) -> Cases:
    def one(entry: str) -> Callable[[], dict[str, Any]]:
        bits, width = map(int, entry.split("/"))
        return lambda: sweep(meter, width, torch.float32 if bits == 32 else meter.half)

    return {f"sweep, {entry}": one(entry) for entry in entries}


def _line(name: str, result: dict[str, Any]) -> str:
    if "ctfast" not in result:
        return f"{name}: {result.get('tiles') or result['error']}"
    timed = {who: x for who, x in result.items() if isinstance(x, dict)}
    lines = (
        f"  {who:<32}{x['ms']:>10.2f} ms {x['ms'] / timed['ctfast']['ms']:>7.2f}x "
        f"{x['tflops']:>8.2f} TFLOP/s {x['peak_gib'] or 0:>6.1f} GiB"
        for who, x in timed.items()
    )
    return "\n".join([f"{name} {result['shape']}, difference {result['difference']:.1e}", *lines])


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu.json"))
    parser.add_argument(
        "--small", action="store_true", help="tiny shapes; works with TRITON_INTERPRET=1"
    )
    parser.add_argument(
        "--sweep", nargs="+", metavar="BITS/WIDTH", help="time tiles instead, as for 16/64"
    )
    parser.add_argument(
        "--table", type=Path, default=tiles.TABLE, help="the tile table that a sweep updates"
    )
    options = parser.parse_args()
    if not (options.small if INTERPRETED else torch.cuda.is_available()):
        parser.error("this needs a GPU, or else --small and TRITON_INTERPRET=1")

    meter = Meter(options.small, "cpu" if INTERPRETED else "cuda")
    versions = {module.__name__: module.__version__ for module in (ctfast, torch, triton)}
    cases = _sweeps(meter, options.sweep) if options.sweep else _cases(meter)
    report: dict[str, Any] = {
        "card": "none: Triton's interpreter" if INTERPRETED else torch.cuda.get_device_name(),
        "versions": versions | {"cuda": torch.version.cuda, "python": platform.python_version()},
        "small": meter.small,
        "targets": TARGETS,
        "cases": {name: {"error": "not reached in time"} for name in cases},
    }
    for name, case in cases.items():
        options.out.write_text(json.dumps(report, indent=1))  # a time limit may end the run here
        try:
            report["cases"][name] = case()
        except Exception as error:  # a card's time is scarce, so the other cases still run
            traceback.print_exc()
            report["cases"][name] = {"error": repr(error)}
        print(_line(name, report["cases"][name]), flush=True)
        for card, entries in report["cases"][name].get("tiles", {}).items():
            table = json.loads(options.table.read_text())
            table.setdefault(card, {}).update(entries)
            options.table.write_text(json.dumps(table, indent=1) + "\n")
    options.out.write_text(json.dumps(report, indent=1))
    return any("error" in result for result in report["cases"].values())


if __name__ == "__main__":
    sys.exit(main())
