"""Offers the attention as a function and the network as a module, for one's own training loop."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ctfast.base import limits
from ctfast.base.errors import InputError, one_of, real, whole
from ctfast.engine.backends import NAMES, PRECISIONS, backend_name, find_backend
from ctfast.engine.backends.interface import Dropout, Mask
from ctfast.engine.backends.reference import Reference
from ctfast.engine.nn.batches import Streams
from ctfast.engine.nn.config import Config, layout_of
from ctfast.engine.nn.heads import Head, open_backbone


def check_shape(name: str, x: object, shape: tuple[int | None, ...], device: torch.device) -> None:
    """Refuses all but a tensor of that shape on that device. A size of None stands for any."""
    if not isinstance(x, Tensor):
        raise InputError(f"{name} must be a tensor, not {type(x).__name__}")
    sizes = zip(shape, x.shape, strict=True)
    if x.ndim != len(shape) or any(n is not None and n != m for n, m in sizes):
        wanted = ", ".join("any" if n is None else str(n) for n in shape)
        raise InputError(f"{name} must have the shape [{wanted}], not {list(x.shape)}")
    if x.device != device:
        raise InputError(f"{name} must be on the device {device}, not on {x.device}")


class _Within(torch.autograd.Function):
    """Refuses counts outside their bounds. As a function of this kind, it can read their values
    under vmap too."""

    @staticmethod
    def forward(name: str, counts: Tensor, least: int, most: Tensor) -> Tensor:
        for index in ((counts < least) | (counts > most)).nonzero()[:1, 0].tolist():
            raise InputError(
                f"{name}[{index}] must be from {least} to {most[index]}, not {counts[index]}"
            )
        return counts.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        """Nothing is kept."""

    @staticmethod
    def vmap(info: Any, axes: tuple, name: str, counts: Tensor, least: int, most: Tensor) -> tuple:
        each, bounds = (
            x.expand(info.batch_size, *x.shape) if axis is None else x.movedim(axis, 0)
            for x, axis in ((counts, axes[1]), (most, axes[3]))
        )
        for sample, bound in zip(each, bounds, strict=True):
            _Within.apply(name, sample, least, bound)
        return counts.clone(), axes[1]


def step_counts(name: str, counts: Tensor | None, most: Tensor, least: int = 0) -> Tensor:
    """Gives checked counts, or `most` for None. A GPU's are only clamped, so as not to stall it."""
    if counts is None:
        return most
    check_shape(name, counts, most.shape, most.device)
    if counts.dtype not in (torch.int32, torch.int64):
        raise InputError(f"{name} must hold int32 or int64, not {counts.dtype}")
    if counts.is_cpu and not torch.compiler.is_compiling():
        return _Within.apply(name, counts.long(), least, most)
    return torch.minimum(counts.long().clamp(min=least), most)


def fresh_dropout(rate: float, seed: int | None, device: torch.device) -> Dropout | None:
    """Draws dropout's counter from the seed or, without one, from the device's generator."""
    if rate == 0:
        return None
    if seed is None:
        return Dropout(rate, torch.randint(2**32, (2,), device=device))
    return Dropout(rate, torch.arange(1, -1, -1, device=device) * whole("seed", seed, 0, 2**32 - 1))


def _autocast_type(x: Tensor) -> torch.dtype | None:
    """Gives the type that an active autocast would give x. As in PyTorch, float64 is exempt."""
    kind = x.device.type
    on = kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind) and x.dtype != torch.float64
    return torch.get_autocast_dtype(kind) if on else None


def _attend(name: str, inputs: list[Tensor], mask: Mask) -> Tensor:
    q, k, v, tables = inputs
    if torch.compiler.is_compiling() and name != "reference":
        import ctfast.engine.backends.operators as operators

        counter, rate = (mask.dropout.counter, mask.dropout.rate) if mask.dropout else (None, 0.0)
        options = mask.starts, counter, mask.context, float(rate), name
        return operators.attention(q, k, v, tables, mask.queries, mask.keys, *options)[0]
    return find_backend(name, q.device).attention(q, k, v, tables, mask)


