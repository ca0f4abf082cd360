"""Runs the server, and decides who may call a route, how a body is read, and an error's status."""

import asyncio
import gc
import hmac
import ipaddress
import logging
import os
import signal
import socket
import sys
import time
import traceback
import warnings
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote_to_bytes, urlsplit

import orjson
import prometheus_client as prometheus
import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from ctfast.base import limits
from ctfast.base.errors import InputError, collected
from ctfast.engine.backends import find_backend, find_device
from ctfast.engine.rollout import Ensemble
from ctfast.serving.http.messages import TooLarge, model_facts, openapi
from ctfast.serving.http.service import QUICK_BYTES, UnitService
from ctfast.serving.http.store import Store, StoreError
from ctfast.serving.http.units import UnknownUnit
from ctfast.stored.model_file import read_model
from ctfast.stored.record import Fitted

Endpoint = Callable[[Request], Awaitable[Response]]
_GRACE = 4  # seconds, in which requests may end once the server is asked to stop
_SWITCH = 1e-4  # seconds, after which a worker must let the main thread have the interpreter
_PATIENCE = 30  # seconds, for a large body's next part
_STATUS = {UnknownUnit: 404, TooLarge: 413, StoreError: 503}
_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_LONGEST_MESSAGE = 2000
_LOG = logging.getLogger("ctfast.server")
_SHORTEST_TOKEN = 8
_IDLE = 300  # seconds for which a connection stays open; a monitor may call once a minute


def _json(content: dict, status: int = 200, headers: dict | None = None) -> Response:
    """Makes a JSON response, in which a number that is not finite becomes null."""
    return Response(orjson.dumps(content, str), status, headers, "application/json")


