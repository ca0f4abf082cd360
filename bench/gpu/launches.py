"""Launches kernels on a stand-in for a card, which compiles them. As a command, it fills Triton's
cache with those of all the benchmarks, on all cores:

    python -m bench.gpu.launches [CARD [JOB ...]]
"""

import multiprocessing
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bench.gpu.stand_in import DEVICE, Tally, standing_in
from bench.shapes import SHAPES, new_trainer, random_batch, train_step
from bench.tables import fit_icu_shape, fit_table, random_plans, random_table
from ctfast.engine.backends.interface import Branches, Cache, Dropout, Mask
from ctfast.engine.backends.triton import Triton
from ctfast.engine.methods import METHODS
from ctfast.engine.nn.heads import open_backbone
from ctfast.engine.nn.plan_head import PlanHead, Sizes, linear_part, plan_part
from ctfast.kernels.launching import compile_ahead
from ctfast.kernels.plan_head import unroll
from ctfast.kernels.tiles import architecture

# A job is NAME:PRECISION. The name is a benchmark shape, a method, "served" and a method, or the
# width of attention alone, perhaps with "+dropout". The precision is a type's name, or "tf32".
OF_BENCHMARKS = [
    *("gpu-long:bfloat16", "icu:float32", "tumour:float32", "iterated:float32"),
    *("iterated:bfloat16", "64+dropout:bfloat16"),
    *(f"{width}{rate}:bfloat16" for width in (16, 128) for rate in ("", "+dropout")),
    *("64:bfloat16", *(f"served {name}:float32" for name in METHODS)),
]
_THERE: dict[str, Any] = {"device": DEVICE, "backend": "triton", "epochs": 1}


def zeros(*shape: int, **options: Any) -> Tensor:
    return torch.zeros(shape, device=DEVICE, **options)


def launch_network(name: str, dtype: torch.dtype) -> None:
    """Runs a training step and a decoding step at a benchmark shape, and a plan head."""
    shape, backend = SHAPES[name], Triton(dtype)
    config = shape.config
    trainer, batch = new_trainer(shape, backend, DEVICE.type), random_batch(shape, DEVICE.type)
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


def launch_attention(width: int, dtype: torch.dtype, rate: float) -> None:
    """Runs all six kernels, with the tables of the benchmarks or, for narrow heads, of `fit`."""
    q = zeros(1, 1, 512, width, dtype=dtype, requires_grad=True)
    counts, counter = (zeros(n, dtype=torch.int64) for n in (1, 2))
    mask = Mask(counts, counts, None, dropout=Dropout(rate, counter) if rate else None)
    Triton().attention(q, q, q, zeros(2, 31 if width > 8 else 16, width), mask).sum().backward()


def launch_method(name: str, precision: str) -> None:
    """Fits and predicts, with the default sizes or with those of the serving benchmark."""
    table = random_table(8, 5, 25)
    method = name.removeprefix("served ")
    fit = fit_table if method == name else partial(fit_icu_shape, alpha=0)
    model = fit(table, method=method, precision=precision, **_THERE)
    model.predict(table, random_plans(2, 2)[0], 2)


def compiled(card: str, job: str) -> Tally:
    """Compiles a job's kernels, side by side."""
    warnings.simplefilter("ignore")  # of models whose weights read as zeros
    name, precision = job.split(":")
    torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
    precision = precision.replace("tf32", "float32")
    width, _, dropout = name.partition("+")
    if width.isdigit():
        launch = partial(
            launch_attention, int(width), getattr(torch, precision), 0.1 * bool(dropout)
        )
    elif name in SHAPES:
        launch = partial(launch_network, name, getattr(torch, precision))
    else:
        launch = partial(launch_method, name, precision)
    with standing_in(card) as tally:
        compile_ahead(launch, lambda compilers: None)
    return tally


def _count(card: str, job: str) -> str:
    return f"{job}: {len(compiled(card, job).binaries)} kernels"


if __name__ == "__main__":
    card = sys.argv[1] if sys.argv[1:] else architecture(torch.device("cuda"))
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        print(*pool.map(partial(_count, card), sys.argv[2:] or OF_BENCHMARKS), sep="\n")
