"""Takes the wanted columns from a pandas frame, an Arrow table or a folder of Parquet files."""

from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from ctfast.base.errors import InputError, listing
from ctfast.table.cells import RawColumns
from ctfast.table.delimited import as_given
from ctfast.table.names import Wanted, locate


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
