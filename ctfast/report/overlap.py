"""How well the treatment can be told from the history (overlap) and from Φ (balance)."""

import numpy as np
import pandas as pd
import torch

from ctfast.artifact.support import rare
from ctfast.backends.engine import Engine
from ctfast.checks.followed import Followed
from ctfast.checks.propensity import cross_fitted
from ctfast.prefill import origins_in_chunks

_UPDATES = 400


def _representations(engine: Engine, origins: Followed) -> np.ndarray:
    phi = np.empty((len(origins.unit), engine.config.representation), np.float32)
    with torch.inference_mode():
        series = origins.histories.series
        for some, start in origins_in_chunks(engine, series, origins.unit, origins.step, 1):
            phi[some] = start.phi.cpu().numpy()
    return phi


def treatment_tables(engine: Engine, origins: Followed) -> tuple[pd.DataFrame, ...]:
    """Each sampled step's propensities, their summary, and the probes' scores."""
    inputs = np.hstack(origins.summaries), _representations(engine, origins)
    from_history, from_phi = (cross_fitted(origins, x, _UPDATES) for x in inputs)
    propensities = []
    overlap = []
    balance = []
    for k, treatment in enumerate(origins.histories.schema.treatments):
        given = origins.given[:, k]
        shares = np.bincount(given, minlength=treatment.classes) / len(given)
        for code in np.flatnonzero(shares):
            keys = {"treatment": treatment.name, "value": treatment.class_names()[code]}
            p = from_history[k][:, code]
            propensities.append(pd.DataFrame(keys | {"given": given == code, "propensity": p}))
            low, median, high = np.quantile(p, [0.05, 0.5, 0.95])
            spread = {"share": shares[code], "p05": low, "median": median, "p95": high}
            overlap.append(keys | spread | {"almost_never": (p < rare(treatment)).mean()})
        guesses = np.broadcast_to(shares, from_phi[k].shape), from_phi[k], from_history[k]
        for name, p in zip(("class shares", "representation", "history"), guesses, strict=True):
            loss = -np.log(p[np.arange(len(p)), given].clip(1e-12)).mean()
            scores = {"accuracy": (p.argmax(1) == given).mean(), "log_loss": loss}
            balance.append({"treatment": treatment.name, "guessed_from": name} | scores)
    return pd.concat(propensities, ignore_index=True), pd.DataFrame(overlap), pd.DataFrame(balance)
