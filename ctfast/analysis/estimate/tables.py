"""Gives an estimate's means, effects, support, arms and influence as frames, and its warnings."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ctfast.analysis.averages import divided, summed_within
from ctfast.analysis.estimate.study import Study
from ctfast.analysis.estimate.targeting import Analysis, Means
from ctfast.analysis.estimate.weights import FEWEST_EVENTS, PlanFollowers, effective
from ctfast.data.table.rows import unit_parts

Fields = dict[str, Any]
# The names of the columns of every such frame. A subgroup's column must differ from them.
_OURS = re.compile(
    "plan|outcome|scale|step|estimate|se|low|high|plug_in|ipw|followers|largest_weight|capped|"
    "effective|represented|crude|influence|(e_value|adjusted|without_|(interval_)?vanishes_at).*"
)
_FEWEST_FOLLOWERS = 20  # effective followers
_FEWEST_CLUSTERS = 10
_MISSING = 0.1  # of the population may have no followers to stand for it, beyond chance
_LEAST_FREEDOM = 9  # with fewer followers, an estimate rests mostly on the regressions


def group_column(study: Study) -> str | None:
    """Gives the name of the column of subgroups, or None if there are none."""
    if study.by is None:
        return None
    timed = study.by in study.schema.roles.outcomes or study.by in study.schema.roles.treatments
    name = f"{study.by}_at_origin" if timed else study.by
    return f"by_{name}" if _OURS.fullmatch(name) else name


def keyed(study: Study, plan: int, group: str, columns: Fields) -> pd.DataFrame:
    """Makes a frame of `columns`, after ones that name the plan and any subgroup."""
    frame = pd.DataFrame(columns)
    if label := group_column(study):
        frame.insert(0, label, group, allow_duplicates=True)
    frame.insert(0, "plan", [study.plans.names[plan]] * len(frame))
    return frame


def by_outcome(study: Study, columns: Fields) -> Fields:
    """Turns arrays of [horizon, outcomes] into columns with a row for each outcome and step."""
    names = study.schema.roles.outcomes
    steps = np.arange(1, study.horizon + 1)
    keys = {"outcome": np.repeat(names, len(steps)), "step": np.tile(steps, len(names))}
    return keys | {name: x.T.ravel() for name, x in columns.items()}


def _error(
    influence: np.ndarray, extra_se: np.ndarray, sides: list[Means], interval: float
) -> tuple[np.ndarray, np.ndarray]:
    """Gives the standard error, and half the interval's width. One cluster alone gives NaN."""
    from scipy.special import stdtrit  # Student's quantile; here, since it is slow to import

    sums = summed_within(sides[0].clusters, influence)
    freedom = len(sums) - 1 or np.nan
    error = np.sqrt(np.square(sums).sum(0) * len(sums) / freedom + extra_se**2)
    # The residuals that show the error are those of the followers alone.
    followers = [np.minimum(x.followers.effective, x.followers.clusters) for x in sides]
    fewest = np.maximum(np.min(followers, 0).round() - 1, _LEAST_FREEDOM)
    return error, error * stdtrit(np.minimum(freedom, fewest)[:, None], (1 + interval) / 2)


def _mean(study: Study, means: Means, interval: float) -> Fields:
    """Gives a mean's columns. A chance's interval is symmetric in its logit, to stay in [0, 1]."""
    estimate = means.estimate
    error, margin = _error(means.influence, means.followers.extra_se, [means], interval)
    binary = study.is_binary
    inside = binary & (estimate > 0) & (estimate < 1) & (means.followers.extra_se < 1e-9)
    chance = np.where(inside, estimate, 0.5)
    ends = {}
    for name, sign in (("low", -1), ("high", 1)):
        factor = np.exp((sign * margin / (chance * (1 - chance))).clip(-99, 99))
        odds = factor * chance / (1 - chance)
        plain = estimate + sign * margin
        ends[name] = np.select([inside, binary], [odds / (1 + odds), plain.clip(0, 1)], plain)
    return {"estimate": estimate, "se": error, **ends, "plug_in": means.plug_in, "ipw": means.ipw}


def difference(means: Means, base: Means, interval: float) -> Fields:
    estimate = means.estimate - base.estimate
    extra_se = np.hypot(means.followers.extra_se, base.followers.extra_se)
    error, margin = _error(means.influence - base.influence, extra_se, [means, base], interval)
    ends = {"low": estimate - margin, "high": estimate + margin}
    others = {"plug_in": means.plug_in - base.plug_in, "ipw": means.ipw - base.ipw}
    return {"estimate": estimate, "se": error} | ends | others


