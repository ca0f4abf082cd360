"""Compiles the Triton kernels, through their real launchers, for a GPU that need not be there.

    python tests/compile_kernels.py sm_90 [SHAPE:PRECISION ...]

SHAPE is a benchmark shape, a head width for attention alone, or "ones".
Prints a line of JSON for each binary. Nothing runs, so tensors are allocated and never filled.
TRITON_INTERPRET must not be set.
"""

import json
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

sys.path.append(str(Path(__file__).parents[1]))

from bench.shapes import SHAPES, new_trainer, random_batch
from ctfast.backends.gpu import Triton
from ctfast.backends.seam import Branches, Cache, Dropout, Mask
from ctfast.kernels.plan_head import unroll
from ctfast.nn.heads import open_backbone
from ctfast.nn.layout import layout_of
from ctfast.nn.plan_head import Cell, PlanHead, plan_part
from ctfast.nn.series import Streams

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


def resources(binary):
    if "cubin" in binary.asm:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            Path(file.name).write_bytes(binary.asm["cubin"])
            dump = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
            text = subprocess.check_output(dump, text=True)
        patterns = r"REG:(\d+)", r"STACK:(\d+)"
        tensor_cores = bool(re.search(r"\b(wg)?mma\.", binary.asm["ptx"]))
    else:
        text = binary.asm["amdgcn"]
        patterns = r"\.vgpr_count:\s*(\d+)", r"\.private_segment_fixed_size:\s*(\d+)"
        tensor_cores = "v_mfma" in text
    registers, spilled = (int(re.search(pattern, text)[1]) for pattern in patterns)
    return {
        "registers": registers,
        "spilled": spilled,
        "shared": binary.metadata.shared,
        "tensor_cores": tensor_cores,
    }


@contextmanager
def compiling_for(target, case):
    real_run, seen = JITFunction.run, set()

    def run(self, *arguments, warmup, **options):
        binary = real_run(self, *arguments, warmup=True, **options)
        if binary.hash not in seen:
            seen.add(binary.hash)
            name = f"{self.fn.__module__.rpartition('.')[2]}.{self.fn.__name__}"
            print(json.dumps({"case": case, "kernel": name, **resources(binary)}), flush=True)

    card = mock.Mock(spec=["get_current_target", "get_current_device", "get_current_stream"])
    card.get_current_target.return_value = card.get_current_device.return_value = target
    name = f"sm_{target.arch}" if target.backend == "cuda" else target.arch
    with (
        mock.patch.object(driver, "_active", card),
        mock.patch.object(JITFunction, "run", run),
        mock.patch("ctfast.kernels.tiles.architecture", lambda device: name),
        # The products' results do not matter here, and a CPU is slow at them.
        mock.patch(
            "ctfast.kernels.block.Linear.__call__",
            lambda self, x: x.new_empty(*x.shape[:3], self.weight.shape[1]),
        ),
        mock.patch(
            "ctfast.kernels.block.Linear.backward",
            lambda self, x, dy, dx=None: (
                torch.empty_like(x),
                [self.weight.float(), self.bias[:, 0].float()],
            ),
        ),
    ):
        yield


def launch_network(name, dtype):
    # Triton specialises on whether a size is 1 or a multiple of 16, which these smaller ones keep.
    shape, backend = SHAPES[name], Triton(dtype)
    shape = replace(shape, batch=16, steps=min(shape.steps, 256))
    trainer, batch = new_trainer(shape, backend), random_batch(shape)
    trunk = open_backbone(shape.config, trainer.backbone.weights)[0]
    dropout = Dropout(shape.dropout, torch.tensor([0, 0]))
    backend.represent(
        shape.config, trunk.clone().requires_grad_(), batch.streams, dropout
    ).sum().backward()
    backend.adam_ema(trainer.backbone, trainer.backbone.mean, torch.ones(3, dtype=torch.float64))
    memory = torch.empty(1, shape.config.cached, Cache.capacity(shape.steps))
    cache, units = Cache(memory, batch.streams.static[:1]), torch.zeros(16, dtype=torch.int64)
    inputs = tuple(x[0, :16] for x in batch.streams.values[:2])
    backend.advance(shape.config, trunk, Branches.at(cache, units, units + 1, 4), inputs)
    launch_plan_head(shape.config, futures=16)


def launch_plan_head(config, futures):
    weights = torch.zeros(plan_part(config).size, requires_grad=True)
    cell = Cell.of(config, PlanHead(weights, torch.zeros(config.targets, 4)))
    widths = config.representation, sum(config.widths) + config.static
    plans = torch.zeros(futures, futures, config.treatments)
    unroll(cell, *(torch.zeros(futures, width) for width in widths), plans).sum().backward()


def launch_ones(dtype):
    """With every size 1, which Triton turns into a constant."""
    backend, one, x = Triton(dtype), torch.ones(1, dtype=torch.int64), torch.zeros(1, 1, 1)
    config = replace(
        SHAPES["icu"].config,
        treatments=1,
        covariates=1,
        hidden=2,
        heads=1,
        max_distance=1,
        context=1,
    )
    trunk, streams = torch.zeros(layout_of(config).trunk.size), Streams((x, x, x), x[0], one, one)
    backend.represent(
        config, trunk.clone().requires_grad_(), streams, Dropout(0.1, torch.tensor([0, 0]))
    ).sum().backward()
    cache = backend.read(config, trunk, streams)[1]
    backend.advance(config, trunk, Branches.at(cache, one - 1, one, 2).advanced(), (x[0], x[0]))
    launch_plan_head(config, futures=1)


def launch_attention(width, dtype):
    steps = 256
    q, tables = (
        torch.zeros(1, 1, steps, width, dtype=dtype, requires_grad=True),
        torch.zeros(2, 31, width),
    )
    mask = Mask(torch.tensor([steps]), torch.tensor([steps]), steps)
    Triton().attention(q, q, q, tables, mask, Dropout(0.1, torch.tensor([0, 0]))).sum().backward()


if __name__ == "__main__":
    for case in sys.argv[2:]:
        name, precision = case.split(":")
        with compiling_for(TARGETS[sys.argv[1]], case):
            if name.isdigit():
                launch_attention(int(name), getattr(torch, precision))
            elif name == "ones":
                launch_ones(getattr(torch, precision))
            else:
                launch_network(name, getattr(torch, precision))
