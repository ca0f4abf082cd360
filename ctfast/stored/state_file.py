"""Defines what a state keeps of each unit, and writes that as safetensors. The file holds encoded
steps and no keys and values, so it is small, and any backend can restore it."""

import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import safetensors.torch
import torch

from ctfast.base.atomic import as_path, replacing
from ctfast.base.errors import InputError
from ctfast.data.cells import unit_key
from ctfast.data.table.panel import Timeline
from ctfast.data.table.rows import Label, as_index
from ctfast.data.time.clock import Clock
from ctfast.stored.model_file import Damaged, check_clock, checksum, reading, typed
from ctfast.stored.record import Fitted

_VERSION = 2
_KEY = "ctfast state"


@dataclass(slots=True, eq=False)
class UnitRecord:
    """Holds what a state keeps of one unit. A later row makes a new one; only `index` changes."""

    label: Label
    first: int  # the tick of its step 0
    length: int  # in steps
    last_row: np.ndarray  # as LastValuesLayout has it
    inputs: np.ndarray  # as EncodedUnits.inputs has them, of the steps that can reach the last
    shift: int = 0  # of its last row, as Timeline has it
    index: pd.Index | None = field(default=None, repr=False)  # of its label, once it was needed
    sums: np.ndarray | None = None  # the fading sums, once a state has taken the rows
    values: np.ndarray | None = None  # and then its last step's values, as a Forecast has them


class Calendar(NamedTuple):
    """Describes the time grid that the units of a state share."""

    clock: Clock
    form: Any  # see Timeline

    def timeline(self, records: Sequence[UnitRecord]) -> Timeline:
        if len(records) > 1:
            units = as_index([record.label for record in records])
        elif (units := records[0].index) is None:  # making one takes as long as a small rollout
            units = records[0].index = as_index([records[0].label])
        first = np.array([record.first for record in records])
        lengths = np.array([record.length for record in records])
        off = {(k, x.length - 1): x.shift for k, x in enumerate(records) if x.shift}
        return Timeline(
            self.clock, units, first, lengths, self.form, pd.Series(off) if off else None
        )


class Update(NamedTuple):
    """Holds some units after new rows. The `inputs` of each are those of its new steps alone."""

    calendar: Calendar
    records: dict[str, UnitRecord]  # by unit_key


@dataclass(frozen=True)
class _Description:
    version: int
    model: str  # its fingerprint
    labels: list[tuple[str | int | float, ...]]
    clock: Clock | None = None  # these two are None without a unit
    form: str | None = None


def fingerprint(fitted: Fitted) -> str:
    """Hashes the weights and the encoding of cells, which are all that a state depends on."""
    schema = fitted.schema
    columns: tuple = (*schema.treatments, *schema.covariates, *schema.static)
    scales: list[Any] = [(x.name, x.levels, x.centre, x.scale) for x in columns]
    scales += [(y.name, y.encoding.mean, y.encoding.deviation) for y in schema.outcomes]
    facts = scales, schema.clock.kind, schema.clock.step, schema.roles.treatment_timing
    digest = hashlib.sha256(json.dumps(facts).encode())
    for network in fitted.ensemble:
        digest.update(network.backbone.numpy().tobytes() + network.heads.numpy().tobytes())
        if fitted.config.memory:  # the linear model, which may be all that tells two models apart
            digest.update(b"".join(x.numpy().tobytes() for x in network.constants.values()))
    return digest.hexdigest()


def _plain(part: object) -> object:
    """Makes part of a unit's label fit for JSON. A date or the like is known by its text."""
    part = part.item() if isinstance(part, np.number) else part
    return part if isinstance(part, str | int | float) else str(part)


def form_name(form: Any) -> str:
    try:
        pd.api.types.pandas_dtype(str(form))
    except TypeError as error:
        raise InputError(f"times of the type {form} cannot be saved; name their zone") from error
    return str(form)


def write_state(path: str | os.PathLike, fitted: Fitted, update: Update | None) -> None:
    calendar = update.calendar if update else None
    records = update.records.values() if update else ()
    labels: Any = [tuple(map(_plain, record.label)) for record in records]
    times = (calendar.clock, form_name(calendar.form)) if calendar else ()
    text = json.dumps(asdict(_Description(_VERSION, fingerprint(fitted), labels, *times)))
    arrays = {
        "steps": np.array([(x.first, x.length, len(x.inputs)) for x in records], np.int64),
        "ends": np.array([record.last_row for record in records]),
        "inputs": np.concatenate([record.inputs for record in records] or [np.empty(0)]),
        "shifts": np.array([record.shift for record in records], np.int64),
        "sums": np.array([record.sums for record in records]),
    }
    tensors = {name: torch.from_numpy(x) for name, x in arrays.items()}
    data = safetensors.torch.save(tensors, {_KEY: text, "sha256": checksum(text, tensors)})
    with replacing(path, private=True) as temporary:  # it holds patients' values
        temporary.write_bytes(data)


def read_state(path: str | os.PathLike, fitted: Fitted) -> Update | None:
    """Gives the units of a saved state, or None if it had none."""
    path = as_path(path)
    with reading(path, "state", "start from the histories") as file:
        metadata = file.metadata() or {}
        if _KEY not in metadata:
            raise InputError(f"{path} is a safetensors file, but not a saved state")
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if metadata.get("sha256") != checksum(metadata[_KEY], tensors):
            raise Damaged("its contents do not match its checksum")
        plain = json.loads(metadata[_KEY])
        if plain["version"] > _VERSION:
            raise InputError(f"the state {path} was saved by a later ctfast; upgrade ctfast")
        plain.pop("latest", None)  # of version 1
        described = typed(_Description, plain, "its description")
        if described.model != fingerprint(fitted):
            raise InputError(
                f"the state {path} was saved by another model; restore it with that one, or start "
                "this one from the histories"
            )
        if not described.labels:
            return None
        check_clock(described.clock)
    first, lengths, kept = tensors["steps"].numpy().T
    inputs = np.split(tensors["inputs"].numpy(), np.cumsum(kept)[:-1])
    rows = (x.copy() for x in tensors["ends"].numpy())
    labels = described.labels
    shifts = tensors["shifts"].tolist() if "shifts" in tensors else [0] * len(labels)
    records = list(map(UnitRecord, labels, first.tolist(), lengths.tolist(), rows, inputs, shifts))
    for record, sums in zip(records, tensors.get("sums", ()), strict=False):  # version 1 had none
        record.sums = sums.numpy().copy()
    form = pd.api.types.pandas_dtype(described.form)
    calendar = Calendar(described.clock, form)
    return Update(calendar, {unit_key(record.label): record for record in records})
