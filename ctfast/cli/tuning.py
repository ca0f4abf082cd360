"""Defines `ctfast tune`, which keeps the fastest tiles for the user's card."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ctfast.base.atomic import replacing
from ctfast.base.errors import InputError

_STEPS = 1 << 20


def tune(
    model: Annotated[Path | None, Argument(help="A model, whose sizes are taken.")] = None,
    steps: Annotated[int, Option(min=1, max=_STEPS, help="Of the sequences in training.")] = 1024,
    hidden: Annotated[int | None, Option(help="As for fit.")] = None,
    heads: int | None = None,
    max_distance: int | None = None,
    context: Annotated[int | None, Option(help="Left out, it is all the steps.")] = None,
    dropout: float | None = None,
    precision: str | None = None,
    device: Annotated[str, Option(help="The card, such as cuda:1.")] = "cuda",
) -> None:
    """Time the GPU kernels' candidate tiles on this card, and keep the best for later runs."""
    import torch

    from ctfast.engine.backends import find_backend, find_device
    from ctfast.engine.nn.config import Config
    from ctfast.engine.train.settings import Settings
    from ctfast.stored.model_file import read_model

    given = {"hidden": hidden, "heads": heads, "max_distance": max_distance, "context": context}
    if model and any(x is not None for x in given.values()):
        raise InputError("give a model or its sizes, but not both")
    fitted = read_model(model)[0] if model else None
    stored = fitted.settings if fitted else {}
    precision = precision or stored.get("precision", "float32")
    settings = Settings.of(stored, given | {"dropout": dropout, "precision": precision})
    widths = {"treatments": 1, "outcomes": 1, "covariates": 1, "targets": 1}
    sizes = replace(settings, memory=None).sizes(steps, 0)
    config = fitted.config if fitted else Config(**widths, treatment_groups=(1,), **sizes)
    card = find_device(device)
    find_backend("triton", card, precision)
    from ctfast.engine.backends.triton.tuning import Tuning
    from ctfast.kernels import tiles

    path = tiles.tuned_file(card)
    kept = tiles.tuned(card)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"the tiles cannot be kept: {error}; set XDG_CACHE_HOME") from error
    for timing in Tuning(
        config, steps, getattr(torch, precision), settings.dropout, card
    ).timings():
        times = "; ".join(f"{list(x)} {ms:.3g} ms" for x, ms in timing.times.items())
        print(f"{timing.entry}: {list(timing.best)}, of {times}".replace("inf ms", "left out"))
        kept[timing.entry] = list(timing.best)
        with replacing(path) as partial:
            partial.write_text(json.dumps(kept))
    print(f"Later runs on this kind of card take their tiles from {path}")
