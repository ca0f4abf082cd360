"""The natural course beside the observed means: the standard check of a g-formula."""

import numpy as np
import pandas as pd
import torch

from ctfast.checks.scoring import Followed
from ctfast.methods import Ability, Sampling, require
from ctfast.rollout.ensemble import Ensemble
from ctfast.table.plans import Courses
from ctfast.table.schema import Schema


def _variables(schema: Schema) -> list[tuple[str, str, int | None]]:
    """A label, a column, and the level whose share is meant, if any."""
    variables: list[tuple[str, str, int | None]] = []
    for name in (*schema.roles.outcomes, *schema.roles.treatments, *schema.roles.covariates):
        levels = schema.levels.get(name, ("0", "1"))
        if levels == ("0", "1"):
            variables.append((name, name, None))
        else:
            for code, level in enumerate(schema.spellings[name]):
                variables.append((f"{name} = {level}", name, code))
    return variables


@torch.inference_mode()
def natural_course(
    ensemble: Ensemble, origins: Followed, horizon: int, sampling: Sampling, progress: bool
) -> pd.DataFrame:
    """Means of each column as last measured, over the units still observed at each step."""
    require(ensemble.method, Ability.RULES, "the natural course")
    histories = origins.histories
    variables = _variables(histories.schema)
    horizon = origins.reach(horizon)
    counts, totals = np.zeros((2, 2, len(variables), horizon))  # each observed, then simulated
    unplanned = np.full((horizon, len(histories.schema.treatments)), np.nan)
    for chunk in ensemble.chunks(
        histories, origins.unit, origins.step, horizon, sampling.draws, progress
    ):
        unit = origins.unit[chunk.which]
        natural = Courses(np.tile(unplanned, (len(unit), 1, 1)))
        for ahead, networks in enumerate(ensemble.follow(chunk, natural, sampling)):
            step = origins.step[chunk.which] + ahead + 1
            stays = step < histories.series.lengths[unit]
            observed = histories.snapshot(unit[stays], step[stays], whole=True).values
            drawn = [x.snapshot.values for x in networks if x.snapshot]
            for k, (_, name, code) in enumerate(variables):
                simulated = np.hstack([x[name].reshape(len(unit), -1) for x in drawn])[stays]
                for side, values in enumerate((observed[name], simulated)):
                    values = values[~np.isnan(values)]
                    counts[side, k, ahead] += len(values)
                    totals[side, k, ahead] += (values if code is None else values == code).sum()
    means = (totals / np.where(counts > 0, counts, np.nan)).reshape(2, -1)
    labels = [label for label, _, _ in variables]
    index = pd.MultiIndex.from_product([labels, range(1, horizon + 1)], names=["variable", "step"])
    columns = {"n": counts[0].ravel().astype(np.int64), "observed": means[0], "simulated": means[1]}
    return pd.DataFrame(columns, index).reset_index()
