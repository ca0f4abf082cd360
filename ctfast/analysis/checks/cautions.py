"""Warns where a question leaves what the training table gives evidence about."""

import numpy as np

from ctfast.base import limits
from ctfast.base.errors import listing, warn
from ctfast.data.plans.plans import Plans, PlanSpec
from ctfast.data.plans.question import Origins, Queries, Question, read_question
from ctfast.data.table.panel import Panel
from ctfast.data.table.schema import Histories, Schema
from ctfast.stored.record import Fitted, Support, most_seldom

_FAR = 1.5  # times the horizon that was trained
_AT_ONCE = 1 << 14  # queries
_CHECKED = 100_000  # past this many, an even sample is checked


def _warn(plan: object, problem: str) -> None:
    warn(
        f"the plan {plan!r} leaves the support of the data: {problem}; its predictions there are "
        "extrapolation"
    )


def warn_of_horizon(depth: int | None, horizon: int) -> None:
    """Warns of a horizon far past `depth`, which is the one that was trained, if any."""
    if depth and horizon > _FAR * depth:
        warn(
            f"a horizon of {horizon:,} is far past the {depth} that this model was trained for, so "
            "its later steps are extrapolation; fit with a larger horizon (--horizon, at most "
            f"{limits.DEPTH})"
        )


def warn_of_doses(schema: Schema, plans: Plans) -> None:
    regimes = plans.regimes
    for k, treatment in enumerate(schema.treatments):
        if not treatment.given:
            continue
        doses = regimes.values[..., k]
        if regimes.rule is not None:  # a rule stands for the first such dose that it may give
            choices = (np.array(rule.choices) for rule in regimes.rules)
            first = np.array([[*x[treatment.never_given(x)], np.nan][0] for x in choices] + [0])
            doses = np.where(regimes.rule[..., k] < 0, doses, first[regimes.rule[..., k]])
        if (outside := treatment.never_given(doses)).any():
            span = ("0 and " if treatment.skipped else "") + "{:g} to {:g}".format(*treatment.given)
            had = ", ".join(f"{x:g}" for x in treatment.values) or span
            plan = plans.names[plans.plan[outside.any(1).argmax()]]
            dose = doses[outside][0]
            _warn(plan, f"it gives {treatment.name!r} {dose:g}, and training had {had}")


def _unsupported(support: Support, question: Question[Histories], queries: Queries) -> np.ndarray:
    """Marks the [queries, treatments] where a regime does what such units almost never get."""
    histories = question.histories
    schema = histories.schema
    regimes, regime = np.unique(queries.regime, return_inverse=True)
    classes = schema.treatment_classes(question.plans.regimes.values[regimes])
    last = schema.treatment_classes(histories.before[histories.starts[queries.unit] + queries.step])
    usual = np.all(support.together(classes), axis=1)
    switches = classes[:, :-1], classes[:, 1:]
    usual &= support.follows(*switches).all(1)
    usual &= support.seldom(*switches).sum(1) <= most_seldom(classes.shape[1])
    first = classes[regime, 0]
    unusual = ~(usual[regime] & support.follows(last, first))
    summaries = histories.encoded.summaries(queries.unit, queries.step)
    for k, likely in enumerate(support.likely(summaries, last)):
        unusual[:, k] |= ~likely[np.arange(len(first)), first[:, k]] & (first[:, k] >= 0)
    return unusual


def _warn_of_plans(support: Support, question: Question[Histories]) -> None:
    queries = question.queries
    if len(queries.unit) > _CHECKED:
        queries = queries[np.random.default_rng(0).integers(len(queries.unit), size=_CHECKED)]
    plan = question.plans.plan[queries.regime]
    parts = np.array_split(np.arange(len(plan)), -(-len(plan) // _AT_ONCE))
    outside = np.concatenate([_unsupported(support, question, queries[x]) for x in parts])
    counts = np.bincount(plan, outside.any(1))
    if not counts.any():
        return
    shares = counts / np.maximum(np.bincount(plan), 1)
    worst = shares.argmax()
    name = question.histories.schema.roles.treatments[outside[plan == worst].sum(0).argmax()]
    problem = (
        f"for {100 * shares[worst]:.3g}% of the histories it gives {name!r} in a way that such "
        "units almost never get"
    )
    if others := np.count_nonzero(counts) - 1:
        problem += f" (for some, this holds of {others} more of the plans)"
    _warn(question.plans.names[worst], problem)


def warn_of_ended(schema: Schema, values: dict[str, np.ndarray], unit: np.ndarray) -> None:
    """Warns of units that have ended. `values` holds the final outcomes at their origins."""
    for name in schema.final:
        if (ended := values[name] == 1).any():
            warn(
                f"{len(np.unique(unit[ended])):,} units already have {name!r} at their origin. "
                "Nothing followed that in training, so their predictions mean nothing; leave them "
                "out, or choose origins before their end"
            )


def warn_of_ended_origins(
    histories: Histories, as_given: Panel, unit: np.ndarray, step: np.ndarray, origins: Origins
) -> None:
    """Warns of units that ended by their origin. Under within-row timing an origin precedes its
    row's events, but a question from the last rows is about the future, so those count too."""
    schema = histories.schema
    from_last = origins is None or (isinstance(origins, str) and origins == "last")
    if schema.roles.within_row and from_last:
        rows = as_given.timeline.starts[unit] + step
        warn_of_ended(schema, {name: as_given.values[name][rows] for name in schema.final}, unit)
    elif schema.final:
        warn_of_ended(schema, histories.snapshot(unit, step, whole=False).values, unit)


def warn_of_hazards(schema: Schema, wanted: bool) -> None:
    """Warns that some figures are hazards, easily taken for risks, unless those were `wanted`."""
    if schema.undeclared and not wanted:
        warn(
            f"nothing follows a 1 in {listing(schema.undeclared)}, so its figures are hazards: "
            "chances at one step, for a unit that has come that far. For the risk by each step, "
            f"fit with events={schema.undeclared} (--events)"
        )


def warn_of_no_interval(schema: Schema, interval: float | None) -> None:
    if interval is not None and all(schema.outcome_groups):
        warn(
            "an outcome that is 0 or 1 has no interval, so the bounds are empty; average_effect "
            "gives a confidence interval for an effect on it"
        )


def checked_question(
    fitted: Fitted, panel: Panel, given: PlanSpec, horizon: int, origins: Origins
) -> Question[Histories]:
    """Reads a question, and gives every warning that it calls for."""
    question = read_question(fitted.schema, panel, given, horizon, origins)
    plans = question.plans
    warn_of_horizon(fitted.depth, plans.horizon)
    warn_of_doses(fitted.schema, plans)
    if fitted.support:
        _warn_of_plans(fitted.support, question)
    chosen = origins if plans.origin is None else plans.origin
    queries = question.queries
    warn_of_ended_origins(question.histories, panel, queries.unit, queries.step, chosen)
    return question
