"""Holds a GPU's kernels against the C++ ones before they are first relied on, since a compiler's
fault would otherwise be a silent wrong number. The same trials say what to compile ahead."""

import time
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from ctfast.base.errors import BackendError
from ctfast.engine.backends import find_backend
from ctfast.engine.backends.interface import Backend

CPU = torch.device("cpu")
_CALLS = 3  # as usual, then captured as a graph, and then replayed
_ATTEMPTS = 3  # rounding may flip a ReLU or a draw in one, but a fault shows in them all
_EXACT = 1e-3  # of an error's norm, as a share of the result's
_ROUNDED = 0.05  # the same, where products have fewer bits
_ROUGH = 5  # times as much
_SMALL = 0.02  # of the largest result in a group; a smaller one is mostly rounding
_TRYING = ContextVar("trying", default=False)
_passed: set[tuple] = set()

Results = dict[str, list[Tensor]]  # groups of results on one scale, by a name for messages


class Rough(list[Tensor]):
    """Marks gradients that came through ReLUs, where rounding counts for several times more."""


class Attempt(NamedTuple):
    """Says where and how a trial is to be computed."""

    backend: Backend
    device: torch.device
    seed: int
    calls: int  # of whatever can be replayed as a graph


class Trial(NamedTuple):
    """Holds a tiny job, which launches the kernels of a real one."""

    key: Hashable  # all that decides its kernels, besides the backend and the device
    compute: Callable[[Attempt], Results]
    dtype: torch.dtype = torch.float32  # of its products
    cpu_seconds: Callable[[], float] | None = None  # estimates the real job's time on the CPU


def is_due(backend: Backend, device: torch.device) -> bool:
    """Tells whether kernels are checked here: on a real GPU, and not within a graph's capture."""
    on_gpu = backend.name == "triton" and device.type == "cuda"
    return on_gpu and not torch.cuda.is_current_stream_capturing()


@contextmanager
def trusting() -> Iterator[None]:
    """Turns the checks off in this thread, for a caller that makes its own. It keeps backward
    passes in the thread, since no other would know."""
    token = _TRYING.set(True)
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        _TRYING.reset(token)


def errors(found: Results, wanted: Results) -> dict[str, float]:
    """Gives each group's largest error, as a share of its result. NaN counts as infinite."""
    shares = {}
    for name, group in wanted.items():
        pairs = zip(found[name], group, strict=True)
        gaps = torch.stack([(x.cpu().double() - y).norm() for x, y in pairs])
        sizes = torch.stack([y.double().norm() for y in group])
        share = gaps / sizes.clamp(min=max(_SMALL * float(sizes.max()), 1e-30))
        shares[name] = float(share.nan_to_num(torch.inf).max())
    return shares


def _watch(show: bool | None, cpu_seconds: float, compilers: Any) -> None:
    """Shows the compiles' progress, and says so once the CPU would have finished the whole job."""
    start = time.monotonic()
    total = len(compilers.compiles)
    hidden = None if show is None else not show
    bar = tqdm(desc="compiling kernels", total=total, unit="kernel", delay=1, disable=hidden)
    with bar:
        while left := compilers.left(0.25):
            bar.update(total - left - bar.n)
            if time.monotonic() - start > cpu_seconds:
                cpu_seconds = np.inf
                message = 'the CPU (device="cpu") would have finished by now; these kernels are '
                bar.write(f"{message}kept, so the next run starts at once", bar.fp)
        bar.update(total - bar.n)


def _hold(trial: Trial, backend: Backend, device: torch.device) -> None:
    """Refuses the card if every attempt at the trial differs from the C++ kernels' results."""
    exact = trial.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    tolerance = _EXACT if exact else _ROUNDED
    for seed in range(_ATTEMPTS):
        found = trial.compute(Attempt(backend, device, seed, _CALLS))
        wanted = trial.compute(Attempt(find_backend("cpu", CPU), CPU, seed, _CALLS))
        wrong = [
            (name, error)
            for name, error in errors(found, wanted).items()
            if error > tolerance * (_ROUGH if isinstance(wanted[name], Rough) else 1)
        ]
        if not wrong:
            return
    import triton

    name, error = wrong[0]
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else device
    raise BackendError(
        f"on {card}, Triton {triton.__version__} computes {name} wrongly in {trial.dtype}: a small "
        f"case is off by {error:.1%}. Try another version of Triton, another precision, or "
        'backend="reference"'
    )


def _try(trials: list[Trial], backend: Backend, device: torch.device, show: bool | None) -> None:
    from ctfast.kernels.launching import compile_ahead

    cpu_seconds = min((x.cpu_seconds() for x in trials if x.cpu_seconds and show), default=np.inf)
    with trusting(), np.errstate(all="ignore"):
        compile_ahead(
            lambda: [x.compute(Attempt(backend, device, 0, 1)) for x in trials],
            partial(_watch, show, cpu_seconds),
        )
        backend.release()  # or a call that launched nothing would count as a graph's warm-up
        for trial in trials:
            _hold(trial, backend, device)


def verify(
    backend: Backend, device: torch.device, *trials: Trial, show: bool | None = None
) -> None:
    """Compiles and checks the kernels of those trials that this process has not yet passed. It
    raises BackendError if they are wrong. `show` brings a progress bar, and
    None brings one on a terminal."""
    if not is_due(backend, device) or _TRYING.get():
        return
    device = torch.empty(0, device=device).device  # in another thread, "cuda" is another card
    setting = backend, device, torch.backends.cuda.matmul.fp32_precision
    if untried := [x for x in trials if (setting, x.key) not in _passed]:
        # Another thread is free of the caller's autocast, inference mode and function transforms.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(_try, untried, backend, device, show).result()
        _passed.update((setting, x.key) for x in untried)
