"""The cohort's risks by pygformula's parametric g-formula, with the true models.

    PYTHON bench/pygformula_risks.py TABLE RESULT [BOOTSTRAP_SAMPLES]

It runs in an environment of its own, with pygformula 1.1.6, and imports nothing of ctfast.
"""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
from joblib import parallel_config

with patch("matplotlib.use"):  # it asks for a screen when it is imported
    from pygformula import ParametricGformula
    from pygformula.interventions import static

PLANS = ["never", "always", "rule"]


def _rule(new_df: pd.DataFrame, pool: Any, int_var: str, time_name: str, t: int) -> None:
    new_df.loc[new_df[time_name] == t, int_var] = 1 * (new_df["x"] > 0)


def main(path: str, result: str, samples: str = "0") -> None:
    table = pd.read_csv(path)
    table["other"] = table["other"].mask(table["lost"] == 1)
    table["event"] = table["event"].mask(table["other"] != 0)
    periods = int(table["t"].max()) + 1
    start = time.perf_counter()
    formula = ParametricGformula(
        obs_data=table,
        id="id",
        time_name="t",
        time_points=periods,
        covnames=["x", "a"],
        covtypes=["normal", "binary"],
        covmodels=["x ~ lag1_x + lag1_a", "a ~ x + lag1_a"],
        basecovs=["v"],
        outcome_name="event",
        outcome_type="survival",
        ymodel="event ~ x + a + v",
        compevent_name="other",
        compevent_model="other ~ x + a + v",
        censor_name="lost",
        censor_model="lost ~ x + a",
        int_descript=PLANS,
        Intervention1_a=[static, np.zeros(periods)],
        Intervention2_a=[static, np.ones(periods)],
        Intervention3_a=[_rule],
        nsamples=int(samples),
        parallel=int(samples) > 0,
        ncores=os.cpu_count(),
    )
    with parallel_config("multiprocessing"):  # forked, so that its workers need not import it
        formula.fit()
    seconds = time.perf_counter() - start
    risks = dict(zip(PLANS, np.array(formula.g_results)[1:].tolist(), strict=True))  # after natural
    Path(result).write_text(json.dumps({"seconds": seconds, "risks": risks}))


if __name__ == "__main__":
    main(*sys.argv[1:])
