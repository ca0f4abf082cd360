"""What was read from a table: its size, its gaps, and who leaves early."""

import numpy as np
import pandas as pd

from ctfast.table import cells
from ctfast.table.histories import Histories
from ctfast.table.records import Records
from ctfast.table.rows import Rows
from ctfast.table.schema import Schema
from ctfast.table.steps import any_is_one


def size_table(schema: Schema, records: Records, rows: Rows) -> pd.DataFrame:
    lengths = records.timeline.lengths
    facts = {
        "units": len(lengths),
        "rows": len(rows.columns[schema.roles.time]),
        "steps": lengths.sum(),
        "steps without a row": lengths.sum() - len(rows.unit),
        "shortest unit": lengths.min(),
        "median unit": int(np.median(lengths)),
        "longest unit": lengths.max(),
    }
    return pd.DataFrame([facts])


def column_table(schema: Schema, records: Records, rows: Rows) -> pd.DataFrame:
    """Each column's role, share of missing values and range, and how many values were set aside
    for being outside their valid range, or a level that training lacked."""
    columns = records.values | records.static
    entries = []
    for role in ("outcomes", "censored", "treatments", "covariates", "static"):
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
            called = "event" if name in schema.events else role.removesuffix("s")
            entries.append((name, called, missing, int(aside.sum()), shown))
    return pd.DataFrame(entries, columns=["column", "role", "missing", "set_aside", "values"])


def leaving_table(histories: Histories) -> pd.DataFrame:
    """How many units leave early, by the treatment just before their last step. A unit leaves
    early if it ends before the table's last time, is shorter than the longest, and has no event."""
    timeline = histories.timeline
    ends = timeline.clock.after(timeline.first, timeline.lengths - 1)
    early = (timeline.lengths < timeline.lengths.max()) & (ends < ends.max())
    events = histories.schema.events
    early &= ~any_is_one(histories.measured, events, timeline.lengths.sum())[timeline.last]
    last = histories.classes[timeline.last[early]]
    entries = []
    for k, treatment in enumerate(histories.schema.treatments):
        steps = np.bincount(histories.classes[:, k] + 1, minlength=treatment.classes + 1)[1:]
        left = np.bincount(last[:, k] + 1, minlength=treatment.classes + 1)[1:]
        rows = zip(treatment.class_names(), steps, left, strict=True)
        entries += [(treatment.name, value, n, gone, gone / n) for value, n, gone in rows if n]
    return pd.DataFrame(entries, columns=["treatment", "value", "steps", "left_early", "per_step"])
