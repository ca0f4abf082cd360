"""These kernels run linear maps, what follows them and their gradients, for several groups at once.

Inputs and results are contiguous [groups, ..., width], and the axes between count tokens. Sums are
float32 at any precision. All narrow maps share one binary. A wide map's products go to cuBLAS,
through PyTorch, unless these kernels have been measured as faster on the card.
"""

import math
from enum import IntEnum
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ctfast.kernels.dropout import Noise, feature_scales, silent
from ctfast.kernels.launching import unspecialised
from ctfast.kernels.special import where_also
from ctfast.kernels.tiles import fuses_product, precision_for

WIDE = 64  # inputs and outputs
_MOST_PARTS = 128
_MOST_SUMS = 1 << 25  # floats, in all parts together
_PART = 256  # the fewest tokens that are worth a part


class Then(IntEnum):
    """This says what follows a product. The last three read another tensor, which has the same
    shape as the result."""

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
    """Gives the launch options, with the sizes to compile for. `adjacent` must be "" unless every
    width, stride and pointer is aligned."""
    precision = precision_for(operand.dtype)
    if narrowest < WIDE or not adjacent:
        sizes = _Sizes(64, 16, 1, "", precision)
    elif operand.element_size() == 2 or precision == "tf32":
        sizes = _Sizes(128, 32, 16, adjacent, precision)
    else:
        sizes = _Sizes(64, 16, 16, adjacent, precision)
    return {"S": sizes, "num_warps": sizes.side // 16, "num_stages": 2 + sizes.side // 128}


@triton.jit
def _whole(number: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Gives the same number, in a form that shows the compiler that it is a multiple of S.unit."""
    return number // S.unit * S.unit


@triton.jit
def _group(X: tl.tensor, stride: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Gives the address at which this program's group begins, marked as aligned if it is."""
    start = X + tl.program_id(2).to(tl.int64) * stride
    if S.unit > 1:
        start = tl.multiple_of(start, 16)
    return start


@triton.jit
def _present(
    token: tl.tensor, end: tl.tensor, Counts: tl.tensor, steps: tl.tensor, counted: tl.tensor
) -> tl.tensor:
    """Tells which tokens lie before `end` and, if `counted`, within their sequence's count."""
    present = token < end
    if counted:
        present &= token % steps < tl.load(Counts + token // steps, present, 0)
    return present


@triton.jit
def _then(
    y: tl.tensor,
    then: tl.tensor,
    other: tl.tuple,
    noise: Noise,
    token: tl.tensor,
    steps: tl.tensor,
    n: tl.tensor,
) -> tl.tensor:
    """Applies what follows a product to its tile. `other` is the other tile's addresses and mask.

    RELU: dropout(relu(y))    BACK_THROUGH_RELU: y * scale where other > 0, else 0
    ELU: elu(y)               BACK_THROUGH_ELU: y where other > 0, else y * (other + 1)
    ADD: y + other
    """
    if then == _RELU:
        y = tl.where(y < 0, 0.0, y)
        if noise.scale != 1:
            y *= feature_scales(noise, tl.program_id(2), tl.num_programs(2), token, steps, n)
    elif then == _ELU:
        y = tl.where(y < 0, tl.exp(tl.minimum(y, 0.0)) - 1, y)
    elif then >= _ADD:
        x = tl.load(other[0], other[1], 0.0).to(tl.float32)
        if then == _ADD:
            y += x
        elif then == _BACK_THROUGH_RELU:
            y = tl.where(x > 0, y * noise.scale, 0.0)
        else:
            y *= tl.where(x > 0, 1.0, x + 1)
    return y


@unspecialised
def _finish(
    Y: tl.tensor,
    Other: tl.tensor,
    then: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.tensor,
    steps: tl.tensor,
    Counter: tl.tensor,
    site: tl.tensor,
    threshold: tl.tensor,
    scale: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Applies what follows a product that PyTorch has computed, in place. One program handles
    S.depth tokens by S.side outputs of one group."""
    outputs = _whole(outputs, S)
    token = tl.program_id(0).to(tl.int64) * S.depth + tl.arange(0, S.depth)
    n = tl.program_id(1) * S.side + tl.arange(0, S.side)
    cell = token[:, None] * outputs + n[None, :]
    exists = (token < tokens)[:, None] & (n < outputs)[None, :]
    size = tokens.to(tl.int64) * outputs
    y = tl.load(_group(Y, size, S) + cell, exists, 0.0).to(tl.float32)
    other = _group(Other, size, S) + cell, exists
    y = _then(y, then, other, Noise(Counter, site, threshold, scale), token, steps, n)
    tl.store(_group(Y, size, S) + cell, y, exists)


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
    """Computes a linear map and what follows it, for each group g.

        y[g, t, n] = then(sum_k x[g, t, k] * weight[g, n, k] + bias[g, n])

    `X` is [groups, tokens, inputs], `Weight` is [groups, outputs, inputs] with any strides, and `Y`
    and `Other` are [groups, tokens, outputs]. A token that is not present gets 0. One program
    handles S.side tokens by S.side outputs of one group.
    """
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
    other = _group(Other, size, S) + cell, present & wanted
    y = _then(y, then, other, Noise(Counter, site, threshold, scale), token, steps, n)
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
    """Computes the gradients of a linear map's weight and bias, as one sum for each part.

        weight[part, g, n, k] = sum_t dy[g, t, n] * x[g, t, k]
        bias[part, g, n] = sum_t dy[g, t, n]

    Here t runs over the present tokens in the part's share. `X` is [groups, tokens, inputs] and
    `Dy` is [groups, tokens, outputs]. One program handles S.side outputs by S.side inputs, of one
    group and one part.
    """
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
    """Gives the kernels' arguments that say which tokens are present."""
    return (
        silent(x.device).counter if counts is None else counts,
        x.shape[-2],
        int(counts is not None),
    )


def _goes_to_library(weight: Tensor, counts: Tensor | None, *tensors: Tensor) -> bool:
    """Tells whether PyTorch takes a map's products. It can neither skip steps nor mix types."""
    plain = counts is None and all(x.dtype == weight.dtype for x in tensors)
    return plain and min(weight.shape[-2:]) >= WIDE and not fuses_product(weight)


class Linear(NamedTuple):
    """This is a linear map for each of several groups, which a call applies together."""

    weight: Tensor  # [groups, outputs, inputs]
    bias: Tensor | None  # [groups, outputs], float32

    @staticmethod
    def of(weight: Tensor, bias: Tensor) -> "Linear":
        """Makes a map with a single group."""
        return Linear(weight[None], bias[None])

    @property
    def backward(self) -> "Linear":
        """Gives the transposed map, which takes the result's gradient to the input's."""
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
        """Gives then(x @ weight^T + bias). With `counts`, x is [1, batch, steps, width], and the
        steps past a count are not read and give 0. `out` takes the result, and may be `other`."""
        groups, outputs, inputs = self.weight.shape
        tokens = x.shape[1:-1].numel()
        y = x.new_empty(*x.shape[:-1], outputs) if out is None else out
        other = y if other is None else other
        if _goes_to_library(self.weight, counts, x, y):
            self._by_library(x, y, then, other, noise or silent(x.device))
            return y
        bias = x.new_empty(1, dtype=torch.float32) if self.bias is None else self.bias
        by_group, by_output, by_input = self.weight.stride()
        addresses = (tensor.data_ptr() for tensor in (x, y, other, self.weight))
        adjacent = "inputs" if by_input == 1 else "outputs"
        if not _aligned(inputs, outputs, by_group, max(by_output, by_input), *addresses):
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

    def _by_library(self, x: Tensor, y: Tensor, then: Then, other: Tensor, noise: Noise) -> None:
        """Fills y. Groups go one by one, since cuBLAS then adds a bias within the product."""
        rows, results = x.flatten(1, -2), y.flatten(1, -2)
        if then == Then.ADD and other is y and self.bias is None:
            results.baddbmm_(rows, self.weight.mT)
            return
        if then >= Then.ADD and other is y:
            other = y.clone()
        if self.bias is None:
            torch.bmm(rows, self.weight.mT, out=results)
        else:
            for group, bias in enumerate(self.bias.to(y.dtype)):
                torch.addmm(bias, rows[group], self.weight[group].T, out=results[group])
        if then != Then.NOTHING:
            groups, tokens, outputs = results.shape
            unit = 16 if _aligned(outputs, y.data_ptr(), other.data_ptr()) else 1
            sizes = _Sizes(128, 16, unit, "", "")
            grid = triton.cdiv(tokens, sizes.depth), triton.cdiv(outputs, sizes.side), groups
            _finish[grid](y, other, int(then), tokens, outputs, x.shape[-2], *noise, sizes)


def _float32_product(a: Tensor, b: Tensor) -> Tensor:
    """Gives a @ b without rounding it to half precision, which PyTorch offers only on a GPU."""
    if a.is_cuda and a.dtype != torch.float32:
        return torch.mm(a, b, out_dtype=torch.float32)
    return a.float() @ b.float()


class Sums:
    """This holds the gradient of some flat weights, as parts that each cover a share of the tokens.
    So there is work for a whole card however few the weights, and there are no atomics."""

    def __init__(self, size: int, tokens: int, device: torch.device) -> None:
        parts = min(triton.cdiv(tokens, _PART), _MOST_SUMS // max(size, 1), _MOST_PARTS)
        self._parts = torch.zeros(max(parts, 1), size, dtype=torch.float32, device=device)
        self.first = self._parts[0]  # to be cut as the weights are, and to take other sums

    def of_map(self, into: Linear, x: Tensor, dy: Tensor, counts: Tensor | None = None) -> None:
        """Writes a map's gradients. `into` is that map, cut from `first`."""
        groups, outputs, inputs = into.weight.shape
        if _goes_to_library(x.new_empty(0, outputs, inputs), counts, dy):
            # One by one, since only then does cuBLAS split so long a sum among its programs.
            for group, weight in enumerate(into.weight):
                weight.copy_(_float32_product(dy[group].flatten(0, -2).T, x[group].flatten(0, -2)))
            torch.sum(dy.flatten(1, -2), 1, dtype=torch.float32, out=into.bias)
            return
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

    def clear(self) -> None:
        """Sets all the parts to 0."""
        self._parts.zero_()

    def total(self) -> Tensor:
        """Adds up the parts, which gives the flat gradient."""
        return self._parts.sum(0)
