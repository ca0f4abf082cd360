"""Times the candidate tiles of attention, and the two ways to compute wide maps, on one card."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.testing
from torch import Tensor

from ctfast.base.errors import BackendError
from ctfast.engine.backends import first_use
from ctfast.engine.backends.first_use import CPU, Attempt, Results
from ctfast.engine.backends.interface import Dropout, Mask
from ctfast.engine.backends.reference import Reference
from ctfast.engine.backends.trials import AttentionUse, trial_steps
from ctfast.engine.backends.triton import Triton, check_heads
from ctfast.engine.backends.triton.attention import attend_backward, attend_forward, launching
from ctfast.engine.nn.config import FAR_FROM, Config
from ctfast.kernels import tiles
from ctfast.kernels.launching import INTERPRETED, compile_ahead
from ctfast.kernels.linear import WIDE, Linear, Sums

_TOKENS = 1 if INTERPRETED else 1 << 16  # in a timed batch, unless one sequence has more
_GAIN = 0.98  # a candidate replaces the entry only with at most this share of its time
# Each has first the side that a program owns, and then the side that it walks along.
_CANDIDATES = {
    "far": [
        *((64, 64, 4, 3), (64, 32, 4, 3), (128, 32, 4, 3), (128, 32, 8, 3), (128, 64, 8, 2)),
        *((128, 64, 8, 3), (128, 64, 8, 4), (128, 128, 8, 2), (64, 16, 4, 2), (32, 32, 4, 2)),
    ],
    "near": [
        *((32, 32, 2, 1), (16, 16, 1, 1), (32, 16, 2, 1), (32, 32, 4, 1), (64, 16, 4, 1)),
        *((64, 32, 4, 1), (64, 32, 4, 2), (32, 32, 8, 1)),
    ],
}


class Timing(NamedTuple):
    """Holds one entry's times, in milliseconds. The first is that of the value that it had."""

    entry: str
    times: dict[tuple[int, ...], float]  # infinite for one that does not fit, or computes wrongly

    @property
    def best(self) -> tuple[int, ...]:
        current = next(iter(self.times))
        fastest = min(self.times, key=self.times.__getitem__)
        return fastest if self.times[fastest] < _GAIN * self.times[current] else current


def milliseconds(job: Callable[[], object]) -> float:
    """Times a job as a graph, so that Python does not count."""
    if not INTERPRETED:
        return triton.testing.do_bench_cudagraph(job, return_mode="median")
    start = time.perf_counter()
    job()
    return 1e3 * (time.perf_counter() - start)


