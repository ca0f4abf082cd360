"""The command line. Heavy modules are imported inside the commands, so that help is instant."""

import platform
import sys
import warnings
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import ctfast
from ctfast.arguments import parse_context, parse_names, parse_origins, parse_plans, parse_ranges
from ctfast.atomic import check_writable
from ctfast.errors import BackendError, InputError

app = typer.Typer(
    help="What would happen to this patient under this treatment plan? Start with: ctfast demo",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Columns = list[str] | None
_FORMATS = "a CSV (also compressed), TSV, Parquet or Excel file"
_AUTOMATIC = "chosen from the table"
ModelFile = Annotated[Path, Argument(metavar="MODEL", help="A file written by ctfast fit.")]
Horizon = Annotated[int, Option(help="How many steps ahead to predict.")]
Out = Annotated[
    Path | None, Option(help="Write here (.csv, .tsv, .parquet, .xlsx), not to standard output.")
]
Backend = Annotated[str, Option(help="auto, cpu (C++), triton or reference (plain PyTorch).")]
Device = Annotated[str, Option(help="cpu, cuda or cuda:N.")]
Progress = Annotated[bool, Option(help="Show progress on standard error.")]
_ORIGINS = (
    "Times of the last row to read: last, all, a list such as 12,24, or a range such as 5:42."
)


def _columns(text: str) -> Any:
    return Option(metavar="A,B,...", help=text)


def _check_out(out: Path | None, *inputs: Path | None) -> None:
    if out is not None:
        check_writable(out)
        if out.exists() and any(path and path.exists() and out.samefile(path) for path in inputs):
            raise InputError(f"--out {out} is also an input; choose another name")


@app.command()
def demo(
    out: Annotated[Path, Option(help="Where to save the picture.")] = Path("ctfast-demo.png"),
    patients: Annotated[int, Option(min=50, max=1_000_000, help="How many to simulate.")] = 10_000,
    epochs: Annotated[int, Option(help="Passes over them.")] = 16,
    seed: Annotated[int, Option(min=0, help="Seeds the patients and the training.")] = 0,
) -> None:
    """Simulate tumours, train, compare plans with the truth, and draw a picture."""
    _check_out(out)
    from ctfast.demo import run_demo

    run_demo(out, patients=patients, epochs=epochs, seed=seed)


@app.command()
def fit(
    context: typer.Context,
    table: Annotated[Path, Argument(help=f"One row for each unit and time: {_FORMATS}.")],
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
    encoding: Annotated[str, Option(help="Of outcomes: auto, level, change or relative.")] = "auto",
    validation: Annotated[float, Option(help="The share held out to stop early.")] = 0.1,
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
    learning_rate: Annotated[float, Option(help="Of both optimisers.")] = 0.004,
    hidden: Annotated[int | None, Option(help="The network's width.", show_default="24")] = None,
    heads: Annotated[int | None, Option(help="Attention heads.", show_default="hidden / 8")] = None,
    layers: Annotated[int, Option(help="Transformer blocks.")] = 1,
    max_distance: Annotated[int, Option(help="Longer lags share one position.")] = 15,
    window: Annotated[
        str, Option("--context", help="Attend to this many steps only; or none, or auto.")
    ] = "auto",
    dropout: Annotated[float, Option(help="The rate.")] = 0.1,
    alpha: Annotated[float, Option(help="The weight of the balancing loss.")] = 0.01,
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
    _check_out(out, table)
    options = {
        name: value
        for name, value in context.params.items()
        if name not in ("table", "out", "window")
    }
    for role in ("treatments", "outcomes", "covariates", "static", "categorical"):
        options[role] = parse_names(options[role])
    options |= {"valid": parse_ranges(valid), "context": parse_context(window)}
    model = ctfast.fit(table, **options)
    import torch.distributed as dist

    if dist.is_available() and dist.is_initialized() and dist.get_rank():
        return
    model.save(out)
    if progress:
        print(
            f"saved the weights of epoch {model.settings['best_epoch']} to {out}", file=sys.stderr
        )


@app.command()
def predict(
    model: ModelFile,
    history: Annotated[Path, Argument(help=f"The rows so far: {_FORMATS}.")],
    horizon: Horizon,
    plan: Annotated[
        list[str] | None,
        Option(
            metavar="NAME:TREATMENT=VALUES",
            help="One value, or one for each step: wean:vent=1,1,0. "
            "Join treatments with ';'. Repeatable.",
        ),
    ] = None,
    plans: Annotated[
        Path | None, Option(help="A table with the columns plan, step and the treatments.")
    ] = None,
    origins: Annotated[str | None, Option(help=_ORIGINS, show_default="last")] = None,
    baseline: Annotated[str | None, Option(help="Give differences from this plan.")] = None,
    out: Out = None,
    device: Device = "cpu",
    backend: Backend = "auto",
    progress: Progress = True,
) -> None:
    """Predict each unit's outcomes under treatment plans."""
    if bool(plan) == bool(plans):
        raise InputError("give either --plan, once for each plan, or --plans FILE")
    _check_out(out, model, history, plans)
    question = (history, plans or parse_plans(plan or []), horizon)
    options: dict[str, Any] = {"origins": parse_origins(origins), "progress": progress}
    from ctfast.table.output import check_format, write_table

    check_format(out)
    loaded = ctfast.load(model, backend=backend, device=device)
    if baseline is None:
        write_table(loaded.predict(*question, **options), out)
    else:
        write_table(loaded.effect(*question, baseline=baseline, **options), out)


@app.command()
def evaluate(
    model: ModelFile,
    table: Annotated[Path, Argument(help=f"Records that training did not see: {_FORMATS}.")],
    horizon: Horizon,
    origins: Annotated[str, Option(help=_ORIGINS)] = "all",
    out: Out = None,
    device: Device = "cpu",
    backend: Backend = "auto",
    progress: Progress = True,
) -> None:
    """Score forecasts under the treatments really given, beside carrying the last value forward."""
    _check_out(out, model, table)
    from ctfast.table.output import check_format, write_table

    check_format(out)
    loaded = ctfast.load(model, backend=backend, device=device)
    write_table(
        loaded.evaluate(table, horizon, origins=parse_origins(origins), progress=progress), out
    )


@app.command()
def info() -> None:
    """Show versions, backends, the instruction set and threads."""
    import torch

    from ctfast.backends import find_backend

    print(
        f"ctfast {ctfast.__version__} on Python {platform.python_version()}, {platform.system()} "
        f"{platform.machine()}"
    )
    for package in ("torch", "triton", "numpy", "pandas"):
        try:
            print(f"{package} {version(package)}")
        except PackageNotFoundError:
            print(f"{package} is not installed")
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    for name in ("cpu", "triton", "reference"):
        try:
            device = torch.device("cuda" if gpus and name == "triton" else "cpu")
            print(f"backend {name}: {find_backend(name, device)}")
        except BackendError as error:
            print(f"backend {name}: unavailable: {error}")
    print(f"threads: {torch.get_num_threads()}\nGPUs: {', '.join(gpus) or 'none'}")


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        app(prog_name="ctfast")
    except (InputError, BackendError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
