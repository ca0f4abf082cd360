"""Warnings to the user. None of this changes the warning filters, which all threads share."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_COLLECTED: ContextVar[tuple[list[str], bool]] = ContextVar("collected")
_INTERNAL = ("ctfast.", "torch.")  # torch's decorators stand between the user and some methods


def warn(message: str) -> None:
    """Points at the user's own line, however deep in ctfast the cause was found."""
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
