"""Tests attention alone: the kernels against the reference, and that against its definition."""

import math
import random
from dataclasses import replace

import pytest
import torch
from cases import EDGES, assert_close, assert_gradients_close, poisoned
from devices import DEVICE, triton_backend

import ctfast
from ctfast.base.hashing import keep_mask
from ctfast.engine.backends.interface import Dropout, Mask
from ctfast.engine.backends.reference import Reference


def random_call(seed):
    pick = random.Random(seed)
    torch.manual_seed(seed)
    batch, heads, steps = pick.randint(1, 3), pick.randint(1, 3), EDGES[seed % len(EDGES)]
    width, distance = pick.choice([1, 3, 8, 16, 21]), pick.choice([0, 1, 5, 16, 31, 32, 40, 250])
    queries, keys = (
        torch.tensor([pick.choice([steps, pick.randint(0, steps)]) for _ in range(batch)])
        for _ in range(2)
    )
    q, k, v = (poisoned(torch.randn(batch, heads, steps, width), n) for n in (queries, keys, keys))
    mask = Mask(queries, keys, pick.choice([None, None, 1, 7, 45]))
    dropout = pick.choice([None, Dropout(0.3, torch.tensor([seed, 1]))])
    return (q, k, v, torch.randn(2, distance + 1, width)), mask, dropout


def out_and_gradients(backend, tensors, mask, dropout, scale=1):
    tensors = [x.clone().requires_grad_() for x in tensors]
    out = backend.attention(*tensors, replace(mask, dropout=dropout))
    direction = (
        torch.randn(out.shape, generator=torch.Generator().manual_seed(0)) * scale / out.numel()
    )
    grads = torch.autograd.grad(out, tensors, poisoned(direction, mask.queries).to(out))
    return out, {"q": grads[0], "k": grads[1], "v": grads[2], "RK": grads[3][0], "RV": grads[3][1]}


@pytest.mark.parametrize("seed", range(42))
def test_attention_equals_the_reference(kernels, seed):
    tensors, mask, dropout = random_call(seed)
    out, grads = out_and_gradients(kernels, tensors, mask, dropout)
    want, want_grads = out_and_gradients(Reference(), [x.double() for x in tensors], mask, dropout)
    assert_close(out, want)
    assert_gradients_close(grads, want_grads)


@pytest.mark.parametrize("name", ["reference", "cpu"])
def test_the_public_function_follows_its_definition(name):
    torch.manual_seed(0)
    (q, k, v), (rk, rv) = torch.randn(3, 1, 1, 12, 4), torch.randn(2, 3, 4)
    counts = {"query_counts": torch.tensor([11]), "key_counts": torch.tensor([6])}
    out = ctfast.attention(q, k, v, rk, rv, context=4, backend=name, **counts)
    want = torch.zeros(12, 4)
    for i in range(11):
        keys = [(j, min(i - j, 2)) for j in range(6) if 0 <= i - j < 4]
        scores = [math.exp(q[0, 0, i] @ (k[0, 0, j] + rk[r]) / 2) for j, r in keys]
        for (j, r), score in zip(keys, scores, strict=True):
            want[i] += score / sum(scores) * (v[0, 0, j] + rv[r])
    assert_close(out[0, 0], want)


def test_huge_scores_neither_overflow_nor_vanish(any_backend):
    (q, k, v, tables), mask, _ = random_call(18)
    for factor in (1e4, -1e4):
        got = any_backend.attention(q * factor, k, v, tables, mask)
        want = Reference().attention(*(x.double() for x in (q * factor, k, v, tables)), mask)
        assert_close(got, want, 1e-2)  # scores near 1e4 are themselves rounded by 1e-3


@pytest.mark.parametrize("sign", [1, -1])
def test_a_number_added_to_all_of_a_querys_scores_changes_nothing(kernels, sign):
    """It runs from 0 to 120 over the queries, past the size at which weights must be shifted."""
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, 1, 150, 4)
    tables = torch.randn(2, 6, 4)
    k[..., 0] = 0
    tables[0, :, 0] = 0
    q[..., 0] = sign * torch.linspace(0, 240, 150)
    mask = Mask(torch.tensor([150]), torch.tensor([150]), None)
    want, want_grads = out_and_gradients(kernels, (q, k, v, tables), mask, None)
    k[..., 0] = 1
    out, grads = out_and_gradients(kernels, (q, k, v, tables), mask, None)
    assert_close(out, want, 1e-4)  # scores near 120 are themselves rounded by 1e-5
    assert_gradients_close(grads, want_grads)


