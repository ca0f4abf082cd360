"""Attention forward and backward, beside plain causal attention, and the sweep over its tiles."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from triton.errors import TritonError

import ctfast
from bench.flops import attention_flops
from bench.gpu.meter import Figures, Meter
from bench.timing import Job
from ctfast.kernels import tiles

_DROPOUT, _DISTANCE = 0.1, 30
_LENGTHS = 256, 1024, 4096, 16_384
_TOKENS = 32_768
_CANDIDATES = [
    (64, 32, 4, 2),
    (32, 64, 4, 2),
    (64, 64, 4, 2),
    (64, 64, 4, 3),
    (128, 32, 8, 3),
    (32, 128, 8, 3),
    (128, 64, 8, 3),
    (64, 128, 8, 3),
    (32, 32, 4, 1),
]


def _inputs(
    meter: Meter, size: tuple[int, int, int], width: int, dtype: torch.dtype
) -> list[Tensor]:
    torch.manual_seed(0)
    shapes = [(*size, width)] * 3 + [(_DISTANCE + 1, width)] * 2
    return [
        torch.randn(shape, device=meter.device, dtype=dtype, requires_grad=True) for shape in shapes
    ]


def _both_ways(attend: Callable[..., Tensor], inputs: list[Tensor]) -> Job:
    grad = torch.randn_like(inputs[0])

    def job() -> list[Tensor]:
        out = attend(*inputs)
        return [out.detach(), *torch.autograd.grad(out, inputs, grad)]

    return job


def _fused(backend: str) -> Callable[..., Tensor]:
    return lambda *inputs: ctfast.attention(*inputs, dropout=_DROPOUT, seed=0, backend=backend)


def _difference(meter: Meter, width: int, dtype: torch.dtype) -> float:
    """From the reference in float64, as a share of each tensor's largest entry."""
    inputs = _inputs(meter, (1, 1, 20) if meter.small else (16, 2, 512), width, dtype)
    out = _fused("triton")(*inputs), _fused("reference")(*(x.double() for x in inputs))
    grad = torch.randn_like(out[0])
    got, want = ([x.detach(), *torch.autograd.grad(x, inputs, grad.to(x.dtype))] for x in out)
    difference = float(
        torch.stack(
            [(a - b).abs().max() / b.abs().max() for a, b in zip(got, want, strict=True)]
        ).max()
    )
    if not difference < max(8 * torch.finfo(dtype).eps, 1e-4):
        raise AssertionError(f"attention differs from the reference by {difference:.1e}")
    return difference


def _job(meter: Meter, width: int, dtype: torch.dtype) -> tuple[list[Tensor], Job, int]:
    # The cross-attentions of gpu-long: 32 sequences, and 6 pairs of streams with 4 heads each.
    batch, heads, steps = (1, 1, 20) if meter.small else (32, 24, 4096)
    inputs = _inputs(meter, (batch if dtype != torch.float32 else 1, heads, steps), width, dtype)
    flops = 3 * inputs[0].shape[:2].numel() * attention_flops(steps, steps, width)
    return inputs, _both_ways(_fused("triton"), inputs), flops


def _flash(q: Tensor, k: Tensor, v: Tensor, rate: float = _DROPOUT) -> Tensor:
    """Plain causal attention. It has no tables, and so is a bound."""
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION) if q.is_cuda else nullcontext():
        return F.scaled_dot_product_attention(q, k, v, dropout_p=rate, is_causal=True)


def attention_case(meter: Meter) -> dict[str, Any]:
    difference = _difference(meter, 64, meter.half)
    inputs, job, flops = _job(meter, 64, meter.half)
    return {
        "shape": list(inputs[0].shape),
        "difference": difference,
        "ctfast": meter.measure(job, flops),
        "flash attention": meter.measure(_both_ways(_flash, inputs[:3]), flops),
    }


def _flex(steps: int, device: str) -> Callable[..., Tensor]:
    """FlexAttention with the keys' table. It has no way to add the values' table."""
    mask = create_block_mask(lambda b, h, i, j: j <= i, None, None, steps, steps, device)

    def attend(q: Tensor, k: Tensor, v: Tensor, table: Tensor) -> Tensor:
        terms = q @ table.T * q.shape[-1] ** -0.5

        def add(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            return score + terms[b, h, i, (i - j).clamp(0, _DISTANCE)]

        return flex_attention(q, k, v, add, mask)

    return torch.compile(attend, dynamic=False) if device == "cuda" else attend


def _peers(meter: Meter, width: int, steps: int, flex: bool) -> dict[str, Figures]:
    """Without dropout, which FlexAttention lacks. On a CPU it has no backward pass either."""
    size = (1, 1, steps) if meter.small else (_TOKENS // steps, 512 // width, steps)
    inputs = _inputs(meter, size, width, meter.half)
    flops = 3 * size[0] * size[1] * attention_flops(steps, steps, width)
    ours: Callable[..., Tensor] = partial(ctfast.attention, backend="triton")
    if not flex:
        jobs = {
            "ctfast": _both_ways(ours, inputs),
            "flash attention": _both_ways(partial(_flash, rate=0), inputs[:3]),
        }
        return {name: meter.measure(job, flops) for name, job in jobs.items()}
    torch.compiler.reset()
    theirs = _flex(steps, meter.device)
    plain = [x.detach() for x in inputs[:4]]
    want = ours(*plain, torch.zeros_like(plain[3]))
    torch.testing.assert_close(theirs(*plain), want, atol=0.1, rtol=0)
    job = _both_ways(theirs, inputs[:4]) if meter.device == "cuda" else partial(theirs, *plain)
    return {"FlexAttention": meter.measure(job, flops)}


def lengths_case(meter: Meter, width: int, flex: bool) -> dict[str, Any]:
    """Each peer's TFLOP/s by length, forward and backward, with as many tokens at every length."""
    curves: dict[str, dict[int, float | None]] = {}
    difference = _difference(meter, width, meter.half)
    for steps in (4, 20) if meter.small else _LENGTHS:
        for name, figures in _peers(meter, width, steps, flex).items():
            curves.setdefault(name, {})[steps] = figures["tflops"]
    return {"width": width, "difference": difference, "curves": curves}


def sweep(meter: Meter, width: int, dtype: torch.dtype) -> dict[str, Any]:
    """Tries each kernel's candidates in turn, keeping the best so far for the other kernels."""
    inputs, job, flops = _job(meter, width, dtype)
    card = tiles.architecture(inputs[0].device)
    table, times = tiles.TILES.setdefault(card, {}), {}
    for kernel in ("forward", "queries", "keys", "tables"):
        name, found = tiles.entry(kernel, inputs[0]), {}
        for tile in _CANDIDATES[:2] if meter.small else _CANDIDATES:
            table[name] = list(tile)
            try:
                _difference(meter, width, dtype)
                found[tile] = meter.measure(job, flops)["ms"] or 0
            except (TritonError, RuntimeError, AssertionError) as error:
                print(f"{name} {tile} is left out: {error}")
        table[name] = list(min(found, key=found.__getitem__))
        times[name] = {str(tile): ms for tile, ms in found.items()}
    return {"ms": times, "tiles": {card: {name: table[name] for name in times}}}
