"""A real server in a process of its own, and a plain client for it."""

import asyncio
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path
from typing import Any


class Client:
    """One connection, which is kept open."""

    def __init__(self, port: int, headers: dict[str, str] | None = None) -> None:
        self.connection = HTTPConnection("127.0.0.1", port, timeout=60)
        self._headers = {"Content-Type": "application/json"} | (headers or {})

    def __call__(self, method: str, path: str, body: Any = None) -> tuple[int, Any]:
        """The status and the answer. A body of bytes goes as it is."""
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        self.connection.request(method, path, data, self._headers)
        response = self.connection.getresponse()
        text = response.read().decode()
        is_json = response.headers["Content-Type"] == "application/json"
        return response.status, json.loads(text) if is_json else text

    def ok(self, method: str, path: str, body: Any = None) -> Any:
        status, answer = self(method, path, body)
        if status != 200:
            raise AssertionError(f"{method} {path} gave {status}: {answer}")
        return answer


async def _post_in_turn(port: int, requests: list[tuple[str, bytes]]) -> None:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    for path, body in requests:
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        writer.write(head.encode() + body)
        answer = await reader.readuntil(b"\r\n\r\n")
        length = re.search(rb"content-length: (\d+)", answer, re.IGNORECASE)
        if not (length and answer.startswith(b"HTTP/1.1 200")):
            raise AssertionError(f"POST {path} gave {answer!r}")
        await reader.readexactly(int(length[1]))
    writer.close()


def load(port: int, clients: list[list[tuple[str, bytes]]]) -> None:
    """Posts each client's (path, body) requests in turn, on a connection of its own. One process
    does it all and parses no JSON, as a load generator does, to leave the machine to the server."""

    async def together() -> None:
        await asyncio.gather(*(_post_in_turn(port, requests) for requests in clients))

    asyncio.run(together())


@contextmanager
def served(
    model: Path, *options: object, folders: list[Path] | None = None
) -> Iterator[tuple[subprocess.Popen, int]]:
    """The process, whose `stderr` has the rest of its log, and its port. The server is this
    tree's, or that of a commit in those `folders`."""
    command = [sys.executable, "-m", "ctfast", "serve", model, "--port", "0", *options]
    environment = dict(os.environ)
    if folders:  # without -S, the hook of an editable install would import this tree
        command[1:1] = ["-P", "-S"]
        environment["PYTHONPATH"] = os.pathsep.join(map(str, [*folders, *sys.path]))
    with subprocess.Popen(
        list(map(str, command)), stderr=subprocess.PIPE, text=True, env=environment
    ) as process:
        try:
            assert process.stderr
            said = []
            while line := process.stderr.readline():
                if port := re.search(r"http://.*:(\d+)$", line):
                    yield process, int(port[1])
                    return
                said.append(line)
            raise AssertionError(f"the server did not start: {''.join(said)}")
        finally:
            process.kill()
