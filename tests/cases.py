"""Makes seeded random networks and batches for the property tests."""

import random
from dataclasses import dataclass, replace

import torch

from ctfast.engine.backends.interface import Dropout, Regression
from ctfast.engine.nn.batches import Streams
from ctfast.engine.nn.config import Config, layout_of
from ctfast.engine.nn.plan_head import Form, PlanHead, Sizes, linear_part, plan_part

# Around the vector widths (4, 8, 16), a chunk (32), a block (64) and a span (192).
EDGES = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 47, 63, 64, 65, 100, 129, 200]


@dataclass(frozen=True)
class Case:
    config: Config
    trunk: torch.Tensor
    streams: Streams
    dropout: Dropout | None

    def in_float64(self):
        values = tuple(x.double() for x in self.streams.values)
        streams = replace(self.streams, values=values, static=self.streams.static.double())
        return replace(self, trunk=self.trunk.double(), streams=streams)


def poisoned(x, counts):
    """Puts NaN from each sequence's count on, along the axis before the last."""
    past = torch.arange(x.shape[-2])[:, None] >= counts.view(-1, *[1] * (x.ndim - 1))
    return x.masked_fill(past, torch.nan)


def random_case(seed, *, steps=None, batch=None, dropout=None, shortest=1, **sizes):
    pick, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    heads = pick.randint(1, 4)
    # Norm over two or three features is ill-conditioned, so those widths have a test of their own.
    width = pick.choice([w for w in (1, 2, 3, 4, 5, 8, 9, 16, 19) if 4 <= w * heads <= 40])
    drawn = {
        "treatments": pick.randint(1, 5),
        "outcomes": pick.randint(1, 3),
        "covariates": pick.choice([0, 1, 6]),
        "static": pick.choice([0, 1, 5]),
        "hidden": heads * width,
        "heads": heads,
        "layers": pick.randint(1, 3),
        "max_distance": pick.choice([0, 1, 3, 7, 8, 15, 16, 30, 33, 70, 300]),
        "context": pick.choice([None, None, None, 1, 2, 9, 20, 50]),
        "representation": pick.randint(1, 20),
    }
    config = Config(targets=1, treatment_groups=(1,), **drawn | sizes)
    steps, batch = steps or EDGES[seed % len(EDGES)], batch or pick.randint(1, 4)
    lengths = torch.tensor([steps] + [pick.randint(shortest, steps) for _ in range(batch - 1)])
    splits = torch.tensor([pick.choice([n, pick.randint(1, n)]) for n in lengths.tolist()])
    values = tuple(
        poisoned(torch.randn(batch, steps, width, generator=generator), counts)
        for width, counts in zip(config.widths, (lengths, lengths, splits), strict=False)
    )
    static = torch.randn(batch, config.static, generator=generator)
    trunk = layout_of(config).trunk.initial(generator)
    trunk += 0.1 * torch.randn(len(trunk), generator=generator)  # so that no norm is the identity
    rate = pick.choice([0, 0.1, 0.5]) if dropout is None else dropout
    counter = torch.tensor([pick.getrandbits(32), pick.getrandbits(32)])
    noise = Dropout(rate, counter) if rate else None
    return Case(config, trunk, Streams(values, static, lengths, splits), noise)


def short_case(seed, **given):
    """Makes so many short sequences, of like lengths, that the C++ kernels lay them abreast."""
    steps = [1, 2, 3, 5, 9, 13, 20, 32, 47][seed % 9]
    batch = [31, 32, 45][seed % 3]
    return random_case(seed, steps=steps, batch=batch, shortest=(3 * steps + 3) // 4, **given)


def phi_and_gradients(backend, case, scale=1):
    """Gives Φ, and the gradients of a fixed random projection of it, by name."""
    trunk, static, *values = (
        x.clone().requires_grad_() for x in (case.trunk, case.streams.static, *case.streams.values)
    )
    streams = replace(case.streams, values=tuple(values), static=static)
    phi = backend.represent(case.config, trunk, streams, case.dropout)
    direction = (
        torch.randn(phi.shape, generator=torch.Generator().manual_seed(0)) * scale / phi.numel()
    )
    phi.backward(direction.to(phi))
    named = layout_of(case.config).trunk.views(trunk.grad) | {"static": static.grad}
    return phi.detach(), named | {f"stream {i}": x.grad for i, x in enumerate(values)}


def assert_close(got, want, tolerance=1e-5):
    torch.testing.assert_close(got.double(), want.double(), atol=tolerance, rtol=0)


def assert_gradients_close(got, want, floor=1e-7, share=1e-3):
    """Compares by the golden files' rule: a floor, plus a share of each tensor's largest entry."""
    assert set(got) == set(want)
    for name, x in want.items():
        if x.numel():
            error = (got[name] - x).abs().max()
            assert error <= floor + share * x.abs().max(), name


# One outcome of each kind: a level, a change, a share of the level, a chance and a hazard.
FORMS = [Form(0, 0, 0, 0, 0.6), Form(1, 0, 0, 0, 0.9), Form(1, 0.2, 0, 0, 1)]
FORMS += [Form(0, 0, 1, 0, 0), Form(0, 0, 1, 1, 0)]


def random_plan_head(config):
    """Draws a plan head from torch's global generator, for a config with as many targets as FORMS.
    The size of the linear model varies with the config's, and is sometimes 0."""
    inputs = sum(config.widths) + config.static
    linear = [24, 0, 7, 32][inputs % 4]
    widths = 3 * bool(linear), config.treatments, len(FORMS), 32 if config.hidden <= 32 else 64
    sizes = Sizes(config.representation, inputs, *widths, linear)
    weights = (part(sizes).initial(None) for part in (plan_part, linear_part))
    return PlanHead(sizes, *weights, torch.tensor(FORMS))


def random_regression(config, scored, depth):
    """Draws a regression with NaN wherever a backend must not read, and in some labels."""
    head = random_plan_head(config)
    values = head.sizes.inputs + head.sizes.sums

    def noise(*shape):
        x = torch.randn(*scored.shape, *shape)
        x[~scored] = torch.nan
        return x

    labels = noise(len(FORMS))
    labels[..., 3:] = (labels[..., 3:] > 0.5).float()
    return Regression(
        head=head,
        teacher=random_plan_head(config).weights,
        values=noise(values),
        next_phi=noise(config.representation) if depth > 1 else None,
        next_values=noise(values) if depth > 1 else None,
        plans=noise(depth, config.treatments),
        labels=labels.masked_fill(torch.rand(labels.shape) < 0.2, torch.nan),
        shifts=noise(len(FORMS)),
        ratios=noise(len(FORMS)),
        weights=noise().abs(),
        factors=torch.rand(depth) / scored.numel(),
    )
