"""Answers HTTP requests, as an ASGI application. It decides who may call a route, how a body is
read, and an error's status. A framework's layers would take as long as a prediction."""

import asyncio
import hmac
import ipaddress
import logging
import re
import socket
import time
import traceback
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cache, lru_cache, partial
from typing import Any
from urllib.parse import unquote_to_bytes, urlsplit

import orjson
import prometheus_client as prometheus

from ctfast.base import limits
from ctfast.base.errors import InputError, collected
from ctfast.serving.http.messages import TooLarge, model_facts, openapi
from ctfast.serving.http.service import QUICK_BYTES, UnitService
from ctfast.serving.http.store import StoreError
from ctfast.serving.http.units import UnknownUnit
from ctfast.stored.record import Fitted

Job = Callable[[Any, bytes], Awaitable[dict | bytes]]  # from a unit's id and a body, JSON or text
Receive = Callable[[], Awaitable[dict]]
_PATIENCE = 30  # seconds, for a large body's next part
_STATUS = {UnknownUnit: 404, TooLarge: 413, StoreError: 503}
_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_LONGEST_MESSAGE = 2000
_LOG = logging.getLogger("ctfast.server")


class _Refused(Exception):
    """A request is refused before it reaches the service. It holds the status and the message."""


def _refusal(error: Exception) -> tuple[int, str]:
    """Gives an error's status and message."""
    if isinstance(error, _Refused):
        return error.args
    if isinstance(error, StoreError):
        _LOG.error("%s", error)
    if isinstance(error, InputError | StoreError):
        return _STATUS.get(type(error), 400), str(error)[:_LONGEST_MESSAGE]
    # The error's own message may quote a patient's values, so only its place is logged.
    _LOG.error("%s in\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
    return 500, "the server failed; its log says where"


def is_loopback(host: str | None) -> bool:
    with suppress(ValueError):
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    return False


@lru_cache(maxsize=64)
def _names_this_machine(header: bytes) -> bool:
    with suppress(ValueError):
        host = urlsplit(f"//{header.decode()}").hostname
        return is_loopback(host) or host == socket.gethostname().lower()
    return False


def _admit(headers: dict[bytes, bytes], token: str | None, is_open: bool) -> None:
    """Without a token, it keeps out the pages in this machine's browser. Such a page may send no
    Origin, and may have pointed its own site's name at this machine."""
    if token is None:
        if b"origin" in headers or headers.get(b"sec-fetch-site", b"none") != b"none":
            raise _Refused(403, "a web page's requests need a server with a token")
        if not _names_this_machine(headers.get(b"host", b"")):
            raise _Refused(403, "without a token, Host must be localhost or its address")
    elif not is_open:
        scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
        if not hmac.compare_digest(given.strip(), token.encode()) or scheme.lower() != b"bearer":
            raise _Refused(401, "send the header Authorization: Bearer TOKEN")


def _check_path(raw: bytes) -> None:
    """Refuses an id that is not UTF-8. Decoding it anyway would merge units."""
    try:
        unquote_to_bytes(raw).decode()
    except UnicodeError as error:
        raise InputError("a unit's id must be percent-encoded UTF-8") from error


async def _body(receive: Receive, declared: int) -> bytes:
    body = bytearray()
    while max(declared, len(body)) <= limits.SERVED_BYTES:
        if len(body) <= QUICK_BYTES:  # so little is held that it needs no timer
            message = await receive()
        else:
            try:
                message = await asyncio.wait_for(receive(), _PATIENCE)
            except TimeoutError as error:
                raise _Refused(408, "the rest of the body did not arrive") from error
        if message["type"] != "http.request":
            raise _Refused(408, "the client has gone")
        body += message.get("body", b"")
        if not message.get("more_body") and len(body) <= limits.SERVED_BYTES:
            return bytes(body)
    raise TooLarge(f"the body passes the limit of {limits.SERVED_BYTES:,} bytes")


class _Route:
    """Holds one method of one path, and its metrics. Those name the path's pattern, and no unit."""

    def __init__(self, name: str, job: Job, counts: Any, seconds: Any) -> None:
        self.verb, self.path = name.split()
        self.pattern = re.compile(re.escape(self.path).replace(r"\{id\}", "(?P<id>.*)"), re.DOTALL)
        self.job = job
        self.timer = seconds.labels(name)
        self.counter = cache(partial(counts.labels, name))


def _telling(answer: Callable[[], dict | bytes]) -> Job:
    async def job(unit: None, body: bytes) -> dict | bytes:
        return answer()

    return job


def _working(work: Callable[[Any, bytes], Awaitable[dict]]) -> Job:
    """Adds to the answer of some work the warnings that it gave."""

    async def job(unit: str | None, body: bytes) -> dict:
        with collected(quiet=True) as warnings, limits.grid_of(limits.SERVED_STEPS):
            answer = await work(unit, body)
        return answer | {"warnings": list(dict.fromkeys(warnings))}

    return job


class Application:
    """Serves the routes. With a `token`, every one but /healthz needs it."""

    def __init__(self, fitted: Fitted, service: UnitService, token: str | None) -> None:
        registry = prometheus.CollectorRegistry()
        units = prometheus.Gauge("ctfast_units", "Units that are held.", registry=registry)
        units.set_function(service.units.caches.__len__)
        counts = prometheus.Counter(
            "ctfast_requests", "Answers.", ["route", "status"], registry=registry
        )
        seconds = prometheus.Histogram(
            "ctfast_request_seconds",
            "Time to answer.",
            ["route"],
            registry=registry,
            buckets=_SECONDS,
        )
        jobs = {
            "POST /v1/units/{id}/rows": _working(service.write),
            "POST /v1/units/{id}/predict": _working(service.predict_units),
            "POST /v1/rows": _working(service.write),
            "POST /v1/units/predict": _working(service.predict_units),
            "PUT /v1/units/{id}/rows": _working(partial(service.write, afresh=True)),
            "DELETE /v1/units/{id}": _working(lambda unit, _: service.remove(unit)),
            "GET /v1/units/{id}/rows": _working(lambda unit, _: service.read(unit)),
            "POST /v1/predict": _working(lambda _, body: service.predict(body)),
            "GET /healthz": _telling(lambda: {"status": "ok"}),
            "GET /v1/model": _telling(partial(model_facts, fitted)),
            "GET /metrics": _telling(partial(prometheus.generate_latest, registry)),
            "GET /openapi.json": _telling(partial(openapi, fitted, token is not None)),
        }
        self._routes = [_Route(name, job, counts, seconds) for name, job in jobs.items()]
        self._token = token

    def _methods(self, path: str) -> str:
        """Lists the methods of the most specific route that has this path."""
        found = [x for x in self._routes if x.pattern.fullmatch(path)]
        most = max((x.path.count("/") for x in found), default=0)
        methods = ", ".join(x.verb for x in found if x.path.count("/") == most)
        return methods.replace("GET", "GET, HEAD")

    def _find(self, verb: str, path: str) -> tuple[_Route, str | None]:
        """Gives a request's route, and any unit's id in its path."""
        verb = "GET" if verb == "HEAD" else verb
        for route in self._routes:
            if route.verb == verb and (match := route.pattern.fullmatch(path)):
                return route, match.groupdict().get("id")
        if allowed := self._methods(path):
            raise _Refused(405, f"this path takes {allowed}")
        raise _Refused(404, "there is no such route; /openapi.json lists them")

    async def __call__(self, scope: dict, receive: Receive, send: Callable) -> None:
        start = time.perf_counter()
        route = None
        try:
            route, unit = self._find(scope["method"], scope["path"])
            headers = dict(scope["headers"])
            _admit(headers, self._token, is_open=route.path == "/healthz")
            _check_path(scope["raw_path"])
            body = await _body(receive, int(headers.get(b"content-length", 0)))
            status, answer = 200, await route.job(unit, body)
            text = answer if isinstance(answer, bytes) else orjson.dumps(answer, str)
        except Exception as error:
            status, message = _refusal(error)
            text = orjson.dumps(answer := {"error": message})
        if route:
            route.timer.observe(time.perf_counter() - start)
            route.counter(status).inc()
        kind = b"text/plain; charset=utf-8" if text is answer else b"application/json"
        fields = [(b"content-type", kind), (b"content-length", b"%d" % len(text))]
        if status == 401:
            fields.append((b"www-authenticate", b"Bearer"))
        if status == 405:
            fields.append((b"allow", self._methods(scope["path"]).encode()))
        await send({"type": "http.response.start", "status": status, "headers": fields})
        await send({"type": "http.response.body", "body": text})
