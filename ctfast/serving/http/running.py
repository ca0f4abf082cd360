"""Starts the server, and stops it so that its store is whole."""

import gc
import os
import signal
import socket
import sys
import warnings
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from ctfast.base.errors import InputError
from ctfast.engine.backends import find_backend, find_device
from ctfast.engine.rollout import Ensemble
from ctfast.serving.http.app import Application, is_loopback
from ctfast.serving.http.service import UnitService
from ctfast.serving.http.store import Store
from ctfast.stored.model_file import read_model
from ctfast.stored.record import Fitted

_GRACE = 4  # seconds, in which requests may end once the server is asked to stop
_SWITCH = 1e-4  # seconds, after which a worker must let the main thread have the interpreter
_SHORTEST_TOKEN = 8
_IDLE = 300  # seconds for which a connection stays open; a monitor may call once a minute


class _Joining:
    """Wraps a transport, and sends the writes of one turn of the event loop together. A response's
    head and body would otherwise be two packets, and each costs as much as a prediction."""

    def __init__(self, transport: Any, loop: Any) -> None:
        self._transport = transport
        self._loop = loop
        self._held: list[bytes] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if not self._held:
            self._loop.call_soon(self.flush)
        self._held.append(data)

    def flush(self) -> None:
        held, self._held = self._held, []
        if not self._transport.is_closing():
            self._transport.writelines(held)

    def close(self) -> None:
        self.flush()
        self._transport.close()


class _Protocol(HttpToolsProtocol):
    def connection_made(self, transport: Any) -> None:
        joining: Any = _Joining(transport, self.loop)
        super().connection_made(joining)

    def eof_received(self) -> None:
        joining: Any = self.transport
        joining.flush()  # to a client that only shut its sending side


def read_token(host: str, path: Path | None) -> str | None:
    """Reads the bearer token from a file. Only this machine's own addresses may go without one."""
    if path is None:
        if not is_loopback(host):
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
    for name in (signal.SIGTERM, signal.SIGINT):  # so that the store is closed, and whole
        signal.signal(name, lambda *_: sys.exit())
    for name in (signal.SIGHUP, signal.SIGQUIT):
        if signal.getsignal(name) != signal.SIG_IGN:  # as under nohup
            signal.signal(name, lambda *_: signal.raise_signal(signal.SIGTERM))
    with suppress(SystemExit):
        _run(fitted, ensemble, address, token, path)
    os._exit(0)  # an orderly exit would wait for the workers' questions


def _run(
    fitted: Fitted,
    ensemble: Ensemble,
    address: tuple[str, int],
    token: str | None,
    path: Path | None,
) -> None:
    with closing(Store(path)) as store:
        service = UnitService(fitted, ensemble, store)
        gc.freeze()  # or collecting would go through all that was imported, while requests wait
        sys.setswitchinterval(_SWITCH)
        if unread := len(service.units.unread):
            print(
                f"warning: this model cannot read {unread:,} units of the store; their requests "
                "say why, until they are replaced or deleted",
                file=sys.stderr,
            )
        with _listening(*address) as listener:
            host, port = listener.getsockname()[:2]
            host = f"[{host}]" if ":" in host else host
            url = f"http://{host}:{port}"
            print(
                f"serving {len(service.units.caches):,} units on {url}", file=sys.stderr, flush=True
            )
            # An access log would name the units.
            config = uvicorn.Config(
                Application(fitted, service, token),
                access_log=False,
                log_level="warning",
                timeout_keep_alive=_IDLE,
                timeout_graceful_shutdown=_GRACE,
                proxy_headers=False,
                ws="none",
                http=_Protocol,
                lifespan="off",
                server_header=False,
            )
            uvicorn.Server(config).run([listener])
