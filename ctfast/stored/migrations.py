"""Brings up to date whatever an earlier release stored: files, and the classes that pickles name.

`import ctfast` reads this module, which therefore imports what is heavy only where it is used.
"""

import sys
from contextlib import suppress
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ctfast.data.table.schema import Histories, Schema

# What format version 1 always did, and later ones have options for.
_VERSION_1 = {"method": "paper", "schedule": "constant", "crop": 0.0, "ensemble": 1, "refits": 0}

# The modules that old pickles name, by package.
_OLD_MODULES = {
    "ctfast": ["config", "encodings", "fitted"],
    "ctfast.artifact": ["calibration", "record", "support"],
    "ctfast.checks": ["conformal", "probe", "support"],
    "ctfast.methods": ["gformula", "iterated", "paper"],
    "ctfast.nn": [
        "chain",
        "columns",
        "config",
        "encodings",
        "features",
        "layout",
        "plan_head",
        "probe",
    ],
    "ctfast.report": ["diagnosis"],
    "ctfast.table": ["clock", "features", "roles", "schema", "wild"],
}
# Where their classes are now, and under which names if those have changed.
_HOMES = {
    "analysis.checks.diagnosis": ["Diagnosis"],
    "data.table.outliers": ["TrainingRange"],
    "data.table.roles": ["Roles"],
    "data.table.schema": ["Schema"],
    "data.time.clock": ["Clock"],
    "engine.rollout": ["Calibration"],
    "engine.methods.protocol": ["Trained"],
    "engine.nn.columns": ["Feature", "Treatment"],
    "engine.nn.config": ["Config"],
    "engine.nn.encodings": ["Binary", "Change", "Level", "Outcome", "Relative"],
    "engine.nn.heads": ["PropensityModel"],
    "stored.record": ["Fitted", "HeldOut", "Support"],
}
_RENAMED = {"Probe": "PropensityModel", "Spread": "TrainingRange"}


def migrate(described: dict[str, Any]) -> None:
    """Changes a file's JSON in place. What it merely lacks is left to the records' defaults."""
    version = described["format_version"]
    with suppress(AttributeError, KeyError, TypeError):  # reading the JSON then names the damage
        for entry in described["networks"]:
            if version < 6:  # no plan head had a linear model under it
                entry["sizes"]["memory"] = None
            if version == 1:
                entry["settings"].update(_VERSION_1)
        if version == 1:  # a checkpoint's digest held on one processor only
            described["training"].pop("data", None)


def with_training_ranges(schema: "Schema") -> "Schema":
    """Guesses generous training ranges from the scales, for a model before format version 4."""
    from dataclasses import replace

    from ctfast.data.table.outliers import TrainingRange

    if schema.spreads is not None:
        return schema
    columns = schema.treatments + schema.covariates + schema.static
    scales = [(x.name, x.centre, x.scale) for x in columns if x.name not in schema.levels]
    scales += [(y.name, y.encoding.mean, y.encoding.deviation) for y in schema.outcomes]
    guessed = tuple(TrainingRange(name, centre, 10 * scale) for name, centre, scale in scales)
    return replace(schema, spreads=guessed)


def has_old_digest(histories: "Histories", digest: str, kept: Any) -> bool:
    """Recognises the training table of a model from before format version 4, whose digest held only
    the lengths and where outcomes rose. The encodings' means tell apart tables that share those."""
    import hashlib

    import numpy as np

    from ctfast.engine.nn.batches import ranges

    if digest.startswith("cells:"):
        return False
    rises = np.packbits(np.diff(histories.encoded.levels, axis=0) > 0)
    if hashlib.sha256(histories.lengths.tobytes() + rises.tobytes()).hexdigest() != digest:
        return False
    trained = ranges(histories.starts, np.minimum(kept, histories.lengths))
    columns = histories.outcomes_at(trained).T
    for outcome, values in zip(histories.schema.outcomes, columns, strict=True):
        encoding = outcome.encoding
        errors = values[~np.isnan(values)] - encoding.mean
        if not encoding.logits and abs(errors.sum()) > 1e-6 * encoding.deviation * len(errors):
            return False
    return True


def _present_class(name: str) -> type:
    """Finds a pickle's class. Any other was part of a method, which is rebuilt, so gets a stub."""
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
