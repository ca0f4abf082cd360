"""Defines the commands that learn from a table, and those that ask a saved model something."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

import ctfast
from ctfast import api
from ctfast.base.errors import InputError
from ctfast.base.options import Function, descriptions, options_of, show_options
from ctfast.cli import options
from ctfast.cli.options import FORMATS, ORIGINS, Repeated, check_out, option, table_writer
from ctfast.data.table.roles import Names, read_roles

Table = Annotated[Path, Argument(help=f"One row for each unit and time: {FORMATS}.")]
_LISTS = [x.name for x in options_of(api.estimate) if x.annotation == Names]
_METAVARS = dict.fromkeys(["unit", *_LISTS], "A,B,...") | {"valid": "A=LOW:HIGH,..."}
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


def _is_first_rank() -> bool:
    import torch.distributed as dist

    return not (dist.is_available() and dist.is_initialized() and dist.get_rank())


def _with_roles_parsed(table: Path, flags: dict[str, Any]) -> dict[str, Any]:
    parsed: dict[str, Any] = {
        role: options.parse_names(flags[role]) for role in _LISTS if role in flags
    }
    parsed |= {x: _named_columns(table, flags[x]) for x in ("unit", "cluster") if flags.get(x)}
    times = _named_columns(table, [flags["time"]])
    parsed["time"] = times if len(times) > 1 else flags["time"]
    parsed["valid"] = options.parse_ranges("--valid", flags["valid"])
    return flags | parsed


@_with_flags_of(api.prepare)
def prepare(
    table: Annotated[Path, Argument(help=f"A folder of Parquet or CSV files, or {FORMATS}.")],
    *,
    out: Annotated[Path, option("The folder to write, such as stays.ctfast.")],
    **flags: Any,
) -> None:
    """Turn a table of any size into a folder that fit, predict and evaluate read in parts."""
    data = api.prepare(table, out, **_with_roles_parsed(table, flags))
    if flags["progress"] and _is_first_rank():
        print(f"prepared {len(data):,} rows in {out}", file=sys.stderr)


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
    from ctfast.data.files import is_prepared

    if is_prepared(table):
        unset = (x.name for x in options_of(read_roles) if flags[x.name] in (None, x.default))
        flags = {name: flags[name] for name in flags.keys() - unset}
    elif lacking := [x for x in ("unit", "time", "treatments") if flags[x] is None]:
        raise InputError(f"the option --{lacking[0]} is missing; only a prepared folder needs none")
    else:
        flags = _with_roles_parsed(table, flags)
    model = api.fit(table, **flags)
    if not _is_first_rank():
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
            "'more:dose=dose + 10'; a cap, 'cap:dose=2 if natural > 2 else natural'; or "
            "usual:natural. Join treatments with ';'. Repeatable.",
        ),
    ] = None,
    plans: options.Plans = None,
    origins: Annotated[
        str, option("Where plans start: first, all, 12,24, 5:42 or a 0/1 column.")
    ] = "first",
    out: Annotated[Path | None, option("Write the effects here; of one plan, its means.")] = None,
    means: Annotated[Path | None, option("Write each plan's means here.")] = None,
    support: Annotated[Path | None, option("Write how far the plans are followed here.")] = None,
    sensitivity: Annotated[Path | None, option("Write the sensitivity analysis here.")] = None,
    influence: Annotated[Path | None, option("Write each unit's influence values here.")] = None,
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
    paths = [x.resolve() for x in (out, means, support, sensitivity, influence, report) if x]
    if len(set(paths)) < len(paths):
        raise InputError("two results would be written to one file; give each its own name")
    check_out(report, table, plans)
    writers = {
        x: table_writer(x, table, plans) for x in (out, means, support, sensitivity, influence)
    }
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
    if influence:
        writers[influence](result.influence)


def _passed_on(context: Context, *handled: str) -> dict[str, Any]:
    """Gives the flags that a command leaves to the model's method, which has the same names."""
    handled = ("model", "out", "device", "backend", *handled)
    given = {name: value for name, value in context.params.items() if name not in handled}
    return given | {"origins": options.parse_origins(given["origins"])}


