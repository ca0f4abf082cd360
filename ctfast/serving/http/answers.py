"""Writes answers as JSON. They repeat a few texts, so those are made once and then joined."""

from collections.abc import Iterable, Iterator

import numpy as np
import orjson
import pandas as pd

from ctfast.data.plans.plans import Plans
from ctfast.data.plans.question import dates_of
from ctfast.data.table.panel import Timeline
from ctfast.data.table.roles import Roles
from ctfast.data.table.rows import unit_parts
from ctfast.data.time.times import Times

_ROWS = 1000  # that are written at once, while no other thread runs


def _numbers(values: np.ndarray) -> list[bytes]:
    """Spells each number of an array. One that is not finite becomes null."""
    return orjson.dumps(values.ravel(), option=orjson.OPT_SERIALIZE_NUMPY)[1:-1].split(b",")


def _times(times: Times) -> list[bytes]:
    if isinstance(times, np.ndarray):
        return _numbers(times)
    codes, distinct = times.factorize()
    texts = [orjson.dumps(str(x) if isinstance(x, pd.Period) else x.isoformat()) for x in distinct]
    return [texts[code] for code in codes.tolist()]


def _template(names: Iterable[str]) -> bytes:
    """Gives the members of an object as a format, which takes the JSON of each value."""
    return b"".join(b"%b:%%b," % orjson.dumps(name).replace(b"%", b"%%") for name in names)


class AnswerWriter:
    """Writes the rows of `predict`'s table, for plans that all units follow from their ends."""

    def __init__(self, roles: Roles, plans: Plans, has_bounds: bool) -> None:
        *units, plan, origin, step, time = roles.result_keys
        self._roles = roles
        self._horizon = plans.horizon
        self._unit = b"},{" + _template(units)  # it also ends the row before
        self._dates = _template((origin, step, time))[:-1]
        own = _template([plan])
        self._plans = np.array([own % orjson.dumps(plans.names[k]) for k in plans.plan], object)
        outcomes = roles.with_bounds if has_bounds else roles.outcomes
        self._outcomes = [b",%b:" % orjson.dumps(name) for name in outcomes]

    def rows(self, timeline: Timeline, answers: np.ndarray) -> Iterator[list[bytes]]:
        """Yields each unit's rows in pieces, which need commas between and brackets around them."""
        horizon = self._horizon
        count = len(timeline.lengths)
        parts = (x.tolist() for x in unit_parts(timeline.units))
        labels = zip(*([orjson.dumps(x, str) for x in part] for part in parts), strict=True)
        columns = dates_of(timeline, self._roles, np.arange(count), timeline.lengths - 1, horizon)
        dates = [self._dates % x for x in zip(*map(_times, columns), strict=True)]
        answers = answers.reshape(count, len(self._plans), horizon, -1)
        size = max(_ROWS // horizon, 1)
        for unit, label in enumerate(labels):
            own = self._unit % label, dates[unit * horizon : (unit + 1) * horizon]
            some = (slice(begin, begin + size) for begin in range(0, len(self._plans), size))
            yield [self._piece(*own, self._plans[x], answers[unit, x]) for x in some]

    def _piece(
        self, unit: bytes, dates: list[bytes], plans: np.ndarray, answers: np.ndarray
    ) -> bytes:
        """Writes one unit's rows under some plans. `texts` has each row's members in turn."""
        count = len(self._outcomes)
        row = [unit, b"", b"", *(text for name in self._outcomes for text in (name, b""))]
        texts = row * (len(plans) * len(dates))
        texts[1 :: len(row)] = plans.repeat(len(dates)).tolist()
        texts[2 :: len(row)] = dates * len(plans)
        numbers = _numbers(answers)
        for k in range(count):
            texts[4 + 2 * k :: len(row)] = numbers[k::count]
        texts[0] = unit.removeprefix(b"},")
        texts.append(b"}")
        return b"".join(texts)
