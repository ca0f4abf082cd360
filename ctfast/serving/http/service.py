"""Does what the routes ask, without HTTP and within limits on the work. Each unit has its own
state, so that its answers are those of its rows alone, and its requests never wait for another's.
"""

import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

from ctfast.analysis.checks.cautions import checked_question, warn_of_no_interval
from ctfast.base import limits
from ctfast.base.errors import InputError, collected, listing, warn
from ctfast.data.cells import unit_key
from ctfast.data.plans.plans import Plans
from ctfast.data.table.rows import named_rows
from ctfast.engine.rollout import Ensemble
from ctfast.serving.http.messages import Asked, AskedOfHistory, NewRows, TooLarge
from ctfast.serving.http.store import Row, Store
from ctfast.serving.state import State
from ctfast.stored.record import Fitted
from ctfast.stored.state_file import Update

_STEP_COST = 100  # of all but a step's attention, in keys
_QUICK_WORK = 50_000  # about a millisecond's
_GAP = 50  # steps without a row, which more likely come of a wrong time
_WHOLE = re.compile(r"0|[1-9][0-9]{0,17}")


class NotQuick(Exception):
    """A call that was to be `quick` would take longer, and has changed nothing."""


def check_length(fitted: Fitted, steps: int) -> None:
    if min(steps, fitted.config.context or steps) > limits.SERVED_KEYS:
        raise TooLarge(
            f"a unit of {steps:,} steps passes the limit of {limits.SERVED_KEYS:,}; send only its "
            "latest rows, or serve a model that was fitted with a shorter context"
        )


class UnitState(State):
    """Holds the state of one unit, within the server's limits."""

    steps = 0

    def _take(self, update: Update, afresh: bool) -> None:
        (record,) = update.records.values()
        check_length(self._fitted, record.length)
        super()._take(update, afresh)
        self.steps = record.length

    def append_usual(self, rows: list[dict]) -> None:
        calendar = self._cached.calendar
        update = calendar and self._next_rows.read(calendar, self._cached.records, rows)
        if not update:
            raise NotQuick
        self._take(update, afresh=False)

    def answer(self, plans: Plans | dict, horizon: int, ensemble: Ensemble) -> tuple[Plans, list]:
        """Gives the plans as they were read, and the rows of the answer."""
        question, answers = self._answer(plans, horizon, None, ensemble)
        return question.plans, question.rows(answers)


class UnknownUnit(InputError):
    """The server holds no rows of the unit that a request names."""


@lru_cache(maxsize=64)
def _label(columns: tuple[str, ...], unit: str) -> dict[str, Any]:
    """Gives a unit's cells from a route's id, in which commas join several columns."""
    parts = unit.split(",", len(columns) - 1)
    if len(parts) < len(columns):
        raise InputError(f"a unit's id must give {listing(columns)}, joined by commas")
    values = (int(x) if _WHOLE.fullmatch(x) else x for x in parts)
    return dict(zip(columns, values, strict=True))


class _Standing:
    """Holds a question that many units are asked, so that it is read once."""

    def __init__(self, body: bytes) -> None:
        self.asked = Asked.read(body)
        self.plans: Plans | None = None  # once a state has read them