def ratio(means: Means, base: Means, interval: float) -> Fields:
    """Gives a ratio's columns, NaN beside a chance of 0. The interval is symmetric in the log."""
    above, below = (np.where(x.estimate > 0, x.estimate, np.nan) for x in (means, base))
    estimate = above / below
    extra_se = np.hypot(means.followers.extra_se / above, base.followers.extra_se / below)
    influence = means.influence / above - base.influence / below
    error, margin = _error(influence, extra_se, [means, base], interval)
    factor = np.exp(np.minimum(margin, 99))
    ends = {"low": estimate / factor, "high": estimate * factor}
    others = {"plug_in": divided(means.plug_in, base.plug_in), "ipw": divided(means.ipw, base.ipw)}
    return {"estimate": estimate, "se": estimate * error} | ends | others


def means_table(analysis: Analysis, interval: float) -> pd.DataFrame:
    study = analysis.study
    columns = {key: _mean(study, x, interval) for key, x in analysis.found.items()}
    parts = [keyed(study, *key, by_outcome(study, x)) for key, x in columns.items()]
    return pd.concat(parts, ignore_index=True)


def effects_table(analysis: Analysis, interval: float) -> pd.DataFrame:
    """Compares each plan with the baseline. With no other plan, it gives columns but no rows."""
    study = analysis.study
    binary = study.is_binary.repeat(study.horizon)
    parts = []
    for (plan, group), means in analysis.found.items():
        base = analysis.found[study.baseline, group]
        for scale, wanted in ((difference, np.ones_like(binary)), (ratio, binary)):
            columns = by_outcome(study, scale(means, base, interval))
            if scale is difference:  # of two chances, it lies within -1 and 1
                for end in ("low", "high"):
                    columns[end] = np.where(binary, columns[end].clip(-1, 1), columns[end])
            columns = {"outcome": columns["outcome"], "scale": scale.__name__} | columns
            parts.append(keyed(study, plan, group, columns)[wanted & (plan != study.baseline)])
    return pd.concat(parts, ignore_index=True)


def support_table(analysis: Analysis) -> pd.DataFrame:
    """Describes each plan's followers, with a row for each subgroup and step."""
    study = analysis.study
    names = "largest_weight", "capped", "effective", "represented"
    parts = []
    for (plan, group), means in analysis.found.items():
        columns = {"step": np.arange(1, study.horizon + 1), "followers": means.followers.count}
        columns |= {name: getattr(means.followers, name) for name in names}
        parts.append(keyed(study, plan, group, columns))
    return pd.concat(parts, ignore_index=True)


def _at_origins(study: Study) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each column of the history at the origins, as last measured; a level is 0 or 1."""
    schema = study.schema
    rows = study.rows
    at = rows.unit[rows.origins], rows.step[rows.origins]
    values = study.histories.snapshot(*at, whole=True).values
    outcomes = [name for name in schema.roles.outcomes if name not in schema.events]
    for name in (*schema.roles.covariates, *schema.roles.static, *outcomes):
        if name not in schema.levels:
            yield f"{name}, before" if name in outcomes else name, values[name]
        for code, level in enumerate(schema.spellings.get(name, ())):
            has_level = np.where(np.isnan(values[name]), np.nan, values[name] == code)
            yield f"{name} = {level}", has_level


def arms_table(analysis: Analysis) -> pd.DataFrame:
    """Counts each arm's units, and what became of them while they followed the plan. An arm holds
    the origins whose first treatment is a plan's."""
    study = analysis.study
    parts = []
    for (plan, group), means in analysis.found.items():
        followers = means.followers
        origins = study.groups[group][followers.first_weights > 0]
        counts = {"units": len(np.unique(study.rows.units_at(origins)))}
        if len(study.rows.origins) > len(study.sample.weights):
            counts["origins"] = len(origins)
        counts["following at the last step"] = followers.count[-1]
        for k, name in enumerate(study.schema.roles.outcomes):
            if study.is_event[k]:
                counts[f"events: {name}"] = followers.cases[-1, k]
            else:
                counts[f"missing at the last step: {name}"] = followers.unmeasured[k]
        parts.append(keyed(study, plan, group, {name: [x] for name, x in counts.items()}))
    return pd.concat(parts, ignore_index=True)


