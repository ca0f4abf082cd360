"""Does what the routes ask, without HTTP and within limits on the work.

Small requests are answered in the main thread, and those that arrived together share a kernel call
and a commit. Others go to workers: writes, light questions and heavy ones each have their own.
"""

import asyncio
import os
import re
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from contextvars import copy_context
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, groupby
from typing import Any, TypeVar

import orjson

from ctfast.analysis.checks.cautions import checked_question, warn_of_no_interval
from ctfast.base import limits
from ctfast.base.errors import InputError, collected, listing, warn
from ctfast.data.cells import unit_key
from ctfast.data.plans.plans import Plans
from ctfast.data.plans.question import Question
from ctfast.engine.methods import Ability
from ctfast.engine.rollout import Ensemble
from ctfast.serving.cache import Selection
from ctfast.serving.http.answers import AnswerWriter
from ctfast.serving.http.ledger import sent_rows
from ctfast.serving.http.messages import Asked, AskedOfHistory, AskedOfUnits, NewRows, TooLarge
from ctfast.serving.http.store import Change, Row, Store
from ctfast.serving.http.units import Units, UnknownUnit, check_length
from ctfast.serving.state import Prepared
from ctfast.stored.record import Fitted

QUICK_BYTES = 4096  # of a body that the main thread reads
_LIGHT_BYTES = 1 << 16
_STEP_COST = 100  # of all but a step's attention, in keys
_QUICK_WORK = 50_000  # about a millisecond's
_LIGHT_WORK = 1_000_000
_STANDING = 256  # questions
_QUICK_STEPS = 400  # of all the plans of a question that the main thread reads
_WHOLE = re.compile(r"0|[1-9][0-9]{0,17}")
T = TypeVar("T")
Sent = dict[str, list[Row]]


@lru_cache(maxsize=64)
def _label(columns: tuple[str, ...], unit: str) -> dict[str, Any]:
    """Gives a unit's cells from a route's id, in which commas join several columns."""
    parts = unit.split(",", len(columns) - 1)
    if len(parts) < len(columns):
        raise InputError(f"a unit's id must give {listing(columns)}, joined by commas")
    values = (int(x) if _WHOLE.fullmatch(x) else x for x in parts)
    return dict(zip(columns, values, strict=True))


def _answer(units: Iterable[list[bytes]]) -> dict:
    rows = b",".join(chain.from_iterable(units))
    return {"rows": orjson.Fragment(b"".join([b"[", rows, b"]"]))}  # a join lets other threads run


@dataclass(frozen=True, eq=False)
class _Standing:
    """Holds a question about units that are held, as it was read from a request's body."""

    asked: Any
    prepared: Prepared
    writer: AnswerWriter
    warnings: list[str]

    def rows(self, selection: Selection) -> Iterator[list[bytes]]:
        return self.writer.rows(selection.timeline, self.prepared.answers(selection))


class _Batches:
    """Gathers the items that arrive in one turn of the event loop, for one call of `together`. That
    gives a result for each, or None if it cannot, and then each item is tried alone."""

    def __init__(self, together: Callable[[Any, list], list | None]) -> None:
        self._together = together
        self._waiting: dict[Any, list[tuple[Any, asyncio.Future]]] = {}

    def add(self, kind: Any, item: Any) -> asyncio.Future:
        loop = asyncio.get_running_loop()
        if kind not in self._waiting:
            self._waiting[kind] = []
            loop.call_soon(lambda: self._run(kind, self._waiting.pop(kind)))
        self._waiting[kind].append((item, future := loop.create_future()))
        return future

    def _run(self, kind: Any, waiting: list[tuple[Any, asyncio.Future]]) -> None:
        results = None
        # What failed or warned is done again by its own request, which alone must hear of it.
        with suppress(Exception), collected(quiet=True) as warnings:
            results = self._together(kind, [item for item, _ in waiting])
        results = None if warnings else results
        for k, (_, future) in enumerate(waiting):
            if results is None and len(waiting) > 1:
                self._run(kind, waiting[k : k + 1])
            elif not future.cancelled():
                future.set_result(results and results[k])


