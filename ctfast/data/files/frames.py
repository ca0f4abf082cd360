"""Reads tables whose columns have types: frames, Parquet, and the files of Stata, SPSS, SAS and R.

A column with value labels is read as its labels, and then judged as text would be. One that is
never categorical keeps its codes if they are evenly spaced, and do not stand for yes and no.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from ctfast.base.errors import InputError, listing
from ctfast.data.cells import RawColumns, Wanted, header_scores, level_of, locate, unit_key
from ctfast.data.files.text import as_given

_DURATION_FORMATS = re.compile("[DM]?TIME|HHMM")  # as SPSS and SAS name them
# Those of dates that pyreadstat does not know, such as the ones that show only a month or a year.
_DATE_FORMATS = re.compile(
    r"((DDMM|MMDD|MON|MM)YY|YY(MMDD|MM|MON|QR?)|YEAR|W(ORD|EEK)DAT[EX]|JULIAN|NLDATE|MOYR|[QW]K?YR)"
    r"[BCDNPS]?[\d.]*"
)
READSTAT = {".sav": "sav", ".zsav": "sav", ".por": "por", ".sas7bdat": "sas7bdat", ".xpt": "xport"}


def from_pandas(frame: pd.DataFrame, wanted: Wanted, where: str) -> RawColumns:
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    if levels:
        frame = frame.reset_index(levels)
    found = locate(frame.columns.tolist(), wanted.names, where, wanted.optional)
    return {name: frame.iloc[:, position] for name, position in found.items()}


def _from_arrow(table: Any, wanted: Wanted, where: str) -> RawColumns:
    """Keeps a label's whole numbers whole beside a null, since floats would merge long ids."""
    columns = {}
    for name, position in locate(table.column_names, wanted.names, where, wanted.optional).items():
        column = table[position]
        if pa.types.is_dictionary(column.type):  # Polars has unsigned codes, and pandas has not
            column = column.cast(pa.dictionary(pa.int32(), column.type.value_type))
        is_label = name in wanted.labels
        columns[name] = column.to_pandas(date_as_object=False, integer_object_nulls=is_label)
    return columns


def from_frame(frame: object, wanted: Wanted) -> RawColumns:
    if isinstance(frame, pd.DataFrame):
        return from_pandas(frame, wanted, "the table")
    if not hasattr(frame, "__arrow_c_stream__") or isinstance(frame, pd.Series):
        hint = "; collect() it first" if hasattr(frame, "collect") else ""
        raise InputError(f"a table must be a DataFrame or a path, not {type(frame).__name__}{hint}")
    try:
        return _from_arrow(pa.table(frame), wanted, "the table")
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise InputError(f"cannot read this {type(frame).__name__}: {error}") from error


def open_parquet_folder(path: Path, wanted: Wanted) -> tuple[Any, Callable[[Any], RawColumns]]:
    """Gives a folder of Parquet files as an Arrow dataset, and a function that reads it or any
    fragment of it. A value in a name such as site=007 is read as in a CSV."""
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

    def read(source: Any) -> RawColumns:
        own_schema = {"schema": schema} if isinstance(source, dataset.Fragment) else {}
        table = source.to_table(columns=[*stored.values()], **own_schema)
        from_names = {name: as_given(table[x]) for name, x in stored.items() if x in keys}
        return _from_arrow(table, wanted, str(path)) | from_names

    return dataset.dataset(path, schema, partitioning=partitioning), read


@contextmanager
def _reader(package: str, path: Path) -> Iterator[Any]:
    """Imports an optional package, and reports its own errors as those of a damaged file."""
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


def _keeps_codes(name: str, column: pd.Series, labelled: pd.Series, wanted: Wanted) -> bool:
    """Tells whether numbers have evenly spaced codes, so that none can be a mark like 99 or -1."""
    if name not in wanted.numeric or column.dtype.kind not in "if":
        return False
    codes = column.dropna().drop_duplicates().sort_values()
    is_flag = {level_of(x) for x in labelled.unique() if isinstance(x, str)} >= {"0", "1"}
    return codes.min() >= 0 and codes.diff().nunique() < 2 and not is_flag


def _told_apart(labels: dict[Any, str]) -> dict[Any, str]:
    """Makes value labels distinct: one that an earlier code has too gets its own code after it."""
    first: dict[str | None, object] = {}
    apart = {}
    for code, label in sorted(labels.items()):
        level = level_of(label)
        repeats = first.setdefault(level, code) != code and level is not None
        apart[code] = f"{label} ({unit_key(code)})" if repeats else label
    return apart


def _with_labels(column: pd.Series, labels: dict[Any, str]) -> pd.Series:
    return column.map(lambda code: labels.get(code, code))


def _used(header: list[str], wanted: Wanted, path: Path) -> list[str]:
    """Names the file's wanted columns, so that a fault in another cannot stop the reading."""
    return [header[x] for x in locate(header, wanted.names, str(path), wanted.optional).values()]


def read_stata(path: Path, wanted: Wanted) -> RawColumns:
    with pd.read_stata(path, iterator=True) as reader:
        used = _used(list(reader.variable_labels()), wanted, path)
        # pandas does not say which labels go with which column, so it applies them itself. It
        # needs them to differ, so each stands in as its place in a list.
        texts: list[str] = []
        for labels in reader.value_labels().values():
            for code, label in _told_apart(labels).items():
                labels[code] = f"label {len(texts)}"
                texts.append(label)
        frame = reader.read(columns=used)
    real = {f"label {place}": text for place, text in enumerate(texts)}
    coded = pd.read_stata(path, convert_categoricals=False, columns=used)
    columns = from_pandas(coded, wanted, str(path))
    for name, column in columns.items():
        if isinstance(frame[column.name].dtype, pd.CategoricalDtype):
            labelled = _with_labels(frame[column.name].astype(object), real)
            columns[name] = column if _keeps_codes(name, column, labelled, wanted) else labelled
    return columns


def read_spss_or_sas(path: Path, wanted: Wanted) -> RawColumns:
    with _reader("pyreadstat", path) as pyreadstat:
        read = getattr(pyreadstat, f"read_{READSTAT[path.suffix.lower()]}")
        _, about = read(str(path), metadataonly=True)
        used = _used(about.column_names, wanted, path)
        kinds = {name: about.original_variable_types.get(name) or "" for name in used}
        dates = [kind for kind in kinds.values() if _DATE_FORMATS.fullmatch(kind)]
        read = partial(read, str(path), usecols=used)
        frame, about = read(dates_as_pandas_datetime=True, extra_date_formats=dates)
        if times := [name for name, kind in kinds.items() if _DURATION_FORMATS.match(kind)]:
            seconds, _ = read(disable_datetime_conversion=True)  # or a day wraps around
            frame[times] = seconds[times].apply(pd.to_timedelta, unit="s")
    columns = from_pandas(frame, wanted, str(path))
    for name, column in columns.items():
        if labels := about.variable_value_labels.get(column.name):
            labelled = _with_labels(column, _told_apart(labels))
            columns[name] = column if _keeps_codes(name, column, labelled, wanted) else labelled
    return columns


def _from_integer64(column: pd.Series) -> pd.Series:
    """Reads R's integer64, whose bits are stored as a double's, and so look like tiny numbers."""
    if column.dtype != float or not column.abs().between(0, np.finfo(float).tiny, "neither").any():
        return column
    whole = column.to_numpy().view(np.int64)
    return pd.Series(whole, column.index, "Int64").mask(whole == np.iinfo(np.int64).min)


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
    columns = from_pandas(frames[best[0]], wanted, str(path))
    return {name: _from_integer64(column) for name, column in columns.items()}
