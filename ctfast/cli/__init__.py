"""Defines the command line. Heavy modules are imported inside commands, so that help is instant."""

import platform
import re
import sys
import warnings
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import ctfast
from ctfast.base.errors import BackendError, InputError
from ctfast.cli import options
from ctfast.cli.commands import estimate, evaluate, fit, predict, prepare, report, search
from ctfast.cli.options import check_out, option
from ctfast.cli.tuning import tune

_HELP = """What would happen to this patient under this treatment plan?

A table has one row for each unit and time. A row holds what was seen then, and the treatment given
after it. From such a file to a report:

\b
  ctfast fit data.csv --unit id --time hour --treatments vent \\
      --outcomes dbp --covariates hr,sbp --static age --out model.safetensors
  ctfast report model.safetensors data.csv --horizon 3 \\
      --plan on:vent=1 --plan wean:vent=1,0,0 --out report.html

For an average effect with a confidence interval, see: ctfast estimate --help

Without a table, start with: ctfast demo
"""
# How torch words it, on a GPU and on the CPU.
_NO_MEMORY = re.compile("out of memory|(can't|cannot) allocate memory|bad_alloc", re.IGNORECASE)


def serve(
    model: options.ModelFile,
    host: Annotated[str, option("Any but this machine's own address needs a token.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any that is free.")] = 8000,
    token_file: Annotated[
        Path | None, option("Requests must send its text as a bearer token.")
    ] = None,
    store: Annotated[Path | None, option("Keep the units' rows in this SQLite file.")] = None,
    threads: Annotated[int, Option(min=1, max=1024, help="For the kernels of one request.")] = 1,
    device: options.Device = "cpu",
    backend: options.Backend = "auto",
) -> None:
    """Answer plans over HTTP, and keep each unit's rows as they come."""
    if not all(map(find_spec, ("httptools", "orjson", "prometheus_client", "pydantic", "uvicorn"))):
        raise InputError('the server needs more packages: pip install "ctfast[serve]"')
    check_out(store, model, token_file)
    import torch

    from ctfast.serving.http import running

    torch.set_num_threads(threads)
    running.serve(model, (host, port), running.read_token(host, token_file), store, device, backend)


def _demo(  # not `demo`, which importing that module would replace
    out: Annotated[Path, Option(help="Where to save the picture.")] = Path("ctfast-demo.png"),
    patients: Annotated[int, Option(min=50, max=1_000_000, help="How many to simulate.")] = 10_000,
    epochs: Annotated[int, Option(help="Passes over them.")] = 16,
    seed: Annotated[int, Option(min=0, help="Seeds the patients and the training.")] = 0,
) -> None:
    """Simulate tumours, train, compare plans with the truth, and draw a picture."""
    check_out(out)
    from ctfast.cli.demo import run_demo

    run_demo(out, patients=patients, epochs=epochs, seed=seed)


def info() -> None:
    """Show versions, backends, the instruction set and threads."""
    import torch

    from ctfast.engine.backends import find_backend

    machine = f"{platform.system()} {platform.machine()}"
    print(f"ctfast {ctfast.__version__} on Python {platform.python_version()}, {machine}")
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
            if name == "triton":
                from ctfast.kernels.tiles import described

                print(f"tiles: {described(device)}")
        except BackendError as error:
            print(f"backend {name}: unavailable: {error}")
    print(f"threads: {torch.get_num_threads()}\nGPUs: {', '.join(gpus) or 'none'}")


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    app = typer.Typer(
        help=_HELP,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.command("demo")(_demo)
    for command in (fit, estimate, report, predict, search, evaluate, prepare, serve, tune, info):
        app.command()(command)
    try:
        app(prog_name="ctfast")
    except (InputError, BackendError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except (MemoryError, RuntimeError) as error:
        if not (isinstance(error, MemoryError) or _NO_MEMORY.search(str(error))):
            raise
        print(
            "error: out of memory; use fewer units, origins, plans or draws at a time, or fit with "
            "a smaller --batch-size, --hidden or --context",
            file=sys.stderr,
        )
        sys.exit(2)
