"""The errors that ctfast raises, and the checks on options that share their wording."""

import math
from collections.abc import Callable, Collection, Iterable
from itertools import islice
from numbers import Integral, Real


class InputError(ValueError):
    """A table, plan, option or file cannot be used. The message names the cause and the remedy."""


class BackendError(RuntimeError):
    """The backend or device that was asked for cannot run here."""


def listing(items: Iterable[object], most: int = 12, spell: Callable[[object], str] = repr) -> str:
    """The first few items, quoted, for a message."""
    shown = [spell(item) for item in islice(items, most + 1)]
    return ", ".join([*shown[:most], "..."] if len(shown) > most else shown)


def whole(name: str, value: object, least: int, most: int) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool) and least <= int(value) <= most:
        return int(value)
    raise InputError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}")


def real(name: str, value: object, least: float, below: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not least <= float(value) < below:
        upper = "" if below == math.inf else f" and below {below}"
        raise InputError(f"{name} must be a number of at least {least}{upper}, not {value!r}")
    return float(value)


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {listing(choices)}, not {value!r}")
    return value
