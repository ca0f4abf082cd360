"""The command that serves a model over HTTP."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Option

from ctfast.base.errors import InputError
from ctfast.cli import options
from ctfast.cli.options import check_out, option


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
    if not all(map(find_spec, ("orjson", "prometheus_client", "pydantic", "starlette", "uvicorn"))):
        raise InputError('the server needs more packages: pip install "ctfast[serve]"')
    check_out(store, model, token_file)
    import torch

    from ctfast.server import running

    torch.set_num_threads(threads)
    running.serve(model, (host, port), running.read_token(host, token_file), store, device, backend)
