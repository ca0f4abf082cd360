"""Writes a file whole or not at all."""

import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ctfast.base.errors import InputError

_PREFIX = ".ctfast-"
_JUST_MADE = 60  # seconds, in which an empty folder may not have been locked yet


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"path must name a file, but is of the type {type(path).__name__}")
    return Path(path).expanduser()


def check_writable(path: Path) -> None:
    """Refuses a path that cannot be written, so that a long job fails before it starts."""
    if path.exists() and not path.is_file():
        raise InputError(f"cannot write {path}: it is not a regular file")
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"cannot write {path}: the folder {path.parent} is not writable")


@contextmanager
def locked(folder: Path) -> Iterator[bool | None]:
    """Tries to lock a folder. It yields whether it could, or None if the file system has no locks.
    A lock never outlives its process."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    got: bool | None = True
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        got = False if isinstance(error, BlockingIOError) else None
    try:
        yield got
    finally:
        os.close(descriptor)


def _clear_abandoned(parent: Path) -> None:
    """Removes what killed writes have left. One that is going on holds its folder's lock."""
    for folder in parent.glob(f"{_PREFIX}{'[a-z0-9_]' * 8}"):
        with suppress(OSError):
            begun = any(folder.iterdir()) or time.time() - folder.stat().st_mtime > _JUST_MADE
            if begun:
                with locked(folder) as abandoned:
                    if abandoned:
                        shutil.rmtree(folder)


@contextmanager
def replacing(path: str | os.PathLike, *, private: bool = False) -> Iterator[Path]:
    """Yields a temporary path that replaces `path` if the block succeeds. The file keeps its
    permissions, unless it is to be `private` to its owner."""
    target = as_path(path).resolve()
    check_writable(target)
    _clear_abandoned(target.parent)
    try:
        # A folder, so that the file has its final name, which compressed formats record.
        with (
            tempfile.TemporaryDirectory(prefix=_PREFIX, dir=target.parent) as folder,
            locked(Path(folder)),
        ):
            temporary = Path(folder, target.name)
            yield temporary
            with temporary.open("rb") as file:
                os.fsync(file.fileno())
                with suppress(AttributeError, OSError):  # macOS needs this to reach the disk itself
                    fcntl.fcntl(file, fcntl.F_FULLFSYNC)  # type: ignore[attr-defined,unused-ignore]
            if private or target.exists():
                temporary.chmod(0o600 if private else target.stat().st_mode)
            temporary.replace(target)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error
