"""The report of an estimate."""

import os

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from ctfast.population.analysis import Analysis
from ctfast.report.answers import plan_table
from ctfast.report.html import table_facts
from ctfast.report.page import sentence, write_html


def write_estimate(
    path: str | os.PathLike,
    analysis: Analysis,
    frames: dict[str, pd.DataFrame | None],
    figure: Figure,
    interval: float,
    warnings: list[str],
) -> None:
    study = analysis.study
    rows = study.rows
    units = np.unique(rows.unit[rows.origins])
    weights = study.sample.weights[units]
    facts = table_facts(study.schema) | {"Outcomes": ", ".join(study.schema.roles.outcomes)}
    write_html(
        path,
        "estimate.html",
        facts=facts,
        roles=study.schema.roles,
        cautions=[sentence(text) for text in warnings],
        plans=plan_table(study.schema, study.plans),
        baseline=study.plans.names[study.baseline],
        horizon=study.horizon,
        by=study.by,
        units=len(units),
        origins=len(rows.origins),
        from_first=not rows.step[rows.origins].any(),
        clusters=len(np.unique(study.sample.clusters[units])),
        weighted=weights.min() < weights.max(),
        folds=len(study.folds),
        cap=analysis.weights[0].cap,
        level=f"{100 * interval:g}%",
        figure=figure,
        **frames,
    )
