"""The GPU benchmarks by name, and the process that runs one: python -m bench.gpu.cases NAME FILE"""

import json
import platform
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import triton

import ctfast
from bench import cores
from bench.gpu.attention import attention_case, lengths_case
from bench.gpu.default_method import default_step_case, fit_case
from bench.gpu.interpreter import adapt_interpreter
from bench.gpu.meter import Meter
from bench.gpu.serving import serving_case
from bench.gpu.step import alone_case, length_case, step_case
from ctfast.engine.backends.triton import device_type
from ctfast.engine.methods import METHODS
from ctfast.kernels.launching import INTERPRETED

Case = Callable[[Meter], dict[str, Any]]
_WIDTHS = 16, 64, 128


def _cores_case(meter: Meter) -> dict[str, Any]:
    names = list(cores.CASES)[: 1 if meter.small else None]
    gains = {name: cores.speed_ups(name, 1 if meter.small else 3) for name in names}
    return {"cores": {name: cores.described(x) for name, x in gains.items()}}


# The most telling come first, and those that wait for another compiler last.
CASES: dict[str, Case] = {
    "attention, gpu-long, dropout": partial(attention_case, rate=0.1),
    "attention, gpu-long": partial(attention_case, rate=0),
    "step, gpu-long": partial(length_case, batch=16, steps=4096, recompute=False),
    "step, the default method": default_step_case,
    "fit, the default method": fit_case,
    "step, the reference's longest": lambda meter: step_case(meter, "gpu-long", meter.half),
    "step, icu": partial(alone_case, name="icu"),
    **{f"serving, {name}": partial(serving_case, method=name) for name in METHODS},
    **{f"lengths, width {x}": partial(lengths_case, width=x, flex=False) for x in _WIDTHS},
    "step, 131,072 steps": partial(length_case, batch=1, steps=131_072, recompute=True),
    "the CPU's cores": _cores_case,
    "step, tumour": partial(step_case, name="tumour", precision=torch.float32),
    **{f"FlexAttention, width {x}": partial(lengths_case, width=x, flex=True) for x in _WIDTHS},
}
AIMS = {
    "attention, gpu-long, dropout": "at most the time of flash attention",
    "attention, gpu-long": "at most 1.2 times the time of flash attention",
    "step, gpu-long": "fits on one card",
    "fit, the default method": "the card is busy for at least 90% of it",
    "step, 131,072 steps": "fits on one card",
    "step, tumour": "5 times faster than the compiled reference",
    "step, the reference's longest": "10 times faster than the compiled reference",
}


def machine() -> dict[str, Any]:
    versions = {module.__name__: module.__version__ for module in (ctfast, torch, triton)}
    return {
        "card": "none: Triton's interpreter" if INTERPRETED else torch.cuda.get_device_name(),
        "versions": versions | {"cuda": torch.version.cuda, "python": platform.python_version()},
    }


def run(name: str, small: bool) -> dict[str, Any]:
    if INTERPRETED:
        adapt_interpreter()
    return CASES[name](Meter(small, device_type()))


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(run(sys.argv[1], "--small" in sys.argv)))
