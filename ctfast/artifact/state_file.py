"""The file of a serving state: safetensors, with each unit's encoded steps. It holds no keys and
values, so it is small, and any backend can restore it."""

import hashlib
import json
import os
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas as pd
import safetensors.torch
import torch

from ctfast.artifact.description import Damaged, check_clock, typed
from ctfast.artifact.model_file import checksum, reading
from ctfast.artifact.record import Fitted
from ctfast.base.atomic import as_path, replacing
from ctfast.base.errors import InputError
from ctfast.table.appending import Arrival
from ctfast.table.cells import unit_key
from ctfast.table.clock import Clock
from ctfast.table.ends import Calendar, Stay

_VERSION = 2
_KEY = "ctfast state"


@dataclass(frozen=True)
class _Description:
    version: int
    model: str  # its fingerprint
    labels: list[tuple[str | int | float, ...]]
    clock: Clock | None = None  # these three are None without a unit
    form: str | None = None
    latest: int | None = None


def fingerprint(fitted: Fitted) -> str:
    """Of the weights and of how cells become inputs, which is all that a state depends on."""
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
    """A unit's name that JSON cannot hold, such as a date, is known by its text."""
    part = part.item() if isinstance(part, np.number) else part
    return part if isinstance(part, str | int | float) else str(part)


def _form_name(form: Any) -> str:
    try:
        pd.api.types.pandas_dtype(str(form))
    except TypeError as error:
        raise InputError(f"times of the type {form} cannot be saved; name their zone") from error
    return str(form)


def write_state(
    path: str | os.PathLike, fitted: Fitted, calendar: Calendar | None, stays: list[Stay]
) -> None:
    labels: Any = [tuple(map(_plain, stay.label)) for stay in stays]
    times = (calendar.clock, _form_name(calendar.form), calendar.latest) if calendar else ()
    text = json.dumps(asdict(_Description(_VERSION, fingerprint(fitted), labels, *times)))
    arrays = {
        "steps": np.array([(x.first, x.length, len(x.inputs)) for x in stays], np.int64),
        "ends": np.array([stay.end for stay in stays]),
        "inputs": np.concatenate([stay.inputs for stay in stays] or [np.empty(0)]),
        "sums": np.array([stay.sums for stay in stays]),
    }
    tensors = {name: torch.from_numpy(x) for name, x in arrays.items()}
    data = safetensors.torch.save(tensors, {_KEY: text, "sha256": checksum(text, tensors)})
    with replacing(path) as temporary:
        temporary.touch(0o600)  # it holds patients' values
        temporary.write_bytes(data)


def _opened(path: object, file: Any, fitted: Fitted) -> Arrival | None:
    metadata = file.metadata() or {}
    if _KEY not in metadata:
        raise InputError(f"{path} is a safetensors file, but not a saved state")
    tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    if metadata.get("sha256") != checksum(metadata[_KEY], tensors):
        raise Damaged("its contents do not match its checksum")
    plain = json.loads(metadata[_KEY])
    if plain["version"] > _VERSION:
        raise InputError(f"the state {path} was saved by a later ctfast; upgrade ctfast")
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
    ends = (x.copy() for x in tensors["ends"].numpy())
    stays = list(map(Stay, described.labels, first.tolist(), lengths.tolist(), ends, inputs))
    for stay, sums in zip(stays, tensors.get("sums", ()), strict=False):  # version 1 had none
        stay.sums = sums.numpy().copy()
    calendar = Calendar(
        described.clock, pd.api.types.pandas_dtype(described.form), described.latest
    )
    return Arrival(calendar, {unit_key(stay.label): stay for stay in stays})


def read_state(path: str | os.PathLike, fitted: Fitted) -> Arrival | None:
    """None for a state that had no unit."""
    path = as_path(path)
    with reading(path, "state", "start from the histories") as file:
        return _opened(path, file, fitted)
