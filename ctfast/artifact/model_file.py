"""The model file: safetensors, with all but the weights as JSON in its metadata."""

import hashlib
import json
import os
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from ctfast import __version__
from ctfast.artifact.description import describe, described_schema
from ctfast.artifact.record import Fitted, HeldOut, Trained
from ctfast.base import limits
from ctfast.base.atomic import as_path, replacing
from ctfast.base.errors import InputError, one_of, whole
from ctfast.checks.conformal import POINTS, Calibration
from ctfast.checks.propensity import Probe, probe_part
from ctfast.checks.support import Support
from ctfast.methods.gformula.line import lines_shape
from ctfast.train.settings import METHODS

FORMAT_VERSION = 3
_SIZES = ("hidden", "heads", "layers", "max_distance", "context", "representation", "head_hidden")
# What version 1 always did, and later ones have options for.
_VERSION_1 = {"method": "paper", "schedule": "constant", "crop": 0.0, "ensemble": 1, "refits": 0}


@dataclass(frozen=True)
class Progress:
    """What a checkpoint holds besides the model."""

    position: dict[str, Any]
    buffers: dict[str, Tensor]


def _checksum(description: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(description.encode())
    for name in sorted(tensors):
        digest.update(tensors[name].numpy().tobytes())
    return digest.hexdigest()


def _check_tensors(fitted: Fitted) -> dict[str, Tensor]:
    arrays: dict[str, Any] = {}
    if support := fitted.support:
        arrays |= {"support.switches": support.switches, "support.pairs": support.pairs}
        arrays["support.propensity"] = support.propensity.weights
    if fitted.calibration:
        arrays |= {f"calibration.{name}": x for name, x in vars(fitted.calibration).items()}
    if fitted.held_out:
        arrays["held_out.kept"] = fitted.held_out.kept
    return {name: torch.as_tensor(x) for name, x in arrays.items()}


def _array(x: Tensor, kind: type, *shape: int) -> np.ndarray:
    return x.numpy().astype(kind, casting="equiv").reshape(shape)


def _with_checks(fitted: Fitted, tensors: dict[str, Tensor], digest: str | None) -> Fitted:
    def array(name: str, kind: type, *shape: int) -> np.ndarray:
        return _array(tensors[name], kind, *shape)

    if "support.propensity" in tensors:
        classes = tuple(treatment.classes for treatment in fitted.schema.treatments)
        size = probe_part(fitted.config.static + 2 * sum(fitted.config.widths), classes).size
        probe = Probe(torch.from_numpy(array("support.propensity", np.float32, size)), classes)
        counts = (
            array(f"support.{x}", np.int64, sum(classes), sum(classes))
            for x in ("switches", "pairs")
        )
        fitted = replace(fitted, support=Support(probe, *counts))
    if "calibration.counts" in tensors:
        found = array("calibration.counts", np.int64, -1, fitted.config.targets)
        quantiles = array("calibration.quantiles", np.float32, *found.shape, POINTS)
        fitted = replace(fitted, calibration=Calibration(quantiles, found.clip(0)))
    if digest is not None:
        fitted = replace(fitted, held_out=HeldOut(digest, array("held_out.kept", np.int64, -1)))
    return fitted


def write_model(fitted: Fitted, path: str | os.PathLike, progress: Progress | None = None) -> None:
    tensors, networks, parts = _check_tensors(fitted), [], fitted.parts
    sizes = {name: getattr(fitted.config, name) for name in _SIZES}
    for index, network in enumerate(fitted.networks):
        weights = parts[0].views(network.backbone) | parts[1].views(network.classifier)
        weights |= {} if network.lines is None else {"lines": network.lines}
        tensors |= {f"networks.{index}.{name}": x for name, x in weights.items()}
        settings = fitted.settings | {"best_epoch": network.best_epoch}
        networks.append({"sizes": sizes, "settings": settings, "log": network.log})
    if progress:
        tensors |= {f"training.{name}": x for name, x in progress.buffers.items()}
    tensors = {
        name: x.cpu().clone(memory_format=torch.contiguous_format) for name, x in tensors.items()
    }
    description = json.dumps(
        {
            "format_version": FORMAT_VERSION,
            "written_by": __version__,
            "table": describe(fitted.schema),
            "networks": networks,
            "trained_on": fitted.held_out and fitted.held_out.digest,
            "training": progress and progress.position,
        },
        allow_nan=False,
    )
    metadata = {"ctfast": description, "sha256": _checksum(description, tensors)}
    data = safetensors.torch.save(tensors, metadata)
    _check_size(path, len(data), len(description))
    with replacing(path) as temporary:
        temporary.write_bytes(data)


def _check_size(path: str | os.PathLike, size: int, description: int = 0) -> None:
    if size > limits.MODEL_BYTES or description > limits.DESCRIPTION_BYTES:
        raise InputError(
            f"the model file {path} is past the limit of {limits.MODEL_BYTES >> 30} GB, or of "
            f"{limits.DESCRIPTION_BYTES >> 20} MB for its description"
        )


def _fitted(described: dict[str, Any], tensors: dict[str, Tensor]) -> Fitted:
    schema, entries = described_schema(described["table"]), described["networks"]
    settings = entries[0]["settings"] | (_VERSION_1 if described["format_version"] == 1 else {})
    del settings["best_epoch"]
    one_of("the method", settings["method"], METHODS)
    whole("the ensemble", settings["ensemble"], 1, limits.NETWORKS)
    fitted = Fitted(
        schema, schema.config(**{name: entries[0]["sizes"][name] for name in _SIZES}), settings
    )
    weights: dict[str, dict[str, Tensor]] = {}
    for name, x in tensors.items():
        if name.startswith("networks."):
            _, index, own = name.split(".", 2)
            weights.setdefault(index, {})[own] = x
    networks, parts = [], fitted.parts
    for number, entry in enumerate(entries):
        backbone, classifier = (part.flatten(weights[str(number)]) for part in parts)
        log = [{**epoch} for epoch in entry["log"]]
        best = whole("the best epoch", entry["settings"]["best_epoch"], 0, len(log))
        if (lines := weights[str(number)].get("lines")) is not None:
            lines = torch.from_numpy(_array(lines, np.float32, *lines_shape(schema)))
        networks.append(Trained(backbone, classifier, log, best, lines))
    fitted = replace(fitted, networks=tuple(networks))
    return _with_checks(fitted, tensors, described.get("trained_on"))


def read_model(path: str | os.PathLike) -> tuple[Fitted, Progress | None]:
    path = as_path(path)
    if not path.is_file():
        raise InputError(f"there is no model file {path}")
    _check_size(path, path.stat().st_size)
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if "ctfast" not in metadata:
                raise InputError(f"{path} is a safetensors file, but not a ctfast model")
            _check_size(path, 0, len(metadata["ctfast"]))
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
        if not all(x.isfinite().all() for name, x in tensors.items() if name[:9] != "training."):
            raise InputError(f"the model file {path} has weights that are not finite")
        buffers = {name.removeprefix("training."): x for name, x in tensors.items()}
        progress = Progress(described["training"], buffers) if described.get("training") else None
        return _fitted(described, tensors), progress
    except InputError:
        raise
    except (
        safetensors.SafetensorError,
        OSError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        OverflowError,
        RecursionError,
    ) as error:
        raise InputError(
            f"the model file {path} is cut off, damaged or not a model ({error}); copy it again, "
            "or fit again"
        ) from error
