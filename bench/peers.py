"""The reference as it is timed: with PyTorch's own dropout, eager or under torch.compile."""

from collections.abc import Callable

import torch
from torch import Tensor

from ctfast.engine.backends.interface import Dropout
from ctfast.engine.backends.reference import Reference
from ctfast.engine.nn.batches import Streams
from ctfast.engine.nn.config import Config


class Peer(Reference):
    """`compiler` is a torch.compile backend. A half `precision` means autocast."""

    def __init__(
        self,
        compiler: str | None = None,
        precision: torch.dtype = torch.float32,
        dynamic: bool = False,
    ) -> None:
        run: Callable[..., Tensor] = super().run
        self._run = (
            torch.compile(run, backend=compiler, fullgraph=True, dynamic=dynamic)
            if compiler
            else run
        )
        self._precision = precision

    def drop(self, dropout: Dropout | None, x: Tensor, site: int, starts: object = 0) -> Tensor:
        return x if dropout is None else torch.nn.functional.dropout(x, dropout.rate)

    def run(
        self,
        config: Config,
        weights: dict[str, Tensor],
        streams: Streams,
        dropout: Dropout | None,
        memory: Tensor | None = None,
    ) -> Tensor:
        half = self._precision != torch.float32
        # A CUDA graph must not hold autocast's cached copies of the weights.
        with torch.autocast(
            streams.static.device.type, self._precision if half else None, half, cache_enabled=False
        ):
            return self._run(config, weights, streams, dropout, memory).float()
