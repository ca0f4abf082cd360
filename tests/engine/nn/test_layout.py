"""The kernels find each weight where engine/nn/config.py puts it."""

import pytest
import torch
from cases import random_case

from ctfast.engine.backends.cpu import _layout
from ctfast.engine.nn.config import layout_of


def positions(config):
    """Gives each weight, filled with the positions of its cells in the flat buffer."""
    part = layout_of(config).trunk
    return part.views(torch.arange(part.size, dtype=torch.float64))


def stacked(config, layer, a):
    """Maps the kernels' name for a matrix or a norm to the named ones that it must consist of."""
    mine = f"blocks.{layer}.{a}"
    readers = [
        f"blocks.{layer}.{b}.reads_{a}.{x}" for b in config.streams for x in ("key", "value")
    ]
    return {
        "project": [f"{mine}.reads_{a}.query", *readers],
        "cross": [f"{mine}.reads_{b}.query" for b in config.streams if b != a],
        **{f"reads.{k}": [f"{mine}.reads_{b}.norm"] for k, b in enumerate(config.streams)},
        "up": [f"{mine}.feed_forward.up"],
        "down": [f"{mine}.feed_forward.down"],
        "out": [f"{mine}.feed_forward.norm"],
    }


@pytest.mark.parametrize("covariates", [0, 3])
def test_the_cpp_kernels_follow_the_table(covariates):
    config = random_case(0, covariates=covariates, static=2, layers=2).config
    parts = {"embed_static": ["embed.static"], "phi": ["representation"]}
    for k, a in enumerate(config.streams):
        parts[f"embed.{k}"] = [f"embed.{a}"]
        for layer in range(config.layers):
            block = f"blocks.{layer * len(config.streams) + k}"
            parts |= {f"{block}.{name}": x for name, x in stacked(config, layer, a).items()}
    want = {"key_table": ["relative_keys"], "value_table": ["relative_values"]}
    for kind in ("weight", "bias"):
        want |= {f"{part}.{kind}": [f"{x}.{kind}" for x in names] for part, names in parts.items()}

    offsets, named = _layout(config).offsets(), positions(config)
    assert offsets.keys() == want.keys()
    assert sorted(x for names in want.values() for x in names) == sorted(named)
    for part, names in want.items():
        cells = torch.cat([named[x].flatten() for x in names])
        assert cells.tolist() == list(range(offsets[part], offsets[part] + len(cells))), part


@pytest.mark.parametrize("covariates", [0, 3])
def test_the_triton_kernels_follow_the_table(covariates):
    block = pytest.importorskip("ctfast.kernels.block")
    config = random_case(0, covariates=covariates, layers=1).config
    layout, named = layout_of(config), positions(config)
    flat = layout.before.size + torch.arange(layout.blocks.size, dtype=torch.float64)
    flat = flat.view(len(config.streams), -1)
    cut = block.Weights.of(flat, flat, config.hidden)
    for k, a in enumerate(config.streams):
        found = {x: [y[k] for y in getattr(cut, x)] for x in ("project", "cross", "up", "down")}
        found |= {f"reads.{b}": norm for b, norm in enumerate(cut.reads[k])}
        found["out"] = cut.out[k, 0]
        for part, names in stacked(config, 0, a).items():
            for kind, got in zip(("weight", "bias"), found[part], strict=True):
                want = torch.cat([named[f"{x}.{kind}"] for x in names])
                assert got.equal(want), (a, part, kind)
