"""Writes the reports of a model and of an estimate. A page runs no script and fetches nothing."""

import base64
import io
import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from ctfast.analysis.averages import average_table
from ctfast.analysis.checks.baselines import problems
from ctfast.analysis.checks.cautions import checked_question
from ctfast.analysis.checks.diagnosis import INTERVAL, Diagnosis
from ctfast.analysis.checks.observed import ObservedOrigins
from ctfast.analysis.estimate.tables import arms_table, balance_table, group_column, with_crude
from ctfast.analysis.estimate.targeting import Analysis
from ctfast.analysis.report import figures, model_facts, render, table_facts
from ctfast.base import __version__, limits
from ctfast.base.atomic import replacing
from ctfast.base.errors import InputError, collected, listing
from ctfast.data.files import Table
from ctfast.data.plans.plans import Plans, PlanSpec
from ctfast.data.plans.question import Origins, Question
from ctfast.data.table.schema import Histories, Schema
from ctfast.engine.methods import Ability, Method, method_with
from ctfast.engine.rollout import Ensemble
from ctfast.stored.record import Fitted

# The most that the averages take.
_HISTORIES = 2000
_DRAWS = 10
_SUBGROUPINGS = 4
_OUTSIDE = 0.1  # the share of histories without overlap that is worth a caution


@dataclass(frozen=True)
class Answered:
    """Holds what a model's report shows about the user's plans."""

    plans: Plans
    warnings: list[str]
    curves: Figure
    bounded: bool  # whether the curves have intervals
    baseline: object
    averages: pd.DataFrame | None  # None for a single plan
    subgroups: dict[str, pd.DataFrame]  # at the last step
    risks: Figure | None  # of any events


def plan_table(schema: Schema, plans: Plans) -> pd.DataFrame:
    rule_texts = np.array([*(rule.text for rule in plans.regimes.rules), ""], object)
    rows = []
    for index, name in enumerate(plans.names):
        regimes = plans.regimes[plans.plan == index]
        row = {schema.roles.own_name("plan"): str(name)}
        for k, treatment in enumerate(schema.treatments):
            values = regimes.values[..., k]
            steps = [str(x) for x in treatment.spelled(np.nan_to_num(values[0]))]
            same = np.array_equal(values, np.broadcast_to(values[0], values.shape), equal_nan=True)
            if regimes.rule is not None:
                texts = rule_texts[regimes.rule[..., k]]
                steps = [text or value for text, value in zip(texts[0], steps, strict=True)]
                same &= bool((texts == texts[0]).all())
            spelled = steps[0] if len(set(steps)) == 1 else ", ".join(steps)
            row[treatment.name] = spelled if same else "differs by unit or origin"
        rows.append(row)
    return pd.DataFrame(rows)


def _observed_risks(question: Question, table: Table) -> np.ndarray:
    """Gives the records' own risks from the question's origins, [steps, events]."""
    schema = question.histories.schema
    _, distinct = np.unique(question.positions, return_index=True)
    queries = question.queries[distinct]
    horizon = question.plans.horizon
    histories = Histories.through(schema, schema.read(table), queries.unit, queries.step + horizon)
    return ObservedOrigins(histories, queries.unit, queries.step).event_times().risks(horizon)


def answer_plans(
    fitted: Fitted,
    ensembles: list[Ensemble],
    asked: tuple[Table, PlanSpec, int, Origins],
    baseline: object,
    by: str | None,
    progress: bool,
) -> Answered:
    """Answers the plans for a report. `ensembles` are the model's, then each refit's. By default
    the first plan is the baseline."""
    with collected() as notes:
        question = checked_question(fitted, fitted.schema.read(asked[0]), *asked[1:])
    model = ensembles[0]
    plans = question.plans
    roles = fitted.schema.roles
    positions = np.random.default_rng(0).permutation(np.unique(question.positions))
    question = question.at(positions[:_HISTORIES])

    if baseline is not None and len(plans.names) > 1:
        question.against(baseline)  # so that a wrong name is refused before any work

    few = figures.of_units(question, None)
    bounded = model.has_interval(plans.horizon, INTERVAL)
    bounding = model.asked(draws=None, seed=0, interval=INTERVAL if bounded else None)
    figure = figures.curves(few, few.answers(bounding))
    draws = _DRAWS if model.draws else None
    needed = ensembles
    if len(plans.names) == 1:  # it has no effect for the refits to bound, but it may have risks
        needed = [model] if roles.events else []
    answers = [question.answers(x.asked(draws, seed=0, progress=progress)) for x in needed]
    risks = None
    if roles.events:
        risks = figures.risk_curves(question, answers[0], _observed_risks(question, asked[0]))
    averages = None
    subgroups = {}
    if len(plans.names) > 1:
        baseline = plans.names[0] if baseline is None else baseline
        interval = INTERVAL if len(ensembles) > limits.FEWEST_REFITS else None
        averages = average_table(question, baseline, None, answers, interval)
        for name in roles.static[:_SUBGROUPINGS] if by is None else [by]:
            table = average_table(question, baseline, name, answers, interval)
            step = roles.own_name("step")
            subgroups[name] = table[table[step] == plans.horizon].drop(columns=step)
    elif baseline is not None or by is not None:
        raise InputError("baseline and by need at least two plans to compare")
    return Answered(plans, notes, figure, bounded, baseline, averages, subgroups, risks)


