"""Draws the pictures. No label is read as mathematics, since many are a user's text."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from itertools import product
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import MaxNLocator

from ctfast.analysis.estimate.study import Study
from ctfast.analysis.estimate.tables import group_column
from ctfast.base import limits
from ctfast.base.errors import InputError
from ctfast.data.plans.question import Question
from ctfast.data.table.roles import Roles
from ctfast.data.table.rows import spell, unit_parts

PANELS = 12
_UNITS = 3
_styled = matplotlib.rc_context(
    {
        "text.parse_math": False,
        "text.usetex": False,
        "axes.formatter.use_mathtext": False,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.titlesize": 10,
        "font.size": 9,
        "legend.frameon": False,
    }
)


def _short(text: object) -> str:
    shown = "".join(c if c.isprintable() else " " for c in str(text))
    return shown if len(shown) <= 36 else f"{shown[:35]}…"


def _panels(count: int, most_across: int = 3) -> tuple[Figure, list[Any]]:
    across = min(most_across, count)
    down = -(-count // across)
    figure = Figure(figsize=(min(4.6 * across, 9), 2.3 * down + 0.5), layout="constrained")
    panels = [figure.add_subplot(down, across, k + 1) for k in range(count)]
    for axes in panels:
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    return figure, panels


def _with_legend(figure: Figure, lines: dict[Any, Any]) -> Figure:
    handles = list(lines.values())
    legend = figure.legend(handles, ["-"] * len(lines), loc="outside upper center", ncols=4)
    for text, name in zip(legend.get_texts(), lines, strict=True):
        text.set_text(_short(name))  # given to `legend`, a leading underscore could hide it
    return figure


def _band(axes: Any, steps: Any, ends: Any, colour: str) -> None:
    if len(steps) > 1:
        axes.fill_between(steps, *ends, color=colour, alpha=0.15, linewidth=0)
    else:
        axes.vlines(steps, *ends, color=colour, alpha=0.25, linewidth=6)


def of_units(question: Question, units: Any) -> Question:
    """Narrows a question to the last origin of each of these units, or of the first few."""
    asked = question.queries.unit
    chosen = np.unique(asked)[:_UNITS]
    if units is not None:
        several = isinstance(units, Iterable) and not isinstance(units, str)
        if isinstance(units, tuple) and question.histories.timeline.units.nlevels > 1:
            several = all(isinstance(unit, tuple) for unit in units)
        names = [tuple(x) if isinstance(x, list) else x for x in units] if several else [units]
        if not 0 < len(names) <= limits.PLOTTED:
            raise InputError(f"a plot shows from 1 to {limits.PLOTTED} units, not {len(names)}")
        chosen = question.histories.timeline.find(pd.Index(names, tupleize_cols=False))
        if (absent := ~np.isin(chosen, asked)).any():
            name = spell(names[absent.argmax()])
            raise InputError(f"the unit {name} has no history at that origin")
    return question.at(np.array([question.positions[asked == unit].max() for unit in chosen]))


@_styled
def curves(question: Question, answers: np.ndarray) -> Figure:
    """Draws records and predictions in a panel for each outcome and unit. A unit has one origin."""
    queries = question.queries
    plans = question.plans
    if len(np.unique(plans.plan[queries.regime])) > limits.PLOTTED:
        raise InputError(f"a plot shows at most {limits.PLOTTED} plans; give fewer")
    timeline = question.histories.timeline
    roles = question.histories.schema.roles
    cells = list(product(enumerate(roles.outcomes[:PANELS]), np.unique(queries.unit)))
    ahead = np.arange(plans.horizon + 1)
    figure, panels = _panels(len(cells))
    lines = {}
    for axes, ((k, outcome), unit) in zip(panels, cells, strict=True):
        mine = np.flatnonzero(queries.unit == unit)
        origin = queries.step[mine[0]]
        past = np.arange(-min(origin, max(4 * plans.horizon, 20)), 1)
        values = question.histories.measured[outcome][timeline.starts[unit] + origin + past]
        known = ~np.isnan(values)
        axes.plot(past[known], values[known], ".-", color="black", linewidth=1, markersize=4)
        for query in mine:
            plan = plans.plan[queries.regime[query]]
            found = answers[query, :, k]
            if found.ndim == 2:
                if not np.isnan(found).any():
                    _band(axes, ahead[1:], found.T[1:], f"C{plan}")
                found = found[:, 0]
            (lines[plans.names[plan]],) = axes.plot(
                ahead, [values[-1], *found], ".-", color=f"C{plan}", markevery=slice(1, None)
            )
        axes.axvline(0, color="grey", linewidth=0.6)
        time = timeline.times(unit[None], origin[None])[0]
        parts = zip(roles.unit_columns, unit_parts(timeline.units), strict=True)
        axes.set_title(_short(", ".join(f"{name} {part[unit]}" for name, part in parts)))
        label = f"risk of {outcome}" if outcome in roles.events else outcome
        axes.set(xlabel=_short(f"steps from {roles.time} {time}"), ylabel=_short(label))
    return _with_legend(figure, lines)


@_styled
def risk_curves(question: Question, answers: np.ndarray, observed: np.ndarray) -> Figure:
    """Draws each plan's mean risks beside the `observed` ones, which are [steps, events]."""
    schema = question.histories.schema
    risks = answers[..., schema.event_columns]
    plans = question.plans.plan[question.queries.regime]
    figure, panels = _panels(min(len(schema.events), PANELS))
    steps = np.arange(len(observed) + 1)
    lines = {}
    for k, axes in enumerate(panels):
        for plan in np.unique(plans):
            curve = [0, *risks[plans == plan].mean(0)[:, k]]
            (lines[question.plans.names[plan]],) = axes.plot(steps, curve, ".-", color=f"C{plan}")
        if not np.isnan(observed).all():
            (lines["observed (Aalen-Johansen)"],) = axes.plot(steps, [0, *observed[:, k]], "k--")
        axes.set(xlabel="steps ahead", ylabel=_short(f"risk of {schema.events[k]}"))
    return _with_legend(figure, lines)