class UnitService:
    """Serves units, each of whose calls must come one at a time. A state that may differ from
    the store is dropped, and is rebuilt from the store when it is next needed."""

    def __init__(self, fitted: Fitted, ensemble: Ensemble, store: Store) -> None:
        self._fitted = fitted
        self._roles = fitted.schema.roles
        self._numeric = set(self._roles.variables) - set(fitted.schema.levels)
        self._ensemble = ensemble
        self._store = store
        self._standing = lru_cache(maxsize=64)(_Standing)
        self._states: dict[str, UnitState] = {}

    def __len__(self) -> int:
        return len(self._states)

    def rebuild(self) -> int:
        """Reads the store, and returns how many of its units this model cannot read."""
        units = self._store.units()
        for key in units:
            with suppress(InputError), collected(quiet=True):
                self._state(key)
        return len(units) - len(self)

    def _new_state(self) -> UnitState:
        return UnitState(self._fitted, self._ensemble, None)

    def _state(self, key: str, quick: bool = False) -> UnitState | None:
        if quick and key not in self._states:
            raise NotQuick
        if key not in self._states and (requests := self._store.requests(key)):
            state = self._new_state()
            try:
                state.append([row for rows in requests for row in rows])
            except InputError:  # such as of a row that came again with its treatment
                for rows in requests:
                    state.append(rows)
            self._states[key] = state
        return self._states.get(key)

    def key(self, unit: str) -> str:
        return unit_key(tuple(_label(self._roles.unit_columns, unit).values()))

    def _rows(self, unit: str, given: list) -> list[Row]:
        label = _label(self._roles.unit_columns, unit)
        rows = []
        for number, cells in enumerate(named_rows(given, self._roles.columns, label), 1):
            own = {name: cells.pop(name, x) for name, x in label.items()}
            if own != label and unit_key(tuple(own.values())) != self.key(unit):
                raise InputError(
                    f"row {number} is of the unit {listing(own.values())}, not {unit!r}"
                )
            # Its mark would be guessed from the other rows, and so differently after a restart.
            for name, cell in cells.items():
                if type(cell) is str and "," in cell and name in self._numeric:
                    raise InputError(
                        f"the column {name!r} has {cell!r} in row {number}; send a number"
                    )
            rows.append(Row(own, cells))
        return rows

    def _keep(self, key: str, state: UnitState, rows: list[Row], afresh: bool) -> None:
        """Stores rows that the state has taken."""
        self._states.pop(key, None)
        self._store.write(key, rows, afresh=afresh)
        self._states[key] = state

    def append_quickly(self, unit: str, body: bytes) -> dict:
        """Appends one usual row for the next step, which therefore cannot be a repeat."""
        given = NewRows.read(body).rows
        key = self.key(unit)
        if len(given) > 1 or self._store.is_durable or key not in self._states:
            raise NotQuick
        state = self._states[key]
        (row,) = self._rows(unit, given)
        state.append_usual([row.label | row.cells])
        self._keep(key, state, [row], afresh=False)
        return {"added": 1, "repeated": 0, "steps": state.steps}

    def _with_rows(self, key: str, state: UnitState, rows: list[dict]) -> UnitState:
        """Appends rows to a state. If one joins a bin that was read, it reads the unit again."""
        try:
            state.append(rows)
        except InputError:
            if not state.steps or self._roles.every is None or self._roles.stop:
                raise
            with limits.grid_of(state.steps + limits.SERVED_STEPS):
                state = self._new_state()
                state.append(self._stored(key) + rows)
        return state

    def _stored(self, key: str) -> list[dict]:
        return [row for rows in self._store.requests(key) for row in rows]

    def read(self, unit: str) -> dict:
        if not (rows := self._stored(self.key(unit))):
            raise UnknownUnit(f"there is no unit {unit!r}")
        return {"rows": rows}

    def write(self, unit: str, given: list, afresh: bool) -> dict:
        """Appends rows or, `afresh`, replaces the unit's history with them."""
        key = self.key(unit)
        rows = self._rows(unit, given)
        new = rows if afresh else self._store.unseen(key, rows)
        state = (None if afresh else self._state(key)) or self._new_state()
        if new:
            before = state.steps
            state = self._with_rows(key, state, [row.label | row.cells for row in new])
            self._keep(key, state, new, afresh)
            if before and not self._roles.stop and (gap := state.steps - before - len(new)) > _GAP:
                warn(
                    f"these rows leave {gap:,} steps without one; if a time is wrong, get the "
                    "unit's rows and put them back without it"
                )
        return {"added": len(new), "repeated": len(rows) - len(new), "steps": state.steps}

    def remove(self, unit: str) -> dict:
        key = self.key(unit)
        self._states.pop(key, None)
        if not self._store.write(key, [], afresh=True):
            raise UnknownUnit(f"there is no unit {unit!r}")
        return {}

    def _answering(self, asked: Asked, units: int, steps: int, quick: bool = False) -> Ensemble:
        """Gives a question's ensemble, if it is within the limits for units of up to `steps`."""
        ensemble = self._ensemble.asked(asked.draws, asked.seed, asked.interval, asked.hazards)
        rows = units * len(asked.plans) * asked.horizon
        keys = min(steps + asked.horizon, self._fitted.config.context or limits.STEPS)
        work = rows * ensemble.sampling.draws * len(ensemble.runners) * (keys + _STEP_COST)
        if rows > limits.SERVED_ANSWERS or work > limits.SERVED_WORK:
            raise TooLarge(
                f"this asks for {rows:,} rows and {work:,} of work, and the limits are "
                f"{limits.SERVED_ANSWERS:,} and {limits.SERVED_WORK:,}; ask for fewer units, "
                "plans, steps or draws at a time"
            )
        if quick and work > _QUICK_WORK:
            raise NotQuick
        return ensemble

    def predict_unit(self, unit: str, body: bytes, quick: bool = False) -> dict:
        standing = (self._standing if quick else _Standing)(body)
        asked = standing.asked
        if (state := self._state(self.key(unit), quick)) is None:
            raise UnknownUnit(f"there is no unit {unit!r}; send its rows first")
        ensemble = self._answering(asked, 1, state.steps, quick)
        standing.plans, rows = state.answer(standing.plans or asked.plans, asked.horizon, ensemble)
        return {"rows": rows}

    def predict(self, body: bytes) -> dict:
        """Answers as `Model.predict` does from the history in the body, and keeps nothing."""
        asked = AskedOfHistory.read(body)
        fitted = self._fitted
        panel = fitted.schema.read(asked.history)
        lengths = panel.timeline.lengths
        check_length(fitted, int(lengths.max()))
        ensemble = self._answering(asked, len(lengths), int(lengths.max()))
        warn_of_no_interval(fitted.schema, asked.interval)
        question = checked_question(fitted, panel, asked.plans, asked.horizon, None)
        return {"rows": question.rows(question.answers(ensemble))}
