"""Garbled plans, model files and arrays give a result or a clean error, within caps."""

import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("name", "rounds"), [("plans", 800), ("model_file", 300), ("bindings", 20_000)]
)
def test_fuzzing_gives_only_clean_errors(name, rounds):
    command = [sys.executable, Path(__file__).with_name("fuzzing.py"), name, "0", str(rounds)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    ends = json.loads(result.stdout)
    assert min(ends["answered"], ends["refused"]) > rounds / 50
