"""Describes an estimate's arms, which are the origins whose first treatment is a plan's."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from ctfast.analysis.averages import divided
from ctfast.analysis.estimate.study import Study
from ctfast.analysis.estimate.tables import keyed
from ctfast.analysis.estimate.targeting import Analysis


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
            yield (
                f"{name} = {level}",
                np.where(np.isnan(values[name]), np.nan, values[name] == code),
            )


def arms_table(analysis: Analysis) -> pd.DataFrame:
    """Counts each arm's units, and what became of them while they followed the plan."""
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
    names, columns = zip(
        *_at_origins(study), ("", np.full(len(study.rows.origins), np.nan)), strict=True
    )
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
        deviation = np.sqrt(
            divided(shares @ np.square((values - everyone) * known), shares @ known)
        )
        found = {"column": names, "missing": (~known[in_arm]).sum(0), "mean": before}
        for name, mean in (("before weighting", before), ("after weighting", after)):
            found[name] = divided(mean - everyone, deviation).round(6)
        parts.append(keyed(study, plan, group, found)[known.any(0)])
    return pd.concat(parts).sort_index(kind="stable")
