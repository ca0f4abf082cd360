"""A fitted model: predictions under plans, their differences, and their held-out error."""

import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch
from tqdm.auto import tqdm

from ctfast import limits
from ctfast.backends import find_backend, find_device
from ctfast.engine import Engine
from ctfast.errors import InputError, whole
from ctfast.forecast import forecast
from ctfast.model_file import Fitted, read_model, write_model
from ctfast.series import Series
from ctfast.state import State
from ctfast.table.files import Table
from ctfast.table.plans import Plans, PlanSpec, read_plans
from ctfast.table.queries import (
    Origins,
    Queries,
    answer_table,
    baseline_of,
    find_origins,
    find_queries,
)
from ctfast.table.records import Records


def _through(records: Records, unit: np.ndarray, step: np.ndarray) -> Records:
    """Each unit up to its last listed step. What follows is not read, and so may have gaps."""
    lengths = np.ones_like(records.timeline.lengths)
    np.maximum.at(lengths, unit, step + 1)
    return records.head(np.minimum(lengths, records.timeline.lengths))


class Model:
    """Made by `ctfast.fit` or `ctfast.load`."""

    def __init__(self, fitted: Fitted, backend: str, device: str | torch.device) -> None:
        place = find_device(device)
        self._fitted, self._schema = fitted, fitted.schema
        self._engine = Engine.of(
            fitted.config, find_backend(backend, place), fitted.backbone.to(place)
        )

    def __repr__(self) -> str:
        roles = self._schema.roles
        return (
            f"<ctfast.Model of {', '.join(roles.outcomes)} under {', '.join(roles.treatments)}; "
            f"backend {self._engine.backend.name}>"
        )

    def __reduce__(self) -> tuple:
        return Model, (self._fitted, self._engine.backend.name, str(self._engine.device))

    @property
    def settings(self) -> dict[str, Any]:
        """The options that the model was trained with, those that `fit` chose included."""
        encodings = {outcome.name: outcome.encoding.name for outcome in self._schema.outcomes}
        return self._fitted.settings | {"encoding": encodings}

    @property
    def training_log(self) -> pd.DataFrame:
        """The losses, with a row for each epoch."""
        return pd.DataFrame(self._fitted.log)

    def predict(
        self,
        history: Table,
        plans: PlanSpec,
        horizon: int,
        *,
        origins: Origins = None,
        progress: bool = False,
    ) -> pd.DataFrame:
        """The expected outcomes under each plan, with a row for each unit, plan, origin and step.

        `plans` maps names to {treatment: one value, or one for each step}, or is a table.
        `origins` is "last", "all" or a list of times. By default it is "last", or the origins that
        a plan table names.
        """
        records, courses, queries = self._ask(history, plans, horizon, origins)
        answers = self._answer(records, courses, queries, progress)
        return answer_table(answers, queries, courses, records.timeline, self._schema.roles)

    def effect(
        self,
        history: Table,
        plans: PlanSpec,
        horizon: int,
        *,
        baseline: Any,
        origins: Origins = None,
        progress: bool = False,
    ) -> pd.DataFrame:
        """As `predict`, but each other plan's outcomes minus those under the plan `baseline`."""
        records, courses, queries = self._ask(history, plans, horizon, origins)
        others, base = baseline_of(queries, courses, baseline, records.timeline)
        answers = self._answer(records, courses, queries, progress)
        return answer_table(
            answers[others] - answers[base],
            queries[others],
            courses,
            records.timeline,
            self._schema.roles,
        )

    def evaluate(
        self, table: Table, horizon: int, *, origins: Origins = "all", progress: bool = False
    ) -> pd.DataFrame:
        """The error under the treatments really given, beside carrying the last value forward.

        This is a forecasting score. It cannot show whether effects are right.
        """
        horizon, names = whole("horizon", horizon, 1, limits.HORIZON), self._schema.roles.outcomes
        records = self._schema.read(table)
        unit, step = find_origins(
            "all" if origins is None else origins, records.timeline, self._schema.roles
        )
        followed = step < records.timeline.lengths[unit] - 1
        if not followed.any():
            raise InputError("no origin has a later row to be scored on; choose earlier origins")
        unit, step = unit[followed], step[followed]
        records = _through(records, unit, step + horizon)
        series = self._schema.encode(records)
        measured = np.stack([records.values[name] for name in names], 1)
        origin, last = series.starts[unit] + step, (series.starts + series.lengths - 1)[unit]
        ahead = np.arange(1, min(horizon, (last - origin).max()) + 1)

        def following(some: np.ndarray) -> np.ndarray:
            return np.minimum(origin[some, None] + ahead, last[some, None])

        sums = np.zeros((3, horizon, len(names)))
        for some, answers in self._forecast(
            series,
            unit,
            step,
            len(ahead),
            lambda some: series.streams[0][following(some)],
            progress,
        ):
            truth, level = measured[following(some)], series.levels[origin[some], None]
            scored = (origin[some, None] + ahead <= last[some, None])[..., None] & ~np.isnan(
                truth + level
            )
            terms = (1, (answers - truth) ** 2, (level - truth) ** 2)
            sums[:, : len(ahead)] += [np.where(scored, term, 0).sum(0) for term in terms]
        count, error, carried = (x.T.ravel() for x in sums)
        divisor = np.where(count > 0, count, np.nan)
        return pd.DataFrame(
            {
                "outcome": np.repeat(names, horizon),
                "step": np.tile(np.arange(1, horizon + 1), len(names)),
                "n": count.astype(np.int64),
                "rmse": np.sqrt(error / divisor),
                "carry_forward_rmse": np.sqrt(carried / divisor),
            }
        )

    def start(self, history: Table) -> State:
        """Reads histories once, for many later calls of `append` and `predict`."""
        return State(self._schema, self._engine, history)

    def save(self, path: str | os.PathLike) -> None:
        """Writes one safetensors file. If that fails, a file already there is left as it was."""
        write_model(self._fitted, path)

    def _ask(
        self, history: Table, plans: PlanSpec, horizon: int, origins: Origins
    ) -> tuple[Records, Plans, Queries]:
        records = self._schema.read(history)
        courses = read_plans(plans, self._schema, records.timeline, horizon)
        return (
            records,
            courses,
            find_queries(courses, origins, records.timeline, self._schema.roles),
        )

    def _answer(
        self, records: Records, courses: Plans, queries: Queries, progress: bool
    ) -> np.ndarray:
        series = self._schema.encode(_through(records, queries.unit, queries.step))
        answers = np.empty((len(queries.unit), courses.horizon, len(self._schema.outcomes)))
        for some, found in self._forecast(
            series,
            queries.unit,
            queries.step,
            courses.horizon,
            lambda some: courses.inputs[queries.course[some]],
            progress,
        ):
            answers[some] = found
        return answers

    def _forecast(
        self,
        series: Series,
        unit: np.ndarray,
        step: np.ndarray,
        horizon: int,
        plans: Callable[[np.ndarray], np.ndarray],
        progress: bool,
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        with tqdm(
            total=len(unit),
            desc="rolling out",
            unit="plan",
            unit_scale=True,
            disable=not progress,
            delay=1,
            leave=False,
        ) as bar:
            for some, answers in forecast(
                self._engine, self._schema.decode, series, unit, step, horizon, plans
            ):
                bar.update(len(some))
                yield some, answers


def load(
    path: str | os.PathLike, *, backend: str = "auto", device: str | torch.device = "cpu"
) -> Model:
    """Opens a saved model, or the best weights in a checkpoint, on any backend and device."""
    return Model(read_model(path)[0], backend, device)
