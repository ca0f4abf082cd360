"""Fits linear and logistic regressions whose columns come in groups, each with a ridge penalty.

The plain columns are barely penalised. Each other group is an addition to them, and gets the
penalty under which the data are likeliest (the evidence), so one that explains nothing drops out.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

CONSTANT, PLAIN, NONLINEAR, NETWORK, TIMES = range(5)  # the groups
_ADDITIONS = NETWORK, NONLINEAR, TIMES
_PENALTIES = (1e12, 1e4, 1e3, 1e2, 10.0, 1.0)  # of an addition; the first leaves it out
_TINY = 1e-6
_BLOCK = 4096  # rows that are summed together, so that they stay in cache
_FAVOURED = 2.0  # twice the logarithm of a Bayes factor
_PASSES = 25  # of Newton's method, at most
_CHOOSING = (2, 4)  # the passes in which the penalties are chosen
_SETTLED = 0.02  # the largest change of a logit; the error after it is about its square


class Design(NamedTuple):
    """Holds the columns that a regression reads. All are on about the scale of 1."""

    x: np.ndarray  # [rows, columns], float32
    groups: np.ndarray  # of each column

    @staticmethod
    def of(group: int, *blocks: np.ndarray) -> "Design":
        x = np.column_stack(blocks).astype(np.float32, copy=False)
        return Design(x, np.full(x.shape[1], group))

    @staticmethod
    def plain(*blocks: np.ndarray) -> "Design":
        """Makes a design of a constant and then these columns."""
        return Design.of(CONSTANT, np.ones(len(blocks[0]))).beside(Design.of(PLAIN, *blocks))

    def beside(self, *others: "Design") -> "Design":
        parts = self, *others
        return Design(np.hstack([x for x, _ in parts]), np.concatenate([x for _, x in parts]))


class NormalEquations(NamedTuple):
    """Holds all that least squares needs of the rows. Every regression in ctfast is solved here."""

    gram: np.ndarray  # [columns, columns]
    moments: np.ndarray  # [columns, targets]
    squares: np.ndarray | None  # of each target; None where the noise is known to be 1
    rows: float

    @staticmethod
    def of_logits(
        x: np.ndarray,
        logits: np.ndarray,
        labels: np.ndarray,
        weights: np.ndarray,
        offset: float = 0,
    ) -> "NormalEquations":
        """Sets up a step of Newton's method for a logistic regression, whose solution is the next
        coefficients. The `logits` are those of the present ones, before any `offset`."""
        chances = sigmoid(logits + offset)
        curvature = weights * chances * (1 - chances)
        scaled = x * np.sqrt(curvature)[:, None]
        moments = x.T @ (curvature * logits + weights * (labels - chances))
        return NormalEquations(scaled.T @ scaled, moments[:, None], None, len(x))

    def solve(self, penalties: np.ndarray) -> np.ndarray:
        return np.linalg.solve(self.gram + np.diag(penalties), self.moments)

    def solve_without(self, penalties: np.ndarray, left_out: Sequence[np.ndarray]) -> np.ndarray:
        """Solves with some columns left out, and one inverse. The targets take the entries of
        `left_out` in turn, again and again."""
        found = self.solve(penalties)
        if any(map(len, left_out)):
            inverse = np.linalg.inv(self.gram + np.diag(penalties))
            for first, columns in enumerate(left_out):
                own = found[:, first :: len(left_out)]
                own -= inverse[:, columns] @ np.linalg.solve(
                    inverse[columns][:, columns], own[columns]
                )
        return found

    def expected_error(self, penalties: np.ndarray) -> float:
        """Gives one target's squared error on new rows, by generalised cross-validation."""
        inverse = np.linalg.inv(self.gram + np.diag(penalties))
        weights = inverse @ self.moments
        error = self.squares - weights.T @ (2 * self.moments - self.gram @ weights)
        spare = max(self.rows - (inverse * self.gram).sum(), 1e-9)
        return error.item() * self.rows / spare**2

    def evidence(self, penalties: np.ndarray) -> float:
        """Gives twice the log evidence, but for a constant, as a mean over the targets."""
        _, volume = np.linalg.slogdet(self.gram + np.diag(penalties))
        explained = (self.moments * self.solve(penalties)).sum(0)
        if self.squares is not None:
            explained = -self.rows * np.log(np.maximum(self.squares - explained, _TINY))
        return float(explained.mean() - volume + np.log(penalties).sum())

    def best_penalties(
        self, groups: np.ndarray, penalties: np.ndarray, order: Sequence[int] = _ADDITIONS
    ) -> np.ndarray:
        """Improves on these penalties, by trying those of some groups in turn."""
        for group in order:
            if group in groups:
                tried = (np.where(groups == group, x, penalties) for x in _PENALTIES)
                penalties = max(tried, key=self.evidence)
        return penalties


