"""Chooses a backend by name. One that cannot run says why, and no other takes its place."""

import ctypes
import os
from functools import partial
from types import ModuleType

import torch

from ctfast.base.errors import BackendError, InputError, one_of
from ctfast.engine.backends.interface import Backend

_SOFT = 1  # omp_pause_soft, which keeps the number of threads
_OLDEST_CARD = 8  # NVIDIA's compute capability, as Triton's own requirements have it
NAMES = ("auto", "cpu", "triton", "reference")
PRECISIONS = ("float32", "bfloat16", "float16")


def end_threads_before_forks(extension: ModuleType) -> None:
    """Makes the OpenMP library of a compiled module, if it has one, end its threads at a fork."""
    pause = getattr(ctypes.CDLL(extension.__file__), "omp_pause_resource_all", None)
    if pause is not None:
        os.register_at_fork(before=partial(pause, _SOFT))


end_threads_before_forks(torch._C)


def find_device(device: str | torch.device) -> torch.device:
    try:
        found = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {device!r}") from error
    if found.type not in ("cpu", "cuda"):
        raise BackendError(f"the device {found.type!r} is not supported; use 'cpu' or 'cuda'")
    if found.type == "cuda" and (found.index or 0) >= torch.cuda.device_count():
        raise BackendError(
            f"there is no device {str(found)!r}: torch {torch.__version__} sees "
            f"{torch.cuda.device_count()} GPUs"
        )
    return found


def backend_name(name: str, device: torch.device) -> str:
    if one_of("backend", name, NAMES) != "auto":
        return name
    return "triton" if device.type == "cuda" else "cpu"


def find_backend(
    name: str, device: torch.device, precision: str = "float32", recompute: bool = False
) -> Backend:
    name = backend_name(name, device)
    one_of("precision", precision, PRECISIONS)
    if name != "triton" and (precision != "float32" or recompute):
        raise InputError(
            f'precision and recompute are options of backend="triton", not of {name!r}'
        )
    if name == "reference":
        from ctfast.engine.backends.reference import Reference

        return Reference()
    try:
        from ctfast.engine.backends.cpu import Cpu
    except ImportError as error:
        raise BackendError(
            f"the C++ extension could not be loaded ({error}); install ctfast with pip, or use "
            'backend="reference", which is plain PyTorch'
        ) from error
    if name == "cpu":
        if device.type != "cpu":
            raise BackendError(f'backend="cpu" cannot run on the device {str(device)!r}')
        return Cpu()
    try:
        from ctfast.engine.backends.triton import Triton, device_type
    except ImportError as error:
        raise BackendError(
            f'backend="triton" needs Triton, which runs on Linux only ({error})'
        ) from error
    if device.type != device_type():
        raise BackendError(
            f'backend="triton" cannot run on the device {str(device)!r}; it needs device="cuda", '
            'or device="cpu" with TRITON_INTERPRET=1 set before Python starts'
        )
    if device.type == "cuda" and torch.version.hip is None:
        major, minor = torch.cuda.get_device_capability(device)
        if major < _OLDEST_CARD:
            raise BackendError(
                f"{torch.cuda.get_device_name(device)} has compute capability {major}.{minor}, and "
                f'Triton needs {_OLDEST_CARD}.0 or later; use device="cpu", or backend="reference"'
            )
    return Triton(getattr(torch, precision), bool(recompute))