def balance_table(analysis: Analysis) -> pd.DataFrame:
    """Gives each column's missing values and mean in each arm. It also gives that mean's distance
    from the population's in standard deviations, before and after weighting."""
    study = analysis.study
    blank = "", np.full(len(study.rows.origins), np.nan)  # so that there is always a column
    names, columns = zip(*_at_origins(study), blank, strict=True)
    at_origins = np.column_stack(columns)
    parts = []
    for (plan, group), means in analysis.found.items():
        origins = study.groups[group]
        values = at_origins[origins]
        known = ~np.isnan(values)
        values = np.nan_to_num(values)
        shares = study.shares(origins)
        in_arm = means.followers.first_weights > 0
        weights = np.stack([shares, shares * in_arm, means.followers.first_weights])
        everyone, before, after = divided(weights @ values, weights @ known)
        variance = divided(shares @ np.square((values - everyone) * known), shares @ known)
        found = {"column": names, "missing": (~known[in_arm]).sum(0), "mean": before}
        for name, mean in (("before weighting", before), ("after weighting", after)):
            found[name] = divided(mean - everyone, np.sqrt(variance)).round(6)
        parts.append(keyed(study, plan, group, found)[known.any(0)])
    return pd.concat(parts).sort_index(kind="stable")


def _shortfall(study: Study, followers: PlanFollowers) -> str | None:
    """Describes the first way in which the followers are too few, if there is one."""
    few = followers.effective < _FEWEST_FOLLOWERS
    scattered = followers.clusters < _FEWEST_CLUSTERS
    by_chance = 3 * followers.represented / np.sqrt(np.maximum(followers.effective, 1))
    uneven = np.abs(followers.represented - 1) > np.maximum(_MISSING, by_chance)
    if (short := few | scattered | uneven).any():
        k = short.argmax()
        if few[k]:
            return (
                f"at step {k + 1} its followers number {followers.count[k]:,}, and once weighted "
                f"{followers.effective[k]:.0f}"
            )
        if scattered[k]:
            return f"at step {k + 1} only {followers.clusters[k]} of the clusters follow it"
        return (
            f"at step {k + 1} its weighted followers stand for {followers.represented[k]:.0%} of "
            "the population, so some kinds of unit may never follow it"
        )
    for name, count in zip(study.schema.roles.outcomes, followers.cases.max(0), strict=True):
        if count < FEWEST_EVENTS:
            return f"the cases of {name!r} among its followers number {count}"
    return None


def cautions(analysis: Analysis) -> Iterator[str]:
    """Yields at most one warning of thin support for each plan, and one for the survey weights."""
    study = analysis.study
    found = analysis.found
    everyone = np.arange(len(study.rows.origins))
    if (worth := effective(study.shares(everyone))) < min(_FEWEST_FOLLOWERS, len(everyone) / 2):
        yield (
            f"the survey weights are so uneven that the units count as only {worth:.0f}, so the "
            "intervals are not to be trusted; check the largest weights"
        )
    for plan, name in enumerate(study.plans.names):
        texts = {group: _shortfall(study, found[plan, group].followers) for group in study.groups}
        if short := [group for group, text in texts.items() if text]:
            where = f" where {study.by!r} is {short[0]}" if study.by else ""
            where += f" (one of {len(short)} such subgroups)" if len(short) > 1 else ""
            yield (
                f"the records say too little about the plan {name!r}{where}: {texts[short[0]]}. "
                "The estimate there rests on extrapolation and on a few units, and its interval is "
                "not to be trusted; see support, and consider a plan nearer to practice"
            )


def influence_table(analysis: Analysis) -> pd.DataFrame:
    """Gives a row for each plan, subgroup, unit, outcome and step. An estimate's error is about the
    mean of its values over all the units, which are 0 for those outside its subgroup."""
    study = analysis.study
    units = np.unique(study.rows.unit[study.rows.origins])
    keys = pd.DataFrame(by_outcome(study, {}))
    labels = unit_parts(study.histories.timeline.units[units].repeat(len(keys)))
    names = [f"unit_{x}" if _OURS.fullmatch(x) else x for x in study.schema.roles.unit_columns]
    columns = dict(zip(names, labels, strict=True))
    columns |= {name: np.tile(x, len(units)) for name, x in keys.items()}
    parts = []
    for key, means in analysis.found.items():
        values = np.tile(np.where(np.isnan(means.estimate), np.nan, 0), (len(units), 1, 1))
        values[np.searchsorted(units, means.units)] = len(units) * means.influence
        parts.append(keyed(study, *key, columns | {"influence": values.swapaxes(1, 2).ravel()}))
    return pd.concat(parts, ignore_index=True)


def with_crude(
    analysis: Analysis, means: pd.DataFrame, effects: pd.DataFrame
) -> list[pd.DataFrame]:
    """Adds to those two tables what the followers show without any adjustment."""
    crude = {key: replace(x, estimate=x.crude) for key, x in analysis.found.items()}
    tables = (x(replace(analysis, found=crude), 0.5) for x in (means_table, effects_table))
    return [x.assign(crude=y["estimate"]) for x, y in zip((means, effects), tables, strict=True)]
