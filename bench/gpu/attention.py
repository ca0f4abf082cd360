"""Attention forward and backward, beside plain causal attention."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import ctfast
from bench.flops import attention_flops
from bench.gpu.meter import Figures, Meter
from bench.timing import Job

_DISTANCE = 30
_PLAIN = {"flash attention": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}
_LENGTHS = 256, 1024, 4096, 16_384
_TOKENS = 32_768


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


def _fused(backend: str, rate: float) -> Callable[..., Tensor]:
    return partial(ctfast.attention, dropout=rate, seed=0, backend=backend)


def _difference(meter: Meter, width: int, dtype: torch.dtype, rate: float) -> float:
    """From the reference in float64, as a share of each tensor's largest entry."""
    inputs = _inputs(meter, (1, 1, 20) if meter.small else (16, 2, 512), width, dtype)
    out = _fused("triton", rate)(*inputs), _fused("reference", rate)(*(x.double() for x in inputs))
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


def _plain(kind: SDPBackend, rate: float, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Plain causal attention. It has no tables, and so is a bound."""
    with sdpa_kernel(kind) if q.is_cuda else nullcontext():
        return F.scaled_dot_product_attention(q, k, v, dropout_p=rate, is_causal=True)


def attention_case(meter: Meter, rate: float) -> dict[str, Any]:
    """The cross-attentions of gpu-long: 32 sequences, and 6 pairs of streams with 4 heads each."""
    batch, heads, steps = (1, 1, 20) if meter.small else (32, 24, 4096)
    found: dict[str, Any] = {"difference": _difference(meter, 64, meter.half, rate)}
    inputs = _inputs(meter, (batch, heads, steps), 64, meter.half)
    flops = 3 * batch * heads * attention_flops(steps, steps, 64)
    found["shape"] = list(inputs[0].shape)
    found["ctfast"] = meter.measure(ours := _both_ways(_fused("triton", rate), inputs), flops)
    for name, kind in _PLAIN.items():
        try:
            found[name] = meter.measure(_both_ways(partial(_plain, kind, rate), inputs[:3]), flops)
        except RuntimeError as error:  # a build of PyTorch may lack a peer for this card
            found[name] = f"not run: {error}"
    return found | {"kernels": meter.kernels(ours)}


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
            "flash attention": _both_ways(
                partial(_plain, SDPBackend.FLASH_ATTENTION, 0), inputs[:3]
            ),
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
    difference = _difference(meter, width, meter.half, 0)
    for steps in (4, 20) if meter.small else _LENGTHS:
        for name, figures in _peers(meter, width, steps, flex).items():
            curves.setdefault(name, {})[steps] = figures["tflops"]
    return {"width": width, "difference": difference, "curves": curves}
