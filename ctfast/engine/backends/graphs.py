"""Replays a step as CUDA graphs, since at small sizes a step is all launch overhead."""

import gc
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

Step = Callable[..., Tensor]
_CAPTURE = threading.Lock()  # a process may have only one under way


@dataclass(frozen=True)
class _Captured:
    actions: list[Callable[[], object]]  # the graphs' replays, and what comes between them
    inputs: list[Tensor]
    output: Tensor


class Graphed:
    """Calls a step: a function of device tensors, which never waits for the device and changes its
    other state only in place. Each call takes effect exactly once.

    The first call with some key and shapes runs as usual, which compiles its kernels. The second is
    captured, and from then on those are replayed. Only the `most` latest are remembered.
    """

    def __init__(self, device: torch.device, most: int | None = None) -> None:
        gc.collect()  # an old graph that was freed during a capture would break it
        self._device = device
        self._most = most
        self._stream = torch.cuda.Stream(device)
        # Graphs may share memory: they run one at a time, and each result is copied out at once.
        self._pool = torch.cuda.graph_pool_handle()
        self._seen: OrderedDict[Hashable, None] = OrderedDict()
        self._captured: OrderedDict[Hashable, _Captured] = OrderedDict()
        self._capturing = ExitStack()
        self._actions: list[Callable[[], object]] | None = None  # of the capture under way

    def __call__(self, step: Step, *inputs: Tensor, key: Hashable = None) -> Tensor:
        """Runs or replays a step. Steps with one key must be the same function."""
        key = key, *(x.shape for x in inputs)
        with torch.cuda.device(self._device):
            if key not in self._seen and key not in self._captured:
                output = self._warm_up(step, inputs)
                self._remember(self._seen, key, None)
                return output
            captured = self._captured.get(key) or self._capture(step, inputs)
            self._remember(self._captured, key, captured)
            for fixed, x in zip(captured.inputs, inputs, strict=True):
                fixed.copy_(x)
            for action in captured.actions:
                action()
            return captured.output.clone()

    def outside(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Within a step, calls a function that changes x in place and is not to be captured. The
        step then has a graph on each side of it."""
        if self._actions is None:
            return function(x)
        self._capturing.close()
        self._actions.append(partial(function, x))
        self._begin_graph()
        return x

    def _remember(self, memory: OrderedDict, key: Hashable, value: object) -> None:
        memory[key] = value
        memory.move_to_end(key)
        if self._most and len(memory) > self._most:
            memory.popitem(last=False)

    def _warm_up(self, step: Step, inputs: tuple[Tensor, ...]) -> Tensor:
        """Runs a step on the capturing stream, as PyTorch asks. The waits order all memory use."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            output = step(*inputs)
        torch.cuda.current_stream().wait_stream(self._stream)
        return output

    def _begin_graph(self) -> None:
        assert self._actions is not None
        graph = torch.cuda.CUDAGraph()
        self._actions.append(graph.replay)
        where = self._pool, self._stream
        capture = torch.cuda.graph(graph, *where, capture_error_mode="thread_local")
        self._capturing.enter_context(capture)

    # A first capture allocates the generator's state, which later ones must be able to change.
    @torch.inference_mode(False)
    def _capture(self, step: Step, inputs: tuple[Tensor, ...]) -> _Captured:
        fixed = [x.clone() for x in inputs]
        with torch.cuda.stream(self._stream):  # another thread may have warmed up, with its own
            torch.cuda.current_blas_handle()
        self._actions = []
        try:
            with _CAPTURE, self._capturing:
                self._begin_graph()
                output = step(*fixed)
            return _Captured(self._actions, fixed, output)
        finally:
            self._actions = None
