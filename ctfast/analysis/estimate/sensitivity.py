"""Says how strong hidden confounding must be to explain an effect, beside the measured columns.

It has the strength b if, at every step and at equal history, those with one more unit of treatment
would have had outcomes higher by b under the same plan. An effect is then too high by b times the
difference between the plans' *exposures*: the sum over the steps of one treatment input, as planned
minus as it would have been given.
"""

import numpy as np
import pandas as pd

from ctfast.analysis.estimate.regressors import additive_designs
from ctfast.analysis.estimate.sequential import Backward, Step, find_tails, magnitudes
from ctfast.analysis.estimate.study import Study
from ctfast.analysis.estimate.tables import by_outcome, difference, keyed, ratio
from ctfast.analysis.estimate.targeting import Analysis, from_totals
from ctfast.engine.nn.regression import linear
from ctfast.engine.rollout import exclusive

_LOG_RATIO = 0.91  # of risks, for a difference of one standard deviation (VanderWeele and Ding)
_LEARNED_FROM = 30_000  # transitions, about


def _exposed_input(study: Study, plan: int) -> int:
    """Finds the treatment input in which a plan differs most from the baseline."""
    pairs, counts = np.unique(study.regimes[[plan, study.baseline]].T, axis=0, return_counts=True)
    distance = counts @ [np.abs(study.inputs(a) - study.inputs(b)).mean(0) for a, b in pairs]
    # Of a level taken up and one given up, the first: the strength is that of the plan's own.
    rise = study.inputs(study.regimes[plan, 0]) - study.inputs(study.regimes[study.baseline, 0])
    return int(np.argmax(distance + 1e-4 * rise.mean(0)))


def _plug_in_totals(study: Study, names: list[str], exposed: list[int]) -> np.ndarray:
    """Gives mean totals by linear regressions, as [plans, subgroups, steps, totals]. Each outcome
    has one with all the columns, and one without each of `names`. Then come the chance of being at
    risk, and each step's share of the exposures. Survival always reads all the columns."""
    rows = study.rows
    designs, owners = additive_designs(study)
    nothing = np.array([], int)
    left_out = [nothing, *(np.flatnonzero(owners == name) for name in names)]
    kept = np.random.default_rng(0).random(len(rows.unit)) < _LEARNED_FROM / rows.learned.sum()
    learning = study.learning_weights * kept
    fitted = []
    for y in (rows.outcomes / rows.magnitudes).T:
        targets = np.tile(y[:, None], len(left_out))
        fitted.append(linear(designs[0], targets, learning * rows.seen * ~np.isnan(y), left_out))
    outcomes = np.arange(len(fitted)).repeat(len(left_out))
    is_event = study.is_event[outcomes]
    steps = []
    for assignment, design in enumerate(designs):
        expected = design.x @ np.hstack(fitted) * magnitudes(study, outcomes)
        survival = 1 - exclusive(expected[:, :: len(left_out)].clip(0) * study.is_event).sum(1)
        exposures = (study.inputs(assignment) - study.inputs(0))[:, exposed]
        at_once = np.column_stack([expected * is_event, np.zeros_like(survival), exposures])
        means = np.column_stack(
            [expected * ~is_event, np.ones_like(survival), np.zeros_like(exposures)]
        )
        steps.append(Step(design, at_once, means, survival))
    outcomes = np.append(outcomes, [-1] * (1 + len(exposed)))
    left_out = left_out * len(fitted) + [nothing] * (1 + len(exposed))

    # A total's mean is linear in the mean of the columns, which differs with the outcome's level.
    totals = np.zeros((len(study.regimes), len(study.groups), study.horizon, len(outcomes)))
    columns = np.zeros((*totals.shape[:2], len(designs[0].groups), len(outcomes)))
    for plan, step in enumerate(steps[k] for k in study.regimes[:, 0]):
        for group, origins in enumerate(study.groups.values()):
            at = rows.origins[origins]
            totals[plan, group, 0] = study.shares(origins) @ step.totals(at)
            weights = (study.shares(origins) * step.survival[at])[:, None]
            columns[plan, group] = step.design.x[at].T @ (weights * magnitudes(study, outcomes, at))
    tails = find_tails(study.regimes)
    backward = Backward(study, steps, tails, learning * rows.onward, outcomes, left_out)
    for length, (own, found) in enumerate(zip(tails, backward.coefficients(), strict=True), 1):
        totals[:, :, length] = np.einsum("pgct,cpt->pgt", columns, found[:, own.after[:, 0]])
    return totals


