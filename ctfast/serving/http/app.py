"""Defines the routes: who may call them, how a body is read, and which status an error gets."""

import asyncio
import hmac
import logging
import time
import traceback
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from functools import cache, partial
from weakref import WeakValueDictionary

import orjson
import prometheus_client as prometheus
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from ctfast.base import limits
from ctfast.base.errors import InputError, collected
from ctfast.serving.http.messages import NewRows, TooLarge, model_facts, openapi
from ctfast.serving.http.service import NotQuick, UnitService, UnknownUnit
from ctfast.serving.http.store import StoreError
from ctfast.stored.record import Fitted

Job = Callable[[str, bytes], dict]  # takes a unit's id and a body
Endpoint = Callable[[Request], Awaitable[Response]]
_WORKERS = 8  # so that a short request need not wait for a long one to end
_QUICK_BYTES = 4096
_PATIENCE = 30  # seconds, for a large body's next part
_STATUS = {UnknownUnit: 404, TooLarge: 413, StoreError: 503}
_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_LONGEST_MESSAGE = 2000
_LOG = logging.getLogger("ctfast.server")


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


def _admit(request: Request, token: str | None) -> None:
    if token is None:
        if "origin" in request.headers:  # or any page in this machine's browser could call it
            raise HTTPException(403, "a web page's requests need a server with a token")
        return
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if not (
        hmac.compare_digest(given.strip().encode(), token.encode()) and scheme.lower() == "bearer"
    ):
        needed = "send the header Authorization: Bearer TOKEN"
        raise HTTPException(401, needed, {"WWW-Authenticate": "Bearer"})


async def _body(request: Request) -> bytes:
    body = bytearray()
    declared = int(request.headers.get("content-length", 0))
    while max(declared, len(body)) <= limits.SERVED_BYTES:
        if len(body) <= _QUICK_BYTES:  # so little is held that it needs no timer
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


def _done(job: Job, unit: str, body: bytes) -> Response:
    with collected(quiet=True) as warnings, limits.grid_of(limits.SERVED_STEPS):
        return _json(job(unit, body) | {"warnings": warnings})


def application(fitted: Fitted, service: UnitService, token: str | None) -> Starlette:
    """Builds the application. With a `token`, every route but /healthz needs it."""
    registry = prometheus.CollectorRegistry()  # routes go by their patterns, so no unit is named
    units = prometheus.Gauge("ctfast_units", "Units that are held.", registry=registry)
    units.set_function(service.__len__)
    counts = prometheus.Counter(
        "ctfast_requests", "Answers.", ["route", "status"], registry=registry
    )
    seconds = prometheus.Histogram(
        "ctfast_request_seconds", "Time to answer.", ["route"], registry=registry, buckets=_SECONDS
    )
    workers = ThreadPoolExecutor(_WORKERS)
    turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def working(job: Job, quick: Job | None = None) -> Endpoint:
        """Runs a job in a thread, unless the `quick` one can answer a small body without it."""

        async def endpoint(request: Request) -> Response:
            body = await _body(request)
            unit = request.path_params.get("id")
            turn: AbstractAsyncContextManager = nullcontext()
            if unit is not None:
                turn = turns.setdefault(service.key(unit), asyncio.Lock())
            async with turn:
                if quick and len(body) <= _QUICK_BYTES:  # a thread would double a small job's time
                    with suppress(NotQuick):
                        return _done(quick, unit or "", body)
                run = partial(_done, job, unit or "", body)
                return await asyncio.get_running_loop().run_in_executor(workers, run)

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
                if path != "/healthz":
                    _admit(request, token)
                response = await endpoint(request)
            except Exception as error:
                response = _refusal(request, error)
            timer.observe(time.perf_counter() - start)
            counter(response.status_code).inc()
            return response

        return Route(path.replace("{id}", "{id:path}"), measured, methods=[method])

    def write(afresh: bool) -> Job:
        return lambda unit, body: service.write(unit, NewRows.read(body).rows, afresh)

    predict_quickly = partial(service.predict_unit, quick=True)
    metrics = partial(prometheus.generate_latest, registry)
    routes = [
        route("GET", "/healthz", telling(lambda: _json({"status": "ok"}))),
        route("GET", "/v1/model", telling(lambda: _json(model_facts(fitted)))),
        route("GET", "/metrics", telling(lambda: PlainTextResponse(metrics()))),
        route("GET", "/openapi.json", telling(lambda: _json(openapi(fitted, token is not None)))),
        route("POST", "/v1/units/{id}/predict", working(service.predict_unit, predict_quickly)),
        route("POST", "/v1/units/{id}/rows", working(write(afresh=False), service.append_quickly)),
        route("PUT", "/v1/units/{id}/rows", working(write(afresh=True))),
        route("DELETE", "/v1/units/{id}", working(lambda unit, _: service.remove(unit))),
        route("GET", "/v1/units/{id}/rows", working(lambda unit, _: service.read(unit))),
        route("POST", "/v1/predict", working(lambda _, body: service.predict(body))),
    ]
    return Starlette(routes=routes, exception_handlers={HTTPException: _refusal})
