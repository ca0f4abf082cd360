"""A training step on the Triton backend, beside the reference."""

from dataclasses import replace
from typing import Any

import torch

from bench.flops import step_flops
from bench.gpu.meter import Figures, Meter
from bench.peers import Peer
from bench.shapes import SHAPES, Shape, new_trainer, random_batch, train_step
from ctfast.engine.backends.interface import Backend
from ctfast.engine.backends.reference import Reference
from ctfast.engine.backends.triton import Triton


def _shape(meter: Meter, name: str) -> Shape:
    shape = SHAPES[name]
    if meter.small:
        return replace(
            shape,
            batch=1,
            steps=4,
            config=replace(shape.config, hidden=8, heads=1, layers=1, covariates=0),
        )
    return shape


def _measure(meter: Meter, shape: Shape, backend: Backend, *, graphs: bool) -> Figures:
    trainer = new_trainer(shape, backend, meter.device, graphs=graphs and meter.device == "cuda")
    batch = random_batch(shape, meter.device)
    return meter.measure(
        lambda: train_step(trainer, batch), step_flops(shape.config, batch.streams)
    )


def _kernels(meter: Meter, shape: Shape, backend: Backend) -> dict[str, float]:
    trainer = new_trainer(shape, backend, meter.device)
    batch = random_batch(shape, meter.device)
    return meter.kernels(lambda: train_step(trainer, batch))


def _difference(meter: Meter, shape: Shape, precision: torch.dtype) -> float:
    """Between the losses of a few steps, with the same dropout masks, on a batch that both hold."""
    shape = replace(shape, batch=min(shape.batch, 16), steps=min(shape.steps, 256))
    batch, losses = random_batch(shape, meter.device), []
    for backend in (Triton(precision), Reference()):
        trainer = new_trainer(
            shape, backend, meter.device, graphs=backend.name == "triton" and meter.device == "cuda"
        )
        losses.append(
            torch.stack([train_step(trainer, batch) for _ in range(1 if meter.small else 3)])
        )
    difference = float((losses[0] / losses[1] - 1).abs().max())
    if not difference < max(4 * torch.finfo(precision).eps, 1e-4):
        raise AssertionError(f"the losses differ from the reference's by {difference:.1e}")
    return difference


def step_case(meter: Meter, name: str, precision: torch.dtype) -> dict[str, Any]:
    """At the shape's length, halved until the reference fits on the card."""
    shape = _shape(meter, name)
    difference = _difference(meter, shape, precision)
    while True:
        try:
            eager = _measure(meter, shape, Peer(None, precision), graphs=False)
            compiled = _measure(
                meter,
                shape,
                Peer("aot_eager" if meter.small else "inductor", precision),
                graphs=True,
            )
            break
        except RuntimeError as error:  # the compiler wraps torch.OutOfMemoryError in its own errors
            if "out of memory" not in str(error) or shape.steps == 1:
                raise
            shape = replace(shape, steps=shape.steps // 2)
    return {
        "shape": [shape.batch, shape.steps],
        "precision": str(precision),
        "difference": difference,
        "ctfast": _measure(meter, shape, Triton(precision), graphs=True),
        "reference, eager": eager,
        "reference, compiled and graphed": compiled,
    }


def alone_case(meter: Meter, name: str) -> dict[str, Any]:
    """In float32, as `fit` trains by default."""
    shape = _shape(meter, name)
    difference = _difference(meter, shape, torch.float32)
    return {
        "shape": [shape.batch, shape.steps],
        "difference": difference,
        "ctfast": _measure(meter, shape, Triton(), graphs=True),
        "ctfast, without a graph": _measure(meter, shape, Triton(), graphs=False),
        "kernels": _kernels(meter, shape, Triton()),
    }


def length_case(meter: Meter, batch: int, steps: int, *, recompute: bool) -> dict[str, Any]:
    """gpu-long's network at lengths that the reference cannot hold."""
    shape = _shape(meter, "gpu-long")
    difference = _difference(meter, shape, meter.half)
    if not meter.small:
        shape = replace(shape, batch=batch, steps=steps)
    backend = Triton(meter.half, recompute)
    return {
        "shape": [shape.batch, shape.steps],
        "difference": difference,
        "ctfast": _measure(meter, shape, backend, graphs=False),
        "kernels": _kernels(meter, shape, backend),
    }
