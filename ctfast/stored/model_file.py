"""Writes and reads the model file: safetensors, with all but the weights as JSON in its metadata.
Reading checks every field against its type, and every tensor against its shape."""

import hashlib
import inspect
import json
import math
import os
import reprlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, fields, is_dataclass, replace
from functools import partial
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin
from zoneinfo import available_timezones

import safetensors.torch
import torch
from torch import Tensor

from ctfast.base import __version__, limits
from ctfast.base.atomic import as_path, replacing
from ctfast.base.errors import InputError, one_of, whole
from ctfast.data.table.roles import Roles, read_roles
from ctfast.data.table.schema import Schema
from ctfast.data.time.clock import DAY, KINDS, MONTHS_IN, Clock
from ctfast.engine.methods import METHODS
from ctfast.engine.methods.protocol import Trained
from ctfast.engine.nn.config import Config, Shapes, layout_of
from ctfast.engine.nn.encodings import ENCODINGS, Level
from ctfast.engine.nn.heads import PropensityModel, propensity_part
from ctfast.engine.rollout import POINTS, Calibration
from ctfast.stored.migrations import migrate, with_training_ranges
from ctfast.stored.record import Fitted, HeldOut, Position, Support

_DIVISORS = ("scale", "deviation", "usual_change", "floor", "log_deviation")
FORMAT_VERSION = 6
Tensors = dict[str, Tensor]
Progress = tuple[Position, Tensors]  # of a checkpoint, with the trainer's buffers
_OF_COLUMNS = ("treatments", "outcomes", "covariates", "static", "targets", "treatment_groups")
_SIZES = tuple(x.name for x in fields(Config) if x.name not in _OF_COLUMNS)
_HEADS = "training.classifier."  # the format's name for the optimiser of any method's heads


class Damaged(Exception):
    """A model file holds something that ctfast cannot have written."""


@dataclass(frozen=True)
class NetworkEntry:
    sizes: dict[str, int | None]
    settings: dict[str, str | int | float | None]
    log: list[dict[str, int | float | None]]


@dataclass(frozen=True)
class Description:
    """Holds the JSON of a model file. docs/model-file.md describes each field."""

    format_version: int
    written_by: str
    table: Schema
    networks: list[NetworkEntry]
    trained_on: str | None = None
    training: Position | None = None


def typed(kind: Any, value: Any, name: str) -> Any:
    """Reads a value from JSON as that type, which may be made of records, containers and unions."""
    origin = get_origin(kind)
    if is_dataclass(kind):
        return _record(kind, typed(dict, value, name), name)
    if origin in (tuple, list):
        return origin(typed(get_args(kind)[0], x, name) for x in typed(list, value, name))
    if origin is dict:
        items = typed(dict, value, name).items()
        return {key: typed(get_args(kind)[1], x, key) for key, x in items}
    if origin is UnionType:
        for option in get_args(kind):
            with suppress(Damaged):
                return typed(option, value, name)
    elif isinstance(value, kind):
        return value
    raise Damaged(f"{name} is {reprlib.repr(value)}")


def _record(kind: Any, entry: dict[str, Any], name: str) -> Any:
    if kind is Level:
        kind = ENCODINGS[one_of("the encoding", entry.pop("name", None), ENCODINGS)]
    fields = inspect.signature(kind).parameters
    required = {key for key, field in fields.items() if field.default is field.empty}
    if not required <= entry.keys() <= fields.keys():
        raise Damaged(f"{name} has the wrong fields")
    values = {key: typed(fields[key].annotation, x, key) for key, x in entry.items()}
    if kind is Roles:  # they are checked as a user's are
        if stop := values.pop("stop", None):
            values["time"] = values["time"], stop
        recurrent = values.pop("recurrent", ())
        return replace(read_roles(**values), recurrent=recurrent)
    return kind(**values)


def _check_numbers(column: object) -> None:
    for name, value in vars(column).items():
        items = value if isinstance(value, tuple) else (value,)
        finite = all(abs(x) < 1e200 for x in items if isinstance(x, int | float))
        if not finite or len(items) > limits.LEVELS or (name in _DIVISORS and not value > 0):
            raise Damaged(f"{name} is {reprlib.repr(value)}")


