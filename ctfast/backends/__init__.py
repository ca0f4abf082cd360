"""Chooses a backend by name. One that cannot run says why, and no other takes its place."""

import torch

from ctfast.backends.seam import Backend
from ctfast.errors import BackendError, InputError, one_of

NAMES = ("auto", "cpu", "triton", "reference")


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


def find_backend(name: str, device: torch.device) -> Backend:
    if one_of("backend", name, NAMES) == "auto":
        name = "triton" if device.type == "cuda" else "cpu"
    if name == "reference":
        from ctfast.backends.reference import Reference

        return Reference()
    if name == "triton":
        raise BackendError('this version has no Triton kernels; use backend="reference" on a GPU')
    if device.type != "cpu":
        raise BackendError(f'backend="cpu" cannot run on the device {str(device)!r}')
    try:
        from ctfast.backends.cpu import Cpu
    except ImportError as error:
        raise BackendError(
            f"the C++ extension could not be loaded ({error}); install ctfast with pip, or use "
            'backend="reference", which is plain PyTorch'
        ) from error
    return Cpu()
