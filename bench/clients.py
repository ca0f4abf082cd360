"""A real server in a process of its own, and a plain client for it."""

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