@_styled
def by_step(
    frame: pd.DataFrame, panel: str, series: dict[str, str], from_zero: bool = False
) -> Figure:
    """Draws a panel for each value of the column `panel`. `series` maps lines' names to columns."""
    groups = list(frame.groupby(panel, sort=False))[:PANELS]
    figure, panels = _panels(len(groups))
    lines = {}
    for axes, (title, rows) in zip(panels, groups, strict=True):
        for name, column in series.items():
            (lines[name],) = axes.plot(rows["step"], rows[column], ".-")
        axes.set(title=_short(title), xlabel="steps ahead")
        axes.set_ylim(bottom=0 if from_zero else None)
    return _with_legend(figure, lines)


@_styled
def learning(log: pd.DataFrame, best: int) -> Figure:
    losses = {"training loss of the outcome": "outcome_loss", "validation loss": "validation_loss"}
    losses = {name: column for name, column in losses.items() if log[column].notna().any()}
    figure, panels = _panels(len(losses))
    for axes, (name, column) in zip(panels, losses.items(), strict=True):
        axes.plot(log["epoch"], log[column], ".-")
        axes.axvline(best, color="grey", linewidth=0.6)
        axes.set(title=name, xlabel="epoch")
    return figure


@_styled
def overlap(propensities: pd.DataFrame) -> Figure:
    """Draws a histogram of each treatment value's propensity. Of two, the second says it all."""
    groups = []
    for name, rows in propensities.groupby("treatment", sort=False):
        values = list(rows.groupby("value", sort=False))
        groups += [(f"{name} = {value}", x) for value, x in values[len(values) == 2 :]]
    figure, panels = _panels(min(len(groups), PANELS))
    lines = {}
    for axes, (title, rows) in zip(panels, groups, strict=False):
        for label, given in (("steps that got it", True), ("steps that did not", False)):
            counts, edges = np.histogram(rows.loc[rows["given"] == given, "propensity"], 25, (0, 1))
            lines[label] = axes.stairs(counts, edges, fill=True, alpha=0.5)
        axes.set_yscale("symlog")
        axes.yaxis.set_major_formatter("{x:,.0f}")
        axes.set_xticks([0, 0.5, 1])
        axes.set(title=_short(title), xlabel="estimated chance of it", ylabel="steps")
    return _with_legend(figure, lines)


def _plan_lines(axes: Any, frame: pd.DataFrame, columns: list[str], plans: list) -> dict[Any, Any]:
    """Draws a line for each plan. `columns` name the plan, the step, the value and any bounds."""
    plan, step, value, *bounds = columns
    lines = {}
    for name, rows in frame.groupby(plan, sort=False):
        colour = f"C{plans.index(name)}"  # as in `curves`
        known = rows.dropna(subset=value)
        at = known[step]
        if frame[step].nunique() == 1:  # one step is no curve, so the plans stand side by side
            at = np.full(len(known), plans.index(name))
            axes.set(xticks=[], xlim=(-0.5, len(plans) - 0.5))
        (lines[name],) = axes.plot(at, known[value], ".-" if len(at) > 1 else "o", color=colour)
        if bounds:
            _band(axes, at, [known[x] for x in bounds], colour)
    return lines


