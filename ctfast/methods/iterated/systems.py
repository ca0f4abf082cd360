"""Linear systems: making one stable, and making it small. See linear.py for their use."""

import numpy as np

_DOUBLINGS = 9  # a state counts by what it does to the outputs within 2^9 steps
_IDLE = 1e-6  # what a state counts that reaches no output; the cell may still have a use for it


def stable(transition: np.ndarray) -> np.ndarray:
    """The same matrix, with every eigenvalue outside the unit circle moved onto it."""
    from scipy.linalg import schur  # slow to import, and a server never needs it

    triangle, basis = schur(transition)
    firsts = np.flatnonzero(np.append(0, triangle.diagonal(-1)) == 0)
    for first, end in zip(firsts, [*firsts[1:], len(triangle)], strict=True):
        block = triangle[first:end, first:end]  # one real eigenvalue, or a pair of complex ones
        block /= max(abs(np.linalg.det(block)) ** (1 / len(block)), 1)
    return basis @ triangle @ basis.T


def _observability(transition: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    """The observability Gramian, in which each doubling of the horizon counts alike."""
    mean = total = outputs.T @ outputs
    power = transition
    for _ in range(_DOUBLINGS):
        mean = (mean + power.T @ mean @ power) / 2
        total = total + mean
        power = power @ power
    return total


def balanced_basis(
    transition: np.ndarray, outputs: np.ndarray, covariance: np.ndarray, count: int, graded: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Balanced truncation: the maps to and from the `count` directions of the state that both vary
    and reach the outputs most. They are in that order, and each has a variance of at most 1. If
    `graded`, a direction is the smaller the less it matters."""
    root = np.linalg.cholesky(covariance)
    gramian = _observability(transition, outputs) + _IDLE * np.eye(len(transition))
    strengths, directions = np.linalg.eigh(root.T @ gramian @ root)
    kept = directions[:, ::-1][:, :count]
    scales = (strengths[::-1][:count] / strengths[-1]).clip(1e-8) ** (0.25 if graded else 0)
    return (np.linalg.solve(root.T, kept) * scales).T, root @ kept / scales