def represent(
    config: Config,
    trunk: Tensor,
    streams: Streams,
    dropout: Dropout | None,
    backend: str,
    precision: str = "float32",
    recompute: bool = False,
) -> Tensor:
    """Computes Φ in a way that PyTorch's tools accept. Under autocast the kernels keep their own
    precision. A compiled graph calls them as one operator; an exported one holds the reference."""
    name = "reference" if torch.compiler.is_exporting() else backend_name(backend, trunk.device)
    if _autocast_type(trunk):
        values = tuple(x.float() for x in streams.values)
        streams = Streams(values, streams.static.float(), streams.lengths, streams.splits)
    if torch.compiler.is_compiling() and name == "reference":
        return Reference().represent(config, trunk, streams, dropout)
    if torch.compiler.is_compiling():
        import ctfast.engine.backends.operators as operators

        return operators.represent(config, trunk, streams, dropout, (name, precision, recompute))
    kernels = find_backend(name, trunk.device, precision, recompute)
    return kernels.represent(config, trunk, streams, dropout)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    relative_keys: Tensor,
    relative_values: Tensor,
    *,
    query_starts: Tensor | None = None,
    query_counts: Tensor | None = None,
    key_counts: Tensor | None = None,
    context: int | None = None,
    dropout: float = 0.0,
    seed: int | None = None,
    backend: str = "auto",
) -> Tensor:
    """Computes causal attention with relative positions on both keys and values.

    With r = min(i - j, L), query i weighs v[j] + relative_values[r] by the softmax of
    q[i] . (k[j] + relative_keys[r]) / sqrt(width), over the keys j <= i. A query with no key has 0.

    Args:
        q, k, v: [batch, heads, steps, width]. q may have fewer steps than k and v. It may also have
            a multiple of their heads, and then each group of neighbours shares one.
        relative_keys, relative_values: [L + 1, width].
        query_starts: [batch]. The step of each sequence's first query. By default, the queries are
            the last steps.
        query_counts: [batch]. The result is 0 from there on.
        key_counts: [batch]. The keys from there on are not read.
        context: Only the keys with i - j < context are read.
        dropout, seed: The rate of dropout on the weights, and the seed of its mask.
        backend: auto, cpu (C++), triton or reference (plain PyTorch).

    Example: ctfast.attention(*torch.randn(3, 2, 4, 100, 8), *torch.randn(2, 16, 8), context=64)
    """
    device = q.device if isinstance(q, Tensor) else torch.device("cpu")
    check_shape("q", q, (None,) * 4, device)
    batch, heads, asked, width = q.shape
    check_shape("k", k, (batch, None, None, width), device)
    shared, steps = k.shape[1:3]
    if heads != shared and (not shared or not heads or heads % shared):
        raise InputError(f"the {shared} heads of k must divide the {heads} heads of q")
    if steps < asked:
        raise InputError(f"k must have at least the {asked} steps of q, not {steps}")
    check_shape("v", v, k.shape, device)
    check_shape("relative_keys", relative_keys, (None, width), device)
    check_shape("relative_values", relative_values, relative_keys.shape, device)
    name = backend_name(backend, device)
    lowered = _autocast_type(q)
    if lowered:
        q, k, v = (x.to(lowered) if x.is_floating_point() else x for x in (q, k, v))
    if not (q.is_floating_point() and q.dtype == k.dtype == v.dtype):
        raise InputError(f"q, k and v must share a float type, not {q.dtype}, {k.dtype}, {v.dtype}")
    if relative_keys.numel() == 0:
        raise InputError("the relative tables need at least one row and one column")
    queries = step_counts("query_counts", query_counts, torch.full((batch,), asked, device=device))
    keys = step_counts("key_counts", key_counts, torch.full((batch,), steps, device=device))
    starts = None if steps == asked else torch.full_like(keys, steps - asked)
    if query_starts is not None:
        starts = step_counts("query_starts", query_starts, steps - queries)
    if starts is not None:
        keys = torch.minimum(keys, starts + queries)  # the rest of a cache may hold anything
    context = None if context is None else whole("context", context, 1, limits.STEPS)
    noise = fresh_dropout(real("dropout", dropout, 0, 1), seed, device)
    at_least_float32 = torch.promote_types(q.dtype, torch.float32)
    tables = torch.stack([relative_keys, relative_values]).to(at_least_float32)
    if lowered and name == "cpu":  # whose kernels are float32
        q, k, v = (x.float() for x in (q, k, v))
    out = _attend(name, [q, k, v, tables], Mask(queries, keys, context, starts, noise))
    return out.to(lowered or out.dtype)


