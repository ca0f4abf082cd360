"""Serves histories that are read once, then extended row by row and asked many questions."""

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ctfast.analysis.checks import cautions
from ctfast.base.errors import InputError
from ctfast.data.cells import unit_key
from ctfast.data.files import History
from ctfast.data.plans.plans import Plans, PlanSpec, read_plans
from ctfast.data.plans.question import Question, find_queries, from_last_steps
from ctfast.data.table.panel import Timeline
from ctfast.data.table.rows import in_order, plain_label, spell
from ctfast.engine.methods.protocol import Across, Answers
from ctfast.engine.rollout import Ensemble
from ctfast.serving.appending import first_rows, later_rows
from ctfast.serving.cache import CachedHistories, Selection
from ctfast.serving.next_rows import NextRows
from ctfast.stored.record import Fitted
from ctfast.stored.state_file import Update, write_state

_AT_ONCE = 1 << 20  # planned treatments of all units; more are answered in chunks


@dataclass(frozen=True, eq=False)
class Prepared:
    """Holds plans that have been read and checked, to be asked of units at their last rows."""

    plans: Plans
    ensemble: Ensemble
    across: list[Across]  # for each network, if it answers from a summary of each unit

    @staticmethod
    def of(
        fitted: Fitted, ensemble: Ensemble, given: PlanSpec, horizon: int, timeline: Timeline | None
    ) -> "Prepared":
        """Reads the plans. Only with the units' `timeline` may they differ by unit or origin."""
        plans = read_plans(given, fitted.schema, timeline, horizon)
        cautions.warn_of_horizon(fitted.depth, plans.horizon)
        cautions.warn_of_doses(fitted.schema, plans)
        cautions.warn_of_no_interval(fitted.schema, ensemble.sampling.interval)
        is_for_all = plans.unit is None and plans.origin is None
        return Prepared(plans, ensemble, ensemble.across(plans.regimes) if is_for_all else [])

    def about(self, selection: Selection) -> Question:
        schema = selection.schema
        plans = self.plans
        if plans.unit is None and plans.origin is None:
            queries = from_last_steps(plans, selection.lengths)
        else:
            timeline = selection.timeline
            queries = find_queries(plans, None, timeline, schema.roles)
            if len(earlier := np.flatnonzero(queries.step < selection.lengths[queries.unit] - 1)):
                position = timeline.starts[queries.unit] + queries.step
                raise InputError(
                    "a state predicts from each unit's last row, but a plan starts earlier, "
                    f"{timeline.where(int(position[earlier[0]]))}; use model.predict"
                )
        return Question(selection, plans, queries)

    def answers(self, selection: Selection, question: Question | None = None) -> np.ndarray:
        """Answers as Question.answers does. A `question` saves making it again."""
        schema = selection.schema
        units = len(selection.records)
        if schema.final:
            unit = question.queries.unit if question else np.arange(units)
            last_values = selection.last_values
            latest = last_values.pending or last_values.values
            cautions.warn_of_ended(schema, {x: latest[x][unit] for x in schema.final}, unit)
        if not self.across or units * self.plans.regimes.values.size > _AT_ONCE:
            return (question or self.about(selection)).answers(self.ensemble)
        networks = []
        for answer, phi in zip(self.across, selection.phi, strict=True):
            levels = answer(phi, selection.values, selection.levels)
            networks.append(Answers(levels.reshape(-1, *levels.shape[2:])))
        return self.ensemble.combined(networks)


