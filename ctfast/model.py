"""Defines a fitted model, and all that can be asked of it."""

import os
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch

from ctfast.analysis.averages import average_table
from ctfast.analysis.checks import cautions
from ctfast.analysis.checks.diagnosis import Diagnosis, diagnose
from ctfast.analysis.checks.observed import ObservedOrigins
from ctfast.analysis.checks.scoring import calibrate, natural_course, pooled, score
from ctfast.analysis.search import Goal, Options, Search, usual_beam
from ctfast.base import limits
from ctfast.base.atomic import as_path, check_writable
from ctfast.base.errors import InputError, whole
from ctfast.data.files import History, Table
from ctfast.data.plans.plans import PlanSpec
from ctfast.data.plans.question import Origins, Question, check_size, find_origins, with_marks
from ctfast.data.table.learning import read_weights
from ctfast.data.table.roles import Ranges
from ctfast.data.table.schema import Histories
from ctfast.dataset import is_folder
from ctfast.engine.backends import find_backend, find_device
from ctfast.engine.methods import Ability, require
from ctfast.engine.rollout import Ensemble, checked_interval
from ctfast.fitted_network import FittedNetwork
from ctfast.parts import each_part
from ctfast.serving.appending import first_rows
from ctfast.serving.state import State
from ctfast.stored.model_file import packed, read_model, unpacked, write_model
from ctfast.stored.record import Fitted
from ctfast.stored.state_file import read_state

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ERRORS = 2_000_000  # origins times steps, in a calibration


