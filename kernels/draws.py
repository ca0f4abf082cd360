"""One step of sampled futures along the chain: its treatments, and then its outcomes and
covariates. Each kernel draws, encodes and moves on, link by link. See engine/nn/chain.py."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ctfast.engine.nn.joint import JointHead
from ctfast.kernels.arguments import unspecialised
from ctfast.kernels.columns import (
    CENTRE,
    FINAL,
    HIGHEST,
    LATE,
    LEVELS,
    LOWEST,
    ROW,
    SCALE,
    USUAL_CHANGE,
    change_input,
    column_table,
    compressed,
    decoded,
    expanded,
    has,
    level_input,
    of_class,
    on_grid,
    or_zero,
)
from ctfast.kernels.dropout import absorb
from ctfast.kernels.links import (
    COMPONENTS,
    LAUNCH,
    NARROWEST,
    RESULTS,
    ROWS,
    Link,
    added_by,
    context_map,
    hidden_cells,
    link_at,
    link_table,
    log_total,
    logits,
    mixture,
    results,
    tile_rows,
)
from ctfast.kernels.special import clamp, sigmoid, softplus


class _Walk(NamedTuple):
    """What a tile of draws takes along the links."""

    weights: Any
    keys: Any
    inputs: Any  # the address of each draw's
    real: Any


@triton.jit
def _uniform(walk: _Walk, counter: tl.tensor) -> tl.tensor:
    word = absorb(walk.keys, tl.cast(counter, tl.int32))
    return ((word >> 9).to(tl.float32) + 0.5) / 8388608


@triton.jit
def _pick(
    hidden: tl.tensor, walk: _Walk, link: Link, classes: tl.tensor, uniform: tl.tensor
) -> Any:
    """A class, by the inverse of its distribution."""
    total = log_total(hidden, walk.weights, link, classes)[:, None]
    before = tl.full([ROWS], 0.0, tl.float32)
    picked = tl.full([ROWS], 0, tl.int32)
    for first in range(0, classes, RESULTS):
        chances = tl.exp(logits(hidden, walk.weights, link, first, classes) - total)
        below = before[:, None] + tl.cumsum(chances, 1)
        picked += tl.sum((below < uniform[:, None]).to(tl.int32), 1)
        before += tl.sum(chances, 1)
    return tl.minimum(picked, classes - 1)


@triton.jit
def _sample(hidden: tl.tensor, walk: _Walk, link: Link, i: tl.tensor, anchor: tl.tensor) -> Any:
    """A link's number or class, in float64, and whether it is present."""
    present = tl.full([ROWS], 1, tl.int1)
    if link.gated > 0:
        gate = tl.sum(results(hidden, walk.weights, link, 0, 1), 1)
        present = sigmoid(gate) > _uniform(walk, 4 * i)
    classes = tl.where(link.classes > 0, link.classes, COMPONENTS)
    picked = _pick(hidden, walk, link, classes, _uniform(walk, 4 * i + 1))
    drawn = picked.to(tl.float32)
    if link.classes == 0:
        means, spreads = mixture(hidden, walk.weights, link, anchor)
        chosen = picked[:, None] == tl.arange(0, RESULTS)[None, :]
        spread = softplus(tl.sum(tl.where(chosen, spreads, 0.0), 1)) + NARROWEST
        radius = tl.sqrt(-2 * tl.log(_uniform(walk, 4 * i + 2)))
        normal = radius * tl.cos(6.283185307179586 * _uniform(walk, 4 * i + 3))
        drawn = tl.sum(tl.where(chosen, means, 0.0), 1) + spread * normal
    return drawn.to(tl.float64), present


@triton.jit
def _give(x: tl.tensor, walk: _Walk, link: Link, k: tl.tensor) -> tl.tensor:
    """Writes a link's input k, and returns what it adds to the hidden layer."""
    tl.store(walk.inputs + link.first_input + k, x.to(tl.float32), walk.real)
    return added_by(x.to(tl.float32), walk.weights, link, k)


@unspecialised
def _treatments(
    Weights: tl.tensor,
    Links: tl.tensor,
    Columns: tl.tensor,
    Hidden: tl.tensor,
    Keys: tl.tensor,
    step: tl.tensor,
    Inputs: tl.tensor,
    After: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    columns: tl.tensor,
    treatments: tl.tensor,
    Planned: tl.tensor,
    Given: tl.tensor,
    given: tl.tensor,
) -> None:
    """`Given` holds the treatments' inputs at the step before."""
    row, real = tile_rows(rows)
    cells, inside = hidden_cells(row, real)
    hidden = tl.load(Hidden + cells, inside, 0.0)
    keys = absorb(tl.load(Keys + row, real, 0).to(tl.uint32), step)
    walk = _Walk(Weights, keys, Inputs + row * inputs, real)
    for i in range(treatments):
        link = link_at(Links, i)
        column = Columns + i * ROW
        centre = tl.load(column + CENTRE)
        scale = tl.load(column + SCALE)
        anchor = tl.load(Given + row * given + link.first_input, real, 0.0)
        drawn, present = _sample(hidden, walk, link, i, anchor)
        if link.classes > 0:
            drawn = of_class(column, drawn)
        else:
            dose = clamp(
                centre + scale * drawn, tl.load(column + LOWEST), tl.load(column + HIGHEST)
            )
            drawn = tl.where(present, dose, 0.0)
        planned = tl.load(Planned + row * treatments + i, real, 0.0)
        value = tl.where(planned == planned, planned, drawn)
        tl.store(After + row * columns + i, value, real)
        for k in range(link.width):
            x = tl.where(
                link.width > 1, (value == k).to(tl.float32), or_zero((value - centre) / scale)
            )
            hidden += _give(x, walk, link, k)
    tl.store(Hidden + cells, hidden, inside)