def _refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return _json({"error": error.detail}, error.status_code, dict(error.headers or {}))
    if isinstance(error, StoreError):
        _LOG.error("%s", error)
    if isinstance(error, InputError | StoreError):
        return _json({"error": str(error)[:_LONGEST_MESSAGE]}, _STATUS.get(type(error), 400))
    # The error's own message may quote a patient's values, so only its place is logged.
    _LOG.error("%s in\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
    return _json({"error": "the server failed; its log says where"}, 500)


def _is_loopback(host: str | None) -> bool:
    with suppress(ValueError):
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    return False


@lru_cache(maxsize=64)
def _names_this_machine(header: str) -> bool:
    with suppress(ValueError):
        host = urlsplit(f"//{header}").hostname
        return _is_loopback(host) or host == socket.gethostname().lower()
    return False


def _admit(request: Request, token: str | None, is_open: bool) -> None:
    """Without a token, it keeps out the pages in this machine's browser. Such a page may send no
    Origin, and may have pointed its own site's name at this machine."""
    headers = request.headers
    if token is None:
        if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
            raise HTTPException(403, "a web page's requests need a server with a token")
        if not _names_this_machine(headers.get("host", "")):
            raise HTTPException(403, "without a token, Host must be localhost or its address")
    elif not is_open:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if (
            not hmac.compare_digest(given.strip().encode(), token.encode())
            or scheme.lower() != "bearer"
        ):
            needed = "send the header Authorization: Bearer TOKEN"
            raise HTTPException(401, needed, {"WWW-Authenticate": "Bearer"})


def _unit(request: Request) -> Any:
    """Gives the route's id, if any. Decoding bytes that are not UTF-8 would merge units."""
    try:
        unquote_to_bytes(request.scope["raw_path"]).decode()
    except UnicodeError as error:
        raise InputError("a unit's id must be percent-encoded UTF-8") from error
    return request.path_params.get("id")


async def _body(request: Request) -> bytes:
    body = bytearray()
    declared = int(request.headers.get("content-length", 0))
    while max(declared, len(body)) <= limits.SERVED_BYTES:
        if len(body) <= QUICK_BYTES:  # so little is held that it needs no timer
            message = await request.receive()
        else:
            try:
                message = await asyncio.wait_for(request.receive(), _PATIENCE)
            except TimeoutError as error:
                raise HTTPException(408, "the rest of the body did not arrive") from error
        if message["type"] != "http.request":
            raise HTTPException(408, "the client has gone")
        body += message.get("body", b"")
        if not message.get("more_body") and len(body) <= limits.SERVED_BYTES:
            return bytes(body)
    raise TooLarge(f"the body passes the limit of {limits.SERVED_BYTES:,} bytes")


def application(fitted: Fitted, service: UnitService, token: str | None) -> Starlette:
    """Builds the application. With a `token`, every route but /healthz needs it."""
    registry = prometheus.CollectorRegistry()  # routes go by their patterns, so no unit is named
    units = prometheus.Gauge("ctfast_units", "Units that are held.", registry=registry)
    units.set_function(service.units.caches.__len__)
    counts = prometheus.Counter(
        "ctfast_requests", "Answers.", ["route", "status"], registry=registry
    )
    seconds = prometheus.Histogram(
        "ctfast_request_seconds", "Time to answer.", ["route"], registry=registry, buckets=_SECONDS
    )

    def working(job: Callable[[Any, bytes], Awaitable[dict]]) -> Endpoint:
        """Runs a job, which takes a unit's id and a body."""

        async def endpoint(request: Request) -> Response:
            body = await _body(request)
            with collected(quiet=True) as warnings, limits.grid_of(limits.SERVED_STEPS):
                answer = await job(_unit(request), body)
            return _json(answer | {"warnings": list(dict.fromkeys(warnings))})

        return endpoint

    def telling(answer: Callable[[], Response]) -> Endpoint:
        async def endpoint(request: Request) -> Response:
            return answer()

        return endpoint

    def route(method: str, path: str, endpoint: Endpoint) -> Route:
        timer = seconds.labels(f"{method} {path}")
        counter = cache(partial(counts.labels, f"{method} {path}"))

        async def measured(request: Request) -> Response:
            start = time.perf_counter()
            try:
                _admit(request, token, is_open=path == "/healthz")
                response = await endpoint(request)
            except Exception as error:
                response = _refusal(request, error)
            timer.observe(time.perf_counter() - start)
            counter(response.status_code).inc()
            return response

        return Route(path.replace("{id}", "{id:path}"), measured, methods=[method])

    metrics = partial(prometheus.generate_latest, registry)
    routes = [
        route("GET", "/healthz", telling(lambda: _json({"status": "ok"}))),
        route("GET", "/v1/model", telling(lambda: _json(model_facts(fitted)))),
        route("GET", "/metrics", telling(lambda: PlainTextResponse(metrics()))),
        route("GET", "/openapi.json", telling(lambda: _json(openapi(fitted, token is not None)))),
        route("POST", "/v1/rows", working(service.write)),
        route("POST", "/v1/units/predict", working(service.predict_units)),
        route("POST", "/v1/units/{id}/predict", working(service.predict_units)),
        route("POST", "/v1/units/{id}/rows", working(service.write)),
        route("PUT", "/v1/units/{id}/rows", working(partial(service.write, afresh=True))),
        route("DELETE", "/v1/units/{id}", working(lambda unit, _: service.remove(unit))),
        route("GET", "/v1/units/{id}/rows", working(lambda unit, _: service.read(unit))),
        route("POST", "/v1/predict", working(lambda _, body: service.predict(body))),
    ]
    return Starlette(routes=routes, exception_handlers={HTTPException: _refusal})


def read_token(host: str, path: Path | None) -> str | None:
    """Reads the bearer token from a file. Only this machine's own addresses may go without one."""
    if path is None:
        if not _is_loopback(host):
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
                application(fitted, service, token),
                access_log=False,
                log_level="warning",
                timeout_keep_alive=_IDLE,
                timeout_graceful_shutdown=_GRACE,
                proxy_headers=False,
                ws="none",
            )
            uvicorn.Server(config).run([listener])
