"""Declares the options that commands share, and parses their syntax. No text is evaluated."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ctfast.base import limits
from ctfast.base.atomic import check_writable
from ctfast.base.errors import InputError


def parse_names(given: list[str] | None) -> list[str]:
    """Gives the names in an option, which may list them between commas, be repeated, or both."""
    return [name.strip() for text in given or [] for name in text.split(",") if name.strip()]


def parse_ranges(
    option: str, given: list[str] | None
) -> dict[str, tuple[float | None, float | None]]:
    ranges: dict[str, tuple[float | None, float | None]] = {}
    for text in parse_names(given):
        name, _, bounds = text.rpartition("=")
        try:
            low, high = (float(bound) if bound.strip() else None for bound in bounds.split(":"))
        except ValueError:
            name = ""
        if not name:
            raise InputError(
                f"{option} must look like dbp=20:200, or dbp=20: for one bound, not {text!r}"
            )
        if name.strip() in ranges:
            raise InputError(f"{option} gives two ranges for {name!r}; keep one")
        ranges[name.strip()] = (low, high)
    return ranges


def parse_plans(given: list[str]) -> dict[str, Any]:
    plans: dict[str, Any] = {}
    for text in given:
        name, _, body = (part.strip() for part in text.partition(":"))
        if name in plans:
            raise InputError(f"two plans are called {name!r}; give each its own name")
        if name and body.lower() == "natural":
            plans[name] = body
            continue
        parts = [part.partition("=") for part in body.split(";") if part.strip()]
        complete = all(treatment.strip() and values.strip() for treatment, _, values in parts)
        if not (name and parts and complete):
            raise InputError(
                f"--plan must look like wean:vent=1,1,0 or 'both:vent=1;dose=2.5', not {text!r}"
            )
        plans[name] = {}
        for treatment, _, values in parts:
            if treatment.strip() in plans[name]:
                raise InputError(f"the plan {name!r} gives {treatment!r} twice; keep one")
            regime = [value.strip() for value in values.split(",")]
            plans[name][treatment.strip()] = regime if len(regime) > 1 else regime[0]
    return plans


def parse_choices(option: str, given: list[str] | None) -> dict[str, list[str]]:
    """Reads texts such as dose=0,1,2 as a list of values for each treatment."""
    choices: dict[str, list[str]] = {}
    for text in given or []:
        name, _, values = (part.strip() for part in text.partition("="))
        if not name or not parse_names([values]) or name in choices:
            raise InputError(
                f"{option} must look like dose=1, once for each treatment, not {text!r}"
            )
        choices[name] = parse_names([values])
    return choices


def parse_costs(given: list[str] | None) -> dict[str, float | dict[str, float]]:
    costs: dict[str, float | dict[str, float]] = {}
    for name, values in parse_choices("--cost", given).items():
        try:
            priced = {level: float(x) for level, _, x in (text.rpartition(":") for text in values)}
        except ValueError:
            priced = {}
        if len(priced) < len(values) or ("" in priced and len(priced) > 1):
            raise InputError(
                f"--cost must look like vent=1 or drug=low:1,high:2, not {','.join(values)!r}"
            )
        costs[name] = priced.get("", priced)
    return costs


def parse_origins(text: str | None) -> str | list[str | int] | None:
    if text is None or text in ("last", "first", "all"):
        return text
    if not re.search(r"\d", text) or (text.isidentifier() and not re.match(r"PT?\d", text)):
        return text  # no time, so the name of a column
    origins: list[str | int] = []
    for part in text.split(","):
        if span := re.fullmatch(r"\s*(-?\d{1,18}):(-?\d{1,18})(?::([1-9]\d{0,17}))?\s*", part):
            times = range(int(span[1]), int(span[2]) + 1, int(span[3] or 1))
            if not 0 < len(times) <= limits.STEPS - len(origins):
                raise InputError(
                    f"the origins {part!r} must rise, and number at most {limits.STEPS:,}"
                )
            origins += times
        else:
            origins.append(part.strip())
    return origins


def parse_context(text: str) -> int | str | None:
    if text in ("auto", "none"):
        return None if text == "none" else text
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise InputError(f"--context must be a number of steps, none or auto, not {text!r}")
    return int(text)


def option(text: str, shown: str | bool = True) -> Any:
    """Declares an option by its help, and by what to show for a default of None."""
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
ORIGINS = "The last rows to read: last, first, all, a list 12,24, a range 5:42, or a 0/1 column."
History = Annotated[Path, Argument(help=f"The rows so far: {FORMATS}.")]
Origins = Annotated[str | None, option(ORIGINS, "last")]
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
    from ctfast.data.files.output import file_format, write_table

    check_out(out, *inputs)
    if out is not None:
        file_format(out)  # so that a wrong ending is refused
    return lambda table: write_table(table, out)
