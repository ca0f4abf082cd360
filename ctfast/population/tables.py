"""An estimate's means and effects as frames, with their confidence intervals."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from ctfast.population.means import Means
from ctfast.population.study import Study

Found = Mapping[tuple[int, str], Means]  # by plan and subgroup
Fields = dict[str, Any]
# The names of the columns of every such frame. A subgroup's column must differ from them.
_OURS = re.compile(
    "plan|outcome|scale|step|estimate|se|low|high|plug_in|ipw|followers|largest_weight|capped|"
    "effective|represented|(e_value|adjusted|without_|(interval_)?vanishes_at).*"
)


def group_column(study: Study) -> str | None:
    """The name of the subgroups' column, if there are any."""
    if study.by is None:
        return None
    timed = study.by in study.schema.roles.outcomes or study.by in study.schema.roles.treatments
    name = f"{study.by}_at_origin" if timed else study.by
    return f"by_{name}" if _OURS.fullmatch(name) else name


def keyed(study: Study, plan: int, group: str, columns: Fields) -> pd.DataFrame:
    """Those columns, after ones that name the plan and any subgroup."""
    frame = pd.DataFrame(columns)
    if label := group_column(study):
        frame.insert(0, label, group)
    frame.insert(0, "plan", [study.plans.names[plan]] * len(frame))
    return frame


def by_outcome(study: Study, columns: Fields) -> Fields:
    """From arrays of [horizon, outcomes] to columns with a row for each outcome and step."""
    names = study.schema.roles.outcomes
    steps = np.arange(1, study.horizon + 1)
    keys = {"outcome": np.repeat(names, len(steps)), "step": np.tile(steps, len(names))}
    return keys | {name: x.T.ravel() for name, x in columns.items()}


def _error(
    influence: np.ndarray, doubt: np.ndarray, interval: float
) -> tuple[np.ndarray, np.ndarray]:
    """The standard error, and half the interval's width. One cluster alone gives NaN."""
    from scipy.special import stdtrit  # Student's quantile; here, since it is slow to import

    freedom = len(influence) - 1 or np.nan
    error = np.sqrt(np.square(influence).sum(0) * len(influence) / freedom + doubt**2)
    return error, error * stdtrit(freedom, (1 + interval) / 2)


def _mean(study: Study, means: Means, interval: float) -> Fields:
    """The interval of a chance is symmetric in its logit, and so stays within 0 and 1."""
    estimate = means.estimate
    error, margin = _error(means.influence, means.doubt, interval)
    binary = study.is_binary
    inside = binary & (estimate > 0) & (estimate < 1) & (means.doubt == 0)
    chance = np.where(inside, estimate, 0.5)
    ends = {}
    for name, sign in (("low", -1), ("high", 1)):
        odds = (
            np.exp((sign * margin / (chance * (1 - chance))).clip(-99, 99)) * chance / (1 - chance)
        )
        plain = estimate + sign * margin
        ends[name] = np.select([inside, binary], [odds / (1 + odds), plain.clip(0, 1)], plain)
    return {"estimate": estimate, "se": error, **ends, "plug_in": means.plug_in, "ipw": means.ipw}


def difference(means: Means, base: Means, interval: float) -> Fields:
    estimate = means.estimate - base.estimate
    doubt = np.hypot(means.doubt, base.doubt)
    error, margin = _error(means.influence - base.influence, doubt, interval)
    ends = {"low": estimate - margin, "high": estimate + margin}
    others = {"plug_in": means.plug_in - base.plug_in, "ipw": means.ipw - base.ipw}
    return {"estimate": estimate, "se": error} | ends | others


def ratio(means: Means, base: Means, interval: float) -> Fields:
    """Its interval is symmetric in the logarithm. Beside a chance of 0 it is NaN."""

    def positive(x: np.ndarray) -> np.ndarray:
        return np.where(x > 0, x, np.nan)

    above = positive(means.estimate)
    below = positive(base.estimate)
    estimate = above / below
    doubt = np.hypot(means.doubt / above, base.doubt / below)
    error, margin = _error(means.influence / above - base.influence / below, doubt, interval)
    factor = np.exp(np.minimum(margin, 99))
    ends = {"low": estimate / factor, "high": estimate * factor}
    others = {
        "plug_in": means.plug_in / positive(base.plug_in),
        "ipw": means.ipw / positive(base.ipw),
    }
    return {"estimate": estimate, "se": estimate * error} | ends | others


def means_table(study: Study, found: Found, interval: float) -> pd.DataFrame:
    parts = [
        keyed(study, *key, by_outcome(study, _mean(study, x, interval))) for key, x in found.items()
    ]
    return pd.concat(parts, ignore_index=True)


def effects_table(study: Study, found: Found, interval: float) -> pd.DataFrame:
    """With only the baseline among the plans, it has its columns and no rows."""
    binary = study.is_binary.repeat(study.horizon)
    parts = []
    for (plan, group), means in found.items():
        for scale, wanted in ((difference, np.ones_like(binary)), (ratio, binary)):
            columns = by_outcome(study, scale(means, found[study.baseline, group], interval))
            if scale is difference:  # of two chances, it lies within -1 and 1
                for end in ("low", "high"):
                    columns[end] = np.where(binary, columns[end].clip(-1, 1), columns[end])
            columns = {"outcome": columns["outcome"], "scale": scale.__name__} | columns
            parts.append(keyed(study, plan, group, columns)[wanted & (plan != study.baseline)])
    return pd.concat(parts, ignore_index=True)
