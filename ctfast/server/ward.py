"""What the routes do, without HTTP. Each unit has a state of its own, so that its answers are those
of its rows alone, and one unit's request never waits for another's."""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from ctfast.artifact.record import Fitted
from ctfast.base import limits
from ctfast.base.errors import InputError, listing
from ctfast.base.notices import collected, warn
from ctfast.checks.cautions import checked_question, warn_of_no_interval
from ctfast.rollout.ensemble import Ensemble
from ctfast.server.bed import Bed, NotQuick, check_length, sampling_for
from ctfast.server.bodies import Asked, AskedOfHistory
from ctfast.server.store import Row, Store
from ctfast.table.cells import unit_key
from ctfast.table.dicts import named_rows
from ctfast.table.next_rows import NextRows
from ctfast.table.plans import Plans

_GAP = 50  # steps without a row, which more likely come of a wrong time
_WHOLE = re.compile(r"0|[1-9][0-9]{0,17}")


class UnknownUnit(InputError):
    """The server holds no rows of it."""


@lru_cache(maxsize=64)
def _label(columns: tuple[str, ...], unit: str) -> dict[str, Any]:
    """From a route's id, in which commas join the columns of a unit that has several."""
    parts = unit.split(",", len(columns) - 1)
    if len(parts) < len(columns):
        raise InputError(f"a unit's id must give {listing(columns)}, joined by commas")
    values = (int(x) if _WHOLE.fullmatch(x) else x for x in parts)
    return dict(zip(columns, values, strict=True))


@dataclass
class _Standing:
    """A question that many units are asked, and so is read once."""

    asked: Asked
    plans: Plans | None = None


def _read_question(body: bytes) -> _Standing:
    return _Standing(Asked.read(body))


class Ward:
    """Calls for one unit must come one at a time. The store is the truth, and a state that may
    differ from it is dropped, and built again when it is next needed."""

    def __init__(self, fitted: Fitted, ensemble: Ensemble, store: Store) -> None:
        self._fitted = fitted
        self._roles = fitted.schema.roles
        self._numeric = set(self._roles.variables) - set(fitted.schema.levels)
        self._ensemble = ensemble
        self._next_rows = NextRows(fitted.schema)
        self._store = store
        self._standing = lru_cache(maxsize=64)(_read_question)
        self._beds: dict[str, Bed] = {}

    def __len__(self) -> int:
        return len(self._beds)

    def rebuild(self) -> int:
        """Reads the store, and returns how many of its units this model cannot read."""
        units = self._store.units()
        for key in units:
            with suppress(InputError), collected(quiet=True):
                self._bed(key)
        return len(units) - len(self)

    def _new_bed(self) -> Bed:
        return Bed(self._fitted, self._ensemble, self._next_rows, None)

    def _bed(self, key: str, quick: bool = False) -> Bed | None:
        if quick and key not in self._beds:
            raise NotQuick
        if key not in self._beds and (requests := self._store.requests(key)):
            bed = self._new_bed()
            try:
                bed.append([row for rows in requests for row in rows])
            except InputError:  # such as of a row that came again with its treatment
                for rows in requests:
                    bed.append(rows)
            self._beds[key] = bed
        return self._beds.get(key)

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

    def _keep(self, key: str, bed: Bed, rows: list[Row], afresh: bool) -> None:
        """Stores rows that the state has taken."""
        self._beds.pop(key, None)
        self._store.write(key, rows, afresh=afresh)
        self._beds[key] = bed

    def append_quickly(self, unit: str, given: list) -> dict:
        """One usual row for the next step, which therefore cannot be a repeat."""
        key = self.key(unit)
        if len(given) > 1 or self._store.is_durable or key not in self._beds:
            raise NotQuick
        bed = self._beds[key]
        (row,) = self._rows(unit, given)
        bed.append_usual([row.label | row.cells])
        self._keep(key, bed, [row], afresh=False)
        return {"added": 1, "repeated": 0, "steps": bed.steps}

    def _with_rows(self, key: str, bed: Bed, rows: list[dict]) -> Bed:
        """A row may join a bin that was read already. Then the whole unit is read again."""
        try:
            bed.append(rows)
        except InputError:
            if not bed.steps or self._roles.every is None or self._roles.stop:
                raise
            with limits.grid_of(bed.steps + limits.SERVED_STEPS):
                bed = self._new_bed()
                bed.append(self._stored(key) + rows)
        return bed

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
        bed = (None if afresh else self._bed(key)) or self._new_bed()
        if new:
            before = bed.steps
            bed = self._with_rows(key, bed, [row.label | row.cells for row in new])
            self._keep(key, bed, new, afresh)
            if before and not self._roles.stop and (gap := bed.steps - before - len(new)) > _GAP:
                warn(
                    f"these rows leave {gap:,} steps without one; if a time is wrong, get the "
                    "unit's rows and put them back without it"
                )
        return {"added": len(new), "repeated": len(rows) - len(new), "steps": bed.steps}

    def remove(self, unit: str) -> dict:
        key = self.key(unit)
        self._beds.pop(key, None)
        if not self._store.write(key, [], afresh=True):
            raise UnknownUnit(f"there is no unit {unit!r}")
        return {}

    def predict_unit(self, unit: str, body: bytes, quick: bool = False) -> dict:
        standing = (self._standing if quick else _read_question)(body)
        asked = standing.asked
        if (bed := self._bed(self.key(unit), quick)) is None:
            raise UnknownUnit(f"there is no unit {unit!r}; send its rows first")
        sampling = sampling_for(self._fitted, self._ensemble, asked, 1, bed.steps, quick)
        standing.plans, rows = bed.answer(standing.plans or asked.plans, asked.horizon, sampling)
        return {"rows": rows}

    def predict(self, asked: AskedOfHistory) -> dict:
        """As Model.predict."""
        fitted = self._fitted
        records = fitted.schema.read(asked.history)
        lengths = records.timeline.lengths
        check_length(fitted, int(lengths.max()))
        sampling = sampling_for(fitted, self._ensemble, asked, len(lengths), int(lengths.max()))
        warn_of_no_interval(fitted.schema, asked.interval)
        question = checked_question(fitted, records, asked.plans, asked.horizon, None)
        answers = question.answers(self._ensemble, sampling, False)
        return {"rows": question.rows(answers)}
