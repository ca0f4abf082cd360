"""A few very long units: glucose every five minutes, under doses of insulin and carbohydrate.

    python -m bench.diabetes TABLE

Trains with the defaults on each person's first four fifths, and scores the last fifth.
"""

import sys
import time

import pandas as pd

import ctfast


def main(path: str) -> None:
    table = pd.read_csv(path)
    seen = table["step"] < 0.8 * table.groupby("person")["step"].transform("size")
    start = time.perf_counter()
    model = ctfast.fit(
        table[seen],
        unit="person",
        time="step",
        treatments=["bolus_u", "carbs_g"],
        outcomes="glucose",
        covariates=["hour_of_day", "basal_u_per_h", "long_acting_u"],
        static="regimen",
    )
    seconds, scores = (
        time.perf_counter() - start,
        model.evaluate(table[~seen], horizon=12).iloc[[5, 11]],
    )
    print(f"trained in {seconds:.0f} s with {model.settings}\n{scores.to_string(index=False)}")
    if not (seconds < 300 and (scores["rmse"] < scores["carry_forward_rmse"]).all()):
        sys.exit("the aim is five minutes, and to beat carrying forward at 30 and 60 minutes")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
