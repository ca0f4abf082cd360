"""Ways to fit ctfast that are compared: options of `fit`, and two parts that no option removes."""

import time
from functools import partial
from typing import Any
from unittest.mock import patch

import pandas as pd
import torch
from torch import Tensor

import ctfast
from ctfast.methods.step import Trainer
from ctfast.nn.config import Config
from ctfast.nn.layout import layout_of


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

    def __init__(self, config: Config, backend: Any, backbone: Tensor, *rest: Any, **more: Any):
        self.mask = _uncrossed(config)
        super().__init__(config, backend, backbone * self.mask, *rest, **more)

    def backbone_gradient(self, *arguments: Any, **options: Any) -> tuple[Tensor, Tensor]:
        losses, grad = super().backbone_gradient(*arguments, **options)
        return losses, grad * self.mask


VARIANTS: dict[str, dict[str, Any]] = {
    "defaults": {},
    "g-computation": {"method": "g-computation"},
    **{f"α = {alpha:g}": {"alpha": alpha} for alpha in (0.01, 1, 10)},
    "gradient reversal, α = 0.01": {"alpha": 0.01, "balancing": "reversal"},
    "no EMA": {"trainer": partial(Trainer, ema_decay=0)},
    "no cross-attention": {"trainer": Uncrossed},
    "z-scored level": {"encoding": "level"},
    "no cropping": {"crop": 0},
    "constant rate": {"schedule": "constant"},
    "ensemble of 3": {"ensemble": 3},
}


def timed_fit(
    table: pd.DataFrame, tiny: bool, trainer: Any = Trainer, **options: Any
) -> tuple[ctfast.Model, float]:
    start = time.perf_counter()
    options |= {"epochs": 1} if tiny else {}
    with patch("ctfast.train.job.Trainer", trainer):
        model = ctfast.fit(table, progress=False, **options)
    return model, time.perf_counter() - start


def balance(model: ctfast.Model, table: pd.DataFrame) -> dict[str, float]:
    """How well the treatment is guessed, from the class shares and by fresh probes."""
    scores = model.diagnose(table, 1).balance.groupby("guessed_from")[["accuracy", "log_loss"]]
    return {f"{name} {score}": x for (name, score), x in scores.mean().stack().items()}
