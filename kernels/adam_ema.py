"""One kernel makes an update of Adam, with PyTorch's defaults, and of the moving average."""

import triton
import triton.language as tl
from torch import Tensor

from ctfast.kernels.launching import specialised

_BLOCK = 1024


@specialised(but=["Grad", "size"])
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
    """Makes update number t in place, where `Schedule` holds t, the rate and the decay.

        mean = 0.9 mean + 0.1 grad
        square = 0.999 square + 0.001 grad^2
        weights -= rate * mean / (1 - 0.9^t) / (sqrt(square / (1 - 0.999^t)) + 1e-8)
        average += (1 - decay) * (weights - average)

    The other arrays are [size], and one program handles BLOCK weights.
    """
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
    """Updates the weights, Adam's moments and the moving average in place. All are flat float32.
    `schedule` is float64 on the device, and holds the update's number, the rate and the decay."""
    size = len(weights)
    _adam_ema[(triton.cdiv(size, _BLOCK),)](
        weights, mean, square, average, grad, schedule, size, _BLOCK
    )
