"""Tests the Triton attention kernels against the reference in float64."""

from dataclasses import replace

import pytest
import torch
from cases import assert_close, assert_gradients_close, poisoned
from devices import DEVICE, ON_GPU, triton_backend
from test_attention import out_and_gradients

import ctfast
from ctfast.engine.backends.interface import Dropout, Mask
from ctfast.engine.backends.reference import Reference

pytestmark = [pytest.mark.triton, pytest.mark.usefixtures("nan_in_fresh_tensors")]
tiles = pytest.importorskip("ctfast.kernels.tiles")

# Output error and gradient share. A half type gets sixteen of its roundings, on values up to 4.
TOLERANCES = {
    torch.float32: (1e-5, 1e-3),
    torch.float16: (2**-7, 2**-7),
    torch.bfloat16: (2**-4, 2**-4),
}
HALVES = [torch.float16, torch.bfloat16] if ON_GPU else [torch.float16]

# steps, width, L, context, (queries, keys) of each sequence, near tile or the table's, dropout
CALLS = [
    (1, 1, 1, None, [(1, 1)], None, 0),
    (15, 3, 0, None, [(15, 15), (4, 0), (0, 9)], (16, 16), 0.3),
    (16, 16, 16, None, [(16, 16)], (16, 16), 0),
    (17, 8, 15, None, [(17, 17), (16, 3)], (16, 16), 0.3),
    (70, 5, 17, None, [(70, 70), (49, 33)], (16, 16), 0.3),
    (97, 16, 3, None, [(97, 97), (81, 20)], (32, 16), 0),
    (97, 24, 1, None, [(96, 64), (33, 97)], (16, 32), 0.3),
    (64, 8, 0, None, [(64, 64), (50, 48)], (16, 16), 0),
    (112, 4, 2, 70, [(112, 112), (100, 40)], (16, 16), 0.3),
    (130, 4, 5, 90, [(130, 130)], (16, 32), 0),
    (130, 4, 5, 90, [(129, 101)], (32, 16), 0),
    (65, 8, 20, 7, [(65, 30)], (16, 16), 0.3),
    (33, 8, 4, 1, [(33, 33)], (16, 16), 0),
    (80, 4, 33, None, [(80, 80)], (16, 16), 0.3),
    (66, 4, 300, None, [(66, 60)], (32, 32), 0.3),
    (200, 64, 30, None, [(200, 200), (129, 65)], None, 0.1),
    (300, 8, 15, None, [(300, 290)], None, 0.1),
    (65, 128, 64, None, [(65, 65)], None, 0.1),
]


def make(steps, width, distance, context, counts, dtype=torch.float32, heads=1):
    torch.manual_seed(steps)
    queries, keys = torch.tensor(counts).T
    qkv = [
        poisoned(torch.randn(len(counts), heads, steps, width), n).to(dtype)
        for n in (queries, keys, keys)
    ]
    return [*qkv, torch.randn(2, distance + 1, width).to(dtype).float()], Mask(
        queries, keys, context
    )


def check(tensors, mask, dropout):
    dtype, size = tensors[0].dtype, tensors[0].numel()  # gradients of order 1, as float16 needs
    out, grads = out_and_gradients(triton_backend(), tensors, mask, dropout, size)
    want, want_grads = out_and_gradients(
        Reference(), [x.double() for x in tensors], mask, dropout, size
    )
    error, share = TOLERANCES[dtype]
    assert out.dtype == dtype
    assert_close(out, want, error)
    assert_gradients_close(grads, want_grads, error, share)


@pytest.fixture
def with_tiles(monkeypatch):
    """Gives the near kernels a tile, and the far ones another, which then take any length."""

    def use(near, far):
        table = {name: (*(far if "far" in name else near), 4, 1) for name in tiles.TILES["default"]}
        monkeypatch.setattr(tiles, "table_for", lambda device: table)
        monkeypatch.setattr("ctfast.kernels.attention.FAR_FROM", 0)

    return use


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
@pytest.mark.parametrize("call", CALLS, ids=lambda call: "-".join(map(str, call[:4])))
def test_attention_equals_the_reference(call, dtype, with_tiles):
    *sizes, tile, rate = call
    if tile:
        with_tiles(tile, tile if dtype == torch.float32 else (32, 32))
    check(*make(*sizes, dtype), Dropout(rate, torch.tensor([2**32 - 1, 7])) if rate else None)


@pytest.mark.parametrize(("context", "rate"), [(None, 0), (75, 0.3)])
def test_queries_may_start_anywhere_and_share_keys(context, rate, with_tiles):
    with_tiles((16, 16), (32, 16))
    (q, k, v, tables), mask = make(130, 4, 5, context, [(70, 130), (33, 90)], heads=2)
    mask = replace(mask, starts=torch.tensor([53, 7]))
    dropout = Dropout(rate, torch.tensor([1, 2])) if rate else None
    check([q[:, :, :70], k[:, :1], v[:, :1], tables], mask, dropout)


def test_heads_and_sequences_have_their_own_dropout():
    check(*make(9, 4, 3, None, [(9, 9), (8, 5)], heads=3), Dropout(0.5, torch.tensor([1, 2])))


def gradients(q, k, v, tables):
    tensors = [x.detach().requires_grad_() for x in (q, k, v, *tables)]
    out = ctfast.attention(*tensors, dropout=0.2, seed=3, backend="triton")
    return out, *torch.autograd.grad(out.sum(), tensors)


def test_strided_inputs_equal_contiguous_ones_and_gradients_repeat():
    triton_backend()
    torch.manual_seed(0)
    q = torch.randn(2, 40, 2, 8, device=DEVICE).transpose(1, 2)
    k = torch.randn(2, 2, 8, 80, device=DEVICE).mT[:, :, ::2]
    v = torch.randn(1, 1, 40, 8, device=DEVICE).expand(2, 2, -1, -1)
    tables = torch.randn(2, 8, 6, device=DEVICE).mT
    strided = gradients(q, k, v, tables)
    torch.testing.assert_close(strided, gradients(*(x.contiguous() for x in (q, k, v, tables))))
    assert all(map(torch.equal, strided, gradients(q, k, v, tables)))


def test_offsets_may_pass_32_bits():
    """The storage spans 4 GB, of which only the pages in use are touched."""
    triton_backend()
    torch.use_deterministic_algorithms(False)
    q, tables = torch.randn(1, 1, 270, 4, device=DEVICE).half(), torch.randn(2, 3, 4, device=DEVICE)
    spread = torch.empty_strided(q.shape, (1, 1, 2**23, 1), dtype=q.dtype, device=DEVICE).copy_(q)
    got, want = (
        ctfast.attention(x, x, q, *tables, context=3, backend="triton") for x in (spread, q)
    )
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize(
    ("shape", "dtype", "message"),
    [
        ((1, 1, 2, 129), torch.float32, "up to 128 wide, not 129"),
        ((1, 1, 2, 4), torch.float64, "not torch.float64"),
    ],
)
def test_an_unsupported_input_is_named(shape, dtype, message):
    q = torch.zeros(shape, dtype=dtype, device=DEVICE)
    with pytest.raises(ctfast.InputError, match=message):
        ctfast.attention(q, q, q, q[0, 0], q[0, 0], backend="triton")


def test_an_unsupported_device_is_named():
    q = torch.zeros(1, 1, 2, 4, device="cpu" if ON_GPU else "meta")
    with pytest.raises(ctfast.BackendError, match=f"cannot run on the device '{q.device}'"):
        ctfast.attention(q, q, q, q[0, 0], q[0, 0], backend="triton")
