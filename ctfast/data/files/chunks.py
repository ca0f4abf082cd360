"""Cuts the files of a table of any size into chunks, each of which can be read by itself."""

import codecs
import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from ctfast.base.errors import InputError
from ctfast.data.cells import RawColumns, Wanted
from ctfast.data.files import Table, is_prepared, naming_faults, read_columns, without_empty_rows
from ctfast.data.files.frames import open_parquet_folder
from ctfast.data.files.numerals import with_plain_numbers
from ctfast.data.files.text import header_of, opened, read_delimited

CHUNK_BYTES = 1 << 25  # of text, or of cells at 8 bytes each
_SMALL_FILE = 1 << 20  # bytes
_TEXT = re.compile(r".*\.(csv|tsv|txt)(\.(gz|bz2|xz|zip|zst))?", re.IGNORECASE)
_QUOTED_LINES = 1000  # a quote that stays open for longer is taken for a stray one


class Block(NamedTuple):
    """Describes some rows of one file."""

    file: str
    skipped: int  # the file's rows before it; in text, its lines
    size: int  # in bytes
    read: Callable[[Wanted], RawColumns]


def files_of(table: Table) -> list[Path]:
    """Lists a table's files. As in Arrow, a name that begins with . or _ is left out."""
    if not isinstance(table, str | os.PathLike):
        return []
    if not (path := Path(table).expanduser()).is_dir():
        return [path]
    walk = os.walk(path, followlinks=True)
    found = sorted(Path(folder, x).relative_to(path) for folder, _, names in walk for x in names)
    return [path / x for x in found if not any(part[0] in "._" for part in x.parts)]


def _text_blocks(path: Path, wanted: Wanted) -> Iterator[Block]:
    """Cuts text at the ends of rows, and gives each block the header."""

    def read(data: bytes, wanted: Wanted) -> RawColumns:
        with naming_faults(path):
            return without_empty_rows(read_delimited(path, wanted, data), wanted)

    header = b""
    skipped = 0
    with naming_faults(path), opened(path) as file:
        while data := file.read(CHUNK_BYTES):
            is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            lines = [data, file.read() if is_wide else file.readline()]
            quotes = sum(x.count(b'"') for x in lines)
            for line in islice(file, _QUOTED_LINES * (quotes % 2)):
                lines.append(line)
                if (quotes := quotes + line.count(b'"')) % 2 == 0:
                    break
            data = b"".join([header, *lines])
            yield Block(str(path), skipped, len(data), partial(read, data))
            header = header or header_of(data, wanted)
            skipped += data.count(b"\n", len(header))


def _parquet_blocks(path: Path, wanted: Wanted) -> Iterator[Block]:
    """Cuts a Parquet file, or a folder of them, into row groups."""

    def read(fragment: Any, wanted: Wanted) -> RawColumns:
        with naming_faults(fragment.path):
            columns = with_plain_numbers(read_fragment(fragment), wanted, fragment.path)
        return without_empty_rows(columns, wanted)

    with naming_faults(path):
        files, read_fragment = open_parquet_folder(path, wanted)
        for file in files.get_fragments():
            skipped = 0
            for group in file.split_by_row_group():
                rows = group.row_groups[0].num_rows
                yield Block(file.path, skipped, 8 * rows * len(wanted.names), partial(read, group))
                skipped += rows


def _has_row_groups(path: Path) -> bool:
    """Tells whether this is Parquet that is worth cutting."""
    if path.is_file():
        return path.suffix.lower() in (".parquet", ".pq") and path.stat().st_size > _SMALL_FILE
    return path.is_dir() and not is_prepared(path)


def _blocks(table: Table, wanted: Wanted) -> Iterator[Block]:
    files = files_of(table)
    texts = [x for x in files if _TEXT.fullmatch(x.name)]
    path = Path(table).expanduser() if isinstance(table, str | os.PathLike) else None
    if texts and (others := [x for x in files if not _TEXT.fullmatch(x.name)]):
        raise InputError(f"{others[0]} lies among CSV files; keep only the table's files in {path}")
    if texts:
        for file in texts:
            yield from _text_blocks(file, wanted)
    elif path and _has_row_groups(path):
        yield from _parquet_blocks(path, wanted)
    else:
        yield Block(str(path or "the table"), 0, 0, partial(read_columns, table))


def chunks_of(table: Table, wanted: Wanted) -> Iterator[list[Block]]:
    """Yields a table's chunks, always the same ones. Small files share a chunk."""
    chunk: list[Block] = []
    size = 0
    for block in _blocks(table, wanted):
        chunk.append(block)
        if (size := size + block.size) >= CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