@unspecialised
def _results(
    Weights: tl.tensor,
    Links: tl.tensor,
    Columns: tl.tensor,
    Hidden: tl.tensor,
    Keys: tl.tensor,
    step: tl.tensor,
    Inputs: tl.tensor,
    After: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    columns: tl.tensor,
    treatments: tl.tensor,
    outcomes: tl.tensor,
    anchors: tl.tensor,
    Anchors: tl.tensor,
    Before: tl.tensor,
    Outcomes: tl.tensor,
) -> None:
    """`Anchors` holds the outcomes' encoded means, and then the covariates' anchors."""
    row, real = tile_rows(rows)
    cells, inside = hidden_cells(row, real)
    hidden = tl.load(Hidden + cells, inside, 0.0)
    keys = absorb(tl.load(Keys + row, real, 0).to(tl.uint32), step)
    walk = _Walk(Weights, keys, Inputs + row * inputs, real)
    ended = tl.full([ROWS], 0, tl.int1)
    for k in range(anchors):
        i = treatments + k
        link = link_at(Links, i)
        column = Columns + i * ROW
        anchor = tl.load(Anchors + row * anchors + k, real, 0.0)
        last = tl.load(Before + row * columns + i, real, 0.0)
        value, measured = _sample(hidden, walk, link, i, anchor)
        if k < outcomes:
            if link.classes == 0:
                value = on_grid(column, decoded(column, value, last))
            elif has(column, FINAL):
                value = tl.where(ended, 0.0, value)
                ended |= value != 0
            place = Outcomes + row * 2 * outcomes + k
            tl.store(place, decoded(column, anchor.to(tl.float64), last), real)
            tl.store(place + outcomes, value, real)
            carried = tl.where(measured, value, last)
            hidden += _give(level_input(column, carried), walk, link, 0)
            if has(column, USUAL_CHANGE):
                hidden += _give(change_input(column, carried, last), walk, link, 1)
            if has(column, LATE):
                hidden += _give(carried != carried, walk, link, link.width - 1)
        else:
            if link.classes > 0:
                value = of_class(column, value)
            else:
                value = on_grid(column, expanded(column, value))
            carried = tl.where(measured, value, last)
            if has(column, LEVELS):
                for level in range(link.classes):
                    hidden += _give(carried == level, walk, link, level)
            else:
                hidden += _give(compressed(column, carried), walk, link, 0)
        if link.gated > 0:
            flag = link.width - 1 - has(column, LATE).to(tl.int32)
            hidden += _give(measured == 0, walk, link, flag)
        tl.store(After + row * columns + i, carried, real)


class Drawing:
    """One step of many draws. Call `treatments`, and then `results`."""

    def __init__(self, head: JointHead, context: Tensor, before: Tensor, keys: Tensor, step: int):
        """`before` is [draws, columns], as Columns.names has them. All are contiguous."""
        chain = head.chain
        self._head = head
        self._before = before
        self.after = before.clone()
        self.inputs = context.new_empty(len(keys), sum(link.width for link in chain.links))
        self._shared = (
            *(
                head.weights,
                link_table(chain, keys.device),
                column_table(head.columns, keys.device),
            ),
            *(context_map(chain, head.weights)(context[None]), keys, step, self.inputs, self.after),
            *(*self.inputs.shape, before.shape[1], len(head.columns.treatments)),
        )

    def _launch(self, kernel: Any, *own: Any) -> None:
        grid = (triton.cdiv(len(self.after), ROWS.value),)
        kernel[grid](*self._shared, *own, **LAUNCH)

    def treatments(self, planned: Tensor, given: Tensor) -> Tensor:
        """Their inputs. Where `planned` is NaN they are drawn, anchored on the last inputs."""
        self._launch(_treatments, planned, given, given.stride(0))
        return self.inputs[:, : given.shape[1]]

    def results(self, anchors: Tensor) -> Tensor:
        """[draws, 2, outcomes]: their means and their drawn values."""
        count = len(self._head.columns.outcomes)
        outcomes = self.after.new_empty(len(anchors), 2, count)
        self._launch(_results, count, anchors.shape[1], anchors, self._before, outcomes)
        return outcomes
