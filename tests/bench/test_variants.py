"""The ablations change one part of `fit`, and nothing else."""

import torch
from tables import PLANS, ROLES

import ctfast
from bench.accuracy.variants import VARIANTS, Uncrossed, fit_with
from bench.shapes import SHAPES, Shape, new_trainer, random_batch, train_step
from ctfast.engine.backends.cpu import Cpu
from ctfast.engine.methods.step import Trainer
from ctfast.engine.nn.config import layout_of


def test_only_another_trainer_gives_another_model(table):
    options = ROLES | {"epochs": 1, "layers": 1, "progress": False}
    want = ctfast.fit(table, **options).predict(table, PLANS, 4)
    usual, unaveraged = (
        fit_with(trainer, table, **options).predict(table, PLANS, 4)
        for trainer in (Trainer, VARIANTS["no EMA"]["trainer"])
    )
    assert usual.equals(want)
    assert not unaveraged.equals(want)


def test_without_cross_attention_no_stream_reads_another():
    shape = Shape(3, 9, SHAPES["icu"].config, dropout=0)
    trainer = new_trainer(shape, Cpu(), kind=Uncrossed)
    train_step(trainer, random_batch(shape))
    weights = layout_of(shape.config).backbone.views(trainer.backbone.average)
    zero = {name for name, x in weights.items() if torch.equal(x, 0 * x) and "norm" not in name}
    assert len(zero) == 2 * 6 * 4  # layers, pairs of streams, and keys and values with biases
    assert "blocks.1.outcomes.reads_covariates.value.weight" in zero
