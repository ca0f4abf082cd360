"""The text of a file that may be compressed."""

import bz2
import codecs
import gzip
import lzma
import zipfile
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import IO, Any

import pyarrow as pa

from ctfast.base.errors import InputError, listing

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def _open_zip(path: Path, mode: str) -> IO[bytes]:
    archive = zipfile.ZipFile(path)
    files = [entry.filename for entry in archive.infolist() if not entry.is_dir()]
    names = [name for name in files if not PurePosixPath(name).name.startswith(".")]
    if len(names) != 1:
        raise InputError(f"{path} holds {len(names)} files ({listing(names, 5)}); keep one table")
    try:
        return archive.open(names[0])
    except RuntimeError as error:  # a password, or a method such as Deflate64
        raise InputError(f"cannot read {path}: {error}; unpack it first") from error


_OPENERS: dict[str, Callable[[Path, str], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _open_zip,
    ".zst": lambda path, mode: pa.input_stream(path, compression="zstd"),
}


def decoded(path: Path) -> tuple[bytes, bool]:
    """The text in UTF-8, and whether the file was taken for Windows-1252."""
    from charset_normalizer import from_bytes  # here, since only text files need it

    with _OPENERS.get(path.suffix.lower(), Path.open)(path, "rb") as file:
        data = file.read().removeprefix(codecs.BOM_UTF8)
    # A table is not prose, so the library gets no chunk to judge and heeds no "charset=" in a cell.
    # It then takes the first that fits every byte: a byte-order mark's, UTF-8, or Windows-1252.
    match = from_bytes(
        data, steps=1, chunk_size=0, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    if match is None or "\0" in str(match):
        raise InputError(f"{path} is not text in a known encoding; save it as CSV in UTF-8")
    return str(match).encode(), match.encoding == "cp1252"
