"""What earlier releases stored, brought up to date."""

from typing import Any

from ctfast.artifact import record
from ctfast.artifact.description import typed

# What format version 1 always did, and later ones have options for.
_VERSION_1 = {"method": "paper", "schedule": "constant", "crop": 0.0, "ensemble": 1, "refits": 0}


def migrate(described: dict[str, Any]) -> None:
    """Changes a file's JSON in place. What it merely lacks is left to the records' defaults."""
    if described["format_version"] < 6:  # no plan head had a linear model under it
        for entry in typed(list[dict], described.get("networks"), "networks"):
            typed(dict, entry.get("sizes"), "sizes")["memory"] = None
    if described["format_version"] == 1:
        for entry in typed(list[dict], described.get("networks"), "networks"):
            typed(dict, entry.get("settings"), "settings").update(_VERSION_1)
        # This digest held on one processor only.
        typed(dict, described.get("training") or {}, "training").pop("data", None)


# The classes of ctfast.fitted, for pickles that hold objects and not a model file.
Fitted = record.Fitted
HeldOut = record.HeldOut


class Trained(record.Trained):
    def __setstate__(self, old: dict[str, Any]) -> None:
        constants = {} if old.get("lines") is None else {"lines": old["lines"]}
        weights = old["backbone"], old["classifier"], constants
        super().__init__(*weights, old["log"], old["best_epoch"])
