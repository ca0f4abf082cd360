"""What a report says of some plans: single units' curves, and average and subgroup effects."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from ctfast.artifact.record import Fitted
from ctfast.base import limits
from ctfast.base.errors import InputError
from ctfast.base.notices import collected
from ctfast.checks.cautions import checked_question
from ctfast.checks.follow_up import FollowUp
from ctfast.population.averages import average_table, mean_risks
from ctfast.report.diagnosis import INTERVAL
from ctfast.report.figures import curves, of_units, risk_curves
from ctfast.rollout.ensemble import Ensemble
from ctfast.rollout.question import Question
from ctfast.table.files import Table
from ctfast.table.histories import Histories
from ctfast.table.plans import Plans, PlanSpec
from ctfast.table.queries import Origins
from ctfast.table.schema import Schema

# The most that the averages take.
_HISTORIES = 2000
_DRAWS = 10
_SUBGROUPINGS = 4


@dataclass(frozen=True)
class Answered:
    plans: pd.DataFrame
    warnings: list[str]
    curves: Figure
    bounded: bool  # whether the curves have intervals
    baseline: object
    averages: pd.DataFrame | None  # None for a single plan
    subgroups: dict[str, pd.DataFrame]  # at the last step
    risks: Figure | None  # of any events


def plan_table(schema: Schema, plans: Plans) -> pd.DataFrame:
    rule_texts = np.array([*(rule.text for rule in plans.courses.rules), ""], object)
    rows = []
    for index, name in enumerate(plans.names):
        courses = plans.courses[plans.plan == index]
        row = {schema.roles.own_name("plan"): str(name)}
        for k, treatment in enumerate(schema.treatments):
            values = courses.values[..., k]
            steps = [str(x) for x in treatment.spelled(np.nan_to_num(values[0]))]
            same = np.array_equal(values, np.broadcast_to(values[0], values.shape), equal_nan=True)
            if courses.rule is not None:
                texts = rule_texts[courses.rule[..., k]]
                steps = [text or value for text, value in zip(texts[0], steps, strict=True)]
                same &= bool((texts == texts[0]).all())
            spelled = steps[0] if len(set(steps)) == 1 else ", ".join(steps)
            row[treatment.name] = spelled if same else "differs by unit or origin"
        rows.append(row)
    return pd.DataFrame(rows)


def _observed_risks(question: Question, table: Table) -> np.ndarray:
    """In the records, from the same origins: [steps, events]."""
    schema = question.histories.schema
    _, distinct = np.unique(question.positions, return_index=True)
    queries = question.queries[distinct]
    horizon = question.plans.horizon
    histories = Histories.through(schema, schema.read(table), queries.unit, queries.step + horizon)
    return FollowUp.of(histories, queries.unit, queries.step).risks(horizon)


def answer_plans(
    fitted: Fitted,
    ensembles: list[Ensemble],
    asked: tuple[Table, PlanSpec, int, Origins],
    baseline: object,
    by: str | None,
    progress: bool,
) -> Answered:
    """`ensembles` are the model's, then each refit's. The first plan is the usual baseline."""
    with collected() as notes:
        question = checked_question(fitted, fitted.schema.read(asked[0]), *asked[1:])
    model = ensembles[0]
    plans = question.plans
    roles = fitted.schema.roles
    positions = np.random.default_rng(0).permutation(np.unique(question.positions))
    question = question.at(positions[:_HISTORIES])

    if baseline is not None and len(plans.names) > 1:
        question.against(baseline)  # so that a wrong name is refused before any work

    few = of_units(question, None)
    bounded = model.has_interval(plans.horizon, INTERVAL)
    sampling = model.sampling(None, 0, INTERVAL if bounded else None)
    figure = curves(few, few.answers(model, sampling, False))
    draws = _DRAWS if model.draws else None
    needed = ensembles
    if len(plans.names) == 1:  # it has no effect for the refits to bound, but it may have risks
        needed = [model] if roles.events else []
    answers = [question.answers(x, x.sampling(draws, 0), progress) for x in needed]
    risks = None
    if roles.events:
        observed = _observed_risks(question, asked[0])
        risks = risk_curves(mean_risks(question, answers[0]), observed, roles.events, plans.names)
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
    described = plan_table(fitted.schema, plans)
    return Answered(described, notes, figure, bounded, baseline, averages, subgroups, risks)
