"""Every kernel compiles through its launcher for real cards, and fits them. No GPU is needed."""

import json
import os
import subprocess
import sys

import pytest
from tables import TESTS

pytest.importorskip("triton")

SHARED_BYTES = {"sm_80": 163 * 1024, "sm_90": 227 * 1024}  # the most that one block can have
ATTENTION = {
    "attention._forward",
    *(f"attention_backward._{name}" for name in ("queries", "keys", "tables")),
}
TRAINING = ATTENTION | {
    "adam_ema._adam_ema",
    "norm._forward",
    "norm._backward",
    *(f"plan_head._{name}{way}" for name in ("states", "results") for way in ("", "_backward")),
    *(f"pointwise._{name}" for name in ("relu_dropout", "relu_dropout_backward", "stream_mean")),
}


@pytest.mark.parametrize("case", ["tumour:float32", "icu:float32", "gpu-long:bfloat16"])
@pytest.mark.parametrize("card", SHARED_BYTES)
def test_every_kernel_compiles_and_fits(card, case):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = TESTS / "compile_kernels.py"
    result = subprocess.run(
        [sys.executable, script, card, case], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    binaries = [json.loads(line) for line in result.stdout.splitlines()]
    assert {binary["kernel"] for binary in binaries} == TRAINING | {"decode._decode"}
    assert max(binary["shared"] for binary in binaries) <= SHARED_BYTES[card]
    if case == "gpu-long:bfloat16":
        attention = [binary for binary in binaries if binary["kernel"] in ATTENTION]
        assert all(binary["tensor_cores"] and not binary["spilled"] for binary in attention)
