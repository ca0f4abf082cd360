"""Tests the fused blocks, forward and backward, against the reference in float64."""

import subprocess
import sys
from dataclasses import replace
from functools import cache

import pytest
import torch
from cases import assert_close, assert_gradients_close, phi_and_gradients, random_case, short_case
from tables import TESTS

from ctfast.engine.backends.interface import Objective, Term
from ctfast.engine.backends.reference import Reference
from ctfast.engine.nn.batches import Streams


@cache
def expected(seed):
    return phi_and_gradients(Reference(), random_case(seed).in_float64())


def fill_working_memory_with_nan(backend, case):
    """Buffers are recycled, so a cell that a kernel reads without writing it is then NaN."""
    other = random_case(0, steps=210, batch=4, hidden=40, heads=2, covariates=3, layers=3)
    for victim in (other, case):
        phi_and_gradients(backend, replace(victim, trunk=victim.trunk * torch.nan))


@pytest.mark.parametrize("seed", range(63))
def test_outputs_and_gradients_equal_the_reference(kernels, seed):
    case = random_case(seed)
    fill_working_memory_with_nan(kernels, case)
    phi, grads = phi_and_gradients(kernels, case)
    assert_close(phi, expected(seed)[0])
    assert_gradients_close(grads, expected(seed)[1])
    assert torch.equal(kernels.represent(case.config, case.trunk, case.streams, case.dropout), phi)


@pytest.mark.parametrize("hidden", [2, 3])
def test_the_narrowest_networks_equal_the_reference(kernels, hidden):
    case = random_case(1, steps=9, hidden=hidden, heads=1, layers=1)
    phi, grads = phi_and_gradients(kernels, case)
    want_phi, want_grads = phi_and_gradients(Reference(), case.in_float64())
    assert_close(phi, want_phi)
    # These gradients come from a cancellation, so the yardstick is PyTorch's own float32 error.
    rounded = phi_and_gradients(Reference(), case)[1]
    error = max((rounded[name] - x).abs().max() for name, x in want_grads.items() if x.numel())
    assert_gradients_close(grads, want_grads, floor=4 * error)


@pytest.mark.parametrize(("batch", "steps"), [(1, 300), (3, 260), (40, 20), (100, 5)])
def test_results_do_not_depend_on_the_number_of_threads(kernels, set_threads, batch, steps):
    case = random_case(5, steps=steps, batch=batch, dropout=0.2, covariates=2, context=None)
    runs = []
    for threads in (1, 2, 5):
        set_threads(threads)
        phi, grads = phi_and_gradients(kernels, case)
        runs.append(torch.cat([x.flatten() for x in (phi, *grads.values())]))
    assert torch.equal(runs[0], runs[1])
    assert torch.equal(runs[0], runs[2])


@cache
def long_case():
    """Makes a case so long that each head is cut into slices, with covariates that end early."""
    sizes = {"hidden": 4, "heads": 1, "layers": 1, "max_distance": 3, "context": None}
    case = random_case(5, steps=2100, batch=1, dropout=0, covariates=2, **sizes)
    case = replace(case, streams=replace(case.streams, splits=torch.tensor([50])))
    return case, phi_and_gradients(Reference(), case.in_float64())


def test_sliced_heads_equal_the_reference_on_any_number_of_threads(kernels, set_threads):
    case, (want_phi, want_grads) = long_case()
    runs = []
    for threads in (1, 3):
        set_threads(threads)
        fill_working_memory_with_nan(kernels, case)
        phi, grads = phi_and_gradients(kernels, case)
        assert_close(phi, want_phi)
        assert_gradients_close(grads, want_grads)
        runs.append(torch.cat([x.flatten() for x in (phi, *grads.values())]))
    assert torch.equal(*runs)


def test_a_sequence_does_not_depend_on_its_batch(kernels):
    case = random_case(3, steps=40, batch=4, dropout=0, covariates=2)
    streams = case.streams
    together = kernels.represent(case.config, case.trunk, streams, None)
    for b, length in enumerate(streams.lengths.tolist()):
        rest = (x[b : b + 1] for x in (streams.static, streams.lengths, streams.splits))
        alone = Streams(tuple(x[b : b + 1, :length] for x in streams.values), *rest)
        assert torch.equal(
            kernels.represent(case.config, case.trunk, alone, None)[0], together[b, :length]
        )


def test_an_empty_sequence_gives_zeros_and_no_gradient(kernels):
    case = random_case(2, steps=9, batch=2, covariates=2)
    counts = torch.tensor([1, 0])
    case = replace(case, streams=replace(case.streams, lengths=9 * counts, splits=counts))
    phi, grads = phi_and_gradients(kernels, case)
    assert not phi[1].any()
    assert_gradients_close(grads, phi_and_gradients(Reference(), case.in_float64())[1])