def test_dropout_follows_the_seed_or_else_the_torch_generator():
    tensors = (*torch.randn(3, 1, 2, 20, 4), *torch.randn(2, 5, 4))

    def run(torch_seed, **options):
        torch.manual_seed(torch_seed)
        return ctfast.attention(*tensors, dropout=0.5, **options)

    assert torch.equal(run(0), run(0))
    assert not torch.equal(run(0), run(1))
    assert torch.equal(run(0, seed=7), run(1, seed=7))
    assert not torch.equal(run(0, seed=7), run(0, seed=8))


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_masks_have_their_rate_and_no_correlation(rate):
    def mask(step=0, site=0):
        return keep_mask(rate, torch.tensor([3, step]), site, (8, 4, 128, 128)).double() - (
            1 - rate
        )

    x = mask()
    noise = 5 / math.sqrt(x.numel())  # five standard errors
    assert abs(x.mean()) < noise * math.sqrt(rate * (1 - rate))
    shifted = [x.roll(shift, axis) for axis in range(4) for shift in (1, 3)]
    shifted += [x.roll((lag, sign * lag), (2, 3)) for lag in (1, 2, 16, 64) for sign in (1, -1)]
    shifted += [x.roll(lag, axis) for axis in (2, 3) for lag in (2, 8, 16, 32, 64)]
    for other in [mask(step=1), mask(site=1), *shifted]:
        assert abs((x * other).mean()) < noise * rate * (1 - rate)
    corners = x * x.roll(1, 2) * x.roll(1, 3) * x.roll((1, 1), (2, 3))
    assert abs(corners.mean()) < noise * (rate * (1 - rate)) ** 2


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5, 0.9])
def test_no_two_lines_of_a_dropout_mask_are_alike(rate):
    """A row, a column, a diagonal and a cell through the heads each keep a binomial number. Every
    pair of them is as uncorrelated as chance allows."""
    x = keep_mask(rate, torch.tensor([5, 1]), 0, (1, 16, 512, 512))[0].double() - (1 - rate)
    x /= math.sqrt(rate * (1 - rate))
    diagonals = torch.stack([row.roll(-i, -1) for i, row in enumerate(x.unbind(1))], 1)
    by_head = x.flatten(1).unflatten(1, (32, -1)).flatten(0, 1)
    for lines in (x.transpose(0, 1), x.permute(2, 0, 1), diagonals.permute(2, 0, 1), by_head):
        lines = lines.flatten(1)
        root = math.sqrt(lines.shape[1])
        assert (lines.sum(1) / root).std() == pytest.approx(1, abs=0.15)
        products = (lines @ lines.T / root)[tuple(torch.triu_indices(512, 512, 1))]
        assert products.std() == pytest.approx(1, abs=0.02)
        assert products.abs().max() < (6 if 0.1 <= rate <= 0.9 else 11)  # rare drops are skewed


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": torch.zeros(1, 2, 4, 4)}, "k must have at least the 5 steps of q"),
        ({"k": torch.zeros(1, 3, 5, 4)}, "the 3 heads of k must divide the 2 heads of q"),
        ({"k": torch.zeros(1, 2, 5, 3)}, r"k must have the shape \[1, any, any, 4\]"),
        ({"query_starts": torch.tensor([1])}, r"query_starts\[0\] must be from 0 to 0"),
        ({"relative_keys": torch.zeros(3, 5)}, "relative_keys must have the shape"),
        ({"v": torch.zeros(1, 2, 5, 4).half()}, "share a float type"),
        (dict.fromkeys("qkv", torch.zeros(1, 2, 5, 4).double()), "not in torch.float64"),
        ({"key_counts": torch.tensor([6])}, r"key_counts\[0\] must be from 0 to 5"),
        ({"query_counts": torch.tensor([1.0])}, "int32 or int64"),
        ({"dropout": 1.0}, "dropout"),
        ({"context": 0}, "context"),
    ],
)
def test_a_wrong_argument_is_named(change, message):
    arguments = dict.fromkeys("qkv", torch.zeros(1, 2, 5, 4))
    arguments |= dict.fromkeys(["relative_keys", "relative_values"], torch.zeros(3, 4))
    with pytest.raises(ctfast.InputError, match=message):
        ctfast.attention(**arguments | change)


@pytest.fixture(params=["reference", "cpu", pytest.param("triton", marks=pytest.mark.triton)])
def named(request):
    """Gives a backend's name, and its device."""
    if request.param != "triton":
        return request.param, "cpu"
    triton_backend()
    return "triton", DEVICE


