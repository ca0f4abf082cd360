"""Gives tests with CPU tensors the Triton backend: on a GPU if there is one, else interpreted."""

from dataclasses import fields, is_dataclass, replace

import pytest
import torch

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"


def moved(x, device):
    if is_dataclass(x):
        return replace(
            x, **{field.name: moved(getattr(x, field.name), device) for field in fields(x)}
        )
    if isinstance(x, tuple):
        return getattr(x, "_make", tuple)(moved(item, device) for item in x)  # it may have names
    return x.to(device, copy=True) if isinstance(x, torch.Tensor) else x


class Shuttle:
    """Copies a backend's arguments to the device and its results back, differentiably."""

    def __init__(self, backend):
        self.backend = backend

    def __getattr__(self, name):
        return lambda *arguments: moved(
            getattr(self.backend, name)(*moved(arguments, DEVICE)), "cpu"
        )

    def decode_step(self, *arguments):
        there = moved(arguments, DEVICE)
        phi = self.backend.decode_step(*there)
        arguments[2].own.copy_(there[2].own)
        return phi.cpu()

    def differentiate(self, *arguments):
        there = moved(arguments, DEVICE)
        found = self.backend.differentiate(*there)
        if arguments[3].phi is not None:
            arguments[3].phi.copy_(there[3].phi)
        return moved(found, "cpu")

    def roll_out(self, runner, rollout):
        return self.backend.roll_out(
            *moved((replace(runner, backend=self.backend), rollout), DEVICE)
        )

    def adam_ema(self, optimiser, *rest):
        there = moved(optimiser, DEVICE)
        self.backend.adam_ema(there, *moved(rest, DEVICE))
        for field in fields(there):
            getattr(optimiser, field.name).copy_(getattr(there, field.name))


def triton_backend(**options):
    pytest.importorskip("triton")
    from bench.gpu.interpreter import adapt_interpreter
    from ctfast.engine.backends.triton import Triton

    if not ON_GPU:
        adapt_interpreter()

    return Shuttle(Triton(**options))
