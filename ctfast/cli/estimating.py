"""The command that estimates average effects: `ctfast estimate`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Context, Option

import ctfast
from ctfast.base.errors import InputError
from ctfast.cli import options, roles
from ctfast.cli.options import besides, check_out, given_plans, option, table_writer
from ctfast.cli.syntax import parse_origins

_OUTPUTS = ("out", "means", "support", "sensitivity", "report")


def estimate(
    context: Context,
    table: roles.Table,
    unit: roles.Unit,
    time: roles.Time,
    treatments: roles.Treatments,
    horizon: options.Horizon,
    outcomes: roles.Outcomes = None,
    events: roles.Events = None,
    censored: roles.Censored = None,
    covariates: roles.Covariates = None,
    static: roles.Static = None,
    categorical: roles.Categorical = None,
    valid: roles.Valid = None,
    missing_treatment: roles.MissingTreatment = "error",
    date_format: roles.DateFormat = None,
    every: roles.Every = None,
    summed: roles.Summed = None,
    treatment_timing: roles.TreatmentTiming = None,
    plan: Annotated[
        list[str] | None,
        Option(
            metavar="NAME:TREATMENT=VALUES",
            help="Fixed, as wean:vent=1,1,0; a rule, 'guard:vent=1 if dbp < 55 else 0'; a shift, "
            "'more:dose=dose + 10'; or usual:natural. Join treatments with ';'. Repeatable.",
        ),
    ] = None,
    plans: options.Plans = None,
    baseline: options.Baseline = None,
    origins: Annotated[str, option("Where the plans start: first, all, 12,24 or 5:42.")] = "first",
    by: options.By = None,
    cluster: Annotated[str | None, option("The column of groups of units, such as sites.")] = None,
    weights: options.Weights = None,
    folds: Annotated[int, option("Of units, for cross-fitting.")] = 5,
    interval: Annotated[float, option("The level of the confidence intervals.")] = 0.95,
    out: Annotated[
        Path | None,
        option("Write the effects here, not to standard output; of one plan, its means."),
    ] = None,
    means: Annotated[Path | None, option("Write each plan's means here.")] = None,
    support: Annotated[Path | None, option("Write how far the plans are followed here.")] = None,
    sensitivity: Annotated[Path | None, option("Write the sensitivity analysis here.")] = None,
    strength: Annotated[
        float | None, option("With --sensitivity: adjust for hidden confounding this strong.")
    ] = None,
    report: Annotated[Path | None, option("Write an HTML page of all of it here.")] = None,
    epochs: Annotated[int | None, option("Of each fold's network.", "a few")] = None,
    hidden: Annotated[int | None, option("The networks' width.", "16")] = None,
    layers: Annotated[int | None, option("Transformer blocks.", "1")] = None,
    seed: Annotated[int, option("Seeds the folds and the networks.")] = 0,
    device: options.Device = "cpu",
    backend: options.Backend = "auto",
    progress: options.Progress = True,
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
    write_effects, write_means, write_support, write_sensitivity = (
        table_writer(path, table, plans) for path in (out, means, support, sensitivity)
    )
    given = roles.parse_roles(table, besides(context, "table", "plan", "strength", *_OUTPUTS))
    given |= {"plans": given_plans(plan, plans), "origins": parse_origins(origins)}
    result = ctfast.estimate(table, **given)
    # These two may be refused, so they come before any table is written.
    hidden_causes = result.sensitivity(strength) if sensitivity else None
    if report:
        result.report(report)
        if progress:
            print(f"wrote {report}", file=sys.stderr)
    write_effects(result.effects if len(result.effects) else result.means)
    if means:
        write_means(result.means)
    if support:
        write_support(result.support)
    if sensitivity:
        write_sensitivity(hidden_causes)
