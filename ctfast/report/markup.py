"""Pieces of HTML. Only `Html` is markup: any other text, a user's above all, is escaped."""

import html
import math
from collections.abc import Collection, Iterable
from numbers import Real

import numpy as np
import pandas as pd

_ROWS = 60  # the most that are shown of a table
_CELL = 200  # the most characters that are shown of a cell


class Html(str):
    __slots__ = ()


def tag(name: str, /, *children: object, **attributes: str) -> Html:
    """An HTML element. An attribute's trailing underscore is dropped, as in `class_`."""
    opening = "".join(f' {key.rstrip("_")}="{html.escape(x)}"' for key, x in attributes.items())
    inner = "".join(x if isinstance(x, Html) else html.escape(str(x)) for x in children)
    return Html(f"<{name}{opening}>" + ("" if name in ("img", "meta") else f"{inner}</{name}>"))


def bullets(items: Iterable[object]) -> Html:
    return tag("ul", *(tag("li", item) for item in items))


def _cell(value: object, style: str) -> Html:
    if isinstance(value, bool | np.bool_):
        return tag("td", "yes" if value else "no")
    if not isinstance(value, Real):
        text = str(value)
        return tag("td", text if len(text) <= _CELL else f"{text[:_CELL]} …")
    return tag("td", format(value, style) if value == value else "", class_="number")


def _style(column: pd.Series) -> str:
    """The number format of a whole column, which shows three digits of its largest number."""
    if column.dtype.kind != "f":
        return ","
    largest = column.abs().max()
    return f",.{max(2 - math.floor(math.log10(largest)), 0)}f" if 1e-3 <= largest < 1e9 else ".3g"


def table(frame: pd.DataFrame, percent: Collection[str] = (), /, **headings: str) -> Html:
    """A frame's first rows as HTML. `percent` names columns of shares; `headings` renames any."""
    head = (
        tag("th", headings.get(name, name), class_="number" if kind.kind in "iuf" else "")
        for name, kind in frame.dtypes.items()
    )
    styles = [".1%" if name in percent else _style(x) for name, x in frame.items()]
    shown = frame[:_ROWS].itertuples(index=False, name=None)
    rows = [tag("tr", *map(_cell, row, styles)) for row in shown]
    more = [tag("p", f"… and {len(frame) - _ROWS:,} more rows")] * (len(frame) > _ROWS)
    return tag("div", tag("table", tag("tr", *head), *rows), *more, class_="table")