def predict(
    model: options.ModelFile,
    history: options.History,
    horizon: options.Horizon,
    plan: options.Plan = None,
    plans: options.Plans = None,
    origins: options.Origins = None,
    baseline: Annotated[str | None, option("Give differences from this plan.")] = None,
    average: Annotated[bool, option("Give the mean of those differences.")] = False,
    by: options.By = None,
    weights: Annotated[str | None, option("The column of each unit's survey weight.")] = None,
    interval: Annotated[
        float | None,
        option("Such as 0.9: bounds of each outcome, or with --average, of the effect."),
    ] = None,
    hazards: Annotated[
        bool, option("Give each event's hazard at a step, not its risk by then.")
    ] = False,
    calibrate: Annotated[
        Path | None, option("Take the paper's method's intervals from these unseen records.")
    ] = None,
    draws: options.Draws = None,
    seed: options.Seed = 0,
    out: options.Out = None,
    parts: Annotated[
        Path | None, option("Read a table of any size in parts, and write Parquet to this folder.")
    ] = None,
    device: options.Device = "cpu",
    backend: options.Backend = "auto",
    progress: options.Progress = True,
) -> None:
    """Predict each unit's outcomes under treatment plans, or their effects."""
    question: dict[str, Any] = {"plans": options.given_plans(plan, plans), "horizon": horizon}
    average = average or by is not None or weights is not None
    if average and baseline is None:
        raise InputError(
            "--average, --by and --weights need --baseline, the plan to compare the others with"
        )
    if baseline is not None and interval is not None and not average:
        raise InputError(
            "one unit's effect has no interval; add --average, or leave --baseline out"
        )
    if parts and (out or average):
        raise InputError(
            "--parts writes each unit's answers to a folder; leave --out and --average out"
        )
    write = table_writer(out, model, history, plans, calibrate)
    shared: dict[str, Any] = {"draws": draws, "seed": seed, "progress": progress}
    shared |= {"origins": options.parse_origins(origins), "hazards": hazards}
    from ctfast.cli import streaming

    loaded = ctfast.load(model, backend=backend, device=streaming.own(device) if parts else device)
    if calibrate:
        loaded = loaded.calibrate(calibrate, horizon)
    answer: partial
    if baseline is None:
        answer = partial(loaded.predict, **question, interval=interval, **shared)
    elif average:
        shared |= {"by": by, "weights": weights, "interval": interval}
        answer = partial(loaded.average_effect, **question, baseline=baseline, **shared)
    else:
        answer = partial(loaded.effect, **question, baseline=baseline, **shared)
    if parts:
        streaming.write_parts(loaded, history, answer, parts)
    else:
        write(answer(history))


def search(
    context: Context,
    model: options.ModelFile,
    history: options.History,
    horizon: options.Horizon,
    minimise: Annotated[
        str | None, option("The outcome, or the risk of an event, to make low.")
    ] = None,
    maximise: Annotated[str | None, option("The outcome to make high.")] = None,
    within: Annotated[
        Repeated, Option(metavar="A=LOW:HIGH", help="The range to keep an outcome in.")
    ] = None,
    over: Annotated[
        str | None, option("Score the last step, or the mean.", "last; mean with --within")
    ] = None,
    choices: Annotated[
        Repeated, Option(metavar="A=X,Y", help="The values to try for a treatment. Repeatable.")
    ] = None,
    cost: Annotated[
        Repeated, option("Of a treatment: vent=1, or drug=low:1,high:2. Repeatable.")
    ] = None,
    budget: Annotated[
        float | None, option("The most that a plan may cost. Without it, costs add to the score.")
    ] = None,
    best: Annotated[int, option("How many plans for each history.")] = 3,
    beam: Annotated[
        int | None, option("Beginnings kept at each step.", "1024; 32 with G-computation")
    ] = None,
    supported: Annotated[bool, option("Leave out plans outside the support of the data.")] = True,
    origins: options.Origins = None,
    draws: options.Draws = None,
    seed: options.Seed = 0,
    out: options.Out = None,
    device: options.Device = "cpu",
    backend: options.Backend = "auto",
    progress: options.Progress = True,
) -> None:
    """Find each unit's best few plans."""
    write = table_writer(out, model, history)
    found = ctfast.load(model, backend=backend, device=device).search(
        history,
        within=options.parse_ranges("--within", within) or None,
        choices=options.parse_choices("--choices", choices),
        costs=options.parse_costs(cost),
        **_passed_on(context, "history", "within", "choices", "cost"),
    )
    write(found)


def evaluate(
    context: Context,
    model: options.ModelFile,
    table: Annotated[Path, Argument(help=f"Records that training did not see: {FORMATS}.")],
    horizon: options.Horizon,
    origins: Annotated[str, option(ORIGINS)] = "all",
    interval: Annotated[float | None, option("Such as 0.9: add that interval's coverage.")] = None,
    draws: options.Draws = None,
    seed: options.Seed = 0,
    out: options.Out = None,
    device: options.Device = "cpu",
    backend: options.Backend = "auto",
    progress: options.Progress = True,
) -> None:
    """Score forecasts under the treatments really given, beside carrying the last value forward."""
    write = table_writer(out, model, table)
    from ctfast.cli import streaming

    loaded = ctfast.load(model, backend=backend, device=streaming.own(device))
    scores = streaming.evaluate(
        loaded, table, partial(loaded.evaluate, **_passed_on(context, "table"))
    )
    if _is_first_rank():
        write(scores)


def report(
    context: Context,
    model: options.ModelFile,
    table: Annotated[Path, Argument(help=f"The training table, or other records: {FORMATS}.")],
    out: Annotated[Path, option("The HTML page to write.")] = Path("report.html"),
    horizon: options.Horizon = 5,
    plan: options.Plan = None,
    plans: options.Plans = None,
    baseline: options.Baseline = None,
    by: options.By = None,
    origins: options.Origins = None,
    device: options.Device = "cpu",
    backend: options.Backend = "auto",
    progress: options.Progress = True,
) -> None:
    """Write one page on how far the model can be trusted, and on what any plans would do."""
    check_out(out, model, table, plans)
    given = options.given_plans(plan, plans) if plan or plans else None
    loaded = ctfast.load(model, backend=backend, device=device)
    loaded.report(table, out, given, **_passed_on(context, "table", "plan", "plans"))
    if progress:
        print(f"wrote {out}", file=sys.stderr)
