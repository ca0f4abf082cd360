"""All kernels are launched through `Kernel`, so that a job's can be compiled together before it."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl

INTERPRETED: bool = triton.knobs.runtime.interpret  # as it was when the kernels were defined
_ONLY_COMPILES = ContextVar("only_compiles", default=False)


class Kernel:
    """This is a Triton kernel that the host launches, as in kernel[grid](arguments)."""

    def __init__(self, function: Callable[..., None], **options: Any) -> None:
        self.name = f"{function.__module__.rpartition('.')[2]}.{function.__name__}"
        self.jit = triton.jit(function, **options)

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return partial(self.launch, grid)

    def launch(self, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        """Runs the kernel. It asks for fused multiply-adds, as Triton is changing its default."""
        options |= {"grid": grid, "warmup": _ONLY_COMPILES.get(), "enable_fp_fusion": True}
        self.jit.run(*arguments, **options)


def specialised(but: list[str]) -> Callable[[Callable[..., None]], Kernel]:
    """Makes a kernel that Triton may compile again for any argument `but` those."""
    return partial(Kernel, do_not_specialize=but)


def unspecialised(function: Callable[..., None]) -> Kernel:
    """Makes a kernel that is compiled again only for other types or constants: not for the value of
    a plain argument, nor for a pointer's alignment."""
    names = [name for name, kind in function.__annotations__.items() if kind is tl.tensor]
    return Kernel(function, do_not_specialize=names)


class Compilers(ThreadPoolExecutor):
    """These are a thread for each core, and the compiles that they were given."""

    def __init__(self) -> None:
        self.cores = len(os.sched_getaffinity(0))
        super().__init__(self.cores)
        self.compiles: list[Future] = []

    def submit(self, *call: Any) -> Future:  # type: ignore[override]
        self.compiles.append(super().submit(*call))
        return self.compiles[-1]

    def left(self, seconds: float) -> int:
        """Waits that long at most, and counts the compiles that have not ended."""
        return len(wait(self.compiles, seconds).not_done)


def compile_ahead(job: Callable[[], object], watch: Callable[[Compilers], None]) -> None:
    """Compiles all the kernels that `job` launches, side by side. None of them runs, so the job
    must not decide anything by their results. `watch` is called while they compile. A compile
    that fails is tried again at the launch, and raises its error there."""
    if INTERPRETED:
        return
    token = _ONLY_COMPILES.set(True)
    try:
        # A backward pass on a thread of its own would not see the variable.
        with (
            Compilers() as compilers,
            triton.AsyncCompileMode(compilers, ignore_errors=True),
            torch.autograd.set_multithreading_enabled(False),
        ):
            job()
            watch(compilers)
    finally:
        _ONLY_COMPILES.reset(token)
