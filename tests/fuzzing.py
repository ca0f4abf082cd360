"""Runs a seeded fuzzer in a process of its own: python tests/fuzzing.py NAME [SEED [ROUNDS]]

A round must give a result or a clean error. Anything else, or passing the caps, ends the process.
"""

import json
import random
import resource
import signal
import sys
import tempfile
import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path

import ctfast._native as native
import numpy as np
import pandas as pd
import safetensors.torch
import torch
from cases import FORMS, random_case, random_regression
from tables import FORMATS, PLANS

import ctfast
from ctfast.cli import options as syntax
from ctfast.engine.backends.cpu import Cpu
from ctfast.engine.backends.interface import Objective, Optimiser, Term
from ctfast.engine.nn.config import layout_of
from ctfast.engine.nn.joint import Chain, Examples, Link
from ctfast.stored.model_file import checksum

SECONDS, GIGABYTES = 10, 2  # for one round, and for all
NUMBERS = [0, -1, 1, 2, 3, 17, 65_536, 2**31, 2**63 - 1, 10**30, 0.5, -1e308, float("nan")]
WORDS = [
    *":=;,<>!\"' ()\\\0\n",
    "if",
    "else",
    "and",
    "or",
    "natural",
    "bp",
    "vent",
    "é",
    "٣",
    "1e999",
]


def history():
    return pd.read_csv(FORMATS / "history.csv")


def garbled(text, rng):
    for _ in range(rng.randint(1, 3)):
        at, piece = rng.randrange(len(text) + 1), rng.choice([*WORDS, *map(str, NUMBERS), ""])
        text = text[:at] + piece + text[at + rng.choice([0, 0, 1, 4]) :]
    return text


def finite(result):
    assert np.isfinite(result[["bp", "size"]]).all(axis=None)


def plans(rng, folder):
    model, table = ctfast.load(FORMATS / "v2-sampling.safetensors"), history()
    rule = "p:vent=1 if bp < 70 and ward = east or step > 1 else 0;drug=natural;dose=1"

    def plan():
        text = garbled(rng.choice([rule, "p:vent=1,0;drug=low;dose=2.5,0", "p:natural"]), rng)
        finite(model.predict(table, syntax.parse_plans([text]), 2, draws=2))

    def origins():
        chosen = syntax.parse_origins(garbled("1:5:2,7", rng))
        finite(model.predict(table, PLANS, 4, origins=chosen, draws=1))

    def search():
        given = ["bp=60:80", "dose=0,1", "drug=low:1,high:2"]
        given[k] = garbled(given[k := rng.randrange(3)], rng)
        within, choices = syntax.parse_ranges("", given[:1]), syntax.parse_choices("", given[1:2])
        costs = syntax.parse_costs(given[2:])
        finite(model.search(table, 1, within=within, choices=choices, costs=costs, draws=1))

    return lambda: rng.choice([plan, plan, plan, origins, search])()


def places(x):
    for key in x if isinstance(x, dict) else range(len(x)):
        yield x, key
        if isinstance(x[key], dict | list):
            yield from places(x[key])


def model_file(rng, folder):
    """Most rounds mend the checksum, to get past it."""
    table, path = history(), folder / "model"

    def attempt():
        source = rng.choice(sorted(FORMATS.glob("*.safetensors")))
        with safetensors.safe_open(source, "pt") as file:
            described = json.loads(file.metadata()["ctfast"])
        tensors, how = safetensors.torch.load_file(source), rng.random()
        if how < 0.7:
            owner, key = rng.choice(list(places(described)))
            owner[key] = rng.choice([*NUMBERS, None, True, "", "bp", [], {}, [0], ["a", "a"]])
            if rng.random() < 0.15:
                del owner[key]
        elif how < 0.9:
            name = rng.choice(
                [x for x in tensors if x[0] != "n" or rng.random() < 0.05] or [*tensors]
            )
            x = tensors[name]
            tensors[name] = rng.choice([x[1:], x[:0], x.double(), x.long(), -x - 1, x[None], x * 0])
        text = json.dumps(described)
        data = safetensors.torch.save(tensors, {"ctfast": text, "sha256": checksum(text, tensors)})
        if how >= 0.9:
            at = rng.randrange(rng.choice([8, 2000, len(data)]))
            data = data[:at] + rng.randbytes(2) + data[at + rng.randrange(4) :]
        path.write_bytes(data)
        model = ctfast.load(path)
        assert model.settings and model._repr_html_()
        finite(model.predict(table, PLANS, 4, interval=rng.choice([None, 0.5])))

    return attempt


