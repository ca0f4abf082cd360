"""Two threads are well ahead of one. The table has all the machine's cores."""

import pytest
import torch

from bench.cores import CASES, described, speed_ups


@pytest.mark.parametrize("name", CASES)
def test_cores(races: list[object], name: str) -> None:
    if torch.get_num_threads() == 1:
        pytest.skip("needs two threads")
    gains = speed_ups(name)
    races.append(f"cores, {name}: {described(gains)}")
    assert gains[2] >= 1.5
