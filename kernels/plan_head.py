"""The plan head's two recurrences, of states and of results, each take one kernel each way.

What does not depend on the step before is a matrix product over all steps, outside the kernels. So
the number of launches is the same at any horizon. All is float32. The definition is in
ctfast/engine/nn/plan_head.py, where the hidden layer's weights are stored as plan.bend.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from ctfast.engine.nn.plan_head import RESULT_BOUND, STATE_BOUND, Cell, PlanHead
from ctfast.kernels.launching import specialised, unspecialised
from ctfast.kernels.special import clamp

_FUTURES = 16  # in a tile of states
_CELLS = 256  # in a tile of results
_STATE_BOUND = tl.constexpr(STATE_BOUND)
_RESULT_BOUND = tl.constexpr(RESULT_BOUND)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    """Gives a @ b + total with all of float32's bits, since a recurrence compounds its errors."""
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def _tile(futures: tl.tensor, WIDTH: tl.constexpr, FUTURES: tl.constexpr) -> Any:
    """Gives this program's offsets within one step, which of them exist, and the size of a step."""
    future = tl.program_id(0).to(tl.int64) * FUTURES + tl.arange(0, FUTURES)
    cell = future[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    return cell, (future < futures)[:, None], tl.cast(futures, tl.int64) * WIDTH


@triton.jit
def _maps(Maps: tl.tensor, WIDTH: tl.constexpr, TRANSPOSED: tl.constexpr) -> Any:
    """Loads the three square maps: from the state to the hidden layer, from the state to the next
    state, and from the hidden layer to the next state."""
    f = tl.arange(0, WIDTH)
    cell = f[:, None] + f[None, :] * WIDTH if TRANSPOSED else f[:, None] * WIDTH + f[None, :]
    size = WIDTH * WIDTH
    return tl.load(Maps + cell), tl.load(Maps + size + cell), tl.load(Maps + 2 * size + cell)


@specialised(but=["futures", "steps"])
def _states(
    Maps: tl.tensor,
    Hidden: tl.tensor,
    States: tl.tensor,
    futures: tl.tensor,
    steps: tl.tensor,
    WIDTH: tl.constexpr,
    FUTURES: tl.constexpr,
) -> None:
    """Runs the recurrence of states in place, where A, B and C are the three `Maps`.

        hidden[t] = elu(A state[t] + a[t])
        state[t + 1] = clamp(B state[t] + C hidden[t] + b[t], -STATE_BOUND, STATE_BOUND)

    `Hidden`, [steps, futures, WIDTH], comes holding a. `States`, [steps + 1, futures, WIDTH], comes
    holding the first state and then b. One program takes FUTURES futures through all steps.
    """
    cell, inside, stride = _tile(futures, WIDTH, FUTURES)
    to_hidden, to_next, from_hidden = _maps(Maps, WIDTH, True)
    state = tl.load(States + cell, inside, 0.0)
    for _ in range(steps):
        hidden = _dot(state, to_hidden, tl.load(Hidden + cell, inside, 0.0))
        hidden = tl.where(hidden > 0, hidden, tl.exp(tl.minimum(hidden, 0.0)) - 1)
        tl.store(Hidden + cell, hidden, inside)
        cell += stride
        straight = _dot(state, to_next, tl.load(States + cell, inside, 0.0))
        state = clamp(_dot(hidden, from_hidden, straight), -_STATE_BOUND, _STATE_BOUND)
        tl.store(States + cell, state, inside)


@specialised(but=["futures", "steps"])
def _states_backward(
    Maps: tl.tensor,
    Hidden: tl.tensor,
    States: tl.tensor,
    HiddenGrads: tl.tensor,
    StateGrads: tl.tensor,
    futures: tl.tensor,
    steps: tl.tensor,
    WIDTH: tl.constexpr,
    FUTURES: tl.constexpr,
) -> None:
    """Computes the gradients of `_states`, from the last step to the first.

        db[t] = dstate[t + 1] where that state was not clamped, else 0
        da[t] = (C^T db[t]) * elu'(hidden[t])
        dstate[t] = g[t] + B^T db[t] + A^T da[t]

    Here elu' is in terms of the ELU's result. `StateGrads` comes holding g, the gradient that each
    state has from outside the recurrence, and ends holding dstate[0] and then db. `HiddenGrads`
    takes da. Shapes are as in `_states`, and one program takes FUTURES futures through all steps.
    """
    cell, inside, stride = _tile(futures, WIDTH, FUTURES)
    to_hidden, to_next, from_hidden = _maps(Maps, WIDTH, False)
    cell += steps * stride
    grad = tl.load(StateGrads + cell, inside, 0.0)
    for _ in range(steps):
        grad = tl.where(tl.abs(tl.load(States + cell, inside, 0.0)) < _STATE_BOUND, grad, 0.0)
        tl.store(StateGrads + cell, grad, inside)
        cell -= stride
        hidden = tl.load(Hidden + cell, inside, 0.0)
        hidden_grad = _dot(grad, from_hidden) * tl.where(hidden > 0, 1.0, hidden + 1)
        tl.store(HiddenGrads + cell, hidden_grad, inside)
        straight = _dot(grad, to_next, tl.load(StateGrads + cell, inside, 0.0))
        grad = _dot(hidden_grad, to_hidden, straight)
    tl.store(StateGrads + cell, grad, inside)


def _over_states(kernel: Any, maps: Tensor, hidden: Tensor, *rest: Tensor) -> None:
    steps, futures, width = hidden.shape
    grid = (triton.cdiv(futures, _FUTURES),)
    options = {"num_stages": 1}  # a step reads what it then overwrites
    kernel[grid](maps, hidden, *rest, futures, steps, width, _FUTURES, **options)


class _States(torch.autograd.Function):
    """This ties `_states` to autograd. From the first state and what each step adds to the hidden
    layer and to the next state, it gives all the states, [steps + 1, futures, width]."""

    @staticmethod
    def forward(
        ctx: Any, maps: Tensor, first: Tensor, added_to_hidden: Tensor, added_to_states: Tensor
    ) -> Any:
        hidden = added_to_hidden.clone(memory_format=torch.contiguous_format)
        states = torch.cat([first[None], added_to_states])
        _over_states(_states, maps, hidden, states)
        ctx.save_for_backward(maps, hidden, states)
        return states

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        maps, hidden, states = ctx.saved_tensors
        hidden_grads = torch.empty_like(hidden)
        grads = grad.clone(memory_format=torch.contiguous_format)
        _over_states(_states_backward, maps, hidden, states, hidden_grads, grads)
        pairs = (hidden_grads, states[:-1]), (grads[1:], states[:-1]), (grads[1:], hidden)
        map_grads = torch.stack([dy.flatten(0, 1).T @ x.flatten(0, 1) for dy, x in pairs])
        return map_grads, grads[0], hidden_grads, grads[1:]


@triton.jit
def _outcomes(Forms: tl.tensor, cells: tl.tensor, outcomes: tl.tensor, CELLS: tl.constexpr) -> Any:
    """Gives this program's offsets within a step, which exist, and their `keep` and `growth`."""
    cell = tl.program_id(0).to(tl.int64) * CELLS + tl.arange(0, CELLS)
    form = Forms + cell % outcomes * 2
    return cell, cell < cells, tl.load(form), tl.load(form + 1)


@unspecialised
def _results(
    Forms: tl.tensor,
    Readings: tl.tensor,
    Results: tl.tensor,
    cells: tl.tensor,
    outcomes: tl.tensor,
    steps: tl.tensor,
    CELLS: tl.constexpr,
) -> None:
    """Runs the recurrence of results, from result[-1] = 0.

        result[t] = keep * result[t - 1] + (1 + growth * result[t - 1]) * reading[t]

    Each result is clamped to RESULT_BOUND. `Readings` and `Results` are [steps, futures, outcomes],
    and `Forms` is [outcomes, keep or growth]. A cell is one outcome of one future, and one program
    takes CELLS cells through all steps.
    """
    cell, inside, keep, growth = _outcomes(Forms, cells, outcomes, CELLS)
    result = tl.full([CELLS], 0.0, tl.float32)
    for _ in range(steps):
        reading = tl.load(Readings + cell, inside, 0.0)
        result = clamp(
            keep * result + (1 + growth * result) * reading, -_RESULT_BOUND, _RESULT_BOUND
        )
        tl.store(Results + cell, result, inside)
        cell += cells


@unspecialised
def _results_backward(
    Forms: tl.tensor,
    Readings: tl.tensor,
    Results: tl.tensor,
    Grads: tl.tensor,
    cells: tl.tensor,
    outcomes: tl.tensor,
    steps: tl.tensor,
    CELLS: tl.constexpr,
) -> None:
    """Computes the gradient of `_results` in its readings, from the last step to the first.

        g[t] = dresult[t] + g[t + 1] * (keep + growth * reading[t + 1]), or 0 if t was clamped
        dreading[t] = g[t] * (1 + growth * result[t - 1])

    `Grads`, [steps, futures, outcomes], comes holding dresult and ends holding dreading. One
    program takes CELLS cells through all steps.
    """
    cell, inside, keep, growth = _outcomes(Forms, cells, outcomes, CELLS)
    cell += (tl.cast(steps, tl.int64) - 1) * cells
    carried = tl.full([CELLS], 0.0, tl.float32)
    for _ in range(steps):
        free = tl.abs(tl.load(Results + cell, inside, 0.0)) < _RESULT_BOUND
        grad = tl.where(free, tl.load(Grads + cell, inside, 0.0) + carried, 0.0)
        carried = grad * (keep + growth * tl.load(Readings + cell, inside, 0.0))
        before = tl.load(Results + cell - cells, inside & (cell >= cells), 0.0)
        tl.store(Grads + cell, grad * (1 + growth * before), inside)
        cell -= cells


def _over_results(kernel: Any, forms: Tensor, readings: Tensor, *rest: Tensor) -> None:
    steps, futures, outcomes = readings.shape
    cells = futures * outcomes
    grid = (triton.cdiv(cells, _CELLS),)
    kernel[grid](forms, readings, *rest, cells, outcomes, steps, _CELLS)


class _Results(torch.autograd.Function):
    """This ties `_results` to autograd. From [outcomes, keep or growth] and the readings,
    [steps, futures, outcomes], it gives results of the same shape."""

    @staticmethod
    def forward(ctx: Any, forms: Tensor, readings: Tensor) -> Tensor:
        readings = readings.contiguous()
        results = torch.empty_like(readings)
        _over_results(_results, forms, readings, results)
        ctx.save_for_backward(forms, readings, results)
        return results

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        grads = grad.clone(memory_format=torch.contiguous_format)
        _over_results(_results_backward, *ctx.saved_tensors, grads)
        return None, grads


def _linear_model(cell: Cell, first: Tensor, by_step: Tensor) -> tuple[Tensor, Tensor]:
    """Gives the linear model's state before each step, and its readings. The model runs as a cell
    whose maps to and from the hidden layer are 0, padded with 0 to the cell's width."""
    sizes = cell.sizes
    spare = sizes.width - sizes.linear
    weight = cell.maps["linear.step.weight"][sizes.outcomes :]
    to_next, treats_next = weight.tensor_split([sizes.linear], 1)
    maps = F.pad(to_next[None], (0, spare, 0, spare, 1, 1))
    added = F.linear(by_step, treats_next, cell.maps["linear.step.bias"][sizes.outcomes :])
    added = F.pad(added, (0, spare))
    states = _States.apply(maps, F.pad(first, (0, spare)), added, added)[:-1, :, : sizes.linear]
    return states, cell.apply("linear.step", states, by_step)[..., : sizes.outcomes]


def unroll(head: PlanHead, phi: Tensor, values: Tensor, plans: Tensor) -> Tensor:
    """Gives the results, [futures, steps, outcomes], of plans of [futures, steps, treatments], as
    `unroll` in ctfast/engine/nn/plan_head.py does. It is differentiable."""
    cell = Cell.of(head)
    maps = cell.maps
    width = head.sizes.width
    first = cell.start(phi, values)
    by_step = plans.transpose(0, 1).contiguous()
    linear, linear_readings = _linear_model(cell, first.linear, by_step)

    cuts = [head.sizes.linear, head.sizes.linear + width]
    of_linear, to_hidden, treats_hidden = maps["plan.bend.weight"].tensor_split(cuts, 1)
    to_next, treats_next, from_hidden = maps["plan.step.weight"].tensor_split([width, -width], 1)
    states = _States.apply(
        torch.stack([to_hidden, to_next, from_hidden]),
        first.state,
        F.linear(by_step, treats_hidden, maps["plan.bend.bias"]) + F.linear(linear, of_linear),
        F.linear(by_step, treats_next, maps["plan.step.bias"]),
    )
    # Additions follow the recurrence of results, with their persistence for keep, and no growth.
    additions = _Results.apply(
        F.pad(head.forms[:, 4:], (0, 1)), cell.apply("plan.read", states[1:])
    )
    before = F.pad(additions[:-1], (0, 0, 0, 0, 1, 0))
    readings = linear_readings + (additions - head.forms[:, 0] * before)
    return _Results.apply(head.forms[:, :2].contiguous(), readings).transpose(0, 1)
