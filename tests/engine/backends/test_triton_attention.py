"""Tests the Triton attention kernels against the reference in float64."""

from contextlib import nullcontext
from functools import cache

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

# steps, width, L, context, (queries, keys) of each sequence, tile or None for the table's, dropout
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


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
@pytest.mark.parametrize("call", CALLS, ids=lambda call: "-".join(map(str, call[:4])))
def test_attention_equals_the_reference(call, dtype, monkeypatch):
    *sizes, tile, rate = call
    if tile:
        monkeypatch.setattr(
            tiles, "TILES", {"default": dict.fromkeys(tiles.TILES["default"], (*tile, 4, 1))}
        )
    check(*make(*sizes, dtype), Dropout(rate, torch.tensor([2**32 - 1, 7])) if rate else None)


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


@pytest.mark.parametrize("broken", [None, "attend_forward", "attend_backward"])
def test_a_first_use_refuses_a_card_that_computes_wrongly(broken, monkeypatch):
    """It also holds within inference mode and an autocast, which the check must not inherit."""
    triton_backend()
    from ctfast.engine.backends import triton as gpu
    from ctfast.engine.backends.triton import attention as first_use

    if broken:
        right = getattr(first_use, broken)
        monkeypatch.setattr(first_use, broken, lambda *x: [y.roll(1, -2) for y in right(*x)])
    monkeypatch.setattr(gpu, "_checks_first_use", lambda tables: True)
    monkeypatch.setattr(first_use, "_STEPS", 40)
    monkeypatch.setattr(first_use, "_error_once", cache(first_use._error_once.__wrapped__))
    q = torch.randn(1, 1, 3, 4, device=DEVICE, requires_grad=True)
    refusal = pytest.raises(ctfast.BackendError, match="computes attention wrongly")
    with refusal if broken else nullcontext():
        with torch.inference_mode(), torch.autocast(DEVICE, torch.float16):
            ctfast.attention(q, q, q, q[0, 0], q[0, 0], dropout=0.1, backend="triton")
        ctfast.attention(q, q, q, q[0, 0], q[0, 0], backend="triton").sum().backward()
