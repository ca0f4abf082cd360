"""Tests the step kernel against the reference reading each branch's whole sequence again."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from cases import assert_close, random_case

from ctfast.engine.backends.interface import Branches, NextSteps, Runner
from ctfast.engine.backends.reference import Reference
from ctfast.engine.nn.batches import Streams


def recomputed(case, unit, sequences, splits):
    """Gives Φ at the end of each branch. `sequences` hold one [steps, width] for each stream."""
    pad = torch.nn.utils.rnn.pad_sequence
    values = tuple(pad(list(x), batch_first=True).double() for x in zip(*sequences, strict=True))
    lengths = torch.tensor([len(sequence[0]) for sequence in sequences])
    streams = Streams(values, case.streams.static[unit].double(), lengths, splits)
    phi = Reference().represent(case.config, case.trunk.double(), streams, None)
    return phi[torch.arange(len(unit)), lengths - 1]


def check_forked_branches(backend, case, seed, steps=4):
    pick = random.Random(seed)
    torch.manual_seed(seed)
    config, streams = case.config, case.streams
    _, cache = backend.prefill(config, case.trunk, streams)
    unit = torch.randint(len(streams.lengths), (pick.choice([1, 3, 17]),))
    seen = torch.tensor([pick.randint(0, int(streams.splits[u])) for u in unit])
    branches = Branches.at(cache, unit, seen, steps)
    branches.own.fill_(torch.nan)
    sequences = [[x[u, :n] for x in streams.values] for u, n in zip(unit, seen, strict=True)]
    splits = seen

    for step in range(steps):
        index = torch.randint(len(sequences), (pick.choice([1, 5, 8, 50 if seed < 10 else 9]),))
        index = index.sort().values if step % 2 else index  # so that neighbours share a history
        branches, splits = branches.select(index), splits[index]
        inputs = [torch.randn(len(index), width) for width in config.widths]
        sequences = [
            [
                torch.cat([old, new[i, None]])
                for old, new in zip(sequences[parent], inputs, strict=True)
            ]
            for i, parent in enumerate(index)
        ]
        if config.covariates and step < steps - 1:
            which = torch.rand(len(index)) < 0.7
            branches = branches.with_covariates(which)
            splits = splits + (which & (splits == branches.seen + step))
            inputs[2][~which] = torch.nan
        else:
            inputs = inputs[:2]
        phi = backend.decode_step(config, case.trunk, branches, tuple(inputs))
        branches = branches.advanced()
        assert_close(phi, recomputed(case, branches.unit, sequences, splits))


@pytest.mark.parametrize("seed", range(19))
def test_forked_branches_with_and_without_covariates_equal_recomputing(backend, seed):
    check_forked_branches(backend, random_case(seed), seed)


def test_a_branch_may_outgrow_a_vector_and_the_context(backend):
    case = random_case(0, steps=40, batch=1, covariates=0, context=20, max_distance=5, layers=2)
    phi, cache = backend.prefill(case.config, case.trunk, case.streams)
    branches = Branches.at(cache, torch.tensor([0]), torch.tensor([3]), 37)
    for t in range(3, 40):
        inputs = tuple(x[:, t] for x in case.streams.values)
        assert_close(backend.decode_step(case.config, case.trunk, branches, inputs), phi[:, t])
        branches = branches.advanced()


@pytest.mark.parametrize("seed", range(5))
def test_every_backend_writes_the_same_cache(kernels, seed):
    case = random_case(seed + 7)
    caches = [b.prefill(case.config, case.trunk, case.streams)[1] for b in (kernels, Reference())]
    assert_close(caches[0].memory, caches[1].memory)


@pytest.mark.parametrize("seed", range(9))
def test_extending_some_histories_equals_the_reference(backend, seed):
    """One history alone takes other kernels than several do."""
    case = random_case(seed, steps=20, batch=[1, 3, 60][seed % 3], dropout=0)
    config, streams = case.config, replace(case.streams, splits=case.streams.lengths)
    streams = replace(streams, values=tuple(x.nan_to_num(0, 0, 0) for x in streams.values))
    rng = np.random.default_rng(seed)
    row = rng.permutation(len(streams.lengths))
    inputs = rng.normal(size=(len(row), sum(config.widths) + config.static)).astype(np.float32)
    steps = NextSteps(row, streams.lengths.numpy()[row], inputs)
    found = []
    for each in (backend, Reference()):
        _, cache = each.prefill(config, case.trunk, streams)
        phi = each.extend(Runner(config, each, case.trunk, None), cache, steps)
        found.append((torch.tensor(phi), cache.memory))
    for got, want in zip(*found, strict=True):
        assert_close(got, want)
