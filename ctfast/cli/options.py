"""The options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ctfast.base.atomic import check_writable
from ctfast.base.errors import InputError
from ctfast.cli.syntax import parse_plans


def option(text: str, shown: str | bool = True) -> Any:
    """An option's help, and what to show for a default of None."""
    return Option(help=text, show_default=shown)


Repeated = list[str] | None
FORMATS = "a CSV (also compressed), Parquet, Excel, Stata, SPSS, SAS or R file"
ModelFile = Annotated[Path, Argument(metavar="MODEL", help="A file written by ctfast fit.")]
Horizon = Annotated[int, option("How many steps ahead to predict.")]
Out = Annotated[
    Path | None, option("Write here (.csv, .tsv, .parquet, .xlsx), not to standard output.")
]
Backend = Annotated[str, option("auto, cpu (C++), triton or reference (plain PyTorch).")]
Device = Annotated[str, option("cpu, cuda or cuda:N.")]
Progress = Annotated[bool, option("Show progress on standard error.")]
ORIGINS = "Times of the last row to read: last, first, all, a list 12,24 or a range 5:42."
History = Annotated[Path, Argument(help=f"The rows so far: {FORMATS}.")]
Origins = Annotated[str | None, Option(help=ORIGINS, show_default="last")]
Plan = Annotated[
    list[str] | None,
    Option(
        metavar="NAME:TREATMENT=VALUES",
        help="One value, or one for each step: wean:vent=1,1,0. Join treatments with ';'. "
        "Repeatable. With G-computation also a rule, 'guard:vent=1 if dbp < 55 else 0', or "
        "usual:natural.",
    ),
]
Plans = Annotated[Path | None, option("A table with the columns plan, step and the treatments.")]
Draws = Annotated[int | None, option("G-computation: futures for each history.", "100")]
Seed = Annotated[int, option("G-computation: seeds the draws.")]
By = Annotated[str | None, option("Give effects for the subgroups of this column.")]
Baseline = Annotated[str | None, option("Compare the other plans with this.", "the first")]
Weights = Annotated[str | None, option("The column of each unit's survey weight.")]


def check_out(out: Path | None, *inputs: Path | None) -> None:
    if out is not None:
        check_writable(out)
        if out.exists() and any(path and path.exists() and out.samefile(path) for path in inputs):
            raise InputError(f"the output {out} is also an input; choose another name")


def given_plans(plan: list[str] | None, plans: Path | None) -> Any:
    if bool(plan) == bool(plans):
        raise InputError("give either --plan, once for each plan, or --plans FILE")
    return plans or parse_plans(plan or [])


def table_writer(out: Path | None, *inputs: Path | None) -> Callable[[Any], None]:
    """Checks `out` before any work is done, and gives the function that writes a table to it."""
    from ctfast.table.output import check_format, write_table

    check_out(out, *inputs)
    check_format(out)
    return lambda table: write_table(table, out)
