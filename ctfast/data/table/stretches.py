"""Cuts and joins the panels of a large table's parts, and turns them back into rows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from ctfast.data.table.panel import Panel, closing_steps
from ctfast.data.table.reading import Reading, trained_treatments
from ctfast.data.table.roles import Roles
from ctfast.data.table.rows import Levels, unit_parts
from ctfast.engine.nn.batches import carried_forward, delayed, ranges, starts_of
from ctfast.engine.nn.encodings import FEW


def stretches(
    panel: Panel, roles: Roles, unit: np.ndarray, begin: np.ndarray, end: np.ndarray
) -> Panel:
    """Takes some units' rows from `begin` to `end`, each stretch as a unit of its own. One that
    begins within a unit starts with the values that were last measured there."""
    timeline = panel.timeline
    rows = ranges(timeline.starts[unit] + begin, end - begin)
    values = {name: x[rows] for name, x in panel.values.items()}
    heads = starts_of(end - begin)[begin > 0]
    for name, x in panel.values.items():
        is_carried = name not in roles.treatments or roles.missing_treatment == "previous"
        if is_carried and np.isnan(values[name][heads]).any():
            values[name][heads] = carried_forward(x, timeline.starts)[rows[heads]]
    first = timeline.clock.after(timeline.first[unit], begin)
    own = replace(
        timeline, units=timeline.units[unit], first=first, lengths=end - begin, shifts=None
    )
    static = {name: x[unit] for name, x in panel.static.items()}
    return Panel(own, values, static, None if panel.last_seen is None else panel.last_seen[unit])


def joined(panels: Sequence[Panel]) -> Panel:
    """Lays the units of several panels end to end."""
    one = panels[0]
    timelines = [x.timeline for x in panels]
    timeline = replace(
        one.timeline,
        units=one.timeline.units.append([x.units for x in timelines[1:]]),
        first=np.concatenate([x.first for x in timelines]),
        lengths=np.concatenate([x.lengths for x in timelines]),
    )
    values = {name: np.concatenate([x.values[name] for x in panels]) for name in one.values}
    static = {name: np.concatenate([x.static[name] for x in panels]) for name in one.static}
    seen = [x.last_seen for x in panels if x.last_seen is not None]
    return Panel(timeline, values, static, np.concatenate(seen) if seen else None)


def recoded(panel: Panel, old: Levels, new: Levels) -> Panel:
    """Numbers the levels as `new` does. One that it lacks counts as not measured."""
    values, static = dict(panel.values), dict(panel.static)
    for name, levels in old.items():
        columns = static if name in static else values
        index = {level: code for code, level in enumerate(new[name])}
        codes = np.array([*(index.get(level, np.nan) for level in levels), np.nan])
        columns[name] = codes[np.nan_to_num(columns[name], nan=-1).astype(int)]
    return replace(panel, values=values, static=static)


def as_frame(panel: Panel, reading: Reading, shifts: np.ndarray | None) -> pd.DataFrame:
    """Gives the rows that would be read as this panel. Each period becomes a spell of its own."""
    roles = reading.roles
    timeline = panel.timeline
    clock = timeline.clock
    unit = np.arange(len(timeline.lengths)).repeat(timeline.lengths)
    step = ranges(0, timeline.lengths)
    columns = {name: x[unit] for name, x in panel.static.items()} | panel.values
    for name, spellings in reading.written.items():
        codes = np.nan_to_num(columns[name], nan=-1).astype(int)
        columns[name] = pd.Categorical.from_codes(codes, list(spellings.values()))
    columns |= zip(roles.unit_columns, (x[unit] for x in unit_parts(timeline.units)), strict=True)
    times = timeline.times(unit, step)
    columns[roles.time] = times if shifts is None else times + shifts.astype("m8[us]")
    if roles.stop and panel.last_seen is not None:
        start, stop = (clock.after(timeline.first[unit], step + k) for k in (0, 1))
        unseen = np.zeros(len(unit))
        unseen[timeline.last] = (stop - start)[timeline.last] * (1 - panel.last_seen)
        unseen = unseen if clock.kind == "number" else unseen.round().astype(np.int64)
        columns[roles.stop] = clock.times(stop - unseen, timeline.form)
    present = ~np.all([np.isnan(x) for x in panel.values.values()], 0)
    present[timeline.starts] = present[timeline.last] = True
    frame = pd.DataFrame(columns, copy=False)
    return frame if present.all() else frame[present]


def witnesses(steps: Panel, reading: Reading) -> Iterator[tuple[str, str, float, int]]:
    """Finds the steps that show what a schema must know of every row, and a sample may lack.

    Each is a column, a kind of fact, a score and a position. Of one kind, the highest score counts.
    """
    roles = reading.roles
    timeline = steps.timeline
    starts = timeline.starts
    closing = closing_steps(steps, roles, roles.events)
    columns = steps.values | trained_treatments(steps, reading)
    for name, values in (columns | steps.static).items():
        positions = starts if name in steps.static else np.arange(len(values))
        missing = np.isnan(values)
        marks = {"missing": missing & ~closing if name in roles.covariates else missing}
        if name in roles.covariates:
            values = np.where(closing, np.nan, values)
        if name in roles.outcomes:
            marks["late"] = np.isnan(level := carried_forward(values, starts))
            marks["after a 1"] = (delayed(level, starts, np.nan) == 1) & ~missing
        yield from ((name, kind, 0, positions[x.argmax()]) for kind, x in marks.items() if x.any())
        scores = {"highest": values, "lowest": -values}
        if name in roles.treatments:
            doses = np.where(values == 0, np.nan, values)
            scores |= {"highest dose": doses, "lowest dose": -doses}
        for kind, x in scores.items():
            if not np.isnan(best := np.fmax.reduce(x)):
                yield name, kind, best, positions[(x == best).argmax()]
        levels = reading.levels.get(name)
        has_many = not levels and len(pd.unique(values[:1000])) > FEW + 1
        distinct = pd.Series(values[: 1000 if has_many else None]).dropna().drop_duplicates()
        for row, value in distinct[: None if levels else FEW + 1].items():
            yield (
                name,
                f"level {levels[int(value)]}" if levels else f"value {value}",
                0,
                positions[row],
            )
