"""What was read from a table: its size, its gaps, and who leaves early."""

import numpy as np
import pandas as pd

from ctfast.rollout.histories import Histories
from ctfast.table import cells
from ctfast.table.rows import Rows


def size_table(histories: Histories, rows: Rows) -> pd.DataFrame:
    lengths = histories.series.lengths
    facts = {
        "units": len(lengths),
        "rows": len(rows.columns[histories.schema.roles.time]),
        "steps": lengths.sum(),
        "steps without a row": lengths.sum() - len(rows.unit),
        "shortest unit": lengths.min(),
        "median unit": int(np.median(lengths)),
        "longest unit": lengths.max(),
    }
    return pd.DataFrame([facts])


def column_table(histories: Histories, rows: Rows) -> pd.DataFrame:
    """Each column's role, share of missing values and range, and how many values were set aside
    for being outside their valid range, or a level that training lacked."""
    schema = histories.schema
    columns = histories.records.values | histories.records.static
    entries = []
    for role in ("outcomes", "treatments", "covariates", "static"):
        for name in getattr(schema.roles, role):
            values = columns[name]
            known = values[~np.isnan(values)]
            if levels := schema.levels.get(name):
                aside = cells.level_codes(rows.columns[name], name, levels) == cells.UNSEEN
            else:
                aside = schema.roles.invalid(name, cells.numbers(rows.columns[name], name, str))
            span = f"{known.min():g} to {known.max():g}" if len(known) else ""
            shown = ", ".join(schema.spellings[name]) if levels else span
            missing = 1 - len(known) / len(values)
            entries.append((name, role.removesuffix("s"), missing, int(aside.sum()), shown))
    return pd.DataFrame(entries, columns=["column", "role", "missing", "set_aside", "values"])


def leaving_table(histories: Histories) -> pd.DataFrame:
    """How many units leave early, by the treatment just before their last step. A unit leaves
    early if it ends before the table's last time, and is shorter than the longest."""
    timeline = histories.records.timeline
    ends = timeline.clock.after(timeline.first, timeline.lengths - 1)
    early = (timeline.lengths < timeline.lengths.max()) & (ends < ends.max())
    last = histories.classes[(timeline.starts + timeline.lengths - 1)[early]]
    entries = []
    for k, treatment in enumerate(histories.schema.treatments):
        steps = np.bincount(histories.classes[:, k] + 1, minlength=treatment.classes + 1)[1:]
        left = np.bincount(last[:, k] + 1, minlength=treatment.classes + 1)[1:]
        rows = zip(treatment.class_names(), steps, left, strict=True)
        entries += [(treatment.name, value, n, gone, gone / n) for value, n, gone in rows if n]
    return pd.DataFrame(entries, columns=["treatment", "value", "steps", "left_early", "per_step"])