def without_additions(groups: np.ndarray) -> np.ndarray:
    """Gives each column's penalty. The more plain ones there are, the less each is likely to do."""
    plain = np.count_nonzero(groups == PLAIN) / 10
    return np.select([groups == CONSTANT, groups == PLAIN], [_TINY, plain], _PENALTIES[0])


def linear(
    design: Design, targets: np.ndarray, weights: np.ndarray, left_out: Sequence[np.ndarray] = ()
) -> np.ndarray:
    """Fits the coefficients, [columns, ...], of targets that are [rows, targets] or [rows, sets,
    targets]. Those of one set share their penalties. A row of weight 0 is not read."""
    sets = targets.reshape(len(targets), -1, targets.shape[-1])
    width = design.x.shape[1]
    gram = np.zeros((width, width))
    moments = np.zeros((width, *sets.shape[1:]))
    squares = np.zeros(sets.shape[1:])
    used = np.flatnonzero(weights > 0)
    for rows in np.array_split(used, len(used) // _BLOCK + 1):
        roots = np.sqrt(weights[rows, None], dtype=float)
        x = design.x[rows] * roots
        y = sets[rows] * roots[..., None]
        gram += x.T @ x
        moments += np.tensordot(x.T, y, 1)
        squares += np.square(y).sum(0)
    found = []
    for own_moments, own_squares in zip(moments.swapaxes(0, 1), squares, strict=True):
        sums = NormalEquations(gram, own_moments, own_squares, weights.sum())
        penalties = sums.best_penalties(design.groups, without_additions(design.groups))
        found.append(sums.solve_without(penalties, left_out))
    return np.stack(found, 1, dtype=np.float32).reshape(-1, *targets.shape[1:])


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(logits / 2, dtype=float)) / 2


def logistic(design: Design, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Fits the coefficients, [columns], of the logit of a 1. A row of weight 0 is not read."""
    used = weights > 0
    x = design.x[used].astype(float)
    labels = labels[used]
    weights = weights[used]
    penalties = without_additions(design.groups)
    coefficients = np.zeros(x.shape[1])
    logits = np.zeros(len(x))
    for number in range(_PASSES):
        sums = NormalEquations.of_logits(x, logits, labels, weights)
        if number in _CHOOSING:
            penalties = sums.best_penalties(design.groups, penalties)
        change = sums.solve(penalties)[:, 0] - coefficients
        moves = x @ change
        # A long step from where the chances are extreme can overshoot, and then never return.
        before = _cost(logits, labels, weights) + penalties @ coefficients**2 / 2
        for share in 0.5 ** np.arange(10):
            prior = penalties @ (coefficients + share * change) ** 2 / 2
            if _cost(logits + share * moves, labels, weights) + prior <= before + _TINY:
                break
        coefficients += share * change
        logits += share * moves
        if number >= _CHOOSING[-1] and np.abs(moves).max(initial=0) < _SETTLED:
            break
    return coefficients.astype(np.float32)


def explains(design: Design, labels: np.ndarray, weights: np.ndarray) -> bool:
    """Tells whether the evidence favours some logistic regression over one chance for all rows."""
    used = weights > 0
    chance = np.average(labels, weights=weights)
    logits = np.full(used.sum(), np.log(chance / (1 - chance)))
    sums = NormalEquations.of_logits(design.x[used], logits, labels[used], weights[used])
    none = np.where(design.groups == CONSTANT, _TINY, _PENALTIES[0])
    best = sums.best_penalties(design.groups, none, (PLAIN, *_ADDITIONS))
    return sums.evidence(best) > sums.evidence(none) + _FAVOURED


def regress(
    design: Design, outcomes: np.ndarray, binary: Sequence[int], weights: np.ndarray | float = 1.0
) -> np.ndarray:
    """Fits each outcome's regression on the rows that have it, and gives [columns, outcomes]."""
    found = []
    for values, is_binary in zip(outcomes.T, binary, strict=True):
        own = weights * ~np.isnan(values)
        fit = logistic(design, values, own) if is_binary else linear(design, values[:, None], own)
        found.append(fit)
    return np.column_stack(found)


def _cost(logits: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> float:
    """Gives the negative logarithm of the likelihood."""
    softplus = np.maximum(logits, 0) + np.log1p(np.exp(-np.abs(logits)))
    return weights @ (softplus - labels * logits)