@dataclass
class Tuning:
    """Holds the sizes to tune for. What it finds is in use at once, in this process."""

    config: Config
    steps: int
    dtype: torch.dtype
    dropout: float
    device: torch.device

    def __post_init__(self) -> None:
        # The kernels look their table up by a tensor's device, which is "cuda:0" and not "cuda".
        self.device = torch.empty(0, device=self.device).device

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.dtype, device=self.device)

    def _race(
        self,
        entry: str,
        candidates: list[tuple[int, ...]],
        job: Callable[[], object],
        compute: Callable[[], Results],
        wanted: Results,
    ) -> Timing:
        """Times `job` under each candidate with which `compute` gives what is `wanted`."""
        table = tiles.table_for(self.device)
        times = dict.fromkeys(candidates, torch.inf)
        tolerance = max(8 * torch.finfo(self.dtype).eps, 1e-4)
        if tiles.precision_for(self.dtype) == "tf32":
            tolerance = 8 * torch.finfo(torch.float16).eps

        cause = "their results differ from the reference's"

        def each() -> Iterator[tuple[int, ...]]:
            for candidate in times:
                table[entry] = list(candidate)
                yield candidate

        try:
            compile_ahead(lambda: [job() for _ in each()], lambda compilers: None)
            for candidate in each():
                try:
                    if max(first_use.errors(compute(), wanted).values()) < tolerance:
                        times[candidate] = milliseconds(job)
                except (triton.TritonError, RuntimeError, BackendError) as error:
                    cause = str(error)
        finally:
            table[entry] = list(Timing(entry, times).best)
        if min(times.values()) == torch.inf:
            raise BackendError(f"no candidate for {entry} can be used: {cause}")
        return Timing(entry, times)

    def _attention(self) -> Iterator[Timing]:
        """Takes the far kernels first, since the near ones do what their tiles leave."""
        config = self.config
        batch = max(_TOKENS // self.steps, 1)
        heads = 1 if INTERPRETED else config.heads * len(config.widths)
        q, k, v, grad = self._random(4, batch, heads, self.steps, config.head_width)
        inputs = q, k, v, self._random(2, config.max_distance + 1, config.head_width).float()
        counts = torch.full((batch,), self.steps, device=self.device)
        counter = torch.zeros(2, dtype=torch.int64, device=self.device)
        dropout = Dropout(self.dropout, counter) if self.dropout else None
        mask = Mask(counts, counts, config.context, None, dropout)
        jobs: dict[str, Any] = {"forward": partial(attend_forward, inputs, mask)}
        backward = partial(attend_backward, (*inputs, *jobs["forward"](), grad), mask)
        jobs |= {"queries": backward, "keys": backward}

        steps = trial_steps(self.steps, config.context)
        sizes = config.head_width, min(config.max_distance + 1, steps), steps
        for kind in ["far", "near"] if steps > FAR_FROM else ["near"]:
            for name, job in jobs.items():
                use = AttentionUse(self.dtype, *sizes, False, self.dropout, name != "forward")
                compute = partial(use.compute, Attempt(Triton(), self.device, 0, 1))
                wanted = use.compute(Attempt(Reference(), CPU, 0, 1))
                others = _CANDIDATES[kind][: 1 if INTERPRETED else None]
                if name == "keys":
                    others = [(walked, owned, *rest) for owned, walked, *rest in others]  # type: ignore[misc]
                candidates = [tuple(tiles.tile_for(f"{kind}.{name}", q)), *others]
                yield self._race(tiles.entry(f"{kind}.{name}", q), candidates, job, compute, wanted)

    def _map(self, outputs: int, inputs: int) -> Timing:
        """Races a block's map, with both its gradients. 0 stands for PyTorch, and 1 for ours."""
        groups = len(self.config.widths)
        tokens = max(_TOKENS, self.steps)
        x, dy = (self._random(groups, tokens, width) for width in (inputs, outputs))
        linear = Linear(
            self._random(groups, outputs, inputs), self._random(groups, outputs).float()
        )
        sums = Sums(groups * outputs * (inputs + 1), tokens, self.device)
        weights, biases = sums.first.view(groups, -1).split(outputs * inputs, 1)
        into = Linear(weights.unflatten(1, (outputs, inputs)), biases)

        def job(x: Tensor = x, dy: Tensor = dy) -> list[Tensor]:
            sums.of_map(into, x, dy)
            return [linear(x), linear.backward(dy)]

        def compute() -> Results:
            sums.clear()
            return {"products": job(*few), "sums": [sums.total()]}

        few = [y[:, :300].contiguous() for y in (x, dy)]
        rows, grad, weight, bias = (y.cpu().double() for y in (*few, *linear))  # type: ignore[union-attr]
        summed = torch.cat([(grad.mT @ rows).flatten(1), grad.sum(1)], 1).flatten()
        wanted = {"products": [rows @ weight.mT + bias[:, None], grad @ weight], "sums": [summed]}
        return self._race(tiles.product_entry(linear.weight), [(0,), (1,)], job, compute, wanted)

    def timings(self) -> Iterator[Timing]:
        """Tunes one entry after another."""
        config = self.config
        check_heads(config.head_width, self.dtype)
        streams = len(config.widths)
        with launching(torch.empty(0, device=self.device)), first_use.trusting():
            yield from self._attention()
            for factor in sorted(
                {streams - 1, 4, 1 + 2 * streams} if config.hidden >= WIDE else ()
            ):
                yield self._map(factor * config.hidden, config.hidden)
