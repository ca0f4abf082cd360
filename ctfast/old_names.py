"""The modules that old pickles name, and where their classes are now."""

import sys
from functools import partial
from importlib import import_module
from types import ModuleType

_MOVED = {
    "checks.conformal": "artifact.calibration",
    "checks.probe": "nn.probe",
    "checks.support": "artifact.support",
    "config": "nn.config",
    "encodings": "nn.encodings",
    "errors": "base.errors",
    "fitted": "artifact.migrations",
    "table.features": "nn.features",
}


def _find(module: str, name: str) -> type:
    if not name[:1].isupper():  # such as __file__, which tools ask of every module
        raise AttributeError(name)
    return getattr(import_module(f"ctfast.{module}"), name)


def add_old_modules() -> None:
    """Empty stand-ins, which import nothing until a pickle asks one of them for a class."""
    for old, new in _MOVED.items():
        stand_in = sys.modules[f"ctfast.{old}"] = ModuleType(f"ctfast.{old}")
        vars(stand_in)["__getattr__"] = partial(_find, new)
