"""The model file: safetensors, with all but the weights as JSON in its metadata."""

import hashlib
import json
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from ctfast.artifact.description import Damaged, Description, NetworkEntry, check_schema, typed
from ctfast.artifact.migrations import migrate, with_training_ranges
from ctfast.artifact.record import Fitted, HeldOut, Position
from ctfast.artifact.support import Support
from ctfast.base import __version__, limits
from ctfast.base.atomic import as_path, replacing
from ctfast.base.errors import InputError, one_of, whole
from ctfast.methods import METHODS
from ctfast.methods.protocol import Trained
from ctfast.nn.config import Config
from ctfast.nn.layout import Shapes, layout_of
from ctfast.nn.probe import Probe, probe_part
from ctfast.rollout.calibration import POINTS, Calibration

FORMAT_VERSION = 6
Tensors = dict[str, Tensor]
Progress = tuple[Position, Tensors]  # of a checkpoint, with the trainer's buffers
_OF_COLUMNS = ("treatments", "outcomes", "covariates", "static", "targets", "treatment_groups")
_SIZES = tuple(x.name for x in fields(Config) if x.name not in _OF_COLUMNS)
_HEADS = "training.classifier."  # the format's name for the optimiser of any method's heads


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
    """The file's tensors and metadata."""
    sizes = {name: getattr(fitted.config, name) for name in _SIZES}
    networks = [
        NetworkEntry(sizes, fitted.settings | {"best_epoch": x.best_epoch}, x.log)
        for x in fitted.networks
    ]
    digest = fitted.held_out.digest if fitted.held_out else None
    position, buffers = progress or (None, {})
    described = Description(FORMAT_VERSION, __version__, fitted.schema, networks, digest, position)
    text = json.dumps(described.plain(), allow_nan=False)
    tensors = _named_tensors(fitted, buffers)
    return tensors, {"ctfast": text, "sha256": checksum(text, tensors)}


def write_model(fitted: Fitted, path: str | os.PathLike, progress: Progress | None = None) -> None:
    tensors, metadata = _contents(fitted, progress)
    data = safetensors.torch.save(tensors, metadata)
    _check_size(path, len(data), len(metadata["ctfast"]))
    with replacing(path) as temporary:
        temporary.write_bytes(data)


def _tensor(tensors: Tensors, name: str, dtype: torch.dtype, *shape: int) -> Tensor:
    """A first size of -1 stands for any."""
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
        part = probe_part(fitted.config.static + 2 * sum(fitted.config.widths), classes)
        probe = Probe(tensor("support.propensity", torch.float32, part.size), classes)
        switches = tensor("support.switches", torch.int64, sum(classes), sum(classes))
        pairs = tensor("support.pairs", torch.int64, *switches.shape)
        fitted = replace(fitted, support=Support(probe, switches.numpy(), pairs.numpy()))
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
    """An open file's tensors, each checked from its header first."""
    headers = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
    for name, x in headers.items():
        size = math.prod(max(n, 1) for n in x.get_shape())
        if x.get_dtype() not in ("F32", "I64") or len(x.get_shape()) > 3 or size > 1 << 40:
            raise Damaged(f"the tensor {name} has an impossible type or shape")
    return {name: file.get_tensor(name) for name in headers}


def _opened(
    path: object, metadata: dict[str, str], load: Callable[[], Tensors]
) -> tuple[Fitted, Progress | None]:
    """The tensors are loaded only once the file is known to be ours."""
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
    """The file, for a pickle. Its metadata is kept apart, since safetensors shuffles that."""
    tensors, metadata = _contents(fitted, None)
    return metadata, safetensors.torch.save(tensors)


def unpacked(metadata: dict[str, str], data: bytes) -> Fitted:
    return _opened("in a pickle", metadata, partial(safetensors.torch.load, data))[0]
