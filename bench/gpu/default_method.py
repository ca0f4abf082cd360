"""The default method: its training step, and a whole `fit`."""

import statistics
import subprocess
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from bench.default_step import default_step
from bench.gpu.meter import Meter
from bench.tables import fit_table, random_table
from ctfast.engine.backends.cpu import Cpu
from ctfast.engine.backends.triton import Triton

_TINY = {"hidden": 8, "layers": 1, "horizon": 2}


def default_step_case(meter: Meter) -> dict[str, Any]:
    """On a batch of 256 units of 48 steps, beside the same machine's CPU."""
    warnings.simplefilter("ignore", UserWarning)
    table = random_table(8, 4, 1) if meter.small else random_table(1024, 48, 25)
    options = (_TINY if meter.small else {}) | {"batch_size": 256, "epochs": 1}
    ours = default_step(table, Triton(), meter.device, **options)
    on_cpu = default_step(table, Cpu(), "cpu", **options)
    for _ in range(1 if meter.small else 3):  # the last is a graph's replay
        difference = float((ours.take().cpu() / on_cpu.take() - 1).abs().max())
    if not difference < 1e-3:
        raise AssertionError(f"the losses differ from the CPU's by {difference:.1e}")
    return {
        "shape": ours.shape,
        "difference": difference,
        "ctfast": meter.measure(ours.take, ours.flops),
        "ctfast on the CPU": meter.measure(on_cpu.take, on_cpu.flops),
        "kernels": meter.kernels(ours.take),
    }


@contextmanager
def _sampled(shares: list[float]) -> Iterator[None]:
    """Adds the driver's samples of the share of time in which a kernel was running."""
    card = f"--id=GPU-{torch.cuda.get_device_properties().uuid}"
    query = ["--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=100"]
    with subprocess.Popen(["nvidia-smi", card, *query], stdout=subprocess.PIPE, text=True) as tool:
        try:
            yield
        finally:
            tool.terminate()
        shares += [int(x) / 100 for x in tool.communicate()[0].split() if x.isdigit()]


def fit_case(meter: Meter) -> dict[str, Any]:
    """All of a default `fit` on 2 million rows: reading, training and the checks afterwards."""
    warnings.simplefilter("ignore", UserWarning)
    table = random_table(6, 4, 1) if meter.small else random_table(4000, 512, 8)
    options = _TINY | {"epochs": 1} if meter.small else {}
    shares: list[float] = []
    start = time.perf_counter()
    with _sampled(shares) if meter.device == "cuda" else nullcontext():
        model = fit_table(table, device=meter.device, backend="triton", **options)
    return {
        "rows": len(table),
        "epochs": len(model.training_log),
        "seconds": time.perf_counter() - start,
        "busy": statistics.mean(shares) if shares else None,
    }
