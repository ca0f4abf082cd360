"""Ways to fit ctfast that are compared: options of `fit`, and two parts that no option removes."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import pandas as pd
import torch
from torch import Tensor

import ctfast
from ctfast.engine.backends.interface import Optimiser
from ctfast.engine.methods.step import Scalars, Trainer
from ctfast.engine.nn.config import Config, layout_of


def _uncrossed(config: Config) -> Tensor:
    """0 for the keys and values through which one stream reads another, and 1 elsewhere."""
    part = layout_of(config).backbone
    mask = torch.ones(part.size)
    crossing = [
        f".{a}.reads_{b}.{kind}."
        for a in config.streams
        for b in config.streams
        for kind in ("key", "value")
        if a != b
    ]
    for name, weights in part.views(mask).items():
        weights.fill_(not any(text in name for text in crossing))
    return mask


class Uncrossed(Trainer):
    """Holds those weights at 0, so that the streams meet only in Φ."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.mask = _uncrossed(self.config)
        self.backbone = Optimiser.of(self.backbone.weights * self.mask)

    def update(self, optimiser: Optimiser, grad: Tensor, scalars: Scalars) -> None:
        masked = grad * self.mask if optimiser is self.backbone else grad
        super().update(optimiser, masked, scalars)


def _without_ema(*parts: Any, **options: Any) -> Trainer:
    options["ema_decay"] = 0
    return Trainer(*parts, **options)


PAPER = "the paper's method"
_CHANGES: dict[str, dict[str, Any]] = {
    PAPER: {},
    **{f"α = {alpha:g}": {"alpha": alpha} for alpha in (0.01, 1, 10)},
    "gradient reversal, α = 0.01": {"alpha": 0.01, "balancing": "reversal"},
    "no EMA": {"trainer": _without_ema},
    "no cross-attention": {"trainer": Uncrossed},
    "z-scored level": {"encoding": "level"},
    "no cropping": {"crop": 0},
    "constant rate": {"schedule": "constant"},
    "ensemble of 3": {"ensemble": 3},
}
ABLATIONS = {name: options | {"method": "paper"} for name, options in _CHANGES.items()}
VARIANTS: dict[str, dict[str, Any]] = {
    "defaults": {},
    "iterated": {"method": "iterated"},
    "g-computation": {"method": "g-computation"},
    **ABLATIONS,
}


def fit_with(trainer: Callable[..., Trainer], table: pd.DataFrame, **given: Any) -> ctfast.Model:
    """Fits with another kind of trainer."""
    with patch("ctfast.engine.train.job.Trainer", trainer):
        return ctfast.fit(table, **given)


def timed_fit(
    table: pd.DataFrame, tiny: bool, trainer: Any = None, **options: Any
) -> tuple[ctfast.Model, float]:
    start = time.perf_counter()
    options |= {"epochs": 1} if tiny else {}
    fit = partial(fit_with, trainer) if trainer else ctfast.fit
    model = fit(table, progress=False, **options)
    return model, time.perf_counter() - start


def balance(model: ctfast.Model, table: pd.DataFrame) -> dict[str, float]:
    """How well the treatment is guessed, from the class shares and by fresh probes."""
    scores = model.diagnose(table, 1).balance.groupby("guessed_from")[["accuracy", "log_loss"]]
    return {f"{name} {score}": x for (name, score), x in scores.mean().stack().items()}
