"""Makes the first-use trials of a method: a few training steps, and a rollout."""

import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ctfast.engine.backends import find_backend
from ctfast.engine.backends.first_use import CPU, Attempt, Results, Rough, Trial
from ctfast.engine.backends.interface import Branches, Optimiser, Runner
from ctfast.engine.methods.protocol import Ability, Method, Sampling, Trained
from ctfast.engine.methods.step import Trainer
from ctfast.engine.nn.batches import Batch
from ctfast.engine.nn.columns import Columns, Feature
from ctfast.engine.nn.config import layout_of
from ctfast.engine.nn.regimes import Regimes
from ctfast.engine.trajectories import Trajectories

_UNITS, _STEPS, _HORIZON, _DRAWS = 2, 6, 3, 4
_MEAN_STEPS = 16  # keeps gradients within float16's range, without a loss scale


def _filled(weights: Tensor, attempt: Attempt) -> Tensor:
    """Gives small random values to weights that are 0, behind which a fault could hide."""
    generator = torch.Generator().manual_seed(attempt.seed)
    noise = torch.randn(len(weights), generator=generator, dtype=weights.dtype, device=CPU)
    return torch.where(weights.cpu() == 0, 0.1 * noise, weights.cpu()).to(attempt.device)


def _update(attempt: Attempt) -> list[Tensor]:
    """Tries Adam by itself. After a real step it would magnify the rounding in a gradient of 0."""
    weights, grad = _filled(torch.zeros(2000, device=CPU), attempt).view(2, -1).clone()
    optimiser = Optimiser.of(weights)
    schedule = torch.tensor([2, 0.1, 0.5], dtype=torch.float64, device=attempt.device)
    attempt.backend.adam_ema(optimiser, grad, schedule)
    return list(vars(optimiser).values())


def step_trial(
    method: Method,
    trainer: Trainer,
    prepare: Callable[[Attempt], tuple[Trainer, Batch]],
    alpha: float,
    steps: tuple[int, float],
) -> Trial:
    """`prepare` gives a trainer like that one, and a few of its sequences. `steps` holds their
    `trial_steps`, and how many steps all of training scores."""

    def begin(attempt: Attempt) -> tuple[Trainer, Batch, Callable[[], Tensor]]:
        own, batch = prepare(attempt)
        own.restart(tuple(_filled(x, attempt) for x in own.averages()))
        # At a rate of 0 the weights stay, and Adam's first moment sums up the gradients.
        return (
            own,
            batch,
            lambda: own.step(batch, learning_rate=0, alpha=alpha, mean_steps=_MEAN_STEPS),
        )

    def compute(attempt: Attempt) -> Results:
        own, batch, step = begin(attempt)
        losses = [step() for _ in range(attempt.calls)]
        held_out = own.learner.validation_loss(own, batch) / _MEAN_STEPS
        backbone = layout_of(method.config).backbone.views(own.backbone.mean)
        return {
            "the losses": [torch.hstack([losses[-1], held_out])],
            "the network's gradients": Rough(backbone.values()),
            "the heads' gradients": Rough(method.heads.views(own.heads.mean).values()),
            "Adam's update": _update(attempt),
        }

    def cpu_seconds() -> float:
        _, batch, step = begin(Attempt(find_backend("cpu", CPU), CPU, 0, 1))
        step()
        start = time.perf_counter()
        step()
        return (time.perf_counter() - start) * steps[1] / max(int(batch.scored.sum()), 1)

    key = "step", method.name, method.config, bool(trainer.dropout), bool(alpha), steps[0]
    return Trial(key, compute, getattr(trainer.backend, "precision", torch.float32), cpu_seconds)


def _random_units(columns: Columns, rng: np.random.Generator) -> Trajectories:
    """Makes up a few short units, with values that are usual for each column."""
    rows = _UNITS * _STEPS

    def drawn(centre: float, scale: float, levels: int, count: int = rows) -> np.ndarray:
        if levels:
            return rng.integers(levels, size=count).astype(float)
        return centre + scale * rng.random(count)

    def feature(x: Feature, count: int) -> np.ndarray:
        return drawn(x.centre, x.scale, len(x.levels or ()), count)

    before = np.stack([drawn(x.centre, x.scale, len(x.levels)) for x in columns.treatments], 1)
    measured = {x.name: feature(x, rows) for x in columns.covariates}
    for y in columns.outcomes:
        levels = 1 if y.final else 2 * y.encoding.logits
        measured[y.name] = drawn(y.encoding.mean, y.encoding.deviation / 10, levels)
    static = {x.name: feature(x, _UNITS) for x in columns.static}
    nowhere = np.zeros(rows, bool)
    lengths = np.full(_UNITS, _STEPS)
    return Trajectories(columns, lengths, before, measured, static, nowhere, nowhere)


def rollout_trial(method: Method, network: Trained) -> Trial:
    """Reads histories, answers a plan from them, and takes one more step, as a state does."""
    config = method.config

    def compute(attempt: Attempt) -> Results:
        backbone, heads = (_filled(x, attempt) for x in (network.backbone, network.heads))
        runner = Runner(config, attempt.backend, *layout_of(config).split(backbone))
        predictor = method.predictor(runner, replace(network, heads=heads), 0)
        units = _random_units(method.columns, np.random.default_rng(attempt.seed))
        draws = Ability.DRAWS in method.abilities
        origins = np.arange(_UNITS), np.full(_UNITS, _STEPS - 1)
        chunk = next(units.chunks([runner], *origins, 1, draws))
        start = chunk.starts[runner]
        chunk.starts[runner] = replace(start, cache=replace(start.cache, lasting=True))
        plans = units.before.reshape(_UNITS, _STEPS, -1)[:, :_HORIZON].copy()
        if draws:
            plans[:, -1] = np.nan  # the natural course, whose treatments are drawn
        for _ in range(attempt.calls):
            answers = predictor.follow(chunk, Regimes(plans), Sampling(_DRAWS if draws else 1))

        branches = Branches.at(start.cache, runner.tensor(start.row), runner.tensor(start.seen), 1)
        inputs = tuple(runner.tensor(x[:_UNITS]) for x in units.encoded.streams)
        branches = branches.with_covariates(bool(config.covariates))
        phi = runner.backend.decode_step(config, runner.trunk, branches, inputs)
        found = {"the histories": [start.phi], "a decoding step": [phi]}
        encodings = [y.encoding for y in method.columns.outcomes]
        centres, scales = np.array([(x.mean, x.deviation) for x in encodings]).T
        for name, levels in ("the answers", answers.mean), ("the draws", answers.drawn):
            if levels is not None:
                found[name] = [torch.from_numpy((levels - centres) / scales)]
        return found

    return Trial(("rollout", method.name, config), compute)
