"""Sampled rollouts: against recomputing each future's whole history at each step, and in bulk."""

import time
from typing import Any

import numpy as np
import pytest
import torch
from torch import Tensor

from bench.footprint import footprint
from bench.peers import Peer
from bench.tables import fit_icu_shape, fit_table, random_plans, random_table
from bench.timing import Race, largest_difference
from ctfast.data.plans.question import read_question
from ctfast.engine.backends.interface import Branches, Cache
from ctfast.engine.nn.batches import Streams
from ctfast.engine.nn.config import Config


class Recomputing(Peer):
    """The reference without a cache, for futures of one history that are not forked."""

    def prefill(self, config: Config, trunk: Tensor, streams: Streams) -> tuple[Tensor, Cache]:
        self.history = streams
        return super().prefill(config, trunk, streams)

    def decode_step(self, config: Config, trunk: Tensor, branches: Branches, inputs: Any) -> Tensor:
        if not branches.taken:
            self.values = [x[branches.unit] for x in self.history.values]
        self.values = [
            torch.cat([x, new[:, None]], 1) for x, new in zip(self.values, inputs, strict=True)
        ]
        lengths = branches.seen + branches.taken + 1
        streams = Streams(
            tuple(self.values), branches.cache.static[branches.unit], lengths, lengths
        )
        return self.represent(config, trunk, streams, None)[:, -1]


def test_sampled_rollout(benchmark: Any, races: list[Race]) -> None:
    """At the serving shape, with 100 draws. Both sides read the history and draw alike."""
    model = fit_icu_shape(random_table(200, 48, 25), epochs=2, method="g-computation", alpha=0)
    history, (plans, _), fitted = (
        random_table(1, 48, 25, seed=1),
        random_plans(16, 5),
        model._fitted,
    )
    question = read_question(fitted.schema, fitted.schema.read(history), plans, 5, None)
    peer = fitted.on(Recomputing(), torch.device("cpu"))

    def recomputed() -> np.ndarray:
        return question.answers(peer.asked(draws=100, seed=0))

    def ours() -> Any:
        return model.predict(history, plans, 5, draws=100)["y"]

    race = Race("sampled rollout", largest_difference(ours(), recomputed()), tolerance=1e-4)
    race.run(benchmark, ours, {"reference": recomputed}, rounds=3, repeats=20, warm=False)
    races.append(race)
    assert race.ratio("reference") >= 100


def many_futures() -> float:
    model = fit_table(random_table(500, 18, 3), epochs=2, method="g-computation")
    table, start = random_table(50_000, 1, 3), time.perf_counter()
    result = model.predict(table, {"usual": "natural"}, 17, draws=100, interval=0.9)
    assert len(result.dropna()) == 50_000 * 17
    return time.perf_counter() - start


@pytest.mark.thorough
def test_memory_of_many_futures(races: list[object]) -> None:
    used = footprint(many_futures)
    races.append(
        f"50,000 units, 17 steps, 100 draws: {used.seconds:.0f} s, {used.gigabytes:.2f} GB"
    )
    assert used.gigabytes < 4
