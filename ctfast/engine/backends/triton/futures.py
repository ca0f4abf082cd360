"""Rolls out whole futures on the Triton backend. Between the question's upload and the answer's
download nothing waits for the device, so a small question that comes again replays one graph."""

import threading
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from ctfast.base.hashing import absorb
from ctfast.engine.backends import definitions, interface
from ctfast.engine.backends.definitions import DecodeState, mean_levels, spared, survivors
from ctfast.engine.backends.graphs import Graphed
from ctfast.engine.backends.interface import Branches, Rollout, Runner, Simulation, Start, send
from ctfast.engine.backends.triton.attention import launching
from ctfast.engine.nn.plan_head import PlanHead
from ctfast.kernels import plan_head
from ctfast.kernels.arguments import constants
from ctfast.kernels.draws import Drawing
from ctfast.kernels.tiles import precision_for

_FEW_STEPS = 1 << 15  # of all futures together; more keep a card busy without a graph
_KEPT_GRAPHS = 64
_LOCK = threading.Lock()


@cache
def _graphs(device: torch.device) -> Graphed:
    return Graphed(device, _KEPT_GRAPHS)


def _replays(device: torch.device) -> bool:
    return device.type == "cuda"


def _key(held: list[Tensor], *facts: Hashable) -> tuple:
    """Names the graph of a function that depends, besides its inputs, only on the `facts` and on
    the `held` tensors, which the graph reads where they lie."""
    addresses = [(x.data_ptr(), x.shape, x.stride()) for x in held]
    return *facts, *addresses, precision_for(torch.float32)


def _rollout_key(runner: Runner, start: Start, steps: int, *facts: Hashable) -> tuple | None:
    """Names the graph of a rollout, if that is small and may be asked for again."""
    if not start.cache.lasting or steps > _FEW_STEPS:
        return None
    held = [runner.trunk, runner.outcome_head, start.cache.memory, start.cache.static]
    return _key(held, runner.config, *facts)


def _answer(function: Callable[..., Tensor], key: tuple | None, *inputs: Tensor) -> np.ndarray:
    """Brings function(*inputs) to the host. With a key, the call is replayed as a graph."""
    device = inputs[0].device
    with launching(inputs[0]):
        if key is None or not _replays(device):
            return function(*inputs).cpu().numpy()
        with _LOCK:
            return _graphs(device)(function, *inputs, key=key).cpu().numpy()


def drop_graphs() -> None:
    with _LOCK:
        _graphs.cache_clear()


@torch.inference_mode()
def unroll(head: PlanHead, phi: Tensor, values: np.ndarray, plans: np.ndarray) -> np.ndarray:
    inputs = (send(x.astype(np.float32, copy=False), phi.device) for x in (values, plans))
    small = len(plans) * plans.shape[1] <= _FEW_STEPS
    key = _key([head.weights, head.linear, head.forms], head.sizes) if small else None
    return _answer(partial(plan_head.unroll, head), key, phi, *inputs)


@torch.inference_mode()
def roll_out(runner: Runner, rollout: Rollout) -> np.ndarray:
    start = rollout.start
    futures, horizon, _ = rollout.plans.shape

    def run(phi: Tensor, row: Tensor, seen: Tensor, level: Tensor, plans: Tensor) -> Tensor:
        decoding = DecodeState(runner, Branches.at(start.cache, row, seen, horizon - 1), phi)
        return mean_levels(decoding, rollout.outcomes, level, plans)

    inputs = map(runner.tensor, (start.row, start.seen, rollout.level, rollout.plans))
    key = _rollout_key(runner, start, futures * horizon, rollout.outcomes)
    return _answer(run, key, start.phi, *inputs)