def findings(diagnosis: Diagnosis, method: Method) -> Iterator[tuple[bool, str]]:
    """Yields the report's findings, each as whether it calls for caution and its text."""
    events = method.columns.events
    found_wanting = problems(diagnosis.rivals, events)
    for problem in found_wanting.values():
        yield True, f"The model has learned little: {problem}. Its effects may be spurious."

    errors = diagnosis.errors
    if errors is None or not errors["n"].any():
        yield True, "Nothing was held out, so the forecasts have not been tested."
    else:
        for name, rows in errors[errors["n"] > 0].groupby("outcome", sort=False):
            last = rows.iloc[-1]
            if name in events:
                poor = last["brier"] > last["constant_brier"]
                text = (
                    f"By step {last['step']}, the risk of {name} is predicted as "
                    f"{last['predicted']:.1%} on average, and observed as {last['observed']:.1%}. "
                    f"The Brier score is {last['brier']:.3g}, where giving all the same risk has "
                    f"{last['constant_brier']:.3g}."
                )
            else:
                poor = last["rmse"] >= last["carry_forward_rmse"]
                text = (
                    f"At step {last['step']}, forecasts of {name} are off by {last['rmse']:.3g} "
                    "(root mean square), where carrying the last value forward is off by "
                    f"{last['carry_forward_rmse']:.3g}."
                )
            yield poor or name in found_wanting, text

    worst = diagnosis.overlap.loc[diagnosis.overlap["almost_never"].idxmax()]
    share = worst["almost_never"]
    if share < 0.005:
        yield False, "No sign of poor overlap: nearly all histories sometimes get each treatment."
    else:
        weakest = f"Overlap is weakest for {worst['treatment']} = {worst['value']}"
        yield share > _OUTSIDE, f"{weakest}: {share:.0%} of histories almost never get it next."

    feedback = diagnosis.feedback
    names = listing(feedback.loc[feedback["confounds"].astype(bool), "covariate"], 6, str)
    found = f"Some covariates drive both treatment and outcome ({names})."
    if names and Ability.FEEDBACK in method.abilities:
        yield False, f"{found} This model allows for them, by {method.title}."
    elif names:
        better = method_with(Ability.FEEDBACK).title
        yield (
            True,
            f"{found} This model does not see them after the origin, so its effects beyond one "
            f"step may be wrong, even in sign. Fit again with {better}.",
        )
    elif len(feedback):
        yield False, "No covariate was found to drive both treatment and outcome."

    if diagnosis.leaving["left_early"].any():
        meaning = "Predictions are for a unit that is still observed."
        if events:
            meaning = "Risks are those that would hold if no one were censored."
        yield True, f"Some units leave early. {meaning}"
    yield True, "No check can show that the table holds every cause of both treatment and outcome."


def _svg(figure: Figure) -> str:
    """Gives a figure as an SVG URL. Its text is left to the browser, which has more fonts."""
    svg = io.BytesIO()
    # The filter stays, and holds for this module alone: undoing it would race with other threads.
    warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not", module=__name__)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"


def _sentence(warning: str) -> str:
    return f"{warning[0].upper()}{warning[1:]}."


def _write_html(path: str | os.PathLike, template: str, **values: Any) -> None:
    page = render(template, svg=_svg, plan_table=plan_table, version=__version__, **values)
    with replacing(path) as temporary:
        temporary.write_text(page, encoding="utf-8")


def write_page(
    path: str | os.PathLike, fitted: Fitted, diagnosis: Diagnosis, answered: Answered | None
) -> None:
    notes = [(True, _sentence(text)) for text in answered.warnings] if answered else []
    feedback = diagnosis.feedback.sort_values("confounds", ascending=False, kind="stable")
    strengths = feedback.select_dtypes("float")
    feedback = feedback.assign(**strengths.where(strengths > 0))
    _write_html(
        path,
        "page.html",
        fitted=fitted,
        facts=model_facts(fitted),
        diagnosis=diagnosis,
        answered=answered,
        findings=[*notes, *findings(diagnosis, fitted.method)],
        correlations=feedback.rename(columns=lambda name: name.replace("_", " ")),
        figures=figures,
    )


def write_estimate(
    path: str | os.PathLike,
    analysis: Analysis,
    frames: dict[str, pd.DataFrame | None],
    interval: float,
    warnings: list[str],
) -> None:
    study = analysis.study
    means, effects = with_crude(analysis, frames["means"], frames["effects"])
    rows = study.rows
    units = np.unique(rows.unit[rows.origins])
    weights = study.sample.weights[units]
    facts = table_facts(study.schema) | {"Outcomes": ", ".join(study.schema.roles.outcomes)}
    _write_html(
        path,
        "estimate.html",
        study=study,
        facts=facts,
        cautions=[_sentence(text) for text in warnings],
        units=len(units),
        from_first=not rows.step[rows.origins].any(),
        clusters=len(np.unique(study.sample.clusters[units])),
        weighted=weights.min() < weights.max(),
        arms=arms_table(analysis),
        balance=balance_table(analysis),
        keys=["plan", *filter(None, [group_column(study)])],
        level=f"{100 * interval:g}%",
        figure=figures.estimates(study, frames["means"], frames["effects"], frames["support"]),
        **frames | {"means": means, "effects": effects},
    )