def check_clock(clock: Clock) -> None:
    one_of("the clock", clock.kind, KINDS)
    whole("the step", clock.step, 1, 2**62)
    whole("the anchor", clock.anchor, 0, clock.step)
    one_of("the period", clock.within or "month", MONTHS_IN)
    if clock.zone and clock.zone not in available_timezones():
        raise Damaged(f"this system does not know the time zone {clock.zone!r}")
    has_open_days = set(clock.closed) < set(range(7))
    has_dates = all(abs(day) < 2**62 // DAY for day in clock.holidays)
    if not (has_open_days and has_dates) or (clock.kind == "days" and clock.step % DAY):
        raise Damaged("its calendar is impossible")


def check_schema(schema: Schema) -> None:
    """Refuses a schema whose fields have the right types but impossible values."""
    check_clock(schema.clock)
    for role in ("treatments", "outcomes", "covariates", "static"):
        columns = getattr(schema, role)
        if tuple(column.name for column in columns) != getattr(schema.roles, role):
            raise Damaged(f"its {role} differ from its roles")
        for column in columns:
            _check_numbers(column)
    for outcome in schema.outcomes:
        _check_numbers(outcome.encoding)
    for training_range in schema.spreads or ():
        one_of("a spread's column", training_range.name, schema.roles.variables)
        _check_numbers(training_range)
    if any(len(treatment.given) not in (0, 2) for treatment in schema.treatments):
        raise Damaged("a dose's range does not have two ends")
    if any(len(schema.spellings.get(name, ())) != len(x) for name, x in schema.levels.items()):
        raise Damaged("a column's levels and their spellings differ in number")


def checksum(description: str, tensors: Tensors) -> str:
    digest = hashlib.sha256(description.encode())
    for name in sorted(tensors):
        digest.update(tensors[name].numpy().tobytes())
    return digest.hexdigest()


def _check_size(path: object, size: int, description: int = 0) -> None:
    if size > limits.MODEL_BYTES or description > limits.DESCRIPTION_BYTES:
        raise InputError(
            f"the model file {path} is past the limit of {limits.MODEL_BYTES >> 30} GB, or of "
            f"{limits.DESCRIPTION_BYTES >> 20} MB for its description"
        )


def _named_tensors(fitted: Fitted, buffers: Tensors) -> Tensors:
    named: dict[str, Any] = {}
    for index, network in enumerate(fitted.networks):
        weights = layout_of(fitted.config).backbone.views(network.backbone)
        weights |= fitted.method.heads.views(network.heads) | network.constants
        named |= {f"networks.{index}.{name}": x for name, x in weights.items()}
    if support := fitted.support:
        named |= {"support.switches": support.switches, "support.pairs": support.pairs}
        named["support.propensity"] = support.propensity.weights
    if fitted.calibration:
        named |= {f"calibration.{name}": x for name, x in vars(fitted.calibration).items()}
    if fitted.held_out:
        named["held_out.kept"] = fitted.held_out.kept
    for name, x in buffers.items():
        named[f"training.{name}".replace("training.heads.", _HEADS)] = x
    return {name: torch.as_tensor(x).cpu().contiguous().clone() for name, x in named.items()}


def _contents(fitted: Fitted, progress: Progress | None) -> tuple[Tensors, dict[str, str]]:
    """Gives the tensors and the metadata of a model's file."""
    sizes = {name: getattr(fitted.config, name) for name in _SIZES}
    networks = [
        NetworkEntry(sizes, fitted.settings | {"best_epoch": x.best_epoch}, x.log)
        for x in fitted.networks
    ]
    digest = fitted.held_out.digest if fitted.held_out else None
    position, buffers = progress or (None, {})
    described = Description(FORMAT_VERSION, __version__, fitted.schema, networks, digest, position)
    plain = asdict(described)
    for outcome, entry in zip(fitted.schema.outcomes, plain["table"]["outcomes"], strict=True):
        entry["encoding"]["name"] = outcome.encoding.name
    text = json.dumps(plain, allow_nan=False)
    tensors = _named_tensors(fitted, buffers)
    return tensors, {"ctfast": text, "sha256": checksum(text, tensors)}


def write_model(fitted: Fitted, path: str | os.PathLike, progress: Progress | None = None) -> None:
    tensors, metadata = _contents(fitted, progress)
    data = safetensors.torch.save(tensors, metadata)
    _check_size(path, len(data), len(metadata["ctfast"]))
    with replacing(path) as temporary:
        temporary.write_bytes(data)


def _tensor(tensors: Tensors, name: str, dtype: torch.dtype, *shape: int) -> Tensor:
    """Gives the named tensor, if it has that type and shape. A first size of -1 stands for any."""
    x = tensors.get(name)
    if x is None or x.dtype != dtype or x.ndim != len(shape):
        raise Damaged(f"the tensor {name} is missing, or of the wrong type")
    if x.shape[1:] != shape[1:] or shape[0] not in (-1, len(x)):
        raise Damaged(f"the tensor {name} has the shape {list(x.shape)}")
    return x


def _network(fitted: Fitted, entry: NetworkEntry, tensors: Tensors, prefix: str) -> Trained:
    def named(shapes: Shapes) -> Tensors:
        return {x: _tensor(tensors, prefix + x, torch.float32, *shapes[x]) for x in shapes}

    parts = layout_of(fitted.config).backbone, fitted.method.heads
    backbone, heads = (part.flatten(named(part.shapes)) for part in parts)
    constants = fitted.method.constants
    if fitted.config.memory is None:  # a linear model needs all of its own
        constants = {x: shape for x, shape in constants.items() if prefix + x in tensors}
    best = whole("the best epoch", entry.settings.get("best_epoch"), 0, len(entry.log))
    return Trained(backbone, heads, named(constants), entry.log, best)


def _with_checks(fitted: Fitted, tensors: Tensors, digest: str | None) -> Fitted:
    tensor = partial(_tensor, tensors)
    if "support.propensity" in tensors:
        classes = fitted.schema.classes
        part = propensity_part(fitted.config.static + 2 * sum(fitted.config.widths), classes)
        model = PropensityModel(tensor("support.propensity", torch.float32, part.size), classes)
        switches = tensor("support.switches", torch.int64, sum(classes), sum(classes))
        pairs = tensor("support.pairs", torch.int64, *switches.shape)
        fitted = replace(fitted, support=Support(model, switches.numpy(), pairs.numpy()))
    if "calibration.counts" in tensors:
        counts = tensor("calibration.counts", torch.int64, -1, fitted.config.targets)
        quantiles = tensor("calibration.quantiles", torch.float32, *counts.shape, POINTS)
        fitted = replace(fitted, calibration=Calibration(quantiles.numpy(), counts.numpy().clip(0)))
    if digest is not None:
        kept = tensor("held_out.kept", torch.int64, -1)
        fitted = replace(fitted, held_out=HeldOut(digest, kept.numpy()))
    return fitted


def _fitted(described: Description, tensors: Tensors) -> Fitted:
    check_schema(described.table)
    entries = described.networks
    if not entries or entries[0].sizes.keys() != set(_SIZES):
        raise Damaged("it does not give the sizes of a network")
    settings = {name: x for name, x in entries[0].settings.items() if name != "best_epoch"}
    one_of("the method", settings.get("method"), METHODS)
    whole("the ensemble", settings.get("ensemble"), 1, limits.NETWORKS)
    schema = with_training_ranges(described.table)
    fitted = Fitted(schema, schema.config(**entries[0].sizes), settings)
    if fitted.depth is not None:
        whole("the horizon", fitted.depth, 1, limits.DEPTH)
    networks = (_network(fitted, x, tensors, f"networks.{k}.") for k, x in enumerate(entries))
    return _with_checks(replace(fitted, networks=tuple(networks)), tensors, described.trained_on)


def _load(file: Any) -> Tensors:
    """Loads an open file's tensors, after checking each one's header."""
    headers = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
    for name, x in headers.items():
        size = math.prod(max(n, 1) for n in x.get_shape())
        if x.get_dtype() not in ("F32", "I64") or len(x.get_shape()) > 3 or size > 1 << 40:
            raise Damaged(f"the tensor {name} has an impossible type or shape")
    return {name: file.get_tensor(name) for name in headers}


def _opened(
    path: object, metadata: dict[str, str], load: Callable[[], Tensors]
) -> tuple[Fitted, Progress | None]:
    """Checks and reads a model. It calls `load` only once the metadata is known to be ours."""
    if "ctfast" not in metadata:
        raise InputError(f"{path} is a safetensors file, but not a ctfast model")
    _check_size(path, 0, len(metadata["ctfast"]))
    try:
        plain = json.loads(metadata["ctfast"])
    except (ValueError, RecursionError) as error:
        raise Damaged(error) from error
    version = typed(int, typed(dict, plain, "its description").get("format_version"), "its version")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this ctfast reads up to {FORMAT_VERSION}; "
            "upgrade ctfast"
        )
    tensors = load()
    if metadata.get("sha256") != checksum(metadata["ctfast"], tensors):
        raise InputError(
            f"the model file {path} is damaged: its contents do not match its checksum"
        )
    if not all(x.isfinite().all() or name.startswith("training.") for name, x in tensors.items()):
        raise InputError(f"the model file {path} has weights that are not finite")
    migrate(plain)
    described = typed(Description, plain, "its description")
    named = {name.replace(_HEADS, "training.heads."): x for name, x in tensors.items()}
    buffers = {name.removeprefix("training."): x for name, x in named.items()}
    return _fitted(described, tensors), described.training and (described.training, buffers)