class _Futures:
    """Draws on the device, as definitions.Draws defines them. Those of a query lie side by side."""

    def __init__(self, simulation: Simulation, decoding: DecodeState, *origins: Tensor) -> None:
        """`origins` are the draws' values, their inputs end to end, and their keys."""
        self.simulation = simulation
        self.decoding = decoding
        self.values, self.inputs, self.keys = origins
        self.static = decoding.branches.cache.static[decoding.branches.unit]

    def _streams(self) -> tuple[Tensor, ...]:
        config = self.decoding.runner.config
        return self.inputs.split([config.treatments, config.outcomes, config.covariates], 1)

    def planned(self, plans: Tensor, rule: Tensor) -> Tensor:
        """Gives this step's treatments, with what the rules choose."""
        columns = self.simulation.head.columns
        values = dict(zip(columns.names, self.values.T, strict=True))
        if self.simulation.rules:
            step = self.decoding.branches.taken + 1
            values[columns.counter] = torch.full_like(self.values[:, 0], step)
        for index, text in enumerate(self.simulation.rules):
            plans = torch.where(rule == index, text.choose(values)[:, None], plans)
        return plans.contiguous()

    def draw(self, planned: Tensor) -> Tensor:
        """Moves the values and inputs on, and returns the outcomes as Drawing.results does."""
        head = self.simulation.head
        phi = self.decoding.phi
        latest = self._streams()
        context = head.last_step.context(phi, latest)
        drawing = Drawing(head, context, self.values, self.keys, self.decoding.branches.taken)
        treatments = drawing.treatments(planned, latest[0])
        means = self.decoding.runner.predict(phi, treatments)
        anchors = head.anchors(means, treatments, latest, self.static)
        outcomes = drawing.results(torch.hstack(anchors))
        self.values = drawing.after
        self.inputs = drawing.inputs
        return outcomes

    def decode_step(self, outcomes: Tensor) -> None:
        """Moves on through the step that was drawn, as Draws.through does."""
        columns = self.simulation.head.columns
        step = self.decoding.branches.taken
        self.decoding = self.decoding.advanced(*(x for x in self._streams() if x.shape[1]))
        final = tuple(k for k, y in enumerate(columns.outcomes) if y.final)
        if not final:
            return
        count = self.simulation.keys.shape[1]
        hazard, ended = outcomes[:, :, constants(final, outcomes.device, torch.int64)].sum(2).T
        replaced = (ended != 0) & ~spared(hazard, absorb(self.keys, step), step, count)
        sources = survivors(replaced.view(-1, count))
        own = self.decoding.branches.own[:, : step + 1]
        own.copy_(own[sources])
        self.decoding = replace(self.decoding, phi=self.decoding.phi[sources])
        self.values = self.values[sources]
        self.inputs = self.inputs[sources]
        for k in final:
            first = sum(y.width for y in columns.outcomes[:k])
            self.values[:, len(columns.treatments) + k].zero_()
            none = columns.outcomes[k].inputs(np.zeros(1), np.zeros(1))[0, 0]
            self._streams()[1][:, first].fill_(float(none))


@torch.inference_mode()
def simulate(runner: Runner, simulation: Simulation) -> interface.Simulated:
    start = simulation.start
    columns = simulation.head.columns
    queries, count = simulation.keys.shape
    horizon = simulation.plans.shape[1]

    def run(keys: Tensor, *by_query: Tensor) -> Tensor:
        query = torch.arange(len(keys), device=keys.device) // count
        phi, row, seen, values, inputs = (x[query] for x in by_query[:5])
        plans, rule = by_query[5:]
        decoding = DecodeState(runner, Branches.at(start.cache, row, seen, horizon - 1), phi)
        futures = _Futures(simulation, decoding, values.contiguous(), inputs, keys)
        steps = []
        for ahead in range(horizon):
            outcomes = futures.draw(futures.planned(plans[query, ahead], rule[query, ahead]))
            traced = futures.values if simulation.traced else futures.values[:, :0]
            steps.append(torch.hstack([outcomes.flatten(1), traced]))
            if ahead + 1 < horizon:
                futures.decode_step(outcomes)
        return torch.stack(steps, 1).unflatten(0, (queries, count))

    named = dict(zip(columns.names, torch.from_numpy(simulation.values).T, strict=True))
    latest = torch.hstack(definitions.latest_inputs(columns, named)).numpy()
    arrays = start.row, start.seen, simulation.values, latest, simulation.plans, simulation.rule
    keys = runner.tensor(simulation.keys.ravel().astype(np.int64))
    facts = simulation.head, repr(simulation.rules), simulation.traced
    key = _rollout_key(runner, start, len(keys) * horizon, *facts)
    found = _answer(run, key, keys, start.phi, *map(runner.tensor, arrays))
    means, drawn, trace = np.split(found, np.array([1, 2]) * len(columns.outcomes), -1)
    return interface.Simulated(means, drawn, trace if simulation.traced else None)
