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

SHARED_BYTES = {"sm_80": 163 * 1024, "sm_90": 227 * 1024}  # the most that one block can have
ATTENTION = {
    "attention._forward",
    *(f"attention_backward._{name}" for name in ("queries", "keys", "tables")),
}
PRODUCTS = {"linear._product", "linear._weight_sums"}
TRUNK = (
    ATTENTION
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


@pytest.mark.parametrize("case", ["draws:float32", "icu:tf32", "gpu-long:bfloat16"])
@pytest.mark.parametrize("card", SHARED_BYTES)
def test_every_kernel_compiles_and_fits(card, case):
    binaries = [json.loads(line) for line in compiling("tests/compile_kernels.py", card, case)]
    assert {x["kernel"] for x in binaries} == TRUNK | (DRAWS if "draws" in case else HEADS)
    assert max(x["shared"] for x in binaries) <= SHARED_BYTES[card]
    on_tensor_cores = [x for x in binaries if x["tensor_cores"]]
    if case.endswith("float32"):
        assert not on_tensor_cores
    else:
        assert {x["kernel"] for x in on_tensor_cores} >= ATTENTION | PRODUCTS
    if case == "gpu-long:bfloat16":
        assert not any(x["spilled"] for x in on_tensor_cores)
        assert all(x["copies_ahead"] for x in on_tensor_cores if "_tables" not in x["kernel"])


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
