"""The command that trains a model: `ctfast fit`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Context, Option

import ctfast
from ctfast.cli import options, roles
from ctfast.cli.options import besides, check_out, option
from ctfast.cli.syntax import parse_context

_AUTOMATIC = "chosen from the table"


def fit(
    context: Context,
    table: roles.Table,
    unit: roles.Unit,
    time: roles.Time,
    treatments: roles.Treatments,
    out: Annotated[Path, option("The model file to write, such as model.safetensors.")],
    outcomes: roles.Outcomes = None,
    events: roles.Events = None,
    censored: roles.Censored = None,
    covariates: roles.Covariates = None,
    static: roles.Static = None,
    categorical: roles.Categorical = None,
    valid: roles.Valid = None,
    missing_treatment: roles.MissingTreatment = "error",
    date_format: roles.DateFormat = None,
    every: roles.Every = None,
    summed: roles.Summed = None,
    treatment_timing: roles.TreatmentTiming = None,
    weights: options.Weights = None,
    method: Annotated[
        str, option("auto, iterated, paper, or g-computation, which also takes rules as plans.")
    ] = "auto",
    horizon: Annotated[
        int | None, option("The steps ahead that iterated trains for.", "12; 48 on long units")
    ] = None,
    preset: Annotated[
        str | None, option("paper: the paper's sizes, encoding and training.")
    ] = None,
    ensemble: Annotated[int | None, option("Average this many networks.", "1")] = None,
    refits: Annotated[
        int | None,
        option(
            "Networks on resampled units, for confidence intervals of effects; such as 20.", "0"
        ),
    ] = None,
    encoding: Annotated[
        str | None, option("Of outcomes: auto, level, change or relative.", "auto")
    ] = None,
    validation: Annotated[float | None, option("The share held out to stop early.", "0.1")] = None,
    epochs: Annotated[int | None, option("At most this many.", _AUTOMATIC)] = None,
    patience: Annotated[int | None, option("Stop after this many epochs without gain.")] = None,
    batch_size: Annotated[int | None, option("Units in a batch.", _AUTOMATIC)] = None,
    token_budget: Annotated[int | None, option("Steps in a batch, padding included.")] = None,
    learning_rate: Annotated[float | None, option("Of both optimisers.", "0.01")] = None,
    schedule: Annotated[str | None, option("Of that rate: decay or constant.", "decay")] = None,
    hidden: Annotated[int | None, option("The network's width.", "16")] = None,
    heads: Annotated[int | None, option("Attention heads.", "hidden / 8")] = None,
    layers: Annotated[int | None, option("Transformer blocks.", "2")] = None,
    representation: Annotated[
        int | None, option("The width of what the heads read.", "hidden")
    ] = None,
    head_hidden: Annotated[
        int | None, option("The width of the heads.", "hidden, at least 24")
    ] = None,
    max_distance: Annotated[int | None, option("Longer lags share one position.", "15")] = None,
    window: Annotated[
        str, Option("--context", help="Attend to this many steps only; or none, or auto.")
    ] = "auto",
    dropout: Annotated[float | None, option("The rate.", "0.1")] = None,
    crop: Annotated[
        float | None,
        option("The share of units trained from a random step.", "0.3 for the paper's method"),
    ] = None,
    alpha: Annotated[float | None, option("The weight of the balancing loss.", "0")] = None,
    balancing: Annotated[str | None, option("confusion or reversal.", "confusion")] = None,
    seed: Annotated[int, option("The same seed gives the same model.")] = 0,
    device: options.Device = "cpu",
    backend: options.Backend = "auto",
    precision: Annotated[str, option("On a GPU: float32, bfloat16 or float16.")] = "float32",
    recompute: Annotated[bool, option("On a GPU: save memory on very long units.")] = False,
    distributed: Annotated[
        bool | None, option("Train with the other processes.", "under torchrun")
    ] = None,
    checkpoint: Annotated[Path | None, option("Keep the state of training in this file.")] = None,
    resume: Annotated[bool, option("Go on from --checkpoint.")] = False,
    progress: options.Progress = True,
) -> None:
    """Train a model on a table, and save it."""
    check_out(out, table)
    given = roles.parse_roles(table, besides(context, "table", "out", "window"))
    given["context"] = parse_context(window)
    model = ctfast.fit(table, **given)
    import torch.distributed as dist

    if dist.is_available() and dist.is_initialized() and dist.get_rank():
        return
    model.save(out)
    if progress:
        from ctfast.artifact.record import kept_weights

        print(f"saved {kept_weights(model.settings['best_epoch'])} to {out}", file=sys.stderr)
