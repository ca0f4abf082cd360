"""Defines the commands that learn from a table. Their flags are the Python functions' options."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ctfast import api
from ctfast.base.errors import InputError
from ctfast.base.options import Function, descriptions, options_of, show_options
from ctfast.cli import options
from ctfast.cli.options import FORMATS, Repeated, check_out, option, table_writer
from ctfast.data.table.roles import Names

Table = Annotated[Path, Argument(help=f"One row for each unit and time: {FORMATS}.")]
_LISTS = [x.name for x in options_of(api.fit) if x.annotation == Names]
_METAVARS = dict.fromkeys(["unit", *_LISTS], "A,B,...") | {"valid": "A=LOW:HIGH"}
# The flags whose type is not that of their Python option.
_TYPES: dict[str, Any] = dict.fromkeys(["time", "context", "every", "device", "baseline"], str)
_TYPES |= dict.fromkeys(_METAVARS, list[str]) | {"checkpoint": Path, "resume": bool}


def _with_flags_of(function: Callable) -> Callable[[Function], Function]:
    """Gives a command a flag for each of the function's options that it has not declared itself."""
    described = descriptions(function)
    flags = []
    for x in options_of(function):
        flag = Option(
            help=" ".join(described.get(x.name, "").split()), metavar=_METAVARS.get(x.name)
        )
        flags.append(x.replace(annotation=Annotated[_TYPES.get(x.name, x.annotation), flag]))
    return partial(show_options, flags)


def _named_columns(table: Path, given: list[str]) -> list[str]:
    """Splits names at commas, unless the table has one column of that whole name."""
    if len(given) == 1 and "," in given[0]:
        from ctfast.data.cells import Wanted
        from ctfast.data.files import read_columns

        with suppress(InputError):
            return list(read_columns(table, Wanted(given, given)))
    return options.parse_names(given)


def _with_roles_parsed(table: Path, flags: dict[str, Any]) -> dict[str, Any]:
    parsed: dict[str, Any] = {role: options.parse_names(flags[role]) for role in _LISTS}
    parsed["unit"] = _named_columns(table, flags["unit"])
    times = _named_columns(table, [flags["time"]])
    parsed["time"] = times if len(times) > 1 else flags["time"]
    parsed["valid"] = options.parse_ranges("--valid", flags["valid"])
    return flags | parsed


@_with_flags_of(api.fit)
def fit(
    table: Table,
    *,
    out: Annotated[Path, option("The model file to write, such as model.safetensors.")],
    **flags: Any,
) -> None:
    """Train a model on a table, and save it."""
    check_out(out, table)
    flags["context"] = options.parse_context(flags["context"])
    model = api.fit(table, **_with_roles_parsed(table, flags))
    import torch.distributed as dist

    if dist.is_available() and dist.is_initialized() and dist.get_rank():
        return
    model.save(out)
    if flags["progress"]:
        from ctfast.stored.record import kept_weights

        print(f"saved {kept_weights(model.settings['best_epoch'])} to {out}", file=sys.stderr)


@_with_flags_of(api.estimate)
def estimate(
    table: Table,
    *,
    plan: Annotated[
        Repeated,
        Option(
            metavar="NAME:TREATMENT=VALUES",
            help="Fixed, as wean:vent=1,1,0; a rule, 'guard:vent=1 if dbp < 55 else 0'; a shift, "
            "'more:dose=dose + 10'; or usual:natural. Join treatments with ';'. Repeatable.",
        ),
    ] = None,
    plans: options.Plans = None,
    origins: Annotated[str, option("Where the plans start: first, all, 12,24 or 5:42.")] = "first",
    out: Annotated[Path | None, option("Write the effects here; of one plan, its means.")] = None,
    means: Annotated[Path | None, option("Write each plan's means here.")] = None,
    support: Annotated[Path | None, option("Write how far the plans are followed here.")] = None,
    sensitivity: Annotated[Path | None, option("Write the sensitivity analysis here.")] = None,
    strength: Annotated[
        float | None, option("With --sensitivity: adjust for hidden confounding this strong.")
    ] = None,
    report: Annotated[Path | None, option("Write an HTML page of all of it here.")] = None,
    **flags: Any,
) -> None:
    """Estimate plans' average effects, doubly robust and with confidence intervals."""
    if strength is not None and sensitivity is None:
        raise InputError(
            "--strength needs --sensitivity, the file to write the adjusted effects to"
        )
    paths = [x.resolve() for x in (out, means, support, sensitivity, report) if x]
    if len(set(paths)) < len(paths):
        raise InputError("two results would be written to one file; give each its own name")
    check_out(report, table, plans)
    writers = {x: table_writer(x, table, plans) for x in (out, means, support, sensitivity)}
    flags = _with_roles_parsed(table, flags)
    flags |= {"plans": options.given_plans(plan, plans), "origins": options.parse_origins(origins)}
    result = api.estimate(table, **flags)
    # These two may be refused, so they come before any table is written.
    adjusted = result.sensitivity(strength) if sensitivity else None
    if report:
        result.report(report)
        if flags["progress"]:
            print(f"wrote {report}", file=sys.stderr)
    writers[out](result.effects if len(result.effects) else result.means)
    for path, found in ((means, result.means), (support, result.support), (sensitivity, adjusted)):
        if path:
            writers[path](found)
