"""Brings up to date whatever an earlier release stored: files, and the classes that pickles name.

`import ctfast` reads this module, which therefore imports what is heavy only where it is used.
"""

import sys
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ctfast.artifact.record import HeldOut
    from ctfast.table.histories import Histories
    from ctfast.table.schema import Schema

# What format version 1 always did, and later ones have options for.
_VERSION_1 = {"method": "paper", "schedule": "constant", "crop": 0.0, "ensemble": 1, "refits": 0}

# The modules that old pickles name, by package.
_OLD_MODULES = {
    "ctfast": [
        "config",
        "encodings",
        "fitted",
        "checks.conformal",
        "checks.probe",
        "checks.support",
        "table.features",
    ]
}
_HOMES = {
    "artifact.record": ["Fitted", "HeldOut", "Support", "Trained", "Calibration", "Config"],
    "nn.encodings": ["Binary", "Change", "Level", "Outcome", "Relative"],
    "nn.features": ["Feature", "Treatment"],
    "nn.probe": ["Probe"],
}
_RENAMED: dict[str, str] = {}


def migrate(described: dict[str, Any]) -> None:
    """Changes a file's JSON in place. What it merely lacks is left to the records' defaults."""
    from ctfast.artifact.description import typed

    version = described["format_version"]
    for entry in typed(list[dict], described.get("networks"), "networks"):
        if version < 6:  # no plan head had a linear model under it
            typed(dict, entry.get("sizes"), "sizes")["memory"] = None
        if version == 1:
            typed(dict, entry.get("settings"), "settings").update(_VERSION_1)
    if version == 1:  # its digest held on one processor only
        typed(dict, described.get("training") or {}, "training").pop("data", None)


def with_training_ranges(schema: "Schema") -> "Schema":
    """Guesses them generously from the scales, for a model from before format version 4."""
    from dataclasses import replace

    from ctfast.table.wild import Spread

    if schema.spreads is not None:
        return schema
    columns = schema.treatments + schema.covariates + schema.static
    scales = [(x.name, x.centre, x.scale) for x in columns if x.name not in schema.levels]
    scales += [(y.name, y.encoding.mean, y.encoding.deviation) for y in schema.outcomes]
    return replace(
        schema, spreads=tuple(Spread(x, centre, 10 * scale) for x, centre, scale in scales)
    )


def has_old_digest(histories: "Histories", held_out: "HeldOut") -> bool:
    """Recognises the training table of a model from before format version 4, whose digest held only
    the lengths and where outcomes rose. The encodings' means tell apart tables that share those."""
    import hashlib

    import numpy as np

    from ctfast.nn.series import ranges

    if held_out.digest.startswith("cells:"):
        return False
    rises = np.packbits(np.diff(histories.series.levels, axis=0) > 0)
    if hashlib.sha256(histories.lengths.tobytes() + rises.tobytes()).hexdigest() != held_out.digest:
        return False
    trained = ranges(histories.starts, np.minimum(held_out.kept, histories.lengths))
    for outcome, values in zip(
        histories.schema.outcomes, histories.outcomes_at(trained).T, strict=True
    ):
        encoding = outcome.encoding
        errors = values[~np.isnan(values)] - encoding.mean
        if not encoding.logits and abs(errors.sum()) > 1e-6 * encoding.deviation * len(errors):
            return False
    return True


def _present_class(name: str) -> type:
    """Any other class was part of a method, which is built again from the model."""
    name = _RENAMED.get(name, name)
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"ctfast.{module}"), name)
    return type(name, (), {"__new__": lambda kind, *_: object.__new__(kind)})


class _OldFitted:
    """Becomes a Fitted once a pickle has filled it."""

    def __setstate__(self, old: dict[str, Any]) -> None:
        old.pop("method", None)
        vars(self).update(old, schema=with_training_ranges(old["schema"]))
        for network in (x.__dict__ for x in old["networks"]):
            if "classifier" in network:  # as before format version 4
                lines = network.pop("lines", None)
                network["constants"] = {} if lines is None else {"lines": lines}
                network["heads"] = network.pop("classifier")
        self.__class__ = _present_class("Fitted")


def _old_class(name: str) -> type:
    if not name[:1].isupper():  # such as __file__, which tools ask of every module
        raise AttributeError(name)
    return _OldFitted if name == "Fitted" else _present_class(name)


def add_old_modules() -> None:
    """Adds empty stand-ins, which import nothing until a pickle asks one of them for a class."""
    for package, modules in _OLD_MODULES.items():
        for name in (package, *(f"{package}.{module}" for module in modules)):
            if name not in sys.modules:
                sys.modules[name] = ModuleType(name)
                vars(sys.modules[name])["__getattr__"] = _old_class
