"""Linear maps with what follows them, and their weights' gradients, for several groups at once.

Inputs and results are contiguous [groups, ..., width], and the axes between count tokens. Sums are
float32 at any precision. All narrow maps share one binary, and wide ones get aligned loads.
"""

import math
from enum import IntEnum
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ctfast.kernels.arguments import unspecialised
from ctfast.kernels.dropout import Noise, feature_scales, silent
from ctfast.kernels.special import where_also
from ctfast.kernels.tiles import FUSED, precision_for

_WIDE = 64
_MOST_PARTS = 128
_MOST_SUMS = 1 << 25  # floats, in all parts together
_PART = 256  # the fewest tokens that are worth a part


class Then(IntEnum):
    """What follows a product. The last three read another tensor, of the result's shape."""

    NOTHING = 0
    RELU = 1  # and dropout
    ELU = 2
    ADD = 3
    BACK_THROUGH_RELU = 4  # and dropout; the other tensor is their result
    BACK_THROUGH_ELU = 5


_RELU, _ELU, _ADD, _BACK_THROUGH_RELU = (tl.constexpr(x.value) for x in list(Then)[1:5])


class _Sizes(NamedTuple):
    """A tile of the result has `side` rows and columns, and its sum goes `depth` at a time."""

    side: int
    depth: int
    unit: int  # every width and stride is a multiple of it; above 1, pointers are aligned too
    adjacent: str  # the weights' axis that is known to be so: "inputs", "outputs" or ""
    precision: str


def _aligned(*numbers: int) -> bool:
    return math.gcd(*numbers) % 16 == 0