class UnitService:
    """Serves the units. All its methods are called in the main thread."""

    def __init__(self, fitted: Fitted, ensemble: Ensemble, store: Store) -> None:
        self._fitted = fitted
        self._columns = fitted.schema.roles.unit_columns
        self._ensemble = ensemble
        self.units = Units(fitted, ensemble, store)
        self._standing: dict[tuple, _Standing] = {}  # the small questions, by their bodies
        self._appends = _Batches(self._append_together)
        self._questions = _Batches(self._answer_together)
        self._busy: dict[str, asyncio.Event] = {}  # the units that a worker is writing
        self._writers, self._light = ThreadPoolExecutor(4), ThreadPoolExecutor(2)
        self._heavy = ThreadPoolExecutor(min(max((os.cpu_count() or 1) - 1, 1), 8))

    async def _in(self, workers: ThreadPoolExecutor, job: Callable[..., T], *arguments: Any) -> T:
        """Runs a job in one of the workers."""
        run = asyncio.get_running_loop().run_in_executor
        return await run(workers, copy_context().run, job, *arguments)

    def _key(self, unit: str) -> str:
        if (stored := unit.replace(",", "\x1f")) in self.units.unread:  # maybe of other columns
            return stored
        return unit_key(tuple(_label(self._columns, unit).values()))

    @asynccontextmanager
    async def _turn(self, keys: list[str]) -> AsyncIterator[None]:
        """Waits until no other write has any of these units, and then keeps them all."""
        while other := next((self._busy[key] for key in keys if key in self._busy), None):
            await other.wait()
        self._busy |= dict.fromkeys(keys, done := asyncio.Event())
        try:
            yield
        finally:
            for key in keys:
                del self._busy[key]
            done.set()

    def _append_together(self, _: None, requests: list[Sent]) -> list[bool] | None:
        """Appends usual rows, with one commit and one pass of the kernels."""
        sent = {key: rows for request in requests for key, rows in request.items()}
        if len(sent) < sum(map(len, requests)) or not self._busy.keys().isdisjoint(sent):
            return None
        if not (update := self.units.usual(sent)):
            return None
        self.units.store.write({key: Change(rows) for key, rows in sent.items()})
        self.units.show(dict.fromkeys(sent, update))
        return [True] * len(requests)

    def _drafted_and_stored(self, sent: Sent, afresh: bool) -> dict:
        drafts = {}
        filled = 0
        for key, rows in sent.items():
            drafts[key] = draft = self.units.draft(key, rows, afresh)
            if draft.history:
                filled += draft.history.records[key].length - (not afresh) * self.units.steps(key)
            if filled > limits.SERVED_STEPS:
                raise TooLarge(
                    f"these rows fill over {limits.SERVED_STEPS:,} steps, the limit of a request"
                )
        self.units.store.write({key: x.change for key, x in drafts.items()})
        return drafts

    async def write(self, unit: str | None, body: bytes, afresh: bool = False) -> dict:
        """Appends rows of one unit or of many or, `afresh`, replaces their histories."""

        def read() -> Sent:
            label = {} if unit is None else _label(self._columns, unit)
            return sent_rows(self._fitted.schema, NewRows.read(body).rows, label)

        sent = read() if len(body) <= QUICK_BYTES else await self._in(self._writers, read)
        added = count = sum(map(len, sent.values()))
        corrected = 0
        if afresh or not await self._appends.add(None, sent):
            async with self._turn(list(sent)):
                drafts = await self._in(self._writers, self._drafted_and_stored, sent, afresh)
                self.units.show({key: x.history for key, x in drafts.items()})
            added = sum(x.added for x in drafts.values())
            corrected = sum(x.corrected for x in drafts.values())
        counts = {"added": added, "corrected": corrected, "repeated": count - added - corrected}
        return counts | {"steps": sum(map(self.units.steps, sent))}

    async def read(self, unit: str) -> dict:
        if not (rows := await self._in(self._writers, self.units.store.rows, self._key(unit))):
            raise UnknownUnit(f"there is no unit {unit!r}")
        key = self._fitted.schema.roles.own_name("key")
        return {"rows": [x.cells if x.key is None else x.cells | {key: x.key} for x in rows]}

    async def remove(self, unit: str) -> dict:
        store = self.units.store
        async with self._turn([key := self._key(unit)]):
            if not (removed := store.removal(key)):
                raise UnknownUnit(f"there is no unit {unit!r}")
            await self._in(self._writers, store.write, {key: Change([], removed)})
            self.units.forget(key)
        return {}

    def _work(self, asked: Asked, ensemble: Ensemble, units: int, steps: int) -> int:
        """Gives a question's work for units of up to `steps`, if that is within the limits."""
        rows = units * len(asked.plans) * asked.horizon
        keys = min(steps + asked.horizon, self._fitted.config.context or limits.STEPS)
        work = rows * ensemble.sampling.draws * len(ensemble.runners) * (keys + _STEP_COST)
        if rows > limits.SERVED_ANSWERS or work > limits.SERVED_WORK:
            raise TooLarge(
                f"this asks for {rows:,} rows and {work:,} of work, and the limits are "
                f"{limits.SERVED_ANSWERS:,} and {limits.SERVED_WORK:,}; ask for fewer units, "
                "plans, steps or draws at a time"
            )
        return work

    def _read_asked(self, kind: type[Asked], body: bytes) -> tuple[Any, Ensemble]:
        asked = kind.read(body)
        ensemble = self._ensemble.asked(asked.draws, asked.seed, asked.interval, asked.hazards)
        self._work(asked, ensemble, units=1, steps=1)
        return asked, ensemble

    def _prepare(self, asked: Asked, ensemble: Ensemble) -> _Standing:
        with collected(quiet=True) as warnings:
            prepared = Prepared.of(self._fitted, ensemble, asked.plans, asked.horizon, None)
        return _Standing(asked, prepared, self._writer(prepared.plans, ensemble), warnings)

    async def _read_question(self, kind: type[Asked], body: bytes) -> _Standing:
        """Reads a question about units that are held, and keeps it if it is small."""
        if len(body) > QUICK_BYTES:
            # As one job. No other thread runs while JSON is parsed, so parses must not queue up.
            workers = self._light if len(body) <= _LIGHT_BYTES else self._heavy
            return await self._in(workers, lambda: self._prepare(*self._read_asked(kind, body)))
        asked, ensemble = self._read_asked(kind, body)
        if len(asked.plans) * asked.horizon > _QUICK_STEPS:
            return await self._in(self._light, self._prepare, asked, ensemble)
        self._standing[kind, body] = found = self._prepare(asked, ensemble)
        if len(self._standing) > _STANDING:
            del self._standing[next(iter(self._standing))]
        return found

    def _writer(self, plans: Plans, ensemble: Ensemble) -> AnswerWriter:
        return AnswerWriter(self._fitted.schema.roles, plans, bool(ensemble.sampling.interval))

    def _answer_together(self, question: _Standing, keys: list[str]) -> list[dict]:
        selection = Selection(self.units.cache_of(keys[0]), keys)
        return [_answer([rows]) for rows in question.rows(selection)]

    def _selections(self, keys: list[str]) -> Iterator[Selection]:
        """Yields the units, some at a time, in a form that no later write can change."""
        for cache, run in groupby(keys, self.units.cache_of):
            own = list(run)
            copy = cache
            if Ability.SUMMARY not in self._fitted.method.abilities:  # it reads the keys and values
                (copy := self.units.new_cache()).adopt(cache, own)
            yield Selection(copy, own)

    async def predict_units(self, unit: str | None, body: bytes) -> dict:
        """Answers for one unit, or for those that the body names."""
        kind = AskedOfUnits if unit is None else Asked
        question = self._standing.get((kind, body)) or await self._read_question(kind, body)
        for warning in question.warnings:
            warn(warning)
        keys = [self._key(unit)] if unit is not None else self._named(question.asked.units)
        steps = max(self.units.cache_of(key).records[key].length for key in keys)
        work = self._work(question.asked, question.prepared.ensemble, len(keys), steps)
        is_quick = work <= _QUICK_WORK and len(keys) == 1
        if is_quick and (answer := await self._questions.add(question, keys[0])):
            return answer
        rows = chain.from_iterable(map(question.rows, list(self._selections(keys))))
        return await self._in(self._light if work <= _LIGHT_WORK else self._heavy, _answer, rows)

    def _named(self, units: list | None) -> list[str]:
        """Gives the keys of the units that a body names, or of all, each once."""
        if units is None and not self.units.caches and not self.units.unread:
            raise UnknownUnit("there are no units; send some rows first")
        if units is None:
            return [*self.units.caches, *self.units.unread]
        named = (
            unit_key(tuple(x)) if isinstance(x, list) else self._key(unit_key(x)) for x in units
        )
        return list(dict.fromkeys(named))

    async def predict(self, body: bytes) -> dict:
        """Answers as `Model.predict` does from the history in the body, and keeps nothing."""
        fitted = self._fitted

        def read() -> tuple[Question, Ensemble, int]:
            asked, ensemble = self._read_asked(AskedOfHistory, body)
            panel = fitted.schema.read(asked.history)
            lengths = panel.timeline.lengths
            check_length(fitted, int(lengths.max()))
            work = self._work(asked, ensemble, len(lengths), int(lengths.max()))
            warn_of_no_interval(fitted.schema, asked.interval)
            question = checked_question(fitted, panel, asked.plans, asked.horizon, None)
            return question, ensemble, work + _STEP_COST * int(lengths.sum())

        def answer() -> dict:
            writer = self._writer(question.plans, ensemble)
            return _answer(writer.rows(question.histories.timeline, question.answers(ensemble)))

        question, ensemble, work = await self._in(self._light, read)
        return await self._in(self._light if work <= _LIGHT_WORK else self._heavy, answer)
