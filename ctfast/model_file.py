"""The model file: safetensors, with all but the weights as JSON in its metadata."""

import hashlib
import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from ctfast import __version__
from ctfast.atomic import replacing
from ctfast.config import Config
from ctfast.encodings import ENCODINGS, Outcome
from ctfast.errors import InputError, one_of, whole
from ctfast.layout import layout_of
from ctfast.table.clock import KINDS, Clock
from ctfast.table.features import Feature, Treatment
from ctfast.table.roles import Roles
from ctfast.table.schema import Schema

FORMAT_VERSION = 1
_SIZES = ("hidden", "heads", "layers", "max_distance", "context", "representation", "head_hidden")


@dataclass(frozen=True)
class Fitted:
    """All that a model file holds."""

    schema: Schema
    config: Config
    backbone: Tensor
    classifier: Tensor
    settings: dict[str, Any]  # how it was trained
    log: list[dict[str, Any]]  # the losses of each epoch


@dataclass(frozen=True)
class Training:
    """What a checkpoint holds besides the model."""

    position: dict[str, Any]
    buffers: dict[str, Tensor]


def _checksum(description: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(description.encode())
    for name in sorted(tensors):
        digest.update(tensors[name].numpy().tobytes())
    return digest.hexdigest()


def _describe(schema: Schema) -> dict[str, Any]:
    described = asdict(schema)
    for outcome, entry in zip(schema.outcomes, described["outcomes"], strict=True):
        entry["encoding"]["name"] = outcome.encoding.name
    return described


def _tuples(entry: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in entry.items()}


def _schema(described: dict[str, Any]) -> Schema:
    def outcome(entry: dict[str, Any]) -> Outcome:
        kind = ENCODINGS[one_of("the encoding", entry["encoding"].pop("name"), ENCODINGS)]
        return Outcome(encoding=kind(**entry.pop("encoding")), **entry)

    clock = described["clock"]
    return Schema(
        Roles.of(**described["roles"]),
        Clock(
            one_of("the clock", clock["kind"], KINDS), whole("the step", clock["step"], 1, 2**62)
        ),
        tuple(Treatment(**_tuples(entry)) for entry in described["treatments"]),
        tuple(map(outcome, described["outcomes"])),
        tuple(Feature(**_tuples(entry)) for entry in described["covariates"]),
        tuple(Feature(**_tuples(entry)) for entry in described["static"]),
    )


def write_model(fitted: Fitted, path: str | os.PathLike, training: Training | None = None) -> None:
    layout = layout_of(fitted.config)
    weights = layout.backbone.views(fitted.backbone) | layout.classifier.views(fitted.classifier)
    tensors = {f"networks.0.{name}": x.cpu().clone() for name, x in weights.items()}
    if training:
        tensors |= {f"training.{name}": x.cpu().clone() for name, x in training.buffers.items()}
    network = {name: getattr(fitted.config, name) for name in _SIZES}
    description = json.dumps(
        {
            "format_version": FORMAT_VERSION,
            "written_by": __version__,
            "table": _describe(fitted.schema),
            "networks": [{"sizes": network, "settings": fitted.settings, "log": fitted.log}],
            "training": training and training.position,
        },
        allow_nan=False,
    )
    metadata = {"ctfast": description, "sha256": _checksum(description, tensors)}
    with replacing(path) as temporary:
        temporary.write_bytes(safetensors.torch.save(tensors, metadata))


def read_model(path: str | os.PathLike) -> tuple[Fitted, Training | None]:
    path = Path(path).expanduser()
    if not path.is_file():
        raise InputError(f"there is no model file {path}")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if "ctfast" not in metadata:
                raise InputError(f"{path} is a safetensors file, but not a ctfast model")
            described = json.loads(metadata["ctfast"])
            if (version := described["format_version"]) > FORMAT_VERSION:
                raise InputError(
                    f"{path} has format version {version}, and this ctfast reads up to "
                    f"{FORMAT_VERSION}; upgrade ctfast"
                )
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if metadata["sha256"] != _checksum(metadata["ctfast"], tensors):
            raise InputError(
                f"the model file {path} is damaged: its contents do not match its checksum"
            )
        schema, (network,) = _schema(described["table"]), described["networks"]
        config = schema.config(**network["sizes"])
        weights = {name.removeprefix("networks.0."): x for name, x in tensors.items()}
        layout = layout_of(config)
        flat = layout.backbone.flatten(weights), layout.classifier.flatten(weights)
        if not torch.cat(flat).isfinite().all():
            raise InputError(f"the model file {path} has weights that are not finite")
        buffers = {name.removeprefix("training."): x for name, x in tensors.items()}
        training = Training(described["training"], buffers) if described.get("training") else None
        return Fitted(schema, config, *flat, network["settings"], network["log"]), training
    except InputError:
        raise
    except (
        safetensors.SafetensorError,
        OSError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
    ) as error:
        raise InputError(
            f"the model file {path} is cut off, damaged or not a model ({error}); copy it again, "
            "or fit again"
        ) from error
