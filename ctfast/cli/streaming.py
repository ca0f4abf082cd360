"""Runs `predict` and `evaluate` a part of a table at a time. Any ranks share the parts."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from ctfast.analysis.checks.scoring import pooled
from ctfast.base.errors import InputError
from ctfast.data.files import is_prepared
from ctfast.data.files.chunks import files_of
from ctfast.data.files.output import write_table
from ctfast.engine.backends import find_device
from ctfast.engine.train.processes import Processes, joined, launched_by_torchrun, own_device
from ctfast.model import Model
from ctfast.parts import each_part

_LARGE = 1 << 27  # bytes of files


def own(device: str) -> torch.device:
    """Gives this rank's device."""
    return own_device(find_device(device), launched_by_torchrun())


def _each(model: Model, table: Path, answer: partial, job: Callable, processes: Processes) -> list:
    """Gives the job each part's number and answers. `answer` holds the command's options."""
    return each_part(
        table,
        model._schema,
        lambda number, part: job(number, answer(part, progress=False)),
        progress=answer.keywords["progress"] and not processes.rank,
        origins=answer.keywords["origins"],
        processes=processes,
    )


def write_parts(model: Model, table: Path, answer: partial, folder: Path) -> None:
    """Writes a Parquet file of each part's answers, and lastly the empty file _SUCCESS."""

    def write(number: int, answers: pd.DataFrame) -> None:
        write_table(answers, folder / f"part-{number:06}.parquet")

    with joined(torch.device("cpu"), launched_by_torchrun()) as processes:
        try:
            folder.mkdir(exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot write {folder}: {error.strerror}") from error
        if processes.any(any(folder.iterdir())):
            raise InputError(f"{folder} holds other files; name a new or an empty folder")
        _each(model, table, answer, write, processes)
        (folder / "_SUCCESS").touch()


def evaluate(model: Model, table: Path, scores: partial) -> Any:
    """Scores a prepared folder, a folder of files or a large file in parts, and another at once."""
    files = [] if is_prepared(table) else files_of(table)
    is_parquet = all(x.suffix.lower() in (".parquet", ".pq") for x in files)
    is_small = sum(x.stat().st_size for x in files if x.exists()) < _LARGE
    with joined(torch.device("cpu"), launched_by_torchrun()) as processes:
        if files and is_small and (is_parquet or not table.is_dir()):
            return scores(table)
        return pooled(_each(model, table, scores, lambda _, found: found, processes))