def _options(operand: Tensor, narrowest: int, adjacent: str) -> dict[str, Any]:
    """The sizes to compile for, and other options. `adjacent` is "" unless all is aligned."""
    precision = precision_for(operand.dtype)
    if narrowest < _WIDE or not adjacent:
        sizes = _Sizes(64, 16, 1, "", precision)
    elif operand.element_size() == 2 or precision == "tf32":
        sizes = _Sizes(128, 32, 16, adjacent, precision)
    else:
        sizes = _Sizes(64, 16, 16, adjacent, precision)
    return FUSED | {"S": sizes, "num_warps": sizes.side // 16, "num_stages": 2 + sizes.side // 128}


@triton.jit
def _whole(number: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """The same, in a form that shows the compiler its factor."""
    return number // S.unit * S.unit


@triton.jit
def _group(X: tl.tensor, stride: tl.tensor, S: tl.constexpr) -> tl.tensor:
    start = X + tl.program_id(2).to(tl.int64) * stride
    if S.unit > 1:
        start = tl.multiple_of(start, 16)
    return start


@triton.jit
def _present(
    token: tl.tensor, end: tl.tensor, Counts: tl.tensor, steps: tl.tensor, counted: tl.tensor
) -> tl.tensor:
    present = token < end
    if counted:
        present &= token % steps < tl.load(Counts + token // steps, present, 0)
    return present


@unspecialised
def _product(
    X: tl.tensor,
    Y: tl.tensor,
    Other: tl.tensor,
    then: tl.tensor,
    tokens: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    Weight: tl.tensor,
    by_group: tl.tensor,
    by_output: tl.tensor,
    by_input: tl.tensor,
    Bias: tl.tensor,
    bias_by_group: tl.tensor,
    biased: tl.tensor,
    Counts: tl.tensor,
    steps: tl.tensor,
    counted: tl.tensor,
    Counter: tl.tensor,
    site: tl.tensor,
    threshold: tl.tensor,
    scale: tl.tensor,
    S: tl.constexpr,
) -> None:
    inputs = _whole(inputs, S)
    outputs = _whole(outputs, S)
    across = (outputs + S.side - 1) // S.side  # neighbours read the same tokens
    token = (tl.program_id(0) // across).to(tl.int64) * S.side + tl.arange(0, S.side)
    n = tl.program_id(0) % across * S.side + tl.arange(0, S.side)
    k = tl.arange(0, S.depth)
    present = _present(token, tokens, Counts, steps, counted)[:, None]
    wanted = (n < outputs)[None, :]

    x = _group(X, tokens.to(tl.int64) * inputs, S) + token[:, None] * inputs + k[None, :]
    weight = _group(Weight, by_group, S)
    if S.adjacent == "inputs":
        weight += k[:, None] + n[None, :] * _whole(by_output, S)
        along = 1
    elif S.adjacent == "outputs":
        along = _whole(by_input, S)
        weight += k[:, None] * along + n[None, :]
    else:
        weight += k[:, None] * by_input + n[None, :] * by_output
        along = by_input
    y = tl.full([S.side, S.side], 0.0, tl.float32)
    for first in range(0, inputs, S.depth):
        inside = k < inputs - first
        tile = tl.load(x + first, present & inside[None, :], 0.0)
        part = tl.load(weight + first * along, inside[:, None] & wanted, 0.0)
        y = tl.dot(tile.to(part.dtype), part, y, input_precision=S.precision)

    cell = token[:, None] * outputs + n[None, :]
    size = tokens.to(tl.int64) * outputs
    if biased:
        y += tl.load(Bias + tl.program_id(2) * bias_by_group + n[None, :], wanted, 0.0)
    if then == _RELU:
        y = tl.where(y < 0, 0.0, y)
        if scale != 1:
            y *= feature_scales(
                Noise(Counter, site, threshold, scale),
                tl.program_id(2),
                tl.num_programs(2),
                token,
                steps,
                n,
            )
    elif then == _ELU:
        y = tl.where(y < 0, tl.exp(tl.minimum(y, 0.0)) - 1, y)
    elif then >= _ADD:
        other = tl.load(_group(Other, size, S) + cell, present & wanted, 0.0).to(tl.float32)
        if then == _ADD:
            y += other
        elif then == _BACK_THROUGH_RELU:
            y = tl.where(other > 0, y * scale, 0.0)
        else:
            y *= tl.where(other > 0, 1.0, other + 1)
    exists = (token < tokens)[:, None] & wanted
    tl.store(_group(Y, size, S) + cell, tl.where(present, y, 0.0), exists)


@unspecialised
def _weight_sums(
    X: tl.tensor,
    Dy: tl.tensor,
    tokens: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    Weight: tl.tensor,
    Bias: tl.tensor,
    by_group: tl.tensor,
    by_part: tl.tensor,
    Counts: tl.tensor,
    steps: tl.tensor,
    counted: tl.tensor,
    S: tl.constexpr,
) -> None:
    """One tile of one part's sums, which are over its share of the tokens."""
    inputs = _whole(inputs, S)
    outputs = _whole(outputs, S)
    down = (outputs + S.side - 1) // S.side
    n = tl.program_id(0) % down * S.side + tl.arange(0, S.side)
    k = tl.program_id(0) // down * S.side + tl.arange(0, S.side)
    x = _group(X, tokens.to(tl.int64) * inputs, S) + k[None, :]
    dy = _group(Dy, tokens.to(tl.int64) * outputs, S) + n[None, :]
    share = (tokens + tl.num_programs(1) - 1) // tl.num_programs(1)
    end = tl.minimum((tl.program_id(1) + 1) * share, tokens)

    sums = tl.full([S.side, S.side], 0.0, tl.float32)
    bias_sums = tl.full([S.depth, S.side], 0.0, tl.float32)
    for first in range(tl.program_id(1) * share, end, S.depth):
        token = (first + tl.arange(0, S.depth)).to(tl.int64)
        present = token < end
        if S.unit == 1:
            present = _present(token, end, Counts, steps, counted)
        read = tl.load(x + token[:, None] * inputs, present[:, None] & (k < inputs)[None, :], 0.0)
        grad = tl.load(
            dy + token[:, None] * outputs, present[:, None] & (n < outputs)[None, :], 0.0
        )
        sums = tl.dot(tl.trans(grad).to(read.dtype), read, sums, input_precision=S.precision)
        bias_sums += grad.to(tl.float32)

    start = tl.program_id(1).to(tl.int64) * by_part + tl.program_id(2) * by_group
    inside = (n < outputs)[:, None] & (k < inputs)[None, :]
    tl.store(Weight + start + n[:, None] * inputs + k[None, :], sums, inside)
    tl.store(
        Bias + start + n, tl.sum(bias_sums, 0), where_also(n < outputs, tl.program_id(0) < down)
    )


def _counting(x: Tensor, counts: Tensor | None) -> tuple:
    """The kernels' arguments that say which tokens are present."""
    return (
        silent(x.device).counter if counts is None else counts,
        x.shape[-2],
        int(counts is not None),
    )


class Linear(NamedTuple):
    """Its options: with `counts`, inputs are [1, batch, steps, width], and the steps past a count
    are not read and give 0. `out` takes the result, and may be the `other` tensor."""

    weight: Tensor  # [groups, outputs, inputs]
    bias: Tensor | None  # [groups, outputs], float32

    @staticmethod
    def of(weight: Tensor, bias: Tensor) -> "Linear":
        """One group."""
        return Linear(weight[None], bias[None])

    @property
    def backward(self) -> "Linear":
        """From the result's gradient to the input's."""
        return Linear(self.weight.mT, None)

    def __call__(
        self,
        x: Tensor,
        then: Then = Then.NOTHING,
        other: Tensor | None = None,
        *,
        counts: Tensor | None = None,
        noise: Noise | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        groups, outputs, inputs = self.weight.shape
        tokens = x.shape[1:-1].numel()
        y = x.new_empty(*x.shape[:-1], outputs) if out is None else out
        other = y if other is None else other
        bias = x.new_empty(1, dtype=torch.float32) if self.bias is None else self.bias
        by_group, *by_axis = self.weight.stride()
        addresses = (tensor.data_ptr() for tensor in (x, y, other, self.weight))
        adjacent = "inputs" if by_axis[1] == 1 else "outputs"
        if not _aligned(inputs, outputs, by_group, max(by_axis), *addresses):
            adjacent = ""
        options = _options(self.weight, min(inputs, outputs), adjacent)
        tiles = triton.cdiv(tokens, options["S"].side) * triton.cdiv(outputs, options["S"].side)
        _product[tiles, 1, groups](
            *(x, y, other, int(then), tokens, inputs, outputs),
            *(self.weight, *self.weight.stride()),
            *(bias, bias.stride(0), int(self.bias is not None)),
            *_counting(x, counts),
            *(noise or silent(x.device)),
            **options,
        )
        return y


class Sums:
    """The gradient of some flat weights, as parts that each cover a share of the tokens. So there
    is work for a whole card however few the weights, and there are no atomics."""

    def __init__(self, size: int, tokens: int, device: torch.device) -> None:
        parts = min(triton.cdiv(tokens, _PART), _MOST_SUMS // max(size, 1), _MOST_PARTS)
        self._parts = torch.zeros(max(parts, 1), size, dtype=torch.float32, device=device)
        self.first = self._parts[0]  # to be cut as the weights are, and to take other sums

    def of_map(self, into: Linear, x: Tensor, dy: Tensor, counts: Tensor | None = None) -> None:
        """Writes a map's gradients. `into` is that map, cut from `first`."""
        groups, outputs, inputs = into.weight.shape
        aligned = counts is None and _aligned(inputs, outputs, x.data_ptr(), dy.data_ptr())
        options = _options(x, min(inputs, outputs), "inputs" if aligned else "")
        side = options["S"].side
        tiles = triton.cdiv(outputs, side) * max(triton.cdiv(inputs, side), 1)
        _weight_sums[tiles, len(self._parts), groups](
            *(x, dy, x.shape[1:-1].numel(), inputs, outputs),
            *(into.weight, into.bias, into.weight.stride(0), self._parts.stride(0)),
            *_counting(x, counts),
            **options,
        )

    def total(self) -> Tensor:
        return self._parts.sum(0)