def test_a_graph_can_be_kept_and_run_backward_twice(kernels):
    case = random_case(4)
    trunk = case.trunk.requires_grad_()
    loss = kernels.represent(case.config, trunk, case.streams, case.dropout).sum()
    (first,) = torch.autograd.grad(loss, trunk, retain_graph=True)
    phi_and_gradients(kernels, random_case(20))
    assert torch.equal(torch.autograd.grad(loss, trunk)[0], first)


def test_denormals_are_flushed_inside_the_kernels_only(kernels):
    phi_and_gradients(kernels, random_case(15))
    assert (torch.full((200_000,), 1e-30) * 1e-10 > 0).all()


STARTED_BY_A_KERNEL = """
import torch
from cases import random_case
from ctfast.engine.backends.cpu import Cpu

torch.set_num_threads(1)
case = random_case(15, batch=4)
torch.set_num_threads(2)
Cpu().represent(case.config, case.trunk, case.streams, None)
assert (torch.full((200_000,), 1e-30) * 1e-10 > 0).all()
"""


def test_threads_that_a_kernel_starts_keep_denormals_for_pytorch():
    subprocess.run([sys.executable, "-c", STARTED_BY_A_KERNEL], cwd=TESTS, check=True)


def check_objective(kernels, case, seed):
    torch.manual_seed(seed)
    size, hidden = case.streams.values[0].shape[:2], case.config.head_hidden
    scored = (torch.arange(size[1]) < case.streams.lengths[:, None]) & (torch.rand(size) < 0.8)

    def term(groups, extra, labelled, learns):
        inputs, outputs = case.config.representation + extra, sum(max(n, 1) for n in groups)
        head = 0.3 * torch.randn((inputs + 1) * hidden + (hidden + 1) * outputs)
        labels = torch.stack(
            [torch.randint(max(n, 2), size) if n else torch.randn(size) for n in groups], -1
        )
        labels = labels.masked_fill(torch.rand(labels.shape) < 0.2, torch.nan) if labelled else None
        return Term(
            head,
            groups,
            labels,
            torch.randn(*size, extra) if extra else None,
            torch.randn(()) / scored.numel(),
            learns,
        )

    terms = term((0, 3, 1, 0), 2, True, True), term((1, 4), 0, False, seed % 2 == 0)
    call = (
        case.config,
        case.trunk,
        case.streams,
        Objective(terms, scored, case.dropout, seed % 3 > 0),
    )
    (losses, grads), (want_losses, want_grads) = (
        kernels.differentiate(*call),
        Reference().differentiate(*call),
    )
    assert_close(losses / scored.numel(), want_losses / scored.numel())
    assert_gradients_close({"all": grads}, {"all": want_grads}, share=1e-4)


@pytest.mark.parametrize("seed", range(21))
def test_the_fused_objective_equals_autograd(kernels, seed):
    case = random_case(seed)
    fill_working_memory_with_nan(kernels, case)
    check_objective(kernels, case, seed)


@cache
def expected_of_short(seed):
    """In float32: among so many cells, some ReLU's input has another sign in float64."""
    return phi_and_gradients(Reference(), short_case(seed))


@pytest.mark.parametrize("seed", range(18))
def test_short_sequences_abreast_equal_the_reference(kernels, seed):
    case = short_case(seed)
    fill_working_memory_with_nan(kernels, case)
    phi, grads = phi_and_gradients(kernels, case)
    assert_close(phi, expected_of_short(seed)[0])
    assert_gradients_close(grads, expected_of_short(seed)[1])
    if seed < 7:
        check_objective(kernels, case, seed)


def test_a_sequence_abreast_does_not_depend_on_its_neighbours(kernels):
    case = short_case(4, covariates=2, static=1)
    phi, grads = phi_and_gradients(kernels, case)
    spoilt = torch.arange(len(phi)) % 2 == 1
    values = tuple(x.masked_fill(spoilt[:, None, None], torch.nan) for x in case.streams.values)
    static = case.streams.static.masked_fill(spoilt[:, None], torch.nan)
    case = replace(case, streams=replace(case.streams, values=values, static=static))
    other_phi, other_grads = phi_and_gradients(kernels, case)
    assert torch.equal(other_phi[~spoilt], phi[~spoilt])
    assert torch.equal(other_grads["stream 2"][~spoilt], grads["stream 2"][~spoilt])


def test_a_short_history_is_read_to_the_same_bits_alone_and_among_many(kernels):
    case = short_case(3, covariates=2)
    streams = case.streams
    rest = (x[:1] for x in (streams.static, streams.lengths, streams.splits))
    alone = Streams(tuple(x[:1] for x in streams.values), *rest)
    among, own = (kernels.prefill(case.config, case.trunk, x)[0] for x in (streams, alone))
    assert torch.equal(among[0], own[0])
