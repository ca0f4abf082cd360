"""Every kernel compiles through its launcher for real cards, and fits them. No GPU is needed."""

import json
import os
import subprocess
import sys
from itertools import product

import pytest
import torch
from tables import TESTS

pytest.importorskip("triton")

# The most that one block can have.
SHARED_KIB = {"sm_80": 163, "sm_86": 99, "sm_90": 227, "sm_120": 99}
NEAR, FAR = ({f"{kind}.{x}" for x in ("forward", "queries", "keys")} for kind in ("near", "far"))
PRODUCTS = {"linear._product", "linear._weight_sums"}
TRUNK = (
    NEAR
    | PRODUCTS
    | {
        "adam_ema._adam_ema",
        "decode._decode",
        "norm._forward",
        "norm._backward",
        "stream_mean._stream_mean",
    }
)
HEADS = {
    "heads._group_loss",
    *(f"plan_head._{name}{way}" for name in ("states", "results") for way in ("", "_backward")),
}
DRAWS = {"chain._losses", "chain._losses_backward", "draws._treatments", "draws._results"}


def compiling(*arguments):
    """Gives the output of a Python in which kernels are not interpreted."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    result = subprocess.run(
        [sys.executable, *arguments],
        env=environment,
        cwd=TESTS.parent,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.splitlines()


def compiled(card, *jobs):
    binaries = [json.loads(line) for line in compiling("tests/compile_kernels.py", card, *jobs)]
    assert max(x["shared"] for x in binaries) <= SHARED_KIB[card] * 1024
    return binaries


@pytest.mark.parametrize(
    ("card", "job"),
    [
        *product(["sm_90", "sm_120"], ["g-computation:float32"]),
        *product(["sm_80", "sm_90"], ["icu:tf32"]),
        *product(["sm_86", "sm_90"], ["gpu-long:bfloat16"]),
    ],
)
def test_every_kernel_compiles_and_fits(card, job):
    binaries = compiled(card, job)
    names = {x["kernel"] for x in binaries}
    on_tensor_cores = [x for x in binaries if x["tensor_cores"]]
    if job == "g-computation:float32":
        assert names == TRUNK | DRAWS
        assert {x["kernel"] for x in on_tensor_cores} == NEAR
    elif job == "icu:tf32":
        assert names == TRUNK | HEADS
        assert {x["kernel"] for x in on_tensor_cores} >= NEAR | PRODUCTS
    else:
        assert names == TRUNK | HEADS | FAR | {"linear._finish"}
        assert not any(x["spilled"] for x in on_tensor_cores if x["kernel"] in FAR)
        assert all(x["copies_ahead"] for x in on_tensor_cores if x["kernel"] in FAR)


@pytest.mark.thorough
@pytest.mark.parametrize("card", SHARED_KIB)
def test_every_tile_and_kernel_fits_every_card(card):
    widths = (f"{x}+dropout:{kind}" for x in (8, 32, 64, 128) for kind in ("bfloat16", "float32"))
    whole = "g-computation:float32", "iterated:float32", "icu:tf32", "gpu-long:bfloat16"
    names = {x["kernel"] for x in compiled(card, *widths, *whole)}
    assert names == TRUNK | HEADS | DRAWS | FAR | {"linear._finish"}


def test_attentions_loops_are_lean():
    lines = compiling("-m", "bench.gpu.loops")
    assert sum("a score" in line for line in lines) == 18


def test_steps_and_rollouts_take_few_launches_and_never_wait():
    assert "paper: waits, rollout: 0 (at most 0)" in compiling(
        "-m", "bench.gpu.counts", "--no-compiles"
    )


def test_other_lengths_cause_no_compiles():
    lines = compiling("-m", "bench.gpu.counts")
    assert "iterated: compiles, second fit and predict: 0 (at most 0)" in lines


def test_the_stand_in_for_a_card_sees_each_kind_of_wait():
    from bench.gpu.stand_in import DEVICE, standing_in

    x = torch.zeros(3, device=DEVICE)
    waits = [
        lambda: float(x[0]),
        lambda: x.cpu(),
        lambda: x[x > 0],
        lambda: x[[0, 1]],
        lambda: x[torch.tensor([0])],
        lambda: torch.ones(2).to(DEVICE),
        lambda: torch.tensor([1.0], device=DEVICE),
    ]
    for wait, inferring in product(waits, (False, True)):
        with standing_in("sm_90") as tally, torch.inference_mode(inferring):
            wait()
        assert tally.waits
