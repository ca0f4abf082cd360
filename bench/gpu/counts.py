"""Counts compiles, launches and host waits. No GPU is needed: python -m bench.gpu.counts"""

import argparse
import json
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import pandas as pd
import torch

import ctfast
from bench.gpu.stand_in import DEVICE, Tally, standing_in
from bench.tables import fit_icu_shape, fit_table, random_plans, random_table
from ctfast.engine.backends import first_use
from ctfast.engine.methods import METHODS, Ability
from ctfast.engine.methods.step import Trainer
from ctfast.engine.train import job
from ctfast.engine.train.loader import Loader
from ctfast.kernels.launching import compile_ahead

_THERE: dict[str, Any] = {"device": DEVICE, "backend": "triton", "epochs": 1}
_MOST_LAUNCHES = {"paper": 150, "g-computation": 300}
_MOST_COMPILES = 16


class Count(NamedTuple):
    what: str
    by_name: Counter[str]
    most: int | None = None

    @property
    def passes(self) -> bool:
        return self.most is None or self.by_name.total() <= self.most


def _with_trials() -> Any:
    """Has the stand-in compile what a real card's first-use trials do. It cannot hold results."""

    def in_this_thread(
        backend: Any, device: torch.device, *trials: Any, show: bool = False
    ) -> None:
        with first_use.trusting():
            attempt = first_use.Attempt(backend, device, 0, 1)
            compile_ahead(lambda: [x.compute(attempt) for x in trials], lambda compilers: None)

    return mock.patch.multiple(job, verify=in_this_thread, is_due=lambda *where: True)


def compiles(card: str, method: str) -> Iterator[Count]:
    """The second table's lengths are multiples of 16, and its single unit is asked for one step."""
    with standing_in(card) as tally, _with_trials():
        for what, units, steps, horizon in (("first", 37, 21, 5), ("second", 64, 129, 1)):
            before = set(tally.binaries)
            table = random_table(units, steps, 3)
            model = fit_table(table, method=method, **_THERE)
            asked = table if horizon > 1 else table[:1]
            for count in (3, 16):
                model.predict(asked, random_plans(count, horizon)[0], horizon)
                model.predict(asked, random_plans(count, 17)[0], 17)
            new = Counter(name for key, (name, _) in tally.binaries.items() if key not in before)
            yield Count(f"compiles, {what} fit and predict", new, 0 if before else _MOST_COMPILES)


def _again(tally: Tally, call: Callable[[], object]) -> Tally:
    """The second time, when its constants are on the device."""
    call()
    tally.restart()
    call()
    return Tally(tally.launches.copy(), tally.waits.copy())


def _fitted(table: pd.DataFrame, method: str, **options: Any) -> tuple[ctfast.Model, Any, Any]:
    """At the icu shape. Also its last training step, and its loader."""
    step = mock.patch.object(Trainer, "step", autospec=True, side_effect=Trainer.step)
    epoch = mock.patch.object(Loader, "epoch", autospec=True, side_effect=Loader.epoch)
    alpha = 0.01 * (Ability.BALANCING in METHODS[method].abilities)
    with step as steps, epoch as epochs:
        model = fit_icu_shape(table, method=method, alpha=alpha, **_THERE, **options)
    return model, steps.call_args, epochs.call_args_list[0].args[0]


def launches(card: str, method: str) -> Iterator[Count]:
    """A rollout ends with the download of its answer, which is not counted as a wait in it."""
    table = random_table(71, 48, 25)
    plans, _ = random_plans(16, 5)
    with standing_in(card, compiles=False) as tally:
        model, step, loader = _fitted(table, method)
        found = _again(tally, lambda: Trainer.step(*step.args, **step.kwargs))
        yield Count("launches, training step", found.launches, _MOST_LAUNCHES.get(method))
        yield Count("waits, training step", found.waits, 0)
        yield Count(
            "waits, loader", _again(tally, lambda: list(loader.epoch(0, 0, 1).batches)).waits, 0
        )

        state = model.start(table[:48])
        found = _again(tally, lambda: state.predict(plans, 5))
        yield Count("waits, rollout", found.waits - Counter(download=1), 0)
        longer = _again(tally, lambda: state.predict(random_plans(16, 6)[0], 6))
        yield Count("launches, one more step of a rollout", longer.launches - found.launches)

        ending = table.assign(died=(table["time"] == 47) & (table["unit"] % 2 == 1))
        model, step, _ = _fitted(ending, method, events="died")
        found = _again(tally, lambda: Trainer.step(*step.args, **step.kwargs))
        yield Count("waits, training step with events", found.waits, 0)
        if Ability.RULES in METHODS[method].abilities:
            plans["rule"] = {"a": "1 if y < 0 else natural", "b": 0}
        state = model.start(ending[:40])
        found = _again(tally, lambda: state.predict(plans, 5))
        yield Count(
            "waits, rollout with events and any rules", found.waits - Counter(download=1), 0
        )


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu.counts", description=__doc__)
    parser.add_argument("--card", default="sm_90")
    parser.add_argument("--no-compiles", action="store_true", help="they take most of the time")
    parser.add_argument("--names", action="store_true", help="also list what was counted")
    options = parser.parse_args()
    warnings.simplefilter("ignore")  # of models whose weights read as zeros
    passed = True
    for method in METHODS:
        for counter in (launches,) if options.no_compiles else (launches, compiles):
            for count in list(counter(options.card, method)):
                limit = "" if count.most is None else f" (at most {count.most})"
                print(f"{method}: {count.what}: {count.by_name.total()}{limit}", flush=True)
                if count.by_name and (options.names or not count.passes):
                    print(f"    {json.dumps(dict(count.by_name.most_common()))}")
                passed &= count.passes
    return not passed


if __name__ == "__main__":
    sys.exit(main())