class Output(NamedTuple):
    """Holds a network's results. Each is [batch, steps, width], and 0 past a sequence's length."""

    phi: Tensor
    treatment_logits: Tensor  # of A(t)
    next_outcome: Tensor  # Y(t + 1) under A(t)


class Network(nn.Module):
    """Runs the Causal Transformer on tensors. Its flat parameters are `backbone` and `classifier`.

    Args:
        config: The sizes.
        dropout, backend, precision, recompute: As for `ctfast.fit`.

    Example:
        config = ctfast.Config(treatments=1, outcomes=1, targets=1, treatment_groups=(1,))
        ctfast.Network(config)(torch.ones(8, 30, 1), torch.randn(8, 30, 1)).next_outcome
    """

    def __init__(
        self,
        config: Config,
        *,
        dropout: float = 0.0,
        backend: str = "auto",
        precision: str = "float32",
        recompute: bool = False,
    ) -> None:
        super().__init__()
        self.config = config
        self.dropout = real("dropout", dropout, 0, 1)
        self.backend = one_of("backend", backend, NAMES)
        self.precision = one_of("precision", precision, PRECISIONS)
        self.recompute = recompute
        self.backbone = nn.Parameter(layout_of(config).backbone.initial(None))
        self.classifier = nn.Parameter(layout_of(config).classifier.initial(None))

    def named_weights(self) -> dict[str, Tensor]:
        """Gives views of the parameters by name. Writing to one changes the network.

        Example: network.named_weights()["relative_keys"].zero_()
        """
        layout = layout_of(self.config)
        backbone = layout.backbone.views(self.backbone.detach())
        return backbone | layout.classifier.views(self.classifier.detach())

    def forward(
        self,
        treatments: Tensor,
        outcomes: Tensor,
        covariates: Tensor | None = None,
        static: Tensor | None = None,
        *,
        lengths: Tensor | None = None,
        splits: Tensor | None = None,
    ) -> Output:
        """Computes Φ, the treatments' logits and the next outcomes.

        Args:
            treatments, outcomes, covariates: A(t), Y(t) and X(t), each [batch, steps, width].
            static: [batch, width].
            lengths: [batch]. The steps from there on are ignored.
            splits: [batch]. The covariates from there on are ignored.

        Example: network(treatments, outcomes, lengths=torch.tensor([30, 12])).phi
        """
        config = self.config
        device = self.backbone.device
        check_shape("treatments", treatments, (None, None, config.treatments), device)
        batch, steps, _ = treatments.shape
        check_shape("outcomes", outcomes, (batch, steps, config.outcomes), device)
        if static is None and not config.static:
            static = treatments.new_zeros(batch, 0)
        check_shape("static", static, (batch, config.static), device)
        assert static is not None
        values = [F.pad(treatments, (0, 0, 1, 0))[:, :-1], outcomes]
        if config.covariates:
            check_shape("covariates", covariates, (batch, steps, config.covariates), device)
            assert covariates is not None
            values.append(covariates)
        elif covariates is not None:
            raise InputError("covariates were given to a network whose Config has none")
        lengths = step_counts("lengths", lengths, torch.full((batch,), steps, device=device))
        streams = Streams(tuple(values), static, lengths, step_counts("splits", splits, lengths))

        trunk, outcome_head = open_backbone(config, self.backbone)
        dropout = fresh_dropout(self.dropout if self.training else 0, None, device)
        phi = represent(
            config, trunk, streams, dropout, self.backend, self.precision, self.recompute
        )
        present = (torch.arange(steps, device=device) < lengths[:, None])[..., None]
        logits = Head.of(self.classifier, config.representation, config.head_hidden)(phi)
        next_outcome = outcome_head(phi, treatments.where(present, 0))
        return Output(phi, logits.where(present, 0), next_outcome.where(present, 0))
