"""Opens a model, a store and a socket, and serves until the process is stopped."""

import ipaddress
import socket
import sys
import warnings
from contextlib import closing
from pathlib import Path

import uvicorn

from ctfast.base.errors import InputError
from ctfast.engine.backends import find_backend, find_device
from ctfast.serving.http.app import application
from ctfast.serving.http.service import UnitService
from ctfast.serving.http.store import Store
from ctfast.stored.model_file import read_model

_SHORTEST_TOKEN = 8
_IDLE = 300  # seconds for which a connection stays open; a monitor may call once a minute


def read_token(host: str, path: Path | None) -> str | None:
    """Reads the bearer token from a file. Only this machine's own addresses may go without one."""
    if path is None:
        try:
            is_local = host == "localhost" or ipaddress.ip_address(host).is_loopback
        except ValueError:
            is_local = False
        if not is_local:
            raise InputError(
                f"other machines can reach the address {host!r}, so it needs --token-file, a file "
                "with a secret that requests must send"
            )
        return None
    try:
        token = path.read_text("utf-8-sig").strip()
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the token file {path}: {error}") from error
    if len(token) < _SHORTEST_TOKEN or not all("!" <= letter <= "~" for letter in token):
        raise InputError(
            f"the token in {path} must be one word of at least {_SHORTEST_TOKEN} ASCII characters; "
            "make one with: openssl rand -hex 24"
        )
    return token


def _listening(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise InputError(f"cannot listen on port {port} of {host}: {error.strerror}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or answers wait for an ACK
    return listener


def serve(
    model: Path,
    address: tuple[str, int],
    token: str | None,
    path: Path | None,
    device: str,
    backend: str,
) -> None:
    """Serves the model at `address`, and keeps the units' rows in the store at `path`."""
    warnings.showwarning = lambda *_, **__: None  # they may quote values
    fitted, _ = read_model(model)
    torch_device = find_device(device)
    ensemble = fitted.on(find_backend(backend, torch_device), torch_device)
    with closing(Store(path)) as store:
        service = UnitService(fitted, ensemble, store)
        if unread := service.rebuild():
            print(
                f"warning: this model cannot read {unread:,} units of the store; their requests "
                "say why, until they are replaced or deleted",
                file=sys.stderr,
            )
        with _listening(*address) as listener:
            host, port = listener.getsockname()[:2]
            host = f"[{host}]" if ":" in host else host
            url = f"http://{host}:{port}"
            print(f"serving {len(service):,} units on {url}", file=sys.stderr, flush=True)
            # An access log would name the units.
            config = uvicorn.Config(
                application(fitted, service, token),
                access_log=False,
                log_level="warning",
                timeout_keep_alive=_IDLE,
                ws="none",
            )
            uvicorn.Server(config).run([listener])
