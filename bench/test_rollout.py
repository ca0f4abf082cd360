"""Rollouts, result frame included, against recomputing the history for each step of each plan."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import pytest
import torch
from torch import Tensor

import ctfast
from bench.peers import Peer
from bench.tables import fit_icu_shape, random_plans, random_table
from bench.timing import Race, largest_difference
from ctfast.data.table.schema import Histories
from ctfast.engine.nn.batches import Streams
from ctfast.engine.nn.encodings import decode
from ctfast.engine.nn.heads import open_backbone


@pytest.fixture(scope="module")
def model() -> ctfast.Model:
    return fit_icu_shape(random_table(200, 48, 25), epochs=2)


def recomputing(
    model: ctfast.Model, history: pd.DataFrame, courses: Tensor, peer: Peer
) -> Callable[[int], Tensor]:
    """For one unit, from an origin. Plans are one batch, and the table is encoded beforehand."""
    schema, engine = model._schema, model._ensemble.runners[0]
    series, (count, horizon, _) = Histories.of(schema, schema.read(history)).encoded, courses.shape
    encoded, static = (
        [torch.from_numpy(x) for x in series.streams],
        torch.from_numpy(series.static).expand(count, -1),
    )

    head = open_backbone(engine.config, model._fitted.networks[0].backbone)[1]

    @torch.no_grad()
    def roll_out(origin: int) -> Tensor:
        values = [
            torch.nn.functional.pad(x[: origin + 1], (0, 0, 0, horizon)).repeat(count, 1, 1)
            for x in encoded
        ]
        level, levels = torch.from_numpy(series.levels[origin]).expand(count, -1), []
        splits = torch.full((count,), origin + 1)
        for step, now in enumerate(range(origin, origin + horizon)):
            streams = Streams(
                tuple(x[:, : now + 1].contiguous() for x in values), static, splits + step, splits
            )
            phi = peer.represent(engine.config, engine.trunk, streams, None)[:, -1]
            level, values[1][:, now + 1] = decode(
                schema.outcomes, head(phi, courses[:, step]), level
            )
            values[0][:, now + 1] = courses[:, step]
            levels.append(level)
        return torch.cat(levels, 1)

    return roll_out


def test_serving(
    benchmark: Any, races: list[Race], compiler: str | None, model: ctfast.Model
) -> None:
    history, (plans, courses) = random_table(1, 48, 25, seed=1), random_plans(16, 5)
    state, eager = model.start(history), recomputing(model, history, courses, Peer())
    race = Race(
        "serve",
        largest_difference(state.predict(plans, 5)["y"], eager(47)),
        tolerance=1e-4,
    )
    peers = {"reference": lambda: eager(47)}
    if compiler:
        compiled = recomputing(model, history, courses, Peer(compiler, dynamic=True))
        peers["compiled"] = lambda: compiled(47)
    race.run(benchmark, lambda: state.predict(plans, 5), peers, rounds=10, repeats=200)
    race.notes.append(f"99th percentile {np.quantile(race.ours, 0.99) * 1e3:.2f} ms")
    races.append(race)
    assert race.ratio("reference") >= 200


def test_bulk_rollout(benchmark: Any, races: list[Race], model: ctfast.Model) -> None:
    """The reference is timed on the last of the 1,000 patients, who are all of one length."""
    table, (plans, courses) = random_table(1000, 48, 25, seed=1), random_plans(10, 6)
    eager = recomputing(model, table[-48:], courses, Peer())

    def sample() -> Tensor:
        return torch.stack([eager(origin) for origin in range(48)], 1)

    ours = model.predict(table, plans, 6, origins="all")["y"].iloc[-10 * 48 * 6 :]
    race = Race("bulk rollout", largest_difference(ours, sample()), tolerance=1e-4)
    race.run(
        benchmark,
        lambda: model.predict(table, plans, 6, origins="all"),
        {"reference": sample},
        rounds=3,
        repeats=1,
        warm=False,
    )
    race.peers["reference"] = [1000 * seconds for seconds in race.peers["reference"]]
    races.append(race)
    assert race.ratio("reference") >= 300