def recorded_calls():
    """Records valid calls of every binding, as the backend makes them."""
    calls, backend, case = [], Cpu(), random_case(0, steps=5, batch=2, covariates=2, static=1)

    def spy(owner, name):
        function = getattr(owner, name)
        setattr(owner, name, lambda *x: calls.append((function, x)) or function(*x))

    for owner, names in {
        native: "Layout Noise Batch Chain bucket pack",
        native.Variant: "stack objective unroll decode_step roll_out simulate chain_losses "
        "attention adam_ema regress extend forecast",
        native.NextRow: "after",
        native.Tape: "backward",
    }.items():
        for name in names.split():
            spy(owner, name)
    config, streams = case.config, case.streams
    backend.represent(config, case.trunk.clone().requires_grad_(), streams, None).sum().backward()
    term = Term(
        layout_of(config).classifier.initial(None), config.treatment_groups, None, learns=True
    )
    scored, config = torch.ones(2, 5, dtype=torch.bool), replace(config, targets=len(FORMS))
    terms = term, replace(term, weights=torch.ones(2, 5))
    regression = random_regression(config, scored, 3)
    objective = Objective(terms, scored, None, True, regression, regression.next_phi.clone())
    backend.differentiate(config, case.trunk, streams, objective)
    backend.regress(regression.next_phi, regression, scored)
    inputs = regression.next_phi[0], regression.values[0].numpy(), regression.plans[0].numpy()
    backend.unroll(regression.head, *inputs)
    q = torch.randn(1, 1, 5, 4, requires_grad=True)
    ctfast.attention(q, q, q, torch.randn(3, 4), torch.randn(3, 4)).sum().backward()
    backend.adam_ema(Optimiser.of(torch.zeros(3)), torch.zeros(3), torch.ones(3))
    ctfast.load(FORMATS / "v1.safetensors").predict(history(), PLANS, 4)
    model = ctfast.load(FORMATS / "v6.safetensors")
    rows = history().query("id == id.iloc[0]").to_dict("records")
    state = model.start(rows[:2])
    state.append(rows[2:3])
    state.predict(PLANS, 4)
    sampler = ctfast.load(FORMATS / "v2-sampling.safetensors")
    plans = {"rule": PLANS["on"] | {"vent": "1 if bp < 70 else natural"}}
    sampler.predict(history(), plans, 3, draws=2)
    sampler.search(history(), 2, minimise="bp", draws=1, supported=False, beam=1, best=1)
    chain = Chain(1, (Link(1, 0, True, rounded=True), Link(2, 2, False)))
    examples = Examples(*(torch.ones(3, width) for width in (1, 3, 2, 2, 1)))
    losses, _ = backend.chain_losses(chain, chain.initial(None).requires_grad_(), examples)
    losses.sum().backward()
    assert len({id(function) for function, _ in calls}) == 20, {x.__name__ for x, _ in calls}
    return calls[:]


def spoiled(x, rng):
    if isinstance(x, list | tuple) and x and rng.random() < 0.8:
        k = rng.randrange(len(x))
        return type(x)([*x[:k], spoiled(x[k], rng), *x[k + 1 :]])
    if isinstance(x, np.ndarray) and rng.random() < 0.9:
        axis, frozen = rng.randrange(x.ndim), x.copy()
        frozen.flags.writeable = False
        with np.errstate(all="ignore"):
            filled = np.full(x.shape, rng.choice(NUMBERS), float).astype(x.dtype)
            retyped = x.astype(rng.choice(["f8", "f4", "i4", "i8", "?"]))
        cut = [x.take(range(n), axis, mode="wrap") for n in (0, 1, x.shape[axis] + 1) if x.size]
        return rng.choice([filled, filled, retyped, frozen, x[::-1], x.T, x[None], x.ravel(), *cut])
    return rng.choice([*NUMBERS, None, "x", []])


def bindings(rng, folder):
    calls = recorded_calls()

    def attempt():
        function, arguments = rng.choice(calls)
        k = rng.randrange(len(arguments))
        try:
            function(*arguments[:k], spoiled(arguments[k], rng), *arguments[k + 1 :])
        except (ValueError, TypeError) as error:
            raise ctfast.InputError from error

    return attempt


def main(name, seed=0, rounds=300):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    resource.setrlimit(resource.RLIMIT_DATA, (GIGABYTES << 30,) * 2)
    with tempfile.TemporaryDirectory() as folder:
        fuzzer = {"plans": plans, "model_file": model_file, "bindings": bindings}[name]
        attempt, ends = fuzzer(random.Random(int(seed)), Path(folder)), Counter()
        for _ in range(int(rounds)):
            signal.alarm(SECONDS)
            try:
                attempt()
                ends["answered"] += 1
            except ctfast.InputError:
                ends["refused"] += 1
    signal.alarm(0)
    print(json.dumps(ends))


if __name__ == "__main__":
    main(*sys.argv[1:])
