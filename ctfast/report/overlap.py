"""How well the treatment can be told from the history (overlap) and from Φ (balance)."""

import numpy as np
import pandas as pd
import torch

from ctfast.backends.engine import Engine
from ctfast.checks.propensity import Probe, summaries
from ctfast.checks.scoring import Followed
from ctfast.checks.support import rare
from ctfast.rollout.origins import origins_in_chunks

_UPDATES = 400


def _labels(origins: Followed) -> np.ndarray:
    histories = origins.histories
    return histories.classes[histories.series.starts[origins.unit] + origins.step + 1]


def _cross_fitted(origins: Followed, x: np.ndarray) -> list[np.ndarray]:
    """Each treatment's probabilities, from a fresh probe trained on the other half of units."""
    classes, labels = (
        tuple(t.classes for t in origins.histories.schema.treatments),
        _labels(origins),
    )
    units, unit = np.unique(origins.unit, return_inverse=True)
    half = np.random.default_rng(0).permutation(len(units))[unit] % 2 == 0
    if len(units) == 1:
        half = np.arange(len(x)) < len(x) // 2
    chances = [np.empty((len(x), count)) for count in classes]
    for mine in (half, ~half):
        probe = Probe.train(x[~mine], labels[~mine], classes, _UPDATES)
        for all_rows, found in zip(chances, probe.chances(x[mine]), strict=True):
            all_rows[mine] = found
    return chances


def _representations(engine: Engine, origins: Followed) -> np.ndarray:
    phi = np.empty((len(origins.unit), engine.config.representation), np.float32)
    with torch.inference_mode():
        series = origins.histories.series
        for some, start in origins_in_chunks(engine, series, origins.unit, origins.step, 1):
            phi[some] = start.phi.cpu().numpy()
    return phi


def treatment_tables(engine: Engine, origins: Followed) -> tuple[pd.DataFrame, ...]:
    """Each sampled step's propensities, their summary, and the probes' scores."""
    labels, histories = _labels(origins), origins.histories
    history = np.hstack(summaries(histories.series, origins.unit, origins.step))
    probes = [_cross_fitted(origins, x) for x in (history, _representations(engine, origins))]
    propensities, overlap, balance = [], [], []
    for treatment, given, *chances in zip(
        histories.schema.treatments, labels.T, *probes, strict=True
    ):
        shares = np.bincount(given, minlength=treatment.classes) / len(given)
        for code in np.flatnonzero(shares):
            keys, p = (
                {"treatment": treatment.name, "value": treatment.class_names()[code]},
                chances[0][:, code],
            )
            propensities.append(pd.DataFrame(keys | {"given": given == code, "propensity": p}))
            quantiles = zip(
                ("p05", "median", "p95"), np.quantile(p, [0.05, 0.5, 0.95]), strict=True
            )
            overlap.append(
                keys
                | {"share": shares[code]}
                | dict(quantiles)
                | {"almost_never": (p < rare(treatment)).mean()}
            )
        guesses = np.broadcast_to(shares, chances[0].shape), chances[1], chances[0]
        for name, p in zip(("class shares", "representation", "history"), guesses, strict=True):
            loss = -np.log(p[np.arange(len(p)), given].clip(1e-12)).mean()
            balance.append(
                {
                    "treatment": treatment.name,
                    "guessed_from": name,
                    "accuracy": (p.argmax(1) == given).mean(),
                    "log_loss": loss,
                }
            )
    return pd.concat(propensities, ignore_index=True), pd.DataFrame(overlap), pd.DataFrame(balance)