def _e_value(risk_ratio: np.ndarray) -> np.ndarray:
    larger = np.maximum(risk_ratio, 1 / risk_ratio)
    return larger + np.sqrt(larger * (larger - 1))


def _nearer_end(effect: dict[str, np.ndarray], null: float) -> np.ndarray:
    """Gives the value in the interval that is nearest to no effect."""
    return np.clip(null, effect["low"], effect["high"])


def _deviations(study: Study) -> np.ndarray:
    """Gives each outcome's standard deviation in the records at each step, [horizon, outcomes]."""
    rows = study.rows
    values = np.where(rows.paths[..., None] >= 0, rows.outcomes[rows.paths], np.nan)
    deviation = pd.DataFrame(values.reshape(len(values), -1)).std()
    return deviation.where(deviation > 0).to_numpy().reshape(values.shape[1:]) * rows.scales


def sensitivity_table(analysis: Analysis, interval: float, strength: float | None) -> pd.DataFrame:
    """Gives a row for each difference."""
    study = analysis.study
    names = [*study.schema.roles.covariates, *study.schema.roles.static]
    exposed = {plan: _exposed_input(study, plan) for plan in study.others}
    inputs = sorted(set(exposed.values()))
    scales = [x.scale for x in study.schema.treatments for _ in range(x.width)]
    totals = _plug_in_totals(study, names, inputs)
    at_risk = totals.shape[-1] - len(inputs) - 1
    deviations = _deviations(study)
    parts = []
    for (plan, group), means in analysis.found.items():
        if plan == study.baseline:
            continue
        effect = difference(means, analysis.found[study.baseline, group], interval)
        risks = ratio(means, analysis.found[study.baseline, group], interval)
        columns = {"estimate": effect["estimate"]}
        for name, gap, factor in (
            ("e_value", effect["estimate"], risks["estimate"]),
            ("e_value_interval", _nearer_end(effect, 0), _nearer_end(risks, 1)),
        ):
            converted = np.exp((_LOG_RATIO * gap / deviations).clip(-99, 99))
            columns[name] = _e_value(np.where(study.is_binary, factor, converted))
        own, base = totals[[plan, study.baseline], list(study.groups).index(group)]
        exposures = (own - base)[:, at_risk + 1 :].cumsum(0)
        exposure = scales[exposed[plan]] * exposures[:, inputs.index(exposed[plan]), None]
        divisor = np.where(np.abs(exposure) > 0, exposure, np.nan)
        columns["vanishes_at"] = effect["estimate"] / divisor
        columns["interval_vanishes_at"] = _nearer_end(effect, 0) / divisor
        if strength is not None:
            for name, end in (("", "estimate"), ("_low", "low"), ("_high", "high")):
                columns[f"adjusted{name}"] = effect[end] - strength * exposure
        picks = ([*range(k, at_risk, 1 + len(names)), at_risk] for k in range(1 + len(names)))
        plain, *blind = (
            from_totals(study, own[:, x]) - from_totals(study, base[:, x]) for x in picks
        )
        for name, found in zip(names, blind, strict=True):
            moved = np.where(np.isnan(effect["estimate"]), np.nan, found - plain)
            columns[f"without_{name}"] = moved / divisor
        parts.append(keyed(study, plan, group, by_outcome(study, columns)))
    return pd.concat(parts, ignore_index=True)
