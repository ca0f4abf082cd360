"""Reads tables whose columns have types: frames, Parquet, and the files of Stata, SPSS, SAS and R.

A column with value labels is read as its labels, and then judged as text would be. One that is
never categorical keeps its codes if they are evenly spaced.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from ctfast.base.errors import InputError, listing
from ctfast.data.cells import RawColumns, Wanted, header_scores, level_of, locate, unit_key
from ctfast.data.files.text import as_given

_DURATION_FORMATS = re.compile("[DM]?TIME|HHMM")  # of the formats
READSTAT = {".sav": "sav", ".zsav": "sav", ".por": "por", ".sas7bdat": "sas7bdat", ".xpt": "xport"}


def from_pandas(frame: pd.DataFrame, wanted: Wanted, where: str) -> RawColumns:
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    if levels:
        frame = frame.reset_index(levels)
    found = locate(frame.columns.tolist(), wanted.names, where, wanted.optional)
    return {name: frame.iloc[:, position] for name, position in found.items()}


def _series(column: Any, is_label: bool) -> pd.Series:
    """Whole numbers beside a null stay whole in a label, since floats would merge long ids."""
    if pa.types.is_dictionary(column.type):  # Polars has unsigned codes, and pandas has not
        column = column.cast(pa.dictionary(pa.int32(), column.type.value_type))
    return column.to_pandas(date_as_object=False, integer_object_nulls=is_label)


def from_arrow(table: Any, wanted: Wanted, where: str) -> RawColumns:
    found = locate(table.column_names, wanted.names, where, wanted.optional)
    return {name: _series(table[at], name in wanted.labels) for name, at in found.items()}


def read_parquet_folder(path: Path, wanted: Wanted) -> RawColumns:
    """A value in a folder's name, as in site=007, is read as it would be in a text file."""
    from pyarrow import dataset

    plain = dataset.dataset(path)
    if not plain.files:
        raise InputError(f"the folder {path} holds no Parquet file")
    folders = {part for file in plain.files for part in Path(file).relative_to(path).parent.parts}
    keys = sorted({x.partition("=")[0] for x in folders if "=" in x} - set(plain.schema.names))
    named = pa.schema(dict.fromkeys(keys, pa.string()))
    # Every file has a say in the types, or one whose column is all null could decide them.
    own = {fragment.path: fragment.physical_schema for fragment in plain.get_fragments()}
    schema = pa.unify_schemas([*own.values(), named], promote_options="permissive")
    partitioning = dataset.partitioning(named, flavor="hive")
    found = locate(schema.names, wanted.names, str(path), wanted.optional)
    stored = {name: schema.names[position] for name, position in found.items()}
    for file, columns in own.items():
        if lacking := set(stored.values()) - {*columns.names, *keys}:
            raise InputError(f"{file} lacks {listing(sorted(lacking))}, which other files have")
    table = dataset.dataset(path, schema, partitioning=partitioning).to_table([*stored.values()])
    from_names = {name: as_given(table[x]) for name, x in stored.items() if x in keys}
    return from_arrow(table, wanted, str(path)) | from_names


@contextmanager
def _reader(package: str, path: Path) -> Iterator[Any]:
    """An optional package, whose own errors are those of a damaged file."""
    try:
        module = import_module(package)
    except ImportError as error:
        raise InputError(f"reading {path} needs {package}: pip install 'ctfast[stats]'") from error
    try:
        yield module
    except Exception as error:
        if not type(error).__module__.startswith(package):
            raise
        raise InputError(f"cannot read the table {path}: {error}") from error


def _evenly_spaced(column: pd.Series) -> bool:
    """Whether a column's codes are evenly spaced, so that none can be a mark like 99 or -1."""
    codes = column.dropna().drop_duplicates().sort_values()
    return column.dtype.kind in "if" and codes.min() >= 0 and codes.diff().nunique() < 2


def _labelled(columns: RawColumns, wanted: Wanted) -> RawColumns:
    return {
        name: column
        for name, column in columns.items()
        if not (name in wanted.numeric and _evenly_spaced(column))
    }


def _told_apart(labels: dict[Any, str]) -> dict[Any, str]:
    """A label that an earlier code has too gets its own code after it."""
    first: dict[str | None, object] = {}
    apart = {}
    for code, label in sorted(labels.items()):
        level = level_of(label)
        repeats = first.setdefault(level, code) != code and level is not None
        apart[code] = f"{label} ({unit_key(code)})" if repeats else label
    return apart


def read_stata(path: Path, wanted: Wanted) -> RawColumns:
    columns = from_pandas(pd.read_stata(path, convert_categoricals=False), wanted, str(path))
    labelled = {name: column.name for name, column in _labelled(columns, wanted).items()}
    with pd.read_stata(path, iterator=True) as reader:
        # pandas does not say which labels go with which column, so it applies them itself. It
        # needs them to differ, so each stands in as its place in a list.
        texts: list[str] = []
        for labels in reader.value_labels().values():
            for code, label in _told_apart(labels).items():
                labels[code] = f"label {len(texts)}"
                texts.append(label)
        frame = reader.read(columns=list(labelled.values()))
    real = {f"label {place}": text for place, text in enumerate(texts)}
    for name, own in labelled.items():
        if isinstance(frame[own].dtype, pd.CategoricalDtype):
            columns[name] = _with_labels(frame[own].astype(object), real)
    return columns


def _with_labels(column: pd.Series, labels: dict[Any, str]) -> pd.Series:
    return column.map(lambda code: labels.get(code, code)) if labels else column


def read_spss_or_sas(path: Path, wanted: Wanted) -> RawColumns:
    with _reader("pyreadstat", path) as pyreadstat:
        read = getattr(pyreadstat, f"read_{READSTAT[path.suffix.lower()]}")
        frame, about = read(str(path), dates_as_pandas_datetime=True)
        kinds = about.original_variable_types
        if times := [name for name, kind in kinds.items() if _DURATION_FORMATS.match(kind or "")]:
            seconds, _ = read(str(path), disable_datetime_conversion=True)  # or a day wraps around
            frame[times] = seconds[times].apply(pd.to_timedelta, unit="s")
    columns = from_pandas(frame, wanted, str(path))
    for name, column in _labelled(columns, wanted).items():
        labels = about.variable_value_labels.get(column.name, {})
        columns[name] = _with_labels(column, _told_apart(labels))
    return columns


def read_r(path: Path, wanted: Wanted) -> RawColumns:
    """Reads the data frame that has the most of the names."""
    with _reader("pyreadr", path) as pyreadr:
        frames = pyreadr.read_r(str(path))
    if not frames:
        raise InputError(f"{path} holds no data frame")
    scores = [score for score, _ in header_scores(frames.values(), wanted.names)]
    best = [name for name, score in zip(frames, scores, strict=True) if score == max(scores)]
    if len(best) > 1 and max(scores) == len(wanted.names):
        raise InputError(f"both {best[0]!r} and {best[1]!r} in {path} have these columns; keep one")
    return from_pandas(frames[best[0]], wanted, str(path))
