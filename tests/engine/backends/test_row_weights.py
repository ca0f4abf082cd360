"""Tests a loss term's weight for each row, on every backend."""

from dataclasses import replace

import torch
from cases import assert_close, assert_gradients_close, random_case

from ctfast.engine.backends.interface import Objective, Term
from ctfast.engine.backends.reference import Reference


def test_a_row_of_weight_k_counts_as_k_rows(any_backend):
    """Expected values come from unweighted terms: the k-th scores the rows of weight above k."""
    case = random_case(1, steps=19, batch=2, layers=1, hidden=8, heads=2, dropout=0)
    torch.manual_seed(0)
    size, hidden = (2, 19), case.config.head_hidden
    scored = (torch.arange(19) < case.streams.lengths[:, None]) & (torch.rand(size) < 0.8)
    labels = torch.stack([torch.randn(size), torch.randint(2, size), torch.randint(3, size)], -1)
    head = 0.3 * torch.randn((case.config.representation + 1) * hidden + (hidden + 1) * 5)
    term = Term(head, (0, 1, 3), labels, factor=0.1, learns=True)
    counts = torch.randint(4, size)

    def run(backend, term, scored):
        objective = Objective((term,), scored, trains_trunk=True)
        return backend.differentiate(case.config, case.trunk, case.streams, objective)

    weights = (counts / 2).where(scored, torch.nan)  # an unscored row's weight is never read
    loss, grads = run(any_backend, replace(term, weights=weights), scored)
    parts = [run(Reference(), term, scored & (counts > k)) for k in range(3)]
    want_loss, want_grads = (sum(x) / 2 for x in zip(*parts, strict=True))
    assert_close(loss / scored.sum(), want_loss / scored.sum())
    assert_gradients_close({"all": grads}, {"all": want_grads}, share=1e-4)
