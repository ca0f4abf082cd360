"""The fused attention as one differentiable function, and the checks that Network shares."""

import torch
from torch import Tensor

from ctfast.backends import backend_name, find_backend
from ctfast.backends.seam import Dropout, Mask
from ctfast.base import limits
from ctfast.base.errors import InputError, real, whole


def check_shape(name: str, x: object, shape: tuple[int | None, ...], device: torch.device) -> None:
    """None stands for any size."""
    if not isinstance(x, Tensor):
        raise InputError(f"{name} must be a tensor, not {type(x).__name__}")
    sizes = zip(shape, x.shape, strict=True)
    if x.ndim != len(shape) or any(n is not None and n != m for n, m in sizes):
        wanted = ", ".join("any" if n is None else str(n) for n in shape)
        raise InputError(f"{name} must have the shape [{wanted}], not {list(x.shape)}")
    if x.device != device:
        raise InputError(f"{name} must be on the device {device}, not on {x.device}")


def step_counts(name: str, counts: Tensor | None, most: Tensor) -> Tensor:
    """Counts per sequence, `most` by default. A GPU's are clamped, since a check would stall it."""
    if counts is None:
        return most
    check_shape(name, counts, most.shape, most.device)
    if counts.dtype not in (torch.int32, torch.int64):
        raise InputError(f"{name} must hold int32 or int64, not {counts.dtype}")
    clamped = torch.minimum(counts.long().clamp(min=0), most)
    if counts.is_cpu and not torch.compiler.is_compiling() and (wrong := clamped != counts).any():
        index = int(wrong.nonzero()[0])
        raise InputError(f"{name}[{index}] must be from 0 to {most[index]}, not {counts[index]}")
    return clamped


def fresh_dropout(rate: float, seed: int | None, device: torch.device) -> Dropout | None:
    """Without a seed, the masks follow PyTorch's generator for the device."""
    if rate == 0:
        return None
    if seed is None:
        return Dropout(rate, torch.randint(2**32, (2,), device=device))
    return Dropout(rate, torch.arange(1, -1, -1, device=device) * whole("seed", seed, 0, 2**32 - 1))


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    relative_keys: Tensor,
    relative_values: Tensor,
    *,
    query_counts: Tensor | None = None,
    key_counts: Tensor | None = None,
    context: int | None = None,
    dropout: float = 0.0,
    seed: int | None = None,
    backend: str = "auto",
) -> Tensor:
    """Causal attention with relative positions on both keys and values.

    q, k, v and the result are [batch, heads, steps, width]. The tables are [L + 1, width]. With
    r = min(i - j, L), query i weighs v[j] + relative_values[r] by the softmax of
    q[i] . (k[j] + relative_keys[r]) / sqrt(width), over the keys j <= i with j < key_counts[batch]
    and i - j < context. The result is 0 past query_counts[batch], and where a query has no key.
    """
    device = q.device if isinstance(q, Tensor) else torch.device("cpu")
    check_shape("q", q, (None,) * 4, device)
    batch, _, steps, width = q.shape
    check_shape("k", k, q.shape, device)
    check_shape("v", v, q.shape, device)
    check_shape("relative_keys", relative_keys, (None, width), device)
    check_shape("relative_values", relative_values, relative_keys.shape, device)
    if not (q.is_floating_point() and q.dtype == k.dtype == v.dtype):
        raise InputError(f"q, k and v must share a float type, not {q.dtype}, {k.dtype}, {v.dtype}")
    if relative_keys.numel() == 0:
        raise InputError("the relative tables need at least one row and one column")
    everything = torch.full((batch,), steps, device=device)
    queries = step_counts("query_counts", query_counts, everything)
    keys = step_counts("key_counts", key_counts, everything)
    context = None if context is None else whole("context", context, 1, limits.STEPS)
    noise = fresh_dropout(real("dropout", dropout, 0, 1), seed, device)
    at_least_float32 = torch.promote_types(q.dtype, torch.float32)
    tables = torch.stack([relative_keys, relative_values]).to(at_least_float32)
    name = backend_name(backend, device)
    if torch.compiler.is_compiling() and name != "reference":
        import ctfast.backends.operators as operators

        counter = None if noise is None else noise.counter
        options = counter, context, float(dropout), name
        return operators.attention(q, k, v, tables, queries, keys, *options)[0]
    return find_backend(name, device).attention(
        q, k, v, tables, Mask(queries, keys, context), noise
    )
