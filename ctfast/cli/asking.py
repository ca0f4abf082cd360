"""The commands that ask a saved model something."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import ctfast
from ctfast.base.errors import InputError
from ctfast.cli.options import (
    FORMATS,
    ORIGINS,
    Backend,
    By,
    Columns,
    Device,
    Draws,
    History,
    Horizon,
    ModelFile,
    Origins,
    Out,
    Plan,
    Plans,
    Progress,
    Seed,
    check_out,
)
from ctfast.cli.syntax import parse_choices, parse_costs, parse_origins, parse_plans, parse_ranges


def _plans(plan: list[str] | None, plans: Path | None) -> Any:
    if bool(plan) == bool(plans):
        raise InputError("give either --plan, once for each plan, or --plans FILE")
    return plans or parse_plans(plan or [])


def _check_table(out: Path | None, *inputs: Path | None) -> None:
    from ctfast.table.output import check_format

    check_out(out, *inputs)
    check_format(out)


def _write(result: Any, out: Path | None) -> None:
    from ctfast.table.output import write_table

    write_table(result, out)


def predict(
    model: ModelFile,
    history: History,
    horizon: Horizon,
    plan: Plan = None,
    plans: Plans = None,
    origins: Origins = None,
    baseline: Annotated[str | None, Option(help="Give differences from this plan.")] = None,
    average: Annotated[bool, Option(help="Give the mean of those differences.")] = False,
    by: By = None,
    interval: Annotated[
        float | None,
        Option(help="Such as 0.9: bounds of each outcome, or with --average, of the effect."),
    ] = None,
    calibrate: Annotated[
        Path | None, Option(help="Take the paper's method's intervals from these unseen records.")
    ] = None,
    draws: Draws = None,
    seed: Seed = 0,
    out: Out = None,
    device: Device = "cpu",
    backend: Backend = "auto",
    progress: Progress = True,
) -> None:
    """Predict each unit's outcomes under treatment plans, or their effects."""
    question, average = (history, _plans(plan, plans), horizon), average or by is not None
    if average and baseline is None:
        raise InputError("--average and --by need --baseline, the plan to compare the others with")
    if baseline is not None and interval is not None and not average:
        raise InputError(
            "one unit's effect has no interval; add --average, or leave --baseline out"
        )
    _check_table(out, model, history, plans, calibrate)
    options: dict[str, Any] = {
        "origins": parse_origins(origins),
        "draws": draws,
        "seed": seed,
        "progress": progress,
    }
    loaded = ctfast.load(model, backend=backend, device=device)
    if calibrate:
        loaded = loaded.calibrate(calibrate, horizon)
    if baseline is None:
        _write(loaded.predict(*question, interval=interval, **options), out)
    elif average:
        _write(
            loaded.average_effect(
                *question, baseline=baseline, by=by, interval=interval, **options
            ),
            out,
        )
    else:
        _write(loaded.effect(*question, baseline=baseline, **options), out)


def search(
    model: ModelFile,
    history: History,
    horizon: Horizon,
    minimise: Annotated[str | None, Option(help="The outcome to make low.")] = None,
    maximise: Annotated[str | None, Option(help="The outcome to make high.")] = None,
    within: Annotated[
        Columns, Option(metavar="A=LOW:HIGH", help="The range to keep an outcome in.")
    ] = None,
    over: Annotated[
        str | None,
        Option(help="Score the last step, or the mean.", show_default="last; mean with --within"),
    ] = None,
    choices: Annotated[
        Columns, Option(metavar="A=X,Y", help="The values to try for a treatment. Repeatable.")
    ] = None,
    cost: Annotated[
        Columns, Option(help="Of a treatment: vent=1, or drug=low:1,high:2. Repeatable.")
    ] = None,
    budget: Annotated[
        float | None,
        Option(help="The most that a plan may cost. Without it, costs add to the score."),
    ] = None,
    best: Annotated[int, Option(help="How many plans for each history.")] = 3,
    beam: Annotated[
        int | None,
        Option(help="Beginnings kept at each step.", show_default="1024; 32 with G-computation"),
    ] = None,
    supported: Annotated[
        bool, Option(help="Leave out plans outside the support of the data.")
    ] = True,
    origins: Origins = None,
    draws: Draws = None,
    seed: Seed = 0,
    out: Out = None,
    device: Device = "cpu",
    backend: Backend = "auto",
    progress: Progress = True,
) -> None:
    """Find each unit's best few plans."""
    _check_table(out, model, history)
    found = ctfast.load(model, backend=backend, device=device).search(
        history,
        horizon,
        minimise=minimise,
        maximise=maximise,
        within=parse_ranges("--within", within) or None,
        over=over,
        choices=parse_choices("--choices", choices),
        costs=parse_costs(cost),
        budget=budget,
        best=best,
        beam=beam,
        supported=supported,
        origins=parse_origins(origins),
        draws=draws,
        seed=seed,
        progress=progress,
    )
    _write(found, out)


def evaluate(
    model: ModelFile,
    table: Annotated[Path, Argument(help=f"Records that training did not see: {FORMATS}.")],
    horizon: Horizon,
    origins: Annotated[str, Option(help=ORIGINS)] = "all",
    interval: Annotated[
        float | None, Option(help="Such as 0.9: add that interval's coverage.")
    ] = None,
    draws: Draws = None,
    seed: Seed = 0,
    out: Out = None,
    device: Device = "cpu",
    backend: Backend = "auto",
    progress: Progress = True,
) -> None:
    """Score forecasts under the treatments really given, beside carrying the last value forward."""
    _check_table(out, model, table)
    scores = ctfast.load(model, backend=backend, device=device).evaluate(
        table,
        horizon,
        origins=parse_origins(origins),
        interval=interval,
        draws=draws,
        seed=seed,
        progress=progress,
    )
    _write(scores, out)


def report(
    model: ModelFile,
    table: Annotated[Path, Argument(help=f"The training table, or other records: {FORMATS}.")],
    out: Annotated[Path, Option(help="The HTML page to write.")] = Path("report.html"),
    horizon: Horizon = 5,
    plan: Plan = None,
    plans: Plans = None,
    baseline: Annotated[
        str | None, Option(help="Compare the other plans with this.", show_default="the first")
    ] = None,
    by: By = None,
    origins: Origins = None,
    device: Device = "cpu",
    backend: Backend = "auto",
    progress: Progress = True,
) -> None:
    """Write one page on how far the model can be trusted, and on what any plans would do."""
    check_out(out, model, table, plans)
    given = _plans(plan, plans) if plan or plans else None
    ctfast.load(model, backend=backend, device=device).report(
        table,
        out,
        given,
        horizon,
        baseline=baseline,
        by=by,
        origins=parse_origins(origins),
        progress=progress,
    )
    if progress:
        print(f"wrote {out}", file=sys.stderr)
