"""The blocks' widest linear map, forward and backward, beside PyTorch's products."""

from typing import Any

import torch
from torch import Tensor

from bench.gpu.meter import Meter
from ctfast.kernels.linear import Linear, Sums


def products_case(meter: Meter) -> dict[str, Any]:
    streams, tokens, inputs, outputs = (1, 8, 64, 64) if meter.small else (3, 131_072, 256, 1792)
    torch.manual_seed(0)
    shapes = (tokens, inputs), (tokens, outputs), (outputs, inputs), (outputs,)
    x, dy, weight, bias = (
        torch.randn(streams, *shape, device=meter.device, dtype=meter.half) for shape in shapes
    )
    linear = Linear(weight, bias.float())

    def ours() -> list[Tensor]:
        sums = Sums(streams * outputs * (inputs + 1), tokens, x.device)
        weights, biases = sums.first.view(streams, -1).split(outputs * inputs, 1)
        sums.of_map(Linear(weights.unflatten(1, (outputs, inputs)), biases), x, dy)
        return [linear(x), linear.backward(dy), sums.total().view(streams, -1)]

    def theirs() -> list[Tensor]:
        grads = torch.cat([(dy.mT @ x).flatten(1), dy.sum(1)], 1)
        return [torch.baddbmm(bias[:, None], x, weight.mT), dy @ weight, grads]

    pairs = zip(ours(), theirs(), strict=True)
    difference = float(
        torch.stack([(a - b).abs().max().float() / b.abs().max() for a, b in pairs]).max()
    )
    if not difference < 4 * torch.finfo(meter.half).eps:
        raise AssertionError(f"the products differ from PyTorch's by {difference:.1e}")
    flops = 6 * streams * tokens * inputs * outputs
    return {
        "shape": [streams, tokens, inputs, outputs],
        "difference": difference,
        "ctfast": meter.measure(ours, flops),
        "PyTorch": meter.measure(theirs, flops),
    }
