"""Writes a file whole or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ctfast.base.errors import InputError


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"path must name a file, but is of the type {type(path).__name__}")
    return Path(path).expanduser()


def check_writable(path: Path) -> None:
    """Lets a long job fail before it starts."""
    if path.exists() and not path.is_file():
        raise InputError(f"cannot write {path}: it is not a regular file")
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"cannot write {path}: the folder {path.parent} is not writable")


@contextmanager
def replacing(path: str | os.PathLike) -> Iterator[Path]:
    """Yields a temporary path that replaces `path` if the block succeeds."""
    target = as_path(path).resolve()
    check_writable(target)
    try:
        # A folder, so that the file has its final name, which compressed formats record.
        with tempfile.TemporaryDirectory(prefix=".ctfast-", dir=target.parent) as folder:
            temporary = Path(folder, target.name)
            yield temporary
            with temporary.open("rb") as file:
                os.fsync(file.fileno())
            if target.exists():
                temporary.chmod(target.stat().st_mode)
            temporary.replace(target)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error
