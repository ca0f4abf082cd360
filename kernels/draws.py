"""Two kernels draw one step of sampled futures: its treatments, then its outcomes and covariates.

Each draws a link, encodes its value and moves on to the next. Draws.draw_step in
ctfast/engine/backends/definitions.py defines the step, and ctfast/engine/nn/joint.py the links.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ctfast.engine.nn.joint import JointHead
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
from ctfast.kernels.launching import unspecialised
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
    """This holds what a tile of draws carries from link to link."""

    weights: Any
    keys: Any
    inputs: Any  # the address of each draw's
    real: Any


@triton.jit
def _uniform(walk: _Walk, counter: tl.tensor) -> tl.tensor:
    """Gives each draw a uniform number in (0, 1), from the hash of its key and `counter`."""
    word = absorb(walk.keys, tl.cast(counter, tl.int32))
    return ((word >> 9).to(tl.float32) + 0.5) / 8388608


@triton.jit
def _pick(
    hidden: tl.tensor, walk: _Walk, link: Link, classes: tl.tensor, uniform: tl.tensor
) -> Any:
    """Draws a class from the softmax of the link's logits, by its inverse distribution function."""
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
    """Draws link i's number or class, in float64, and whether it is present. A number comes from
    the link's mixture of normals, by the Box-Muller transform."""
    present = tl.full([ROWS], 1, tl.int1)
    if link.gated > 0:
        gate = tl.sum(results(hidden, walk.weights, link, 0, 1), 1)
        present = sigmoid(gate) > _uniform(walk, 4 * i)
    classes = tl.where(link.classes > 0, link.classes, COMPONENTS)
    picked = _pick(hidden, walk, link, classes, _uniform(walk, 4 * i + 1))
    drawn = picked.to(tl.float32)
    if link.classes == 0:
        means, deviations = mixture(hidden, walk.weights, link, anchor)
        chosen = picked[:, None] == tl.arange(0, RESULTS)[None, :]
        deviation = softplus(tl.sum(tl.where(chosen, deviations, 0.0), 1)) + NARROWEST
        radius = tl.sqrt(-2 * tl.log(_uniform(walk, 4 * i + 2)))
        normal = radius * tl.cos(6.283185307179586 * _uniform(walk, 4 * i + 3))
        drawn = tl.sum(tl.where(chosen, means, 0.0), 1) + deviation * normal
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
    """Chooses a step's treatments. For treatment i in turn, with hidden layer h:

        x, present = a sample from link i, whose results are W_out[i] relu(h) + b[i]
        drawn = the value of class x, or the dose present * clamp(centre + scale * x)
        After[i] = Planned[i], or drawn where that is NaN
        Inputs[i] = After[i], one-hot or standardised
        h += W_in[i] Inputs[i]

    `Planned` is [rows, treatments], `After` is [rows, columns] and `Inputs` is [rows, inputs]. The
    anchors come from `Given`, the treatments' inputs at the step before, whose rows lie `given`
    apart. `Hidden`, [rows, HIDDEN], is updated in place. One program handles ROWS draws.
    """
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
    """Draws a step's outcomes and then its covariates. For link i in turn, with hidden layer h:

        x, measured = a sample from link i, whose results are W_out[i] relu(h) + b[i]
        value = the value of class x, or the number x decoded and rounded to its grid
        After[i] = value where it is measured, and else Before[i]
        Inputs[i] = the encoding of After[i], with its flags
        h += W_in[i] Inputs[i]

    Once a final outcome is 1, the later final ones are 0. `Anchors`, [rows, anchors], holds the
    outcomes' encoded means and then the covariates' anchors. `Before` and `After` are
    [rows, columns]. `Outcomes`, [rows, 2, outcomes], takes the decoded means and the drawn values.
    One program handles ROWS draws, and goes on from the `Hidden` that `_treatments` left.
    """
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
            address = Outcomes + row * 2 * outcomes + k
            tl.store(address, decoded(column, anchor.to(tl.float64), last), real)
            tl.store(address + outcomes, value, real)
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
    """This draws one step of many futures. Call `treatments`, and then `results`."""

    def __init__(self, head: JointHead, context: Tensor, before: Tensor, keys: Tensor, step: int):
        """Starts from `before`, [draws, columns] as in Columns.names. All must be contiguous."""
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
        """Gives the treatments' inputs. Where `planned` is NaN a treatment is drawn, anchored on
        the last step's inputs, which are `given`."""
        self._launch(_treatments, planned, given, given.stride(0))
        return self.inputs[:, : given.shape[1]]

    def results(self, anchors: Tensor) -> Tensor:
        """Draws the outcomes and covariates, and gives the outcomes' means and drawn values,
        [draws, 2, outcomes]."""
        count = len(self._head.columns.outcomes)
        outcomes = self.after.new_empty(len(anchors), 2, count)
        self._launch(_results, count, anchors.shape[1], anchors, self._before, outcomes)
        return outcomes
