"""One training step, with both parts, Adam and the moving averages; and a whole epoch of them."""

from functools import partial
from typing import Any
from unittest.mock import patch

import pytest
import torch

from bench.default_step import default_step
from bench.flops import share_of_peak, step_flops
from bench.peers import Peer
from bench.shapes import SHAPES, new_trainer, random_batch, train_step
from bench.tables import fit_icu_shape, random_table
from bench.timing import Job, Race, largest_difference
from ctfast.engine.backends.cpu import VARIANTS, Cpu
from ctfast.engine.backends.interface import Backend
from ctfast.engine.backends.reference import Reference
from ctfast.engine.nn.plan_head import unroll

TARGETS = {
    "tumour": {"reference": 20, "compiled": 12},
    "icu": {"reference": 20, "compiled": 12},
    "long": {"reference": 30},
}


def stepper(name: str, backend: Backend) -> Job:
    trainer, batch = new_trainer(SHAPES[name], backend), random_batch(SHAPES[name])
    return lambda: train_step(trainer, batch)


def loss_difference(name: str, *backends: Backend) -> float:
    """Over three steps with the same dropout masks."""
    steppers = (stepper(name, backend) for backend in backends)
    ours, theirs = (torch.stack([step() for _ in range(3)]) for step in steppers)
    return float((ours - theirs).abs().max())


@pytest.mark.parametrize("name", TARGETS)
def test_training_step(benchmark: Any, races: list[Race], compiler: str | None, name: str) -> None:
    race = Race(f"step, {name}", loss_difference(name, Cpu(), Reference()), tolerance=1e-4)
    peers = {"reference": stepper(name, Peer())}
    if compiler:
        peers["compiled"] = stepper(name, Peer(compiler))
    race.run(benchmark, stepper(name, Cpu()), peers, rounds=7, repeats=5)
    flops = step_flops(SHAPES[name].config, random_batch(SHAPES[name]).streams)
    race.notes.append(share_of_peak(flops, race.median))
    races.append(race)
    assert all(race.ratio(peer) >= TARGETS[name].get(peer, 1) for peer in race.peers)


def _with_compiled_head(job: Job, compiler: str) -> Job:
    """A Peer compiles only the trunk. This adds the plan head's rollout."""
    compiled = torch.compile(unroll, backend=compiler, dynamic=False)

    def run() -> Any:
        with (
            patch("ctfast.engine.backends.definitions.unroll", compiled),
            patch("ctfast.engine.backends.reference.unroll", compiled),
        ):
            return job()

    return run


@pytest.mark.parametrize(("rows", "covariates"), [(5, 3), (48, 25)])
def test_default_step(
    benchmark: Any, races: list[Race], compiler: str | None, rows: int, covariates: int
) -> None:
    """Iterated regression's step with the default sizes and batch, on units of that many rows."""
    table = random_table(4096, rows, covariates)
    prepare = partial(default_step, table, device="cpu", epochs=1, validation=0)
    ours, exact = map(prepare, (Cpu(), Reference()))
    losses = (torch.stack([x.take() for _ in range(3)]) for x in (ours, exact))
    race = Race(f"default step, {ours.shape}", largest_difference(*losses), tolerance=1e-4)
    peers: dict[str, Job] = {"reference": prepare(Peer()).take}
    if compiler:
        peers["compiled"] = _with_compiled_head(prepare(Peer(compiler)).take, compiler)
    race.run(benchmark, ours.take, peers, rounds=9, repeats=9)
    race.notes.append(share_of_peak(ours.flops, race.median))
    races.append(race)
    assert all(race.ratio(peer) >= 4 for peer in race.peers)


@pytest.mark.parametrize(
    ("newer", "older", "most"), [("avx512", "avx2", 2.2), ("avx2", "baseline", None)]
)
def test_instruction_sets(
    benchmark: Any, races: list[Race], newer: str, older: str, most: float | None
) -> None:
    if newer not in VARIANTS:
        pytest.skip(f"this processor has no {newer}")
    race = Race(
        f"step, icu, {newer}", loss_difference("icu", Cpu(newer), Cpu(older)), tolerance=1e-4
    )
    race.run(
        benchmark,
        stepper("icu", Cpu(newer)),
        {older: stepper("icu", Cpu(older))},
        rounds=15,
        repeats=1,
    )
    races.append(race)
    assert most is None or race.ratio(older) <= most


@pytest.mark.filterwarnings("ignore:.*is tied more closely")  # by chance, in this table of noise
def test_epoch_through_fit(benchmark: Any, races: list[Race]) -> None:
    """All of `fit` for one epoch, reading and validation included, against as many bare steps."""
    small = random_table(40, 12, 25)
    logs = [
        fit_icu_shape(small, epochs=2, backend=name).training_log for name in ("cpu", "reference")
    ]
    race = Race("fit, one icu epoch", largest_difference(*logs), tolerance=1e-4)
    table, step = (
        random_table(3556, 48, 25),
        stepper("icu", Cpu()),
    )  # 50 batches, and a tenth held out
    race.run(
        benchmark,
        lambda: fit_icu_shape(table, epochs=1),
        {"bare steps": lambda: [step() for _ in range(50)]},
        rounds=5,
        repeats=1,
    )
    races.append(race)
    assert race.ratio("bare steps") >= 1 / 1.25