class Model:
    """Holds a fitted Causal Transformer, as `ctfast.fit` and `ctfast.load` give it."""

    def __init__(self, fitted: Fitted, backend: str, device: str | torch.device) -> None:
        self._fitted = fitted
        self._schema = fitted.schema
        self._device = find_device(device)
        self._backend = find_backend(backend, self._device)
        self._ensemble = fitted.on(self._backend, self._device)

    def __repr__(self) -> str:
        roles = self._schema.roles
        return (
            f"<ctfast.Model of {', '.join(roles.outcomes)} under {', '.join(roles.treatments)}; "
            f"method {self._fitted.method.name}; backend {self._backend.name}>"
        )

    def _repr_html_(self) -> str:
        from ctfast.analysis.report import model_facts, render

        return render("summary.html", facts=model_facts(self._fitted))

    def __getstate__(self) -> tuple:
        """Gives the model file to pickle, so that a pickle names no class but this one."""
        return packed(self._fitted), self._backend.name, str(self._device)

    def __setstate__(self, state: tuple) -> None:
        file, backend, device = state
        Model.__init__(self, unpacked(*file), backend, device)

    @property
    def settings(self) -> dict[str, Any]:
        """Gives the options that the model was trained with, those that `fit` chose included."""
        first = self._fitted.networks[0]
        encodings = {outcome.name: outcome.encoding.name for outcome in self._schema.outcomes}
        chosen = {"best_epoch": first.best_epoch, "encoding": encodings}
        return self._fitted.settings | chosen | self._fitted.method.chosen(first.constants)

    @property
    def training_log(self) -> pd.DataFrame:
        """Gives the first network's losses, with a row for each epoch."""
        return pd.DataFrame(self._fitted.networks[0].log)

    def predict(
        self,
        history: History,
        plans: PlanSpec,
        horizon: int,
        *,
        origins: Origins = None,
        interval: float | None = None,
        hazards: bool = False,
        members: bool = False,
        draws: int | None = None,
        seed: int = 0,
        progress: bool = False,
    ) -> pd.DataFrame:
        """Predicts the mean outcomes, with a row for each unit, plan, origin and step.

        Args:
            history: The rows so far: a frame, a file, a list of dicts, or a Dataset or its folder.
            plans: {name: {treatment: a value, one for each step, or a rule}}, or a table of plans.
            horizon: How many steps are predicted.
            origins: The last rows to read: "last" (or a plan table's), "first", "all", some times,
                or the name of a 0/1 column.
            interval: A probability such as 0.9, which adds bounds for the unit's future outcome.
            hazards: Gives each event's hazard at a step, in place of its risk by then.
            members: Gives each ensemble member's and refit's own answers, in place of the mean.
            draws, seed: The number and the seed of G-computation's futures.
            progress: Shows a progress bar.

        Example: model.predict("new.csv", {"on": {"vent": 1}, "wean": {"vent": [1, 0, 0]}}, 3)
        """
        if members and interval is not None:
            raise InputError("an interval is that of the whole ensemble; leave members or it out")
        ensemble = self._ensemble.asked(draws, seed, interval, hazards, progress)
        cautions.warn_of_no_interval(self._schema, interval)

        def answer(part: History) -> pd.DataFrame:
            question = self._question(part, plans, horizon, origins)
            if members:  # a member takes its share of the draws, and a refit takes them all
                refits = [x.asked(draws, seed, interval, hazards, progress) for x in self._refits()]
                return self._by_member(question, ensemble.members() + refits)
            return question.table(question.answers(ensemble))

        return self._in_one_frame(answer, history, progress)

    def _in_one_frame(
        self, answer: Callable[[History], pd.DataFrame], history: History, progress: bool
    ) -> pd.DataFrame:
        """Answers for a table, or for each part of a prepared folder in turn."""
        if not is_folder(history):
            return answer(history)
        sizes = []

        def job(_: int, part: History) -> pd.DataFrame:
            sizes.append(len(frame := answer(part)))
            check_size(sum(sizes))
            return frame

        return pd.concat(
            each_part(history, self._schema, job, progress=progress), ignore_index=True
        )

    def _by_member(self, question: Question, networks: list[Ensemble]) -> pd.DataFrame:
        """Gives each network's own table: the members', and then the refits'."""
        roles = self._schema.roles
        check_size(len(self._fitted.networks) * len(question.queries.unit) * question.plans.horizon)
        tables = []
        for index, network in enumerate(networks):
            table = question.table(question.answers(network))
            table.insert(0, roles.own_name("member"), index)
            table.insert(1, roles.own_name("refit"), index >= len(self._fitted.ensemble))
            tables.append(table)
        return pd.concat(tables, ignore_index=True)

    def effect(
        self,
        history: Table,
        plans: PlanSpec,
        horizon: int,
        *,
        baseline: Any,
        origins: Origins = None,
        hazards: bool = False,
        draws: int | None = None,
        seed: int = 0,
        progress: bool = False,
    ) -> pd.DataFrame:
        """Predicts each plan's outcomes minus those under a baseline plan, for each history.

        Args:
            baseline: The name of that plan.
            history, plans, horizon, origins, hazards, draws, seed, progress: As for `predict`.

        Example: model.effect("new.csv", {"on": {"vent": 1}, "off": {"vent": 0}}, 3, baseline="off")
        """
        ensemble = self._ensemble.asked(draws, seed, hazards=hazards, progress=progress)
        cautions.warn_of_hazards(self._schema, hazards)

        def answer(part: History) -> pd.DataFrame:
            question = self._question(part, plans, horizon, origins)
            others, base = question.against(baseline)
            answers = question.answers(ensemble)
            compared = replace(question, queries=question.queries[others])
            return compared.table(answers[others] - answers[base])

        return self._in_one_frame(answer, history, progress)

    def average_effect(
        self,
        history: Table,
        plans: PlanSpec,
        horizon: int,
        *,
        baseline: Any,
        by: str | None = None,
        weights: str | None = None,
        origins: Origins = None,
        interval: float | None = None,
        hazards: bool = False,
        draws: int | None = None,
        seed: int = 0,
        progress: bool = False,
    ) -> pd.DataFrame:
        """Averages `effect` over the histories.

        Args:
            by: A column, within whose subgroups the means are taken.
            weights: A column of survey weights.
            interval: The level of a confidence interval, for a model fitted with `refits`.
            history, plans, horizon, baseline, origins, hazards, draws, seed, progress:
                As for `effect`.

        Example: model.average_effect("icu.csv", plans, 3, baseline="off", by="age")
        """
        ensembles = [self._ensemble]
        if interval is not None:
            interval = checked_interval(interval)
            if len(self._fitted.refits) < limits.FEWEST_REFITS:
                raise InputError(
                    "a confidence interval needs networks refitted on resampled units; fit with "
                    "refits=20 (--refits 20)"
                )
            ensembles += self._refits()
        question = self._question(history, plans, horizon, origins)
        cautions.warn_of_hazards(self._schema, hazards)
        survey = None
        if weights is not None:
            timeline = question.histories.timeline
            survey = read_weights(history, self._schema.roles, timeline, weights)
        answers = (
            question.answers(x.asked(draws, seed, hazards=hazards, progress=progress))
            for x in ensembles
        )
        return average_table(question, baseline, by, answers, interval, survey)

    def search(
        self,
        history: Table,
        horizon: int,
        *,
        minimise: str | None = None,
        maximise: str | None = None,
        within: Ranges | None = None,
        over: str | None = None,
        choices: Mapping[str, Any] | None = None,
        costs: Mapping[str, Any] | None = None,
        budget: float | None = None,
        best: int = 3,
        beam: int | None = None,
        supported: bool = True,
        origins: Origins = None,
        draws: int | None = None,
        seed: int = 0,
        progress: bool = False,
    ) -> pd.DataFrame:
        """Finds each history's best plans, numbered from 1, with their predicted outcomes.

        Args:
            minimise, maximise, within: The goal: an outcome, or {outcome: (low, high)}. Give one.
            over: Scores the "last" step or the "mean" of all, which is the default with `within`.
            choices: {treatment: the values to try}.
            costs: {treatment: a number, or one for each level}.
            budget: The most that a plan may cost. Without it, costs are added to the score.
            best: How many plans each history gets.
            beam: How many beginnings of plans are kept at each step.
            supported: Leaves out the plans that are outside the support of the data.
            history, horizon, origins, draws, seed, progress: As for `predict`.

        Example: model.search("new.csv", 6, within={"dbp": (60, 80)}, budget=2)
        """
        schema = self._schema
        horizon = whole("horizon", horizon, 1, limits.HORIZON)
        best = whole("best", best, 1, limits.BEAM)
        support = self._fitted.support if supported else None
        if supported and support is None:
            raise InputError(
                "this model has no record of the data's support, being a checkpoint or of format "
                "version 1; fit it again, or search with supported=False"
            )
        goal = Goal.of(schema, minimise, maximise, within, over)
        options = Options.of(schema, choices, costs, budget, support)
        usual = max(usual_beam(self._ensemble, options, horizon), best)
        beam = whole("beam", usual if beam is None else beam, 1, limits.BEAM)
        ensemble = self._ensemble.asked(draws, seed, progress=progress)
        panel = schema.read(history)
        marked = with_marks(schema, history, origins)
        unit, step = find_origins(marked, panel.timeline, schema.roles)
        check_size(len(unit) * best * horizon)
        histories = Histories.through(schema, panel, unit, step)
        cautions.warn_of_horizon(self._fitted.depth, horizon)
        cautions.warn_of_ended_origins(histories, panel, unit, step, origins)
        return Search(ensemble, histories, unit, step, goal, options, horizon, beam, best).run()

    def evaluate(
        self,
        table: Table,
        horizon: int,
        *,
        origins: Origins = "all",
        interval: float | None = None,
        draws: int | None = None,
        seed: int = 0,
        progress: bool = False,
    ) -> pd.DataFrame:
        """Scores forecasts under the treatments really given, which cannot prove effects right.

        A number gets its error, beside that of carrying the last value forward. An event gets its
        Brier score and the calibration of its risks.

        Args:
            table: Records that training did not see.
            interval: A probability such as 0.9, which adds that interval's coverage.
            horizon, origins, draws, seed, progress: As for `predict`.

        Example: model.evaluate("test.csv", 5)
        """
        ensemble = self._ensemble.asked(draws, seed, interval, progress=progress)
        origins = "all" if origins is None else origins

        def scores(_: int, part: Any) -> pd.DataFrame:
            observed = ObservedOrigins.read(self._schema, part, origins, horizon)
            return score(ensemble, observed, int(horizon))

        if is_folder(table):
            return pooled(each_part(table, self._schema, scores, progress=progress))
        return scores(0, table)

    def natural_course(
        self,
        table: Table,
        horizon: int,
        *,
        origins: Origins = "first",
        draws: int | None = None,
        seed: int = 0,
        progress: bool = False,
    ) -> pd.DataFrame:
        """Compares each event's risk under the records' own way of treating with the observed one.
        G-computation also compares each other column's mean.

        Args:
            table: The records.
            horizon, origins, draws, seed, progress: As for `predict`.

        Example: model.natural_course("cohort.csv", 12)
        """
        origins = "first" if origins is None else origins
        observed = ObservedOrigins.read(self._schema, table, origins, horizon)
        ensemble = self._ensemble.asked(draws, seed, progress=progress)
        return natural_course(ensemble, observed, int(horizon))

    def calibrate(self, table: Table, horizon: int) -> "Model":
        """Gives a copy with conformal intervals up to `horizon` steps, from the units of `table`.
        They must be new to the model.

        Example: model.calibrate("other_site.csv", 12).predict(history, plans, 12, interval=0.9)
        """
        require(self._fitted.method, Ability.CALIBRATION, "intervals")
        horizon = whole("horizon", horizon, 1, limits.HORIZON)
        histories = Histories.whole(self._schema, self._schema.read(table))
        kept = self._fitted.kept(histories)
        unseen = ObservedOrigins.held_out(histories, kept, _ERRORS // horizon)
        if not len(unseen.unit):
            raise InputError("the table has no unit with two rows that training did not see")
        calibrated = replace(self._fitted, calibration=calibrate(self._ensemble, unseen, horizon))
        return Model(calibrated, self._backend.name, self._device)

    def diagnose(self, table: Table, horizon: int = 5, *, progress: bool = False) -> Diagnosis:
        """Checks how far the model can be trusted on `table`, its training table or another.
        Forecasts are scored for `horizon` steps, and `progress` shows a bar.

        Example: model.diagnose("icu.csv").overlap
        """
        return diagnose(self._fitted, self._ensemble, table, horizon, progress)

    def report(
        self,
        table: Table,
        path: str | os.PathLike,
        plans: PlanSpec | None = None,
        horizon: int = 5,
        *,
        baseline: Any = None,
        by: str | None = None,
        origins: Origins = None,
        progress: bool = False,
    ) -> None:
        """Writes the diagnosis, and the answers under any plans, as a self-contained HTML page.

        Args:
            table: The training table, or other records.
            path: The file to write.
            plans, horizon, baseline, by, origins, progress: As for `average_effect`.

        Example: model.report("icu.csv", "report.html", plans, 3)
        """
        from ctfast.analysis.report.pages import answer_plans, write_page

        check_writable(as_path(path))
        answered = None
        if plans is not None:
            ensembles = [self._ensemble, *self._refits()]
            # At their last rows, most units have ended, or can no longer change their treatment.
            support = self._fitted.support
            too_late = self._schema.events or (support and support.lasting.any())
            if origins is None and too_late and isinstance(plans, Mapping):
                origins = "first"
            asked = table, plans, horizon, with_marks(self._schema, table, origins)
            answered = answer_plans(self._fitted, ensembles, asked, baseline, by, progress)
        elif not (baseline is by is origins is None):
            raise InputError("baseline, by and origins go with plans; give some")
        write_page(path, self._fitted, self.diagnose(table, horizon, progress=progress), answered)

    def plot(
        self,
        history: Table,
        plans: PlanSpec,
        horizon: int,
        *,
        units: Any = None,
        origin: Any = None,
        interval: float | None = None,
    ) -> "Figure":
        """Draws a few units' histories, and their predicted outcomes under each plan.

        Args:
            units: The units to show; by default the first three.
            origin: The time from which they are predicted; by default each one's last.
            history, plans, horizon, interval: As for `predict`.

        Example: model.plot("new.csv", plans, 6, units=[17]).savefig("unit.png")
        """
        from ctfast.analysis.report.figures import curves, of_units, with_every_letter

        ensemble = self._ensemble.asked(draws=None, seed=0, interval=interval)
        origins = None if origin is None else [origin]
        question = of_units(self._question(history, plans, horizon, origins), units)
        return with_every_letter(curves(question, question.answers(ensemble)))

    def start(self, history: History | None = None) -> State:
        """Reads a `history`, if there is one, for many later calls of `append` and `predict`.

        Example: state = model.start("so_far.csv")
        """
        update = None if history is None else first_rows(self._schema, history)
        return State(self._fitted, self._ensemble, update)

    def restore(self, path: str | os.PathLike) -> State:
        """Opens the file at `path`, which `State.save` wrote for this model.

        Example: state = model.restore("units.state")
        """
        return State(self._fitted, self._ensemble, read_state(path, self._fitted))

    def network(self) -> FittedNetwork:
        """Gives a torch module with a copy of the weights, on the model's device.

        Example: network = model.network(); phi = network.embed(*network.encode(history))
        """
        return FittedNetwork(self._fitted, self._backend.name).to(self._device)

    def with_network(self, network: FittedNetwork) -> "Model":
        """Gives a copy with the weights of `network`, as after fine-tuning. It has no refits, and
        no intervals until it is calibrated.

        Example: tuned = model.with_network(network)
        """
        network = getattr(network, "_orig_mod", network)  # if it was compiled
        fitted = network.fitted() if isinstance(network, FittedNetwork) else None
        own = asdict(self._schema), self._fitted.settings | {"refits": 0}
        if fitted is None or (asdict(fitted.schema), fitted.settings) != own:
            raise InputError("with_network takes what this model's network() gave")
        return Model(fitted, self._backend.name, self._device)

    def save(self, path: str | os.PathLike) -> None:
        """Writes a safetensors file at `path`. If that fails, a file there is left as it was.

        Example: model.save("model.safetensors")
        """
        write_model(self._fitted, path)

    def _question(
        self, history: History, plans: PlanSpec, horizon: int, origins: Origins
    ) -> Question[Histories]:
        panel = self._schema.read(history)
        origins = with_marks(self._schema, history, origins)
        return cautions.checked_question(self._fitted, panel, plans, horizon, origins)

    def _refits(self) -> list[Ensemble]:
        return [self._fitted.on(self._backend, self._device, [x]) for x in self._fitted.refits]


def load(
    path: str | os.PathLike, *, backend: str = "auto", device: str | torch.device = "cpu"
) -> Model:
    """Opens the model at `path`, or a checkpoint's best weights, on any `backend` and `device`.

    Example: model = ctfast.load("model.safetensors", device="cuda")
    """
    return Model(read_model(path)[0], backend, device)
