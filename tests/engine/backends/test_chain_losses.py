"""Tests the kernel for the losses of G-computation's chain, beside their definition."""

import pytest
import torch
from devices import triton_backend

from ctfast.engine.nn.joint import Chain, Examples, Link

LINKS = (
    Link(3, 3, False),
    Link(1, 0, True),
    Link(2, 0, True, rounded=True),
    Link(1, 2, True),
    Link(1, 0, False, rounded=True),
    Link(2, 0, False),
    Link(1, 19, True),
)
CHAIN = Chain(5, LINKS)


def examples(rows, spread):
    """Some cells are open at one end."""
    values = spread * torch.randn(rows, len(LINKS))
    for k, link in enumerate(LINKS):
        if link.classes:
            values[:, k] = torch.randint(link.classes, (rows,))
    tops = values[:, [2, 4]] + 0.5
    tops[::5] = torch.inf
    values[1::5, 4] = -torch.inf
    for k, link in enumerate(LINKS):
        values[torch.rand(rows) < 0.3 * link.gated, k] = torch.nan
    tops[values[:, [2, 4]].isnan()] = torch.nan
    return Examples(torch.randn(rows, 5), torch.randn(rows, 11), values, torch.randn(rows, 7), tops)


def scored(losses, flat, rows, factors):
    flat = flat.clone().requires_grad_()
    rows = rows._replace(context=rows.context.clone().requires_grad_())
    found = losses(flat, rows)
    return *found, *torch.autograd.grad((found[0] * factors).sum(), (flat, rows.context))


def checked(backend, count, spread):
    torch.manual_seed(count)
    flat = CHAIN.initial(torch.Generator().manual_seed(0))
    rows = examples(count, spread)
    factors = torch.rand(len(LINKS), count)
    want = scored(CHAIN.losses, flat.double(), Examples(*(x.double() for x in rows)), factors)
    found = scored(lambda *x: backend.chain_losses(CHAIN, *x), flat, rows, factors)
    for ours, theirs in zip(found, want, strict=True):
        largest = theirs.abs().max().item()
        torch.testing.assert_close(ours.double(), theirs, rtol=0, atol=1e-5 * max(largest, 1))
    return found


@pytest.mark.parametrize(("count", "spread"), [(1, 1), (50, 1), (2000, 2), (40, 30)])
def test_losses_and_gradients_equal_the_definition_on_any_threads(
    kernels, count, spread, set_threads
):
    found = []
    for threads in (1, 5):
        set_threads(threads)
        found.append(checked(kernels, count, spread))
    assert all(map(torch.equal, *found))


@pytest.mark.triton
@pytest.mark.parametrize(("count", "spread"), [(50, 2), (30, 30)])
def test_the_triton_kernels_equal_the_definition(count, spread, nan_in_fresh_tensors):
    checked(triton_backend(), count, spread)
