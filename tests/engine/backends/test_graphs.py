"""Tests graph capture and replay on any machine, with a stand-in for the CUDA calls."""

from copy import deepcopy
from dataclasses import replace
from functools import cache
from unittest import mock

import numpy as np
import pytest
import torch
from recording import Recording
from tables import PLANS, clinic, last_step, quick_fit, same

from bench.shapes import SHAPES, new_trainer, random_batch, train_step
from ctfast.engine.backends.cpu import Cpu
from ctfast.engine.backends.graphs import Graphed
from ctfast.engine.backends.packing import Packer
from ctfast.engine.backends.reference import Reference
from ctfast.engine.nn.batches import EncodedUnits, Targets, Windows
from ctfast.engine.nn.plan_head import unroll

SHAPE = replace(SHAPES["icu"], batch=2, steps=5)


@pytest.fixture
def capture(monkeypatch):
    """Stands in for CUDA, and counts the graphs that are captured."""
    for name in (
        "Stream",
        "graph_pool_handle",
        "device",
        "stream",
        "current_stream",
        "current_blas_handle",
    ):
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Recording)
    monkeypatch.setattr(torch.cuda, "graph", capture := mock.Mock(side_effect=Recording.capturing))
    return capture


def test_replayed_steps_equal_plain_ones(capture):
    plain, graphed = (
        new_trainer(SHAPE, Reference(), graphs=on, scale_loss=True) for on in (False, True)
    )
    losses = {plain: [], graphed: []}
    for index, steps in enumerate([5, 5, 3, 5, 3, 3, 5]):
        batch = random_batch(replace(SHAPE, steps=steps), seed=index)
        for trainer, found in losses.items():
            found.append(
                trainer.step(
                    batch, learning_rate=0.01 / (1 + index), alpha=index, mean_steps=10 + index
                )
            )
    assert capture.call_count == 2
    assert torch.equal(torch.stack(losses[graphed]), torch.stack(losses[plain]))
    assert torch.equal(graphed.backbone.average, plain.backbone.average)
    assert graphed.loss_scale == plain.loss_scale


def test_replayed_steps_of_iterated_regression_equal_plain_ones(capture):
    """The random plans change with every update, also in a replay."""
    trainer, batch = last_step(clinic(4), method="iterated", backend="reference", horizon=3)
    plain, graphed = (
        replace(
            trainer, graphs=on, backbone=deepcopy(trainer.backbone), heads=deepcopy(trainer.heads)
        )
        for on in (False, True)
    )
    for _ in range(4):
        assert torch.equal(train_step(graphed, batch), train_step(plain, batch))
    assert capture.call_count == 1
    assert all(map(torch.equal, graphed.averages(), plain.averages()))


def test_a_sum_over_processes_runs_once_a_step_between_two_graphs(capture):
    trainers = []
    for on in (False, True):
        doubling = mock.Mock(side_effect=lambda x: x.copy_(torch.from_numpy(2 * x.numpy())))
        trainers.append(new_trainer(SHAPE, Reference(), graphs=on, all_reduce=doubling))
    plain, graphed = trainers
    for seed in range(4):
        batch = random_batch(SHAPE, seed=seed)
        assert torch.equal(train_step(graphed, batch), train_step(plain, batch))
    assert capture.call_count == 3  # the paper's step has two sums
    assert graphed.all_reduce.call_count == plain.all_reduce.call_count == 8
    assert torch.equal(graphed.backbone.mean, plain.backbone.mean)


def test_only_the_latest_graphs_are_kept(capture):
    graphed = Graphed(torch.device("cpu"), most=2)
    for index, factor in enumerate([2, 2, 3, 3, 2, 4, 4, 2, 3]):
        x = torch.tensor([float(index)])
        assert graphed(lambda y, factor=factor: factor * y, x, key=factor) == factor * index
    assert capture.call_count == 4  # 3 was dropped for 4


@pytest.mark.filterwarnings("ignore:the plan")
@pytest.mark.parametrize("method", ["paper", "iterated"])
def test_replayed_answers_follow_the_question_and_the_state(capture, monkeypatch, method):
    """The stand-in replays only PyTorch's operations, so the reference takes the kernels' place."""
    futures = pytest.importorskip("ctfast.engine.backends.triton.futures")
    table = clinic()
    model = quick_fit(table, method=method, epochs=1, backend="reference")
    doses = [0, 2.5, 0, 2.5, 0, 2.5]
    questions = [({"x": PLANS["on"] | {"dose": x}}, 3 + i // 2) for i, x in enumerate(doses)]
    wanted = [model.predict(table[table["hour"] <= hour], plans, 3) for plans, hour in questions]

    monkeypatch.setattr(futures, "_replays", lambda device: True)
    monkeypatch.setattr(futures, "_graphs", cache(futures._graphs.__wrapped__))
    monkeypatch.setattr(futures.plan_head, "unroll", unroll)
    monkeypatch.setattr(Reference, "unroll", staticmethod(futures.unroll))
    monkeypatch.setattr(Reference, "roll_out", staticmethod(futures.roll_out))
    state = model.start(table[table["hour"] <= 3])
    for index, (plans, hour) in enumerate(questions):
        if index in (2, 4):
            state.append(table[table["hour"] == hour])
        same(state.predict(plans, 3), wanted[index])
    assert 1 <= capture.call_count < len(questions) - 2


def test_the_stand_in_refuses_to_wait():
    for wait in (torch.Tensor.item, torch.nonzero, lambda x: x[x > 0]):
        with pytest.raises(RuntimeError, match="would wait"), Recording():
            wait(torch.ones(1))


def test_padding_to_few_shapes_changes_no_loss():
    rng, config = np.random.default_rng(0), SHAPE.config
    lengths = rng.integers(30, 36, 17)
    starts, rows = np.cumsum(lengths + 1) - lengths - 1, lengths.sum() + 17

    def noise(width):
        return rng.random((rows, width), np.float32)

    encoded = EncodedUnits(
        starts, lengths + 1, tuple(map(noise, config.widths)), noise(1)[:17], noise(1)
    )
    arguments = (
        Windows(np.arange(17), starts, lengths, 0 * starts)[np.tile(np.arange(17), 2)],
        Targets(noise(2).round(), noise(1)),
        np.concatenate([lengths, lengths // 2]),
    )
    batches = [
        Packer(encoded, Cpu(), torch.device("cpu"), few).batch(*arguments) for few in (False, True)
    ]
    assert [batch.scored.shape for batch in batches] == [(34, 35), (36, 48)]
    losses = [
        new_trainer(SHAPE, Cpu()).step(batch, learning_rate=0.01, alpha=1, mean_steps=1000)
        for batch in batches
    ]
    torch.testing.assert_close(*losses)
