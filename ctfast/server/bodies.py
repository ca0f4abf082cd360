"""Reads the JSON of requests."""

import json
from typing import Any, NamedTuple

from ctfast.base import limits
from ctfast.base.errors import InputError, listing, whole

QUESTION = ("plans", "horizon")
OPTIONS = ("interval", "hazards", "draws", "seed")


class TooLarge(InputError):
    """A request is past one of the server's limits."""


def _whole_number(digits: str) -> int:
    if not -(2**63) <= (number := int(digits)) < 2**63:
        raise ValueError("it has a whole number of more than 64 bits")
    return number


def fields(body: bytes, required: tuple[str, ...], optional: tuple[str, ...] = ()) -> dict:
    try:
        text = body.decode("utf-8-sig")
        found = json.loads(text, parse_int=_whole_number)
        if "\\u" in text:  # half of a surrogate pair is no letter, and no library takes it
            json.dumps(found, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise InputError(f"the body cannot be read as JSON in UTF-8: {error}") from error
    if not isinstance(found, dict):
        raise InputError(f"the body must be a JSON object with {listing(required)}")
    if unknown := [name for name in found if name not in required + optional]:
        raise InputError(f"the body has {unknown[0]!r}; it takes {listing(required + optional)}")
    if lacking := [name for name in required if name not in found]:
        raise InputError(f"the body lacks {listing(lacking)}")
    return found


def rows_in(found: dict, name: str) -> list:
    """Nothing but a list passes, since text would be taken for the path of a file."""
    rows = found[name]
    if not isinstance(rows, list):
        raise InputError(f"{name} must be a list of rows, each an object")
    if len(rows) > limits.SERVED_STEPS:
        raise TooLarge(f"{len(rows):,} rows pass the limit of {limits.SERVED_STEPS:,} in a request")
    return rows


class Asked(NamedTuple):
    """A question's fields. What is Any is checked where it is used."""

    plans: dict
    horizon: int
    interval: Any
    hazards: bool
    draws: Any
    seed: Any

    @staticmethod
    def of(found: dict) -> "Asked":
        if not isinstance(found["plans"], dict):
            raise InputError('plans must map names to plans, as in {"name": {"treatment": 1}}')
        if not isinstance(hazards := found.get("hazards", False), bool):
            raise InputError("hazards must be true or false")
        horizon = whole("horizon", found["horizon"], 1, limits.HORIZON)
        options = found.get("interval"), hazards, found.get("draws"), found.get("seed", 0)
        return Asked(found["plans"], horizon, *options)
