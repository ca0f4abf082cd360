"""Defines errors and warnings, and the checks of options that share their wording."""

import inspect
import math
import re
import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import islice
from numbers import Integral, Real
from typing import Any

_COLLECTED: ContextVar[tuple[list[str], bool]] = ContextVar("collected")
_ALIKE = 60  # warnings that begin with this many equal letters, numbers aside, are of one kind
_INTERNAL = ("ctfast.", "torch.")  # torch's decorators stand between the user and some methods


class InputError(ValueError):
    """A table, plan, option or file cannot be used. The message names the cause and the remedy."""


class EmptyInput(InputError):
    """There is no row or no origin to work on. In one part of a large table, that is no fault."""


class BackendError(RuntimeError):
    """The backend or device that was asked for cannot run here."""


def listing(items: Iterable[object], most: int = 12, spell: Callable[[object], str] = repr) -> str:
    """Lists the first few items for a message, in quotes by default."""
    shown = [spell(item) for item in islice(items, most + 1)]
    return ", ".join([*shown[:most], "..."] if len(shown) > most else shown)


def whole(name: str, value: object, least: int, most: int) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool) and least <= int(value) <= most:
        return int(value)
    raise InputError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}")


def real(name: str, value: Any, least: float, below: float = math.inf) -> float:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and least <= value < min(below, sys.float_info.max)):
        upper = "" if below == math.inf else f" and below {below}"
        raise InputError(f"{name} must be a number of at least {least}{upper}, not {value!r}")
    return float(value)


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {listing(choices)}, not {value!r}")
    return value


def warn(message: str) -> None:
    """Warns at the user's own line, however deep in ctfast the cause was found."""
    messages, quiet = _COLLECTED.get(([], False))
    messages.append(message)
    if quiet:
        return
    frame = inspect.currentframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").startswith(_INTERNAL):
        frame = frame.f_back
        level += 1
    warnings.warn(message, stacklevel=level)


@contextmanager
def collected(quiet: bool = False) -> Iterator[list[str]]:
    """Yields a list that gets a copy of each warning that this thread gives within the block.
    With `quiet`, it alone gets them."""
    messages: list[str] = []
    token = _COLLECTED.set((messages, quiet))
    try:
        yield messages
    finally:
        _COLLECTED.reset(token)


@contextmanager
def each_warning_once() -> Iterator[None]:
    """Holds back the warnings of a table's many parts, and then gives the first of each kind."""
    with collected(quiet=True) as messages:
        yield
    kinds: dict[str, str] = {}
    for message in messages:
        kinds.setdefault(re.sub(r"\b\d[\d,.]*", "", message)[:_ALIKE], message)
    for message in kinds.values():
        warn(message)
