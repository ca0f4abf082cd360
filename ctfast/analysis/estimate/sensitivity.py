"""Finds how strong hidden confounding would have to be, to explain an effect away.

Its strength is b if, at every step and at equal history, those with one more unit of treatment
would have had outcomes higher by b under the same plan. An effect is then too high by b times the
difference between the plans' exposures, which sdr.py sums.
"""

import numpy as np
import pandas as pd

from ctfast.analysis.estimate.regressors import Regressors
from ctfast.analysis.estimate.sdr import Analysis, Terms, exposed_inputs, plug_in, sequential_terms
from ctfast.analysis.estimate.study import Study
from ctfast.analysis.estimate.tables import by_outcome, difference, keyed, ratio

_LOG_RATIO = 0.91  # of risks, for a difference of one standard deviation (VanderWeele and Ding)


def _exposure(
    study: Study, terms: Terms, exposed: dict[int, int], plan: int, origins: np.ndarray
) -> np.ndarray:
    """Gives the plan's exposure minus the baseline's, [horizon, 1], in the treatment's units."""
    column = len(study.is_event) + sorted(set(exposed.values())).index(exposed[plan])
    own, base = (terms.plug_in[k, origins, :, column] for k in (plan, study.baseline))
    scale = [x.scale for x in study.schema.treatments for _ in range(x.width)][exposed[plan]]
    return scale * (study.shares(origins) @ (own - base))[:, None]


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
    """Gives a row for each difference. Measured columns are left out of a plug-in estimate that
    uses no networks, since those have seen every column."""
    study = analysis.study
    roles = study.schema.roles
    whole = sequential_terms(Regressors.of(study, None), None)
    without = {
        name: sequential_terms(Regressors.of(study, None, name), None)
        for name in (*roles.covariates, *roles.static)
    }
    deviations = _deviations(study)
    exposed = exposed_inputs(study)
    parts = []
    for (plan, group), means in analysis.found.items():
        if plan == study.baseline:
            continue
        origins = study.groups[group]
        effect = difference(means, analysis.found[study.baseline, group], interval)
        risks = ratio(means, analysis.found[study.baseline, group], interval)
        columns = {"estimate": effect["estimate"]}
        for name, gap, factor in (
            ("e_value", effect["estimate"], risks["estimate"]),
            ("e_value_interval", _nearer_end(effect, 0), _nearer_end(risks, 1)),
        ):
            converted = np.exp((_LOG_RATIO * gap / deviations).clip(-99, 99))
            columns[name] = _e_value(np.where(study.is_binary, factor, converted))
        exposure = _exposure(study, analysis.terms, exposed, plan, origins)
        divisor = np.where(np.abs(exposure) > 0, exposure, np.nan)
        columns["vanishes_at"] = effect["estimate"] / divisor
        columns["interval_vanishes_at"] = _nearer_end(effect, 0) / divisor
        if strength is not None:
            for name, end in (("", "estimate"), ("_low", "low"), ("_high", "high")):
                columns[f"adjusted{name}"] = effect[end] - strength * exposure
        plain = _plug_in_effect(study, whole, plan, origins)
        for name, blind in without.items():
            moved = _plug_in_effect(study, blind, plan, origins) - plain
            columns[f"without_{name}"] = moved / divisor
        parts.append(keyed(study, plan, group, by_outcome(study, columns)))
    return pd.concat(parts, ignore_index=True)


def _plug_in_effect(study: Study, terms: Terms, plan: int, origins: np.ndarray) -> np.ndarray:
    return plug_in(study, terms, plan, origins) - plug_in(study, terms, study.baseline, origins)
