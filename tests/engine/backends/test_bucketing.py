"""Tests bucketing and packing, and that bucketing leaves every step the same weight."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from ctfast.engine.backends.cpu import Cpu
from ctfast.engine.backends.interface import Optimiser
from ctfast.engine.backends.packing import Packer
from ctfast.engine.backends.reference import Reference
from ctfast.engine.methods.paper import Balancer
from ctfast.engine.methods.step import Trainer
from ctfast.engine.nn.batches import EncodedUnits, Targets, Windows
from ctfast.engine.nn.config import Config, layout_of
from ctfast.engine.train.loader import Loader

NO_LIMIT = 1 << 40


def lengths_of(count, seed=0):
    return np.exp(np.random.default_rng(seed).uniform(np.log(10), np.log(1000), count)).astype(
        np.int64
    )


@pytest.mark.parametrize(
    ("size", "budget"), [(1, NO_LIMIT), (16, NO_LIMIT), (NO_LIMIT, 3000), (7, 500)]
)
@pytest.mark.parametrize("count", [0, 1, 333])
def test_every_sequence_is_used_once_within_the_limits(count, size, budget):
    lengths = lengths_of(count)
    batches = Cpu().bucket(lengths, size, budget, 5, 2)
    assert sorted(index for batch in batches for index in batch) == list(range(count))
    for batch in batches:
        assert len(batch) <= size
        assert len(batch) == 1 or len(batch) * lengths[batch].max() <= budget
    want = Reference().bucket(lengths, size, budget, 5, 2)
    assert [batch.tolist() for batch in batches] == [batch.tolist() for batch in want]


def test_batches_are_of_similar_length_and_come_in_no_order():
    lengths = lengths_of(10_000)
    batches = Cpu().bucket(lengths, 64, NO_LIMIT, 0, 0)
    assert len(batches) == 157
    assert lengths.sum() / sum(len(batch) * lengths[batch].max() for batch in batches) > 0.95
    assert abs(np.corrcoef([lengths[batch].mean() for batch in batches], range(157))[0, 1]) < 0.3


@pytest.mark.parametrize("lengths", [lengths_of(2000), np.full(2000, 48)])
def test_company_changes_with_the_epoch_and_the_seed_and_nothing_else(lengths):
    def company(seed, epoch):
        return {
            frozenset(batch.tolist()) for batch in Cpu().bucket(lengths, 32, NO_LIMIT, seed, epoch)
        }

    assert company(1, 1) == company(1, 1)
    assert len(company(1, 1) & (company(1, 2) | company(2, 1))) < 6


def test_packing_copies_each_stretch_and_pads_with_zeros(backend):
    out = np.full((3, 3, 2), np.nan, np.float32)
    rows = np.arange(10, dtype=np.float32).reshape(5, 2)
    backend.pack(rows, np.array([2, 1, 5]), np.array([3, 1, 0]), out)
    assert out.reshape(3, 6).tolist() == [[4, 5, 6, 7, 8, 9], [2, 3, 0, 0, 0, 0], [0] * 6]


@pytest.mark.parametrize(("size", "budget"), [(4, NO_LIMIT), (NO_LIMIT, 200)])
@pytest.mark.parametrize("covariates", [0, 1])
def test_a_step_weighs_the_same_in_a_short_unit_as_in_a_long_one(size, budget, covariates):
    """With all weights 0 the prediction is 0, so the mean loss is the mean squared target."""
    lengths = np.array([3] * 21 + [101] * 6)
    starts, rows = np.cumsum(lengths) - lengths, lengths.sum()
    zeros = np.zeros((rows, 1), np.float32)
    encoded = EncodedUnits(
        starts, lengths, (zeros,) * (2 + covariates), np.zeros((27, 0), np.float32), zeros
    )
    targets = Targets(
        zeros, np.repeat(np.where(lengths == 3, 10, 1), lengths)[:, None].astype(np.float32)
    )
    sequences = Windows(np.arange(27), starts, lengths - 1, 0 * starts)
    packer = Packer(encoded, Cpu(), torch.device("cpu"))
    method = SimpleNamespace(masks_covariates=True, columns=SimpleNamespace(final=[]))
    epoch = Loader(packer, method, targets, sequences, (size, budget), seed=0).epoch(0)

    config = Config(
        treatments=1, outcomes=1, covariates=covariates, targets=1, treatment_groups=(1,)
    )
    layout = layout_of(config)
    zero = (Optimiser.of(torch.zeros(x.size)) for x in (layout.backbone, layout.classifier))
    trainer = Trainer(config, Cpu(), Balancer((0,)), *zero)
    losses = [
        trainer.step(batch, learning_rate=0, alpha=0, mean_steps=epoch.mean_steps)
        for batch in epoch.batches
    ]
    outcome, _, classifier = torch.stack(losses).mean(0).tolist()
    assert outcome == pytest.approx((42 * 100 + 600 * 1) / 642, rel=1e-5)
    assert classifier == pytest.approx(np.log(2), rel=1e-5)
