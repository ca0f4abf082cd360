"""Times jobs on a GPU, or, in the small mode, under Triton's interpreter."""

import gc
import statistics
import time
from collections import Counter
from dataclasses import dataclass

import torch
from torch.profiler import ProfilerActivity, profile

from bench.timing import Job

_LISTED = 25  # kernels
Figures = dict[str, float | None]


@dataclass(frozen=True)
class Meter:
    small: bool  # tiny shapes, which show that the script works and measure nothing
    device: str

    @property
    def half(self) -> torch.dtype:
        return torch.bfloat16 if self.device == "cuda" else torch.float16

    def _wait(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()

    def _seconds(self, job: Job, calls: int) -> float:
        self._wait()
        start = time.perf_counter()
        for _ in range(calls):
            job()
        self._wait()
        return (time.perf_counter() - start) / calls

    def measure(self, job: Job, flops: float) -> Figures:
        """After calls that compile and capture: the median of five runs, or one of over 1 s."""
        gpu = self.device == "cuda"
        if gpu:
            gc.collect()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            self._seconds(job, 2)
        seconds = self._seconds(job, 1)
        if not self.small and seconds < 1:
            seconds = statistics.median(
                self._seconds(job, max(int(0.1 / seconds), 1)) for _ in range(5)
            )
        peak = torch.cuda.max_memory_allocated() / 2**30 if gpu else None
        return {"ms": seconds * 1e3, "tflops": flops / seconds / 1e12, "peak_gib": peak}

    def kernels(self, job: Job) -> dict[str, float]:
        """The milliseconds of one call in its longest kernels, or on a CPU in its operations."""
        gpu = self.device == "cuda"
        activity = ProfilerActivity.CUDA if gpu else ProfilerActivity.CPU
        with profile(activities=[activity], acc_events=True) as found:
            job()
            self._wait()
        times = Counter(
            {
                x.key[:80]: (x.self_device_time_total if gpu else x.self_cpu_time_total) / 1e3
                for x in found.key_averages()
            }
        )
        return dict(times.most_common(_LISTED))