class State:
    """Holds histories that are read once and then extended. `Model.start` and `restore` make one.

    Threads may share it, and take turns. A change that fails leaves it as it was.
    """

    def __init__(self, fitted: Fitted, ensemble: Ensemble, update: Update | None) -> None:
        self._fitted = fitted
        self._ensemble = ensemble
        self._next_rows = NextRows(fitted.schema, ensemble.runners[0])
        self._lock = threading.RLock()
        self._cached = CachedHistories(fitted.schema, ensemble.runners)
        self._everyone: Selection | None = None  # until the next change
        if update:
            self._take(update, afresh=True)

    def _all_units(self) -> Update | None:
        """Gives the update that would bring a state without units to this one."""
        with self._lock:
            calendar = self._cached.calendar
            return calendar and Update(calendar, dict(self._cached.records))

    def __reduce__(self) -> tuple:
        """Pickles the units' records, from which a copy computes its keys and values again."""
        return State, (self._fitted, self._ensemble, self._all_units())

    def __deepcopy__(self, memo: dict) -> "State":
        return State(*self.__reduce__()[1])  # what they then share is never changed

    def __repr__(self) -> str:
        return f"<ctfast.State of {len(self._cached.records):,} units>"

    @property
    def units(self) -> list:
        """Lists the units in the order of the answers. One of several columns is a tuple."""
        with self._lock:
            return [plain_label(self._cached.records[key].label) for key in self._keys(None)]

    def _keys(self, units: Any, as_given: bool = False) -> list[str]:
        """Gives the keys of these units, or of all: each once and in order, or else `as_given`."""
        records = self._cached.records
        if units is None:
            return in_order({key: record.label for key, record in records.items()})
        several = len(self._fitted.schema.roles.unit_columns) > 1
        is_one = isinstance(units, str) or (several and isinstance(units, tuple))
        keys = []
        for unit in [units] if is_one or not hasattr(units, "__iter__") else units:
            key = unit_key(tuple(unit) if isinstance(unit, list) else unit)
            if key not in records:
                raise InputError(f"the state has no unit {spell(unit)}")
            keys.append(key)
        return keys if as_given else in_order({key: records[key].label for key in keys})

    def _take(self, update: Update, afresh: bool) -> None:
        self._everyone = None
        self._cached.take(update, afresh)

    def _read(self, rows: History, known: dict) -> Update:
        calendar = self._cached.calendar
        if calendar is None:
            return first_rows(self._fitted.schema, rows)
        usual = isinstance(rows, list) and self._next_rows.read(calendar, known, rows)
        return usual or later_rows(self._fitted.schema, calendar, known, rows)

    def append(self, rows: History) -> None:
        """Adds later `rows` of known units, or rows of new ones. A list of dicts is fastest.

        Example: state.append([{"id": 7, "hour": 13, "vent": 1, "dbp": 61}])
        """
        with self._lock:
            self._take(self._read(rows, self._cached.records), afresh=False)

    def replace(self, history: History) -> None:
        """Reads the units in `history` again, from all their rows, as after a correction.

        Example: state.replace(table[table["id"] == 7])
        """
        with self._lock:
            self._take(self._read(history, {}), afresh=True)

    def remove(self, units: Any) -> None:
        """Forgets one or several `units`, and frees their memory.

        Example: state.remove([7, 8])
        """
        if units is None:
            raise InputError("name the units to remove; for all, give state.units")
        with self._lock:
            self._everyone = None
            self._cached.remove(self._keys(units))

    def save(self, path: str | os.PathLike) -> None:
        """Writes a file at `path` for `Model.restore`. If that fails, one there is left as it was.

        Example: state.save("units.state")
        """
        write_state(path, self._fitted, self._all_units())

    def _select(self, units: Any, as_given: bool = False) -> Selection:
        if units is None and self._everyone:
            return self._everyone
        if not (keys := self._keys(units, as_given)):
            raise InputError("the state has no units" if units is None else "units is empty")
        selection = Selection(self._cached, keys)
        if units is None:
            self._everyone = selection
        return selection

    def question(
        self,
        plans: PlanSpec,
        horizon: int,
        *,
        interval: float | None = None,
        hazards: bool = False,
        draws: int | None = None,
        seed: int = 0,
    ) -> Callable[..., np.ndarray]:
        """Reads plans once, and gives a function that answers them from the latest rows.

        The function takes `units`, by default all of `state.units`, and gives an array of [units,
        plans, horizon, outcomes] in their order. An interval adds an axis of (mean, low, high).

        Args:
            plans: The same for all units.
            horizon, interval, hazards, draws, seed: As for `Model.predict`.

        Example: question = state.question({"on": {"vent": 1}}, 3); question(units=[7])
        """
        ensemble = self._ensemble.asked(draws, seed, interval, hazards)
        prepared = Prepared.of(self._fitted, ensemble, plans, horizon, None)

        def ask(units: Any = None) -> np.ndarray:
            with self._lock:
                answers = prepared.answers(self._select(units, as_given=True))
            return answers.reshape(-1, len(prepared.plans.plan), *answers.shape[1:])

        return ask

    def predict(
        self,
        plans: PlanSpec,
        horizon: int,
        *,
        units: Any = None,
        interval: float | None = None,
        hazards: bool = False,
        draws: int | None = None,
        seed: int = 0,
    ) -> pd.DataFrame:
        """Answers as `Model.predict` does from each last row. Of the support of the data, it checks
        only the doses and the horizon.

        Args:
            units: One unit or several; by default all.
            plans, horizon, interval, hazards, draws, seed: As for `Model.predict`.

        Example: state.predict({"on": {"vent": 1}}, 3, units=[7])
        """
        ensemble = self._ensemble.asked(draws, seed, interval, hazards)
        with self._lock:
            selection = self._select(units)
            prepared = Prepared.of(self._fitted, ensemble, plans, horizon, selection.timeline)
            question = prepared.about(selection)
            answers = prepared.answers(selection, question)
        return question.table(answers)
