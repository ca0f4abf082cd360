"""Writes the tutorial's ward.csv: simulated records, as a hospital's system might save them.

A pressor raises the next hour's pressure by 5 mmHg, and the pulse by 10. A high pulse lowers the
later pressure, and makes a pressor likelier. So the true effect of always against never giving it
is 5, 5.5, 4.05 and 1.96 mmHg after one to four hours.
"""

from pathlib import Path

import numpy as np
import pandas as pd

PATIENTS, HOURS = 1500, 12
rng = np.random.default_rng(0)
admitted = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 8000, PATIENTS), "h")
pressure, pulse = rng.normal(70, 6, PATIENTS), rng.normal(90, 9, PATIENTS)
age, hours = rng.integers(25, 90, PATIENTS), []
for hour in range(HOURS):
    given = rng.random(PATIENTS) < 1 / (1 + np.exp((pressure - 70) / 30 - (pulse - 90) / 12))
    charted = pd.to_timedelta(60 * hour - rng.integers(0, 25, PATIENTS), "min")
    columns = {
        "Patient": [f"P{number:04d}" for number in range(PATIENTS)],
        "Charted": (admitted + charted).strftime("%d.%m.%Y %H:%M"),
        "Age": age,
        "Pressure": np.where(rng.random(PATIENTS) < 0.01, 0, pressure.round(1)),  # a loose cuff
        "Pulse": np.where(rng.random(PATIENTS) < 0.02, np.nan, pulse.round()),
        "Pressor": np.where(given, "Yes", "No"),
    }
    hours.append(pd.DataFrame(columns))
    pressure = 67 + 0.6 * (pressure - 70) - 0.25 * (pulse - 90) + 5 * given
    pressure += rng.normal(0, 3, PATIENTS)
    pulse = 85 + 0.7 * (pulse - 90) + 10 * given + rng.normal(0, 6, PATIENTS)

table = pd.concat(hours).sort_values("Patient", kind="stable")
text = table.to_csv(index=False, sep=";", decimal=",", na_rep="NULL")
Path("ward.csv").write_text(f"Export Station Süd\n\n{text}", encoding="cp1252", newline="\r\n")