@_styled
def effects(averages: pd.DataFrame, roles: Roles, plans: list) -> Figure:
    """Draws average effects by step, in a panel for each outcome."""
    figure, panels = _panels(min(len(roles.outcomes), PANELS))
    for axes, outcome in zip(panels, roles.outcomes, strict=False):
        columns = [*averages.columns[:2], outcome, *roles.bounds(outcome)]
        lines = _plan_lines(axes, averages, columns, plans)
        axes.axhline(0, color="grey", linewidth=0.6)
        kind = "risk difference," if outcome in roles.events else "difference in"
        axes.set(xlabel="steps ahead", ylabel=_short(f"{kind} {outcome}"))
    return _with_legend(figure, lines)


@_styled
def estimates(
    study: Study, means: pd.DataFrame, effects: pd.DataFrame, support: pd.DataFrame
) -> Figure:
    """Draws the means, differences and followers, in a row for each subgroup and outcome."""
    roles = study.schema.roles
    by = group_column(study)
    plans = means["plan"].drop_duplicates().tolist()
    if len(plans) > limits.PLOTTED:
        raise InputError(f"a plot shows at most {limits.PLOTTED} plans; estimate fewer")
    groups = means[by].unique() if by else [None]
    cells = list(product(groups, roles.outcomes))[:PANELS]
    across = 3 if len(effects) else 2
    figure, panels = _panels(across * len(cells), across)
    columns = ["plan", "step", "estimate", "low", "high"]
    length, unit = study.schema.clock.length(roles.time)
    means, effects, support = (x.assign(step=x["step"] * length) for x in (means, effects, support))
    for k, (group, outcome) in enumerate(cells):
        own, gaps, followers = (x[x[by] == group] if by else x for x in (means, effects, support))
        first, *middle, last = panels[across * k :][:across]
        label = f"risk of {outcome}" if outcome in roles.events else f"mean {outcome}"
        lines = _plan_lines(first, own[own["outcome"] == outcome], columns, plans)
        first.set(ylabel=_short(label), title=_short(f"{by} {group}") if by else None)
        for axes in middle:
            wanted = (gaps["outcome"] == outcome) & (gaps["scale"] == "difference")
            _plan_lines(axes, gaps[wanted], columns, plans)
            axes.axhline(0, color="grey", linewidth=0.6)
            axes.set(ylabel="difference from the baseline")
        _plan_lines(last, followers, ["plan", "step", "effective"], plans)
        last.set_yscale("symlog")
        last.yaxis.set_major_formatter("{x:,.0f}")
        last.set(ylabel="effective followers", ylim=(0, None))
    for axes in panels[-across:]:
        axes.set(xlabel=_short(f"time ({unit})" if study.horizon > 1 else ""))
    return _with_legend(figure, lines)


def _has(path: str, letter: str) -> bool:
    with suppress(OSError, RuntimeError):  # the list of fonts is cached, and one may have gone
        return font_manager.get_font(path).get_char_index(ord(letter)) != 0
    return False


@cache
def _family_with(letter: str) -> str | None:
    """Finds a font that has the letter. Matplotlib's Last Resort claims all, and draws boxes."""
    fonts = (x for x in font_manager.fontManager.ttflist if not x.name.startswith("Last Resort"))
    return next((font.name for font in fonts if _has(font.fname, letter)), None)


def with_every_letter(figure: Figure) -> Figure:
    """Finds fonts for the text. A letter that none has becomes its code, so names stay apart."""
    for text in figure.findobj(Text):
        own = font_manager.findfont(text.get_fontproperties())
        lacking = [x for x in text.get_text() if not x.isascii() and not _has(own, x)]
        if families := {letter: _family_with(letter) for letter in lacking}:
            codes = {ord(x): f"[U+{ord(x):04X}]" for x, found in families.items() if not found}
            text.set_text(text.get_text().translate(codes))
            found = dict.fromkeys(filter(None, families.values()))
            text.set_fontfamily([*text.get_fontfamily(), *found])
    return figure
