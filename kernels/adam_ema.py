"""One update of Adam, with PyTorch's defaults, and of the moving average, in one kernel."""

import triton
import triton.language as tl
from torch import Tensor

from ctfast.kernels.tiles import FUSED

_BLOCK = 1024


@triton.jit(do_not_specialize=["Grad", "size"])
def _adam_ema(
    Weights: tl.tensor,
    Mean: tl.tensor,
    Square: tl.tensor,
    Average: tl.tensor,
    Grad: tl.tensor,
    Schedule: tl.tensor,
    size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    update = tl.load(Schedule)  # float64, since 1 - 0.999^update cancels
    step = (tl.load(Schedule + 1) / (1 - tl.exp(update * -0.10536051565782628))).to(
        tl.float32
    )  # ln 0.9
    seen = (1 - tl.exp(update * -0.0010005003335835344)).to(tl.float32)  # ln 0.999
    pull = (1 - tl.load(Schedule + 2)).to(tl.float32)

    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = i < size
    grad = tl.load(Grad + i, inside, 0.0)
    mean = 0.9 * tl.load(Mean + i, inside, 0.0) + 0.1 * grad
    square = 0.999 * tl.load(Square + i, inside, 0.0) + 0.001 * grad * grad
    weights = tl.load(Weights + i, inside, 0.0) - step * mean / (tl.sqrt(square / seen) + 1e-8)
    average = tl.load(Average + i, inside, 0.0)
    tl.store(Mean + i, mean, inside)
    tl.store(Square + i, square, inside)
    tl.store(Weights + i, weights, inside)
    tl.store(Average + i, average + pull * (weights - average), inside)


def adam_ema(
    weights: Tensor, mean: Tensor, square: Tensor, average: Tensor, grad: Tensor, schedule: Tensor
) -> None:
    """Buffers are flat float32. `schedule` is float64 on the device: update, rate, EMA decay."""
    size = len(weights)
    _adam_ema[(triton.cdiv(size, _BLOCK),)](
        weights, mean, square, average, grad, schedule, size, _BLOCK, **FUSED
    )