@pytest.mark.parametrize(("steps", "asked"), [(70, 1), (150, 75), (9, 8)])
def test_fewer_queries_are_the_last_ones(named, steps, asked, nan_in_fresh_tensors):
    name, device = named
    torch.manual_seed(0)
    shapes = [(2, 1, steps, 4)] * 3 + [(6, 4)] * 2
    q, *rest = inputs = [torch.randn(x, device=device, requires_grad=True) for x in shapes]
    queries, keys = torch.tensor([[asked, asked // 2], [steps, steps - 3]], device=device)
    options = {"key_counts": keys, "dropout": 0.2, "seed": 1, "context": 100}
    got = ctfast.attention(q[:, :, -asked:], *rest, query_counts=queries, backend=name, **options)
    options |= {"query_counts": queries + steps - asked, "backend": "reference"}
    want = ctfast.attention(*inputs, **options)[:, :, -asked:]
    assert_close(got, want)
    grads = (torch.autograd.grad(x.sin().sum(), inputs) for x in (got, want))
    torch.testing.assert_close(*grads, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("rate", [0, 0.2])
def test_decoding_from_padded_caches_with_shared_heads_equals_whole_sequences(named, rate):
    name, device = named
    torch.manual_seed(0)
    shapes = [(2, 4, 40, 4), (2, 2, 40, 4), (2, 2, 40, 4), (6, 4), (6, 4)]
    q, k, v, *tables = inputs = [torch.randn(x, device=device, requires_grad=True) for x in shapes]
    starts = torch.tensor([16, 37], device=device)
    rows = (starts[:, None] + torch.arange(3, device=device))[:, None, :, None].expand(2, 4, 3, 4)
    cached = torch.arange(40, device=device)[:, None] < (starts + 3)[:, None, None, None]
    caches = (x.where(cached, torch.nan) for x in (k, v))
    options = {"dropout": rate, "seed": 1}
    got = ctfast.attention(
        q.gather(2, rows), *caches, *tables, query_starts=starts, backend=name, **options
    )
    repeated = (x.repeat_interleave(2, 1) for x in (k, v))
    want = ctfast.attention(q, *repeated, *tables, backend="reference", **options).gather(2, rows)
    assert_close(got, want)
    grads = (torch.autograd.grad(x.sin().sum(), inputs) for x in (got, want))
    torch.testing.assert_close(*grads, atol=1e-4, rtol=1e-4)


def test_a_wrong_count_is_named_under_vmap_too():
    x = torch.zeros(1, 1, 5, 4)
    attend = torch.vmap(lambda n: ctfast.attention(x, x, x, x[0, 0], x[0, 0], key_counts=n))
    with pytest.raises(ctfast.InputError, match=r"key_counts\[0\] must be from 0 to 5, not 6"):
        attend(torch.tensor([[5], [6]]))


@pytest.mark.parametrize(("tables_axis", "rate"), [(None, 0), (0, 0), (None, 0.3)])
def test_vmap_equals_a_loop_and_gives_each_samples_gradients(named, tables_axis, rate):
    name, device = named
    torch.manual_seed(0)
    x = torch.randn(2, 3, 1, 5, 4, device=device)  # the samples are on the second axis
    tables = torch.randn(3, 2, 3, 4, device=device)
    counts = torch.tensor([[5, 2], [1, 5], [3, 0]], device=device)

    def loss(x, tables, counts):
        options = {"key_counts": counts, "dropout": rate, "seed": 1, "backend": name}
        return ctfast.attention(x, x.sin(), x.cos(), *tables, **options).square().sum()

    both = torch.func.grad_and_value(loss, (0, 1))
    mapped = tables[0] if tables_axis is None else tables
    grads, losses = torch.vmap(both, (1, tables_axis, 0))(x, mapped, counts)
    for i in range(3):
        inputs = [y.clone().requires_grad_() for y in (x[:, i], tables[i * (tables_axis == 0)])]
        want = loss(*inputs, counts[i])
        torch.testing.assert_close(losses[i], want)
        torch.testing.assert_close([y[i] for y in grads], torch.autograd.grad(want, inputs))


def test_under_autocast_mixed_types_give_its_type(named):
    name, device = named
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, 2, 9, 4, device=device, requires_grad=True)
    tables = torch.randn(2, 3, 4, device=device)
    with torch.autocast(device, torch.float16):
        got = ctfast.attention(q.half(), k, v, *tables, backend=name)
    want = ctfast.attention(q, k, v, *tables, backend="reference")
    assert got.dtype == torch.float16
    assert_close(got, want, 2**-7)
    assert_close(*(torch.autograd.grad(x.sum(), k)[0] for x in (got, want)), 2**-5)


def test_attention_compiles_into_one_graph(named):
    name, device = named
    torch.manual_seed(0)
    inputs = [
        torch.randn(shape, device=device, requires_grad=True) for shape in [(2, 9, 12), (2, 4, 4)]
    ]

    def model(x, tables, counts):
        q, k, v = x.sin()[:, None].chunk(3, -1)
        options = {"key_counts": counts, "context": 5, "dropout": 0.2, "seed": 1, "backend": name}
        return ctfast.attention(q, k, v, *tables, **options).cos().sum()

    # Code generation around an operator is the same for both kernel backends, and is slow.
    compiled = torch.compile(
        model,
        fullgraph=True,
        backend="inductor" if name == "cpu" or device == "cuda" else "aot_eager",
    )
    got, want = (run(*inputs, torch.tensor([9, 3], device=device)) for run in (compiled, model))
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(torch.autograd.grad(got, inputs), torch.autograd.grad(want, inputs))
