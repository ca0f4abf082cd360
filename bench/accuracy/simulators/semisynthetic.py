"""The semi-synthetic benchmark: real covariates, with simulated treatments and outcomes."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from bench.accuracy.task import Questions, Task

HORIZON, _PLANS, _FEATURES = 10, 10, 100
_LONGEST = 100  # steps; longer stays are cut
_TRENDS = np.array([[1, 0.9, 0, -0.5, -1], [1, 1, 0.5, 0.2, 0.2], [-0.3, -0.2, -0.2, -0.3, -0.2]])
# For each outcome, the weights of its covariates, process and trend, and its noise variance.
_OUTCOMES = ((0.9, 0.4, 2.0, 0.005), (1.0, 0.5, 3.5, 0.001))


@dataclass(frozen=True)
class _Treatment:
    outcomes: list[int]
    covariates: int
    window: int
    outcome_weight: float
    covariate_weight: float
    bias: float
    effect: float
    duration: int


_TREATMENTS = (
    _Treatment([0], 3, 3, 2.5, 2.5, 0, -1, 20),
    _Treatment([0, 1], 3, 3, 2, 0.25, 1, -1, 20),
    _Treatment([1], 6, 20, 1.5, 0.25, 0, -0.75, 7),
)


def read_covariates(
    table: pd.DataFrame, unit: str, time: str, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Of `count` drawn units: every numeric column that changes over time, carried forward and
    z-scored, as [units, steps, columns]; and their lengths."""
    table = table[table[unit].isin(rng.permutation(table[unit].unique())[:count])]
    table = table.sort_values([unit, time]).groupby(unit).head(_LONGEST)
    who, step = table.groupby(unit).ngroup().to_numpy(), table.groupby(unit).cumcount().to_numpy()
    values = table.drop(columns=[unit, time]).select_dtypes("number").groupby(who).ffill()
    values = values.loc[:, values.groupby(who).nunique().max() > 1]
    x = np.zeros((who.max() + 1, step.max() + 1, values.shape[1]))
    x[who, step] = ((values - values.mean()) / values.std()).fillna(0)
    order = rng.permutation(len(x))
    return x[order], np.bincount(who)[order]


def _random_function(
    x: np.ndarray, columns: int, gamma: float, scale: float, rng: np.random.Generator
) -> np.ndarray:
    """Of some drawn columns, by random Fourier features of the kernel exp(-gamma |x - x'|²)."""
    x = x[..., rng.permutation(x.shape[-1])[:columns]]
    waves = x @ rng.normal(0, np.sqrt(2 * gamma), (x.shape[-1], _FEATURES))
    features = np.sqrt(2 / _FEATURES) * np.cos(waves + rng.uniform(0, 2 * np.pi, _FEATURES))
    return features @ rng.normal(0, scale / 10, _FEATURES)


def _untreated(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    units, steps, _ = x.shape
    t, k = np.arange(steps), np.arange(5)
    r, u = np.sqrt(5) * abs(t[:, None] - t) / 25, t[:, None] / (steps - 1)
    matern = (1 + r + r**2 / 3) * np.exp(-r)
    splines = np.array([1, 4, 6, 4, 1]) * u**k * (1 - u) ** (4 - k)  # degree 4, no inner knots
    outcomes = []
    for covariates, process, trend, noise in _OUTCOMES:
        drift = (
            rng.normal(size=(units, steps)) @ np.linalg.cholesky(matern + noise * np.eye(steps)).T
        )
        course = rng.choice(_TRENDS, units, p=[0.35, 0.35, 0.3]) @ splines.T
        driven = _random_function(x, 3, 0.005, 40, rng)
        outcomes.append(covariates * driven + process * drift + trend * course)
    return np.stack(outcomes, -1)


def chances(y: np.ndarray, drive: np.ndarray, t: int) -> np.ndarray:
    """Of each treatment at step t. `drive` is its covariates' random function."""
    logits = [
        a.bias
        + a.outcome_weight * y[:, max(t - a.window, 0) : t + 1, a.outcomes].mean((1, 2))
        + a.covariate_weight * drive[:, t, k]
        for k, a in enumerate(_TREATMENTS)
    ]
    return (1 + np.tanh(np.stack(logits, 1) / 2)) / 2


def treat(y: np.ndarray, t: int, given: np.ndarray, chance: np.ndarray) -> None:
    """Adds the effects of what is given at step t to the later outcomes."""
    lowest, lag = np.zeros_like(y[:, t + 1 :]), np.arange(1, y.shape[1] - t)
    for k, a in enumerate(_TREATMENTS):
        effect = (a.effect * given[:, k] * chance[:, k])[:, None] * (lag <= a.duration) / lag**0.5
        lowest[..., a.outcomes] = np.minimum(lowest[..., a.outcomes], effect[..., None])
    y[:, t + 1 :] += lowest


def _branch(y: np.ndarray, drive: np.ndarray, origin: int, plans: np.ndarray) -> np.ndarray:
    """The outcomes under [units, plans, horizon, 3], from a state not yet treated at the origin."""
    y, drive = (np.repeat(x[:, : origin + HORIZON + 1], _PLANS, 0) for x in (y, drive))
    for t in range(origin, y.shape[1] - 1):
        treat(y, t, plans[:, :, t - origin].reshape(len(y), -1), chances(y, drive, t))
    return y[:, origin + 1 :].reshape(len(plans), _PLANS, -1, 2)


def semisynthetic_task(table: pd.DataFrame, unit: str, time: str, seed: int, units: int) -> Task:
    """A fifth of the units are tested, under ten random plans from every origin."""
    rng = np.random.default_rng(seed)
    x, lengths = read_covariates(table, unit, time, units, rng)
    (units, steps, _), tested = x.shape, len(x) // 5
    y = _untreated(x, rng)
    drive = np.stack([_random_function(x, a.covariates, 0.01, 30, rng) for a in _TREATMENTS], -1)
    given = np.zeros((units, steps, 3), int)
    plans = rng.integers(0, 2, (tested, steps - 1, _PLANS, HORIZON, 3))
    truth = np.full((*plans.shape[:-1], 2), np.nan)
    for t in range(steps - 1):
        truth[:, t, :, : steps - 1 - t] = _branch(y[:tested], drive[:tested], t, plans[:, t])
        chance = chances(y, drive, t)
        given[:, t] = rng.random(chance.shape) < chance
        treat(y, t, given[:, t], chance)
    reached = np.arange(1, steps)[:, None, None] + np.arange(HORIZON)
    truth[np.broadcast_to(reached >= lengths[:tested, None, None, None], truth.shape[:-1])] = np.nan

    who, step = np.nonzero(np.arange(steps) < lengths[:, None])
    named = {"treatments": ("a", given), "outcomes": ("y", y), "covariates": ("x", x)}
    frames = {
        role: pd.DataFrame(z[who, step]).rename(columns=lambda k, c=letter: f"{c}{k + 1}")
        for role, (letter, z) in named.items()
    }
    rows = pd.concat([pd.DataFrame({"unit": who, "time": step}), *frames.values()], axis=1)
    roles = {"unit": "unit", "time": "time"} | {role: list(f) for role, f in frames.items()}
    scale = rows.loc[who >= tested, roles["outcomes"]].std().to_numpy()
    asked = {"random": Questions(plans, truth)}
    return Task(roles, rows[who >= tested], rows[who < tested], asked, scale)
