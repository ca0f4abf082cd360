"""Replays a training step as a CUDA graph, since at small sizes a step is all launch overhead."""

import gc
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

Step = Callable[..., Tensor]


@dataclass(frozen=True)
class _Captured:
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: Tensor


class Graphed:
    """Calls a step: always the same function of device tensors, which never waits for the device
    and changes its other state only in place. Each call takes effect exactly once.

    The first call with some shapes runs as usual, which compiles its kernels. The second is
    captured, and from then on those shapes are replayed.
    """

    def __init__(self, device: torch.device) -> None:
        gc.collect()  # an old graph that was freed during a capture would break it
        self._device = device
        self._stream = torch.cuda.Stream(device)
        # Graphs may share memory: they run one at a time, and each result is copied out at once.
        self._pool = torch.cuda.graph_pool_handle()
        self._captured: dict[tuple, _Captured | None] = {}

    def __call__(self, step: Step, *inputs: Tensor) -> Tensor:
        shapes = tuple(x.shape for x in inputs)
        with torch.cuda.device(self._device):
            if shapes not in self._captured:
                self._captured[shapes] = None
                return self._warm_up(step, inputs)
            captured = self._captured[shapes] or self._capture(step, inputs)
            self._captured[shapes] = captured
            for fixed, x in zip(captured.inputs, inputs, strict=True):
                fixed.copy_(x)
            captured.graph.replay()
            return captured.output.clone()

    def _warm_up(self, step: Step, inputs: tuple[Tensor, ...]) -> Tensor:
        """On the stream that will capture, as PyTorch asks. The waits order all use of memory."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            output = step(*inputs)
        torch.cuda.current_stream().wait_stream(self._stream)
        return output

    def _capture(self, step: Step, inputs: tuple[Tensor, ...]) -> _Captured:
        graph = torch.cuda.CUDAGraph()
        fixed = [torch.empty_like(x) for x in inputs]
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            output = step(*fixed)
        return _Captured(graph, fixed, output)