@contextmanager
def reading(path: Path, kind: str, remedy: str) -> Iterator[Any]:
    """Opens the safetensors file of a model or a state, and words any damage that is found."""
    if not path.is_file():
        raise InputError(f"there is no {kind} file {path}")
    try:
        with safetensors.safe_open(path, "pt") as file:
            yield file
    except (Damaged, safetensors.SafetensorError, OSError) as error:
        raise InputError(
            f"the {kind} file {path} is cut off, damaged or not a {kind} ({error}); copy it again, "
            f"or {remedy}"
        ) from error


def read_model(path: str | os.PathLike) -> tuple[Fitted, Progress | None]:
    """Gives the model and, if the file is a checkpoint, how far its training had come."""
    path = as_path(path)
    _check_size(path, path.stat().st_size if path.is_file() else 0)
    with reading(path, "model", "fit again") as file:
        return _opened(path, file.metadata() or {}, partial(_load, file))


def packed(fitted: Fitted) -> tuple[dict[str, str], bytes]:
    """Gives the file for a pickle, with its metadata apart, since safetensors shuffles that."""
    tensors, metadata = _contents(fitted, None)
    return metadata, safetensors.torch.save(tensors)


def unpacked(metadata: dict[str, str], data: bytes) -> Fitted:
    return _opened("in a pickle", metadata, partial(safetensors.torch.load, data))[0]
