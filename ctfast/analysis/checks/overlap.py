"""Learns how treatments are given: the support of the data, its overlap, and the balance of Φ."""

import numpy as np
import pandas as pd
import torch

from ctfast.analysis.checks.observed import ObservedOrigins
from ctfast.data.table.schema import Histories
from ctfast.engine.backends.interface import Runner
from ctfast.engine.nn.batches import starts_of
from ctfast.engine.nn.heads import fit_propensity
from ctfast.engine.prefill import origins_in_chunks
from ctfast.stored.record import Support, lasting, rare

_UPDATES = 400
_RARER = 0.05  # of its overall share; a rare class is not almost never given merely for that


def _cross_fitted(origins: ObservedOrigins, x: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
    """Gives each treatment's chances at the origins, as learned from `x` of the other units."""
    classes = origins.histories.schema.classes
    half = origins.half()
    chances = [np.empty((len(x), count)) for count in classes]
    for mine in (half, ~half):
        model = fit_propensity(x[~mine], labels[~mine], classes, _UPDATES)
        for all_rows, found in zip(chances, model.chances(x[mine]), strict=True):
            all_rows[mine] = found
    return chances


def _counts(
    own: np.ndarray, others: np.ndarray, offsets: np.ndarray, shape: tuple[int, int]
) -> np.ndarray:
    """Counts how often each class of one treatment met each class of some others."""
    cells = own[:, None].astype(np.int64) * shape[1] + others + offsets
    known = (own[:, None] >= 0) & (others >= 0)
    return np.bincount(cells[known], minlength=shape[0] * shape[1]).reshape(shape)


def _switches_and_pairs(histories: Histories) -> tuple[np.ndarray, np.ndarray]:
    """Counts, in all rows, how often each class followed and went with each other."""
    offsets = starts_of(np.array(histories.schema.classes))
    size = sum(histories.schema.classes)

    now = histories.classes
    earlier = np.roll(now, 1, 0)
    earlier[histories.starts] = -1
    switches, pairs = np.zeros((2, size, size), np.int64)
    for k, count in enumerate(histories.schema.classes):
        own = slice(offsets[k], offsets[k] + count)
        switches[own] = _counts(earlier[:, k], now[:, k, None], offsets[k, None], (count, size))
        pairs[own] = _counts(now[:, k], now[:, k:], offsets[k:], (count, size))
    return switches, pairs


def _chosen(origins: ObservedOrigins, switches: np.ndarray) -> np.ndarray:
    """Gives the classes that came next, with -1 after a lasting one, which leaves no choice. A
    treatment that is chosen at none of the origins keeps all its classes."""
    earlier, given = (origins.histories.classes[origins.rows + k] for k in (0, 1))
    offsets = starts_of(np.array(origins.histories.schema.classes))
    settled = lasting(switches)[earlier + offsets] & (earlier >= 0)
    return np.where(settled & ~settled.all(0), -1, given)


def learn_support(origins: ObservedOrigins, updates: int) -> Support:
    """Counts switches and pairs, and fits the propensity model at the origins."""
    switches, pairs = _switches_and_pairs(origins.histories)
    x = np.hstack(origins.summaries)
    model = fit_propensity(x, _chosen(origins, switches), origins.histories.schema.classes, updates)
    return Support(model, switches, pairs)


def _representations(runner: Runner, origins: ObservedOrigins) -> np.ndarray:
    phi = np.empty((len(origins.unit), runner.config.representation), np.float32)
    with torch.inference_mode():
        encoded = origins.histories.encoded
        for some, start in origins_in_chunks(runner, encoded, origins.unit, origins.step, floats=1):
            phi[some] = start.phi.cpu().numpy()
    return phi


def treatment_tables(runner: Runner, origins: ObservedOrigins) -> tuple[pd.DataFrame, ...]:
    """Gives three tables: the origins' propensities, their overlap, and the balance scores."""
    inputs = np.hstack(origins.summaries), _representations(runner, origins)
    labels = _chosen(origins, _switches_and_pairs(origins.histories)[0])
    from_history, from_phi = (_cross_fitted(origins, x, labels) for x in inputs)
    propensities = []
    overlap = []
    balance = []
    for k, treatment in enumerate(origins.histories.schema.treatments):
        chosen = labels[:, k] >= 0
        given = labels[chosen, k]
        from_history[k] = from_history[k][chosen]
        from_phi[k] = from_phi[k][chosen]
        shares = np.bincount(given, minlength=treatment.classes) / len(given)
        for code in np.flatnonzero(shares):
            keys = {"treatment": treatment.name, "value": treatment.class_names()[code]}
            p = from_history[k][:, code]
            propensities.append(pd.DataFrame(keys | {"given": given == code, "propensity": p}))
            low, median, high = np.quantile(p, [0.05, 0.5, 0.95])
            summary = {"share": shares[code], "p05": low, "median": median, "p95": high}
            least = min(rare(treatment.classes), _RARER * shares[code])
            overlap.append(keys | summary | {"almost_never": (p < least).mean()})
        guesses = np.broadcast_to(shares, from_phi[k].shape), from_phi[k], from_history[k]
        for name, p in zip(("class shares", "representation", "history"), guesses, strict=True):
            loss = -np.log(p[np.arange(len(p)), given].clip(1e-12)).mean()
            scores = {"accuracy": (p.argmax(1) == given).mean(), "log_loss": loss}
            balance.append({"treatment": treatment.name, "guessed_from": name} | scores)
    return pd.concat(propensities, ignore_index=True), pd.DataFrame(overlap), pd.DataFrame(balance)
