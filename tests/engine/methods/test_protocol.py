"""A method that no other layer knows of works through the protocol alone."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from tables import PLANS, quick_fit, same

import ctfast
from ctfast.engine.methods import METHODS
from ctfast.engine.methods.protocol import Ability, Answers, Method
from ctfast.engine.methods.step import Learner
from ctfast.engine.nn.config import Part, linear_shapes


class Rises(NamedTuple):
    change: np.ndarray


@dataclass(frozen=True)
class Drifting:
    """Is both a predictor and its futures. Each step on `vent` adds a constant to every outcome."""

    names: tuple
    rise: float
    level: np.ndarray = None

    def futures(self, chunk, room, sampling):
        return replace(self, level=chunk.snapshot.matrix(self.names))

    def follow(self, chunk, regimes, sampling):
        rises = self.rise * regimes.values[..., :1].cumsum(1)
        return Answers(chunk.snapshot.matrix(self.names)[:, None] + rises)

    def select(self, index):
        return replace(self, level=self.level[index])

    def expected(self, index, treatments):
        return self.level[index] + self.rise * treatments[:, :1]

    def after(self, treatments):
        return replace(self, level=self.expected(slice(None), treatments))


class Drift(Method, Learner):
    """Its one head learns the mean of its targets, which are all 2. It is its own learner."""

    name = "drift"
    title = "a drift"
    abilities = frozenset({Ability.CALIBRATION})
    loss_names = ("outcome_loss",)

    def __init__(self, columns, config):
        super().__init__(columns, config)
        self.heads = Part(linear_shapes(["drift"], 1, 0))

    def targets(self, data, kept):
        return Rises(np.full((len(data.before), 1), 2, np.float32))

    def learner(self, settings, constants, on):
        return self

    def learn(self, trainer, batch, scalars):
        error = trainer.heads.weights - batch.targets.change[batch.scored].mean()
        trainer.update(trainer.heads, 2 * error, scalars)
        return error**2

    def validation_loss(self, trainer, batch):
        return torch.sum((trainer.heads.average - batch.targets.change[batch.scored]) ** 2)

    def predictor(self, runner, network, member):
        return Drifting(self.columns.outcome_names, float(network.heads))


def test_a_third_method_needs_only_its_entry(table, tmp_path, monkeypatch):
    monkeypatch.setitem(METHODS, "drift", Drift)
    options = {"method": "drift", "outcomes": "size", "epochs": 25, "learning_rate": 0.2}
    quick_fit(table, **options, checkpoint=tmp_path / "run")
    quick_fit(table, **options, resume=tmp_path / "run").save(tmp_path / "model")
    model = ctfast.load(tmp_path / "model")

    effect = model.average_effect(table, PLANS, 4, baseline="on")
    assert list(effect["size"]) == pytest.approx([0, 0, -2, -4], abs=0.1)
    want = model.predict(table, PLANS, 4, interval=0.5)
    same(model.start(table).predict(PLANS, 4, interval=0.5), want)
    assert model.search(table, 2, maximise="size", best=1, supported=False)["vent"].all()
    assert list(model.diagnose(table, 2).learning) == ["epoch", "outcome_loss", "validation_loss"]
    with pytest.raises(ctfast.InputError, match='method="g-computation"'):
        model.predict(table, {"usual": "natural"}, 2)


def test_a_method_may_take_rules_without_drawing(table, monkeypatch):
    monkeypatch.setitem(METHODS, "drift", Drift)
    monkeypatch.setattr(Drift, "abilities", Drift.abilities | {Ability.RULES})
    model = quick_fit(table, method="drift")
    assert model.diagnose(table, 2).natural_course is None
    with pytest.raises(ctfast.InputError, match="the natural course needs"):
        model.natural_course(table, 2)


@pytest.mark.parametrize("method", METHODS.values())
def test_a_method_has_one_kind_of_interval(method):
    assert len(method.abilities & {Ability.DRAWS, Ability.CALIBRATION}) == 1


def test_no_other_layer_imports_a_method_or_compares_its_name():
    package = Path(ctfast.__file__).parent
    asking = re.compile(r"""methods\.(paper|gformula)|method(\.name|["']\])? (==|!=|in |is )""")
    sources = [x for x in package.rglob("*.py") if package / "engine/methods" not in x.parents]
    assert len(sources) > 50
    assert [x.name for x in sources if asking.search(x.read_text())] == []
