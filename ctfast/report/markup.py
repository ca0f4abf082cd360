"""Pieces of HTML. Only `Html` is markup: any other text, a user's above all, is escaped."""

import html
from collections.abc import Collection, Iterable
from numbers import Integral, Real

import numpy as np
import pandas as pd

_ROWS, _CELL = 60, 200  # shown of a table, and characters of a cell


class Html(str):
    __slots__ = ()


def tag(name: str, /, *children: object, **attributes: str) -> Html:
    """An attribute's trailing underscore is dropped, as in `class_`."""
    opening = "".join(f' {key.rstrip("_")}="{html.escape(x)}"' for key, x in attributes.items())
    inner = "".join(x if isinstance(x, Html) else html.escape(str(x)) for x in children)
    return Html(f"<{name}{opening}>" + ("" if name in ("img", "meta") else f"{inner}</{name}>"))


def bullets(items: Iterable[object]) -> Html:
    return tag("ul", *(tag("li", item) for item in items))


def _cell(value: object, percent: bool) -> Html:
    if isinstance(value, bool | np.bool_):
        return tag("td", "yes" if value else "no")
    if not isinstance(value, Real):
        text = str(value)
        return tag("td", text if len(text) <= _CELL else f"{text[:_CELL]} …")
    number = float(value)
    spelled = (
        f"{value:,}"
        if isinstance(value, Integral)
        else f"{number:.1%}"
        if percent
        else f"{number:.4g}"
    )
    return tag("td", spelled if number == number else "", class_="number")


def table(frame: pd.DataFrame, percent: Collection[str] = (), /, **headings: str) -> Html:
    """`headings` renames columns."""
    head = (
        tag("th", headings.get(name, name), class_="number" if kind.kind in "iuf" else "")
        for name, kind in frame.dtypes.items()
    )
    rows = [
        tag("tr", *(_cell(x, name in percent) for name, x in zip(frame, row, strict=True)))
        for row in frame[:_ROWS].itertuples(index=False, name=None)
    ]
    more = [tag("p", f"… and {len(frame) - _ROWS:,} more rows")] * (len(frame) > _ROWS)
    return tag("div", tag("table", tag("tr", *head), *rows), *more, class_="table")
