"""Builds another commit beside this tree, and gives each a process that runs commit_jobs.py."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_ROOT = Path(__file__).parent.parent


def build(commit: str) -> list[Path]:
    """The folders with its `ctfast` and its `bench`. They are kept in build/ for the next run."""
    found = subprocess.check_output(["git", "rev-parse", f"{commit}^{{commit}}"], cwd=_ROOT)
    name = found.decode().strip()
    folder = _ROOT / "build" / "commits" / name
    installed = folder / "installed"
    source = folder / "source"
    if not installed.exists():
        source.mkdir(parents=True, exist_ok=True)
        subprocess.run(["git", "archive", "-o", folder / "source.tar", name], cwd=_ROOT, check=True)
        shutil.unpack_archive(folder / "source.tar", source)
        options = ["-qq", "--no-deps", "--no-build-isolation", "--target", str(installed)]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True)
    return [installed, source]


@dataclass(frozen=True)
class Worker:
    process: subprocess.Popen

    def _ask(self, line: str) -> Any:
        assert self.process.stdin and self.process.stdout
        print(line, file=self.process.stdin, flush=True)
        if not (answer := self.process.stdout.readline()):
            raise RuntimeError("the job failed in a worker, whose traceback is on stderr")
        return json.loads(answer)

    def prepare(self, *job: Any) -> list[float]:
        """Takes a job's name and arguments, and gives its results."""
        return self._ask(json.dumps(job))

    def seconds(self) -> float:
        return self._ask("")


@contextmanager
def worker(folders: list[Path] | None = None) -> Iterator[Worker]:
    """For this tree, or for a commit in those folders."""
    path = [_ROOT] if folders is None else folders
    # Without -S, the hook of an editable install would import this tree whatever the path.
    with subprocess.Popen(
        [sys.executable, "-P", "-S", str(_ROOT / "bench" / "commit_jobs.py")],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [*path, *sys.path]))},
    ) as process:
        yield Worker(process)
