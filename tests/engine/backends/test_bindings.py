"""A wrong array raises in the binding, and never reaches a kernel."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from cases import random_case

from ctfast.engine.backends.cpu import Cpu
from ctfast.engine.backends.interface import Branches, Optimiser


@pytest.fixture
def case():
    return random_case(0, steps=5, batch=2, covariates=2, static=1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lengths": torch.tensor([5, 6])}, r"lengths\[1\] must be from 0 to 5, not 6"),
        ({"lengths": torch.tensor([5, 5]).int()}, "lengths must be a contiguous array of int64"),
        ({"splits": torch.tensor([-1, 1])}, r"splits\[0\] must be from 0"),
        ({"static": torch.zeros(3, 1)}, r"static must have the shape \[2, 1\], not \[3, 1\]"),
        ({"values": (torch.zeros(2, 5, 1),)}, "one input for each stream"),
    ],
)
def test_a_wrong_batch_is_refused(case, change, message):
    with pytest.raises(ValueError, match=message):
        Cpu().represent(case.config, case.trunk, replace(case.streams, **change), None)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"unit": torch.tensor([2])}, r"unit\[0\] must be from 0 to 1"),
        ({"seen": torch.tensor([17])}, r"seen\[0\] must be from 0 to 16"),
        ({"split": torch.tensor([2])}, r"split\[0\] must be from 0 to 1"),
        ({"taken": 1}, "no room"),
    ],
)
def test_a_wrong_branch_is_refused(case, change, message):
    _, cache = Cpu().prefill(case.config, case.trunk, case.streams)
    branches = replace(Branches.at(cache, torch.tensor([0]), torch.tensor([1]), 1), **change)
    inputs = tuple(x[:1, 0] for x in case.streams.values[:2])
    with pytest.raises(ValueError, match=message):
        Cpu().decode_step(case.config, case.trunk, branches, inputs)


def test_buffers_of_the_wrong_size_are_refused(case):
    with pytest.raises(ValueError, match="weights must have the shape"):
        Cpu().represent(case.config, case.trunk[1:], case.streams, None)
    with pytest.raises(ValueError, match="grad must have the shape"):
        Cpu().adam_ema(Optimiser.of(torch.zeros(3)), torch.zeros(2), torch.ones(3))
    with pytest.raises(ValueError, match=r"starts\[0\] must be from 0 to 1"):
        Cpu().pack(
            np.zeros((3, 1), np.float32),
            np.array([2]),
            np.array([2]),
            np.zeros((1, 2, 1), np.float32),
        )
