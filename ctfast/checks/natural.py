"""The natural course beside the observed means: the standard check of a g-formula."""

import numpy as np
import pandas as pd
import torch

from ctfast.checks.scoring import Followed
from ctfast.rollout.ensemble import Forecaster, Sampling, needs_sampling, pooled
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
            variables += [
                (f"{name} = {level}", name, code)
                for code, level in enumerate(schema.spellings[name])
            ]
    return variables


@torch.inference_mode()
def natural_course(
    forecaster: Forecaster, origins: Followed, horizon: int, sampling: Sampling, progress: bool
) -> pd.DataFrame:
    """Means of each column as last measured, over the units still observed at each step."""
    if not forecaster.sampled:
        raise needs_sampling("the natural course")
    histories, variables = origins.histories, _variables(forecaster.schema)
    horizon = origins.reach(horizon)
    sums, floats = (
        np.zeros((4, len(variables), horizon)),
        forecaster.floats(horizon, sampling.draws),
    )
    for some, starts, present in forecaster.chunks(
        histories, origins.unit, origins.step, floats, progress
    ):
        natural = Courses(np.full((len(some), horizon, len(forecaster.schema.treatments)), np.nan))
        for ahead, steps in enumerate(forecaster.simulate(starts, present, natural, sampling)):
            unit, step = origins.unit[some], origins.step[some] + ahead + 1
            stays = step < histories.series.lengths[unit]
            observed = histories.present(unit[stays], step[stays], whole=True).values
            for k, (_, name, code) in enumerate(variables):
                simulated = pooled([x.present.values[name] for x in steps], sampling)[stays]
                for side, values in enumerate((observed[name], simulated)):
                    values = values[~np.isnan(values)]
                    total = (values if code is None else values == code).sum()
                    sums[2 * side : 2 * side + 2, k, ahead] += len(values), total
    counts, totals = sums[::2].reshape(2, -1), sums[1::2].reshape(2, -1)
    means = totals / np.where(counts > 0, counts, np.nan)
    return pd.DataFrame(
        {
            "variable": np.repeat([label for label, _, _ in variables], horizon),
            "step": np.tile(np.arange(1, horizon + 1), len(variables)),
            "n": counts[0].astype(np.int64),
            "observed": means[0],
            "simulated": means[1],
        }
    )
