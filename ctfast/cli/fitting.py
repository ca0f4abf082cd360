"""The command that trains a model: `ctfast fit`."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

import ctfast
from ctfast.base.errors import InputError
from ctfast.cli import options
from ctfast.cli.options import FORMATS, Columns, besides, check_out, option
from ctfast.cli.syntax import parse_context, parse_names, parse_ranges

_LISTS = (
    "treatments",
    "outcomes",
    "events",
    "censored",
    "covariates",
    "static",
    "categorical",
    "summed",
)
_AUTOMATIC = "chosen from the table"


def _columns(text: str) -> Any:
    return Option(metavar="A,B,...", help=text)


def _named_columns(table: Path, given: list[str]) -> list[str]:
    """Names between commas, unless the table has one column of that whole name."""
    if len(given) == 1 and "," in given[0]:
        from ctfast.table.files import read_columns
        from ctfast.table.names import Wanted

        with suppress(InputError):
            return list(read_columns(table, Wanted(given, given)))
    return parse_names(given)


def fit(
    context: Context,
    table: Annotated[Path, Argument(help=f"One row for each unit and time: {FORMATS}.")],
    unit: Annotated[list[str], _columns("The column, or columns, that say whose row it is.")],
    time: Annotated[
        str, option("The column of whole numbers or dates; or START,STOP with --every.")
    ],
    treatments: Annotated[list[str], _columns("What was given after each row's measurements.")],
    out: Annotated[Path, option("The model file to write, such as model.safetensors.")],
    outcomes: Annotated[Columns, _columns("The numbers to predict.")] = None,
    events: Annotated[Columns, _columns("0/1 columns that end a unit, such as death.")] = None,
    censored: Annotated[Columns, _columns("0/1 columns that mark a unit as lost.")] = None,
    covariates: Annotated[Columns, _columns("Other columns that change over time.")] = None,
    static: Annotated[Columns, _columns("Columns that are fixed for a unit.")] = None,
    categorical: Annotated[Columns, _columns("Columns whose numbers are codes.")] = None,
    valid: Annotated[
        Columns,
        Option(metavar="A=LOW:HIGH", help="Values outside count as not measured. Repeatable."),
    ] = None,
    missing_treatment: Annotated[str, option("error, zero or previous.")] = "error",
    date_format: Annotated[str | None, option("Such as %d/%m/%Y, for ambiguous dates.")] = None,
    every: Annotated[
        str | None,
        option("Bin irregular times, or cut start-stop rows: 1h, 7D, '1 month' or a number."),
    ] = None,
    summed: Annotated[Columns, _columns("With --every: treatments to add up within a bin.")] = None,
    treatment_timing: Annotated[
        str | None,
        option(
            "next-row: a row's treatment follows its measurements. same-row: it precedes them. "
            "within-row: it follows the covariates and precedes the outcomes.",
            "next-row; within-row with a start and a stop",
        ),
    ] = None,
    method: Annotated[
        str, option("auto, iterated, paper, or g-computation, which also takes rules as plans.")
    ] = "auto",
    horizon: Annotated[
        int | None, option("The steps ahead that iterated trains for.", "12")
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
    given = besides(context, "table", "out", "window")
    for role in _LISTS:
        given[role] = parse_names(given[role])
    given["unit"] = _named_columns(table, unit)
    times = _named_columns(table, [time])
    given["time"] = times if len(times) > 1 else time
    given |= {"valid": parse_ranges("--valid", valid), "context": parse_context(window)}
    model = ctfast.fit(table, **given)
    import torch.distributed as dist

    if dist.is_available() and dist.is_initialized() and dist.get_rank():
        return
    model.save(out)
    if progress:
        epoch = model.settings["best_epoch"]
        print(f"saved the weights of epoch {epoch} to {out}", file=sys.stderr)
