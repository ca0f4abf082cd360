"""The operations that the model's definition needs; recomputation and padding do not count."""

import math
from functools import partial
from operator import matmul

import torch

from bench.timing import seconds
from ctfast.engine.nn.batches import Streams
from ctfast.engine.nn.config import Config
from ctfast.engine.nn.plan_head import Sizes, linear_part, plan_part

_SIDE = 1536


def attention_flops(queries: int, keys: int, width: int) -> int:
    """One head's forward pass: two products over the causal pairs. The backward pass has four."""
    keys = min(keys, queries)
    return 4 * width * (keys * (keys + 1) // 2 + (queries - keys) * keys)


def forward_flops(config: Config, streams: Streams) -> int:
    """One pass through the trunk. A backward pass counts as two."""
    d, n, forward = config.hidden, len(config.widths), 0
    for length, split in zip(streams.lengths.tolist(), streams.splits.tolist(), strict=True):
        counts = (length, length, split)[:n]
        block = sum(2 * (3 * n + 8) * d * d * count for count in counts)
        block += sum(attention_flops(queries, keys, d) for queries in counts for keys in counts)
        embedding = sum(
            2 * width * d * count for width, count in zip(config.widths, counts, strict=True)
        )
        forward += config.layers * block + embedding + 2 * d * config.representation * length
    return forward


def step_flops(config: Config, streams: Streams) -> int:
    """The trunk in the paper's training step: two forward passes, and a backward one."""
    return 4 * forward_flops(config, streams)


def regression_flops(sizes: Sizes, rows: float, depth: int) -> float:
    """The plan head on that many rows: the student forward and backward, and the teacher forward.
    The linear model has no backward pass."""
    shapes = plan_part(sizes).shapes | linear_part(sizes).shapes
    cost = {name: 2 * math.prod(shape) for name, shape in shapes.items()}
    cell = sum(cost[f"plan.{name}.weight"] for name in ("bend", "step", "read"))
    student = 3 * (cost["plan.start.weight"] + depth * cell)
    teacher = cost["plan.start.weight"] + (depth - 1) * cell
    linear = 2 * cost["linear.start.weight"] + (2 * depth - 1) * cost["linear.step.weight"]
    return rows * (student + teacher + linear)


def advance_flops(config: Config, seen: int, steps: int, covariates: bool) -> int:
    """One future's trunk over that many steps, after a history of `seen`."""
    d = config.hidden
    n = len(config.widths)
    readers = n if covariates else 2
    keys = sum(n * seen + readers * (step + 1) for step in range(steps))
    block = readers * (steps * 2 * (3 * n + 8) * d * d + 4 * d * keys)
    ends = 2 * d * (sum(config.widths[:readers]) + config.representation)
    return config.layers * block + steps * ends


def peak_flops() -> float:
    """A second's worth, in the fastest of some large matrix products by torch and by NumPy."""
    square = torch.randn(_SIDE, _SIDE)
    matrices = (square, square.numpy())
    times = [seconds(partial(matmul, x, x)) for x in matrices for _ in range(8)]
    return 2 * _SIDE**3 / min(times)


def share_of_peak(flops: float, time: float) -> str:
    peak = peak_flops()
    return f"{flops / time / 1e9:.0f} GFLOP/s, {flops / time / peak:.0%} of {peak / 1e9:.0f}"
