"""The classes that old pickles name, and where each is now."""

import sys
from functools import partial
from importlib import import_module
from types import ModuleType

_MOVED = {
    "checks.conformal.Calibration": "artifact.calibration.Calibration",
    "checks.probe.Probe": "artifact.support.Probe",
    "checks.support.Support": "artifact.support.Support",
    "config.Config": "nn.config.Config",
    "encodings.Binary": "nn.encodings.Binary",
    "encodings.Change": "nn.encodings.Change",
    "encodings.Level": "nn.encodings.Level",
    "encodings.Outcome": "nn.encodings.Outcome",
    "encodings.Relative": "nn.encodings.Relative",
    "errors.BackendError": "base.errors.BackendError",
    "errors.InputError": "base.errors.InputError",
    "fitted.Fitted": "artifact.record.Fitted",
    "fitted.HeldOut": "artifact.record.HeldOut",
    "fitted.Trained": "artifact.migrations.PickledTrained",
}


def _find(module: str, name: str) -> type:
    if f"{module}.{name}" not in _MOVED:
        raise AttributeError(name)
    home, _, name = _MOVED[f"{module}.{name}"].rpartition(".")
    return getattr(import_module(f"ctfast.{home}"), name)


def add_old_modules() -> None:
    """Empty stand-ins, which import nothing until a pickle asks one of them for a class."""
    for module in {old.rpartition(".")[0] for old in _MOVED}:
        stand_in = sys.modules[f"ctfast.{module}"] = ModuleType(f"ctfast.{module}")
        vars(stand_in)["__getattr__"] = partial(_find, module)
