"""The ablations change one part of `fit`, and nothing else."""

from functools import partial

from tables import PLANS, ROLES

import ctfast
from bench.accuracy.variants import fit_with
from ctfast.methods.step import Trainer


def test_only_another_trainer_gives_another_model(table):
    options = ROLES | {"epochs": 1, "layers": 1, "progress": False}
    want = ctfast.fit(table, **options).predict(table, PLANS, 4)
    usual, unaveraged = (
        fit_with(trainer, table, **options).predict(table, PLANS, 4)
        for trainer in (Trainer, partial(Trainer, ema_decay=0))
    )
    assert usual.equals(want)
    assert not unaveraged.equals(want)
