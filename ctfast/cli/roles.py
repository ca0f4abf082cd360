"""The options that say how to read a table, for the commands that learn from one."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ctfast.base.errors import InputError
from ctfast.cli.options import FORMATS, Columns, option
from ctfast.cli.syntax import parse_names, parse_ranges

_LISTS = (
    "treatments",
    "outcomes",
    "events",
    "censored",
    "covariates",
    "static",
    "categorical",
    "summed",
)


def _columns(text: str) -> Any:
    return Option(metavar="A,B,...", help=text)


def _named_columns(table: Path, given: list[str]) -> list[str]:
    """Names between commas, unless the table has one column of that whole name."""
    if len(given) == 1 and "," in given[0]:
        from ctfast.table.files import read_columns
        from ctfast.table.names import Wanted

        with suppress(InputError):
            return list(read_columns(table, Wanted(given, given)))
    return parse_names(given)


Table = Annotated[Path, Argument(help=f"One row for each unit and time: {FORMATS}.")]
Unit = Annotated[list[str], _columns("The column, or columns, that say whose row it is.")]
Time = Annotated[str, option("The column of whole numbers or dates; or START,STOP with --every.")]
Treatments = Annotated[list[str], _columns("What was given after each row's measurements.")]
Outcomes = Annotated[Columns, _columns("The numbers to predict.")]
Events = Annotated[Columns, _columns("0/1 columns that end a unit, such as death.")]
Censored = Annotated[Columns, _columns("0/1 columns that mark a unit as lost.")]
Covariates = Annotated[Columns, _columns("Other columns that change over time.")]
Static = Annotated[Columns, _columns("Columns that are fixed for a unit.")]
Categorical = Annotated[Columns, _columns("Columns whose numbers are codes.")]
Valid = Annotated[
    Columns,
    Option(metavar="A=LOW:HIGH", help="Values outside count as not measured. Repeatable."),
]
MissingTreatment = Annotated[str, option("error, zero or previous.")]
DateFormat = Annotated[str | None, option("Such as %d/%m/%Y, for ambiguous dates.")]
Every = Annotated[
    str | None,
    option("Bin irregular times, or cut start-stop rows: 1h, 7D, '1 month' or a number."),
]
Summed = Annotated[Columns, _columns("With --every: treatments to add up within a bin.")]
TreatmentTiming = Annotated[
    str | None,
    option(
        "next-row: a row's treatment follows its measurements. same-row: it precedes them. "
        "within-row: it follows the covariates and precedes the outcomes.",
        "next-row; within-row with a start and a stop",
    ),
]


def parse_roles(table: Path, given: dict[str, Any]) -> dict[str, Any]:
    """A command's options, with the roles as the Python API takes them."""
    parsed: dict[str, Any] = {role: parse_names(given[role]) for role in _LISTS}
    parsed["unit"] = _named_columns(table, given["unit"])
    times = _named_columns(table, [given["time"]])
    parsed["time"] = times if len(times) > 1 else given["time"]
    parsed["valid"] = parse_ranges("--valid", given["valid"])
    return given | parsed
