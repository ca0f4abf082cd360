"""The command that trains a model: `ctfast fit`."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

import ctfast
from ctfast.cli.options import FORMATS, Backend, Columns, Device, Progress, besides, check_out
from ctfast.cli.syntax import parse_context, parse_names, parse_ranges

_AUTOMATIC = "chosen from the table"


def _columns(text: str) -> Any:
    return Option(metavar="A,B,...", help=text)


def fit(
    context: Context,
    table: Annotated[Path, Argument(help=f"One row for each unit and time: {FORMATS}.")],
    unit: Annotated[str, Option(help="The column that says whose row it is.")],
    time: Annotated[str, Option(help="The column of whole numbers or dates, on a regular grid.")],
    treatments: Annotated[list[str], _columns("What was given after each row's measurements.")],
    outcomes: Annotated[list[str], _columns("The numbers to predict.")],
    out: Annotated[Path, Option(help="The model file to write, such as model.safetensors.")],
    covariates: Annotated[Columns, _columns("Other columns that change over time.")] = None,
    static: Annotated[Columns, _columns("Columns that are fixed for a unit.")] = None,
    categorical: Annotated[Columns, _columns("Columns whose numbers are codes.")] = None,
    valid: Annotated[
        Columns,
        Option(metavar="A=LOW:HIGH", help="Values outside count as not measured. Repeatable."),
    ] = None,
    missing_treatment: Annotated[str, Option(help="error, zero or previous.")] = "error",
    date_format: Annotated[
        str | None, Option(help="Such as %d/%m/%Y, for ambiguous dates.")
    ] = None,
    every: Annotated[
        str | None, Option(help="Bin irregular times: 1h, 7D, '1 month' or a number.")
    ] = None,
    summed: Annotated[Columns, _columns("With --every: treatments to add up within a bin.")] = None,
    treatment_timing: Annotated[
        str,
        Option(help="What a row's treatment first affects: next-row or same-row."),
    ] = "next-row",
    method: Annotated[
        str,
        Option(help="paper; or g-computation, where covariates drive treatment and outcome."),
    ] = "paper",
    preset: Annotated[
        str | None, Option(help="paper: the paper's sizes, encoding and training.")
    ] = None,
    ensemble: Annotated[
        int | None, Option(help="Average this many networks.", show_default="1")
    ] = None,
    refits: Annotated[
        int | None,
        Option(
            help="Networks on resampled units, for confidence intervals of effects; such as 20.",
            show_default="0",
        ),
    ] = None,
    encoding: Annotated[
        str | None,
        Option(help="Of outcomes: auto, level, change or relative.", show_default="auto"),
    ] = None,
    validation: Annotated[
        float | None, Option(help="The share held out to stop early.", show_default="0.1")
    ] = None,
    epochs: Annotated[
        int | None, Option(help="At most this many.", show_default=_AUTOMATIC)
    ] = None,
    patience: Annotated[
        int | None, Option(help="Stop after this many epochs without gain.")
    ] = None,
    batch_size: Annotated[
        int | None, Option(help="Units in a batch.", show_default=_AUTOMATIC)
    ] = None,
    token_budget: Annotated[int | None, Option(help="Steps in a batch, padding included.")] = None,
    learning_rate: Annotated[
        float | None, Option(help="Of both optimisers.", show_default="0.01")
    ] = None,
    schedule: Annotated[
        str | None, Option(help="Of that rate: decay or constant.", show_default="decay")
    ] = None,
    hidden: Annotated[int | None, Option(help="The network's width.", show_default="16")] = None,
    heads: Annotated[int | None, Option(help="Attention heads.", show_default="hidden / 8")] = None,
    layers: Annotated[int | None, Option(help="Transformer blocks.", show_default="2")] = None,
    representation: Annotated[
        int | None, Option(help="The width of what the heads read.", show_default="hidden")
    ] = None,
    head_hidden: Annotated[
        int | None, Option(help="The width of the heads.", show_default="hidden, at least 24")
    ] = None,
    max_distance: Annotated[
        int | None, Option(help="Longer lags share one position.", show_default="15")
    ] = None,
    window: Annotated[
        str, Option("--context", help="Attend to this many steps only; or none, or auto.")
    ] = "auto",
    dropout: Annotated[float | None, Option(help="The rate.", show_default="0.1")] = None,
    crop: Annotated[
        float | None,
        Option(help="The share of units trained from a random step.", show_default="0.3"),
    ] = None,
    alpha: Annotated[
        float | None, Option(help="The weight of the balancing loss.", show_default="0")
    ] = None,
    balancing: Annotated[str, Option(help="confusion or reversal.")] = "confusion",
    seed: Annotated[int, Option(help="The same seed gives the same model.")] = 0,
    device: Device = "cpu",
    backend: Backend = "auto",
    precision: Annotated[str, Option(help="On a GPU: float32, bfloat16 or float16.")] = "float32",
    recompute: Annotated[bool, Option(help="On a GPU: save memory on very long units.")] = False,
    distributed: Annotated[
        bool | None, Option(help="Train with the other processes.", show_default="under torchrun")
    ] = None,
    checkpoint: Annotated[
        Path | None, Option(help="Keep the state of training in this file.")
    ] = None,
    resume: Annotated[bool, Option(help="Go on from --checkpoint.")] = False,
    progress: Progress = True,
) -> None:
    """Train a model on a table, and save it."""
    check_out(out, table)
    options = besides(context, "table", "out", "window")
    for role in ("treatments", "outcomes", "covariates", "static", "categorical", "summed"):
        options[role] = parse_names(options[role])
    options |= {"valid": parse_ranges("--valid", valid), "context": parse_context(window)}
    model = ctfast.fit(table, **options)
    import torch.distributed as dist

    if dist.is_available() and dist.is_initialized() and dist.get_rank():
        return
    model.save(out)
    if progress:
        epoch = model.settings["best_epoch"]
        print(f"saved the weights of epoch {epoch} to {out}", file=sys.stderr)
