"""The report: one HTML page that runs no script and fetches nothing."""

import base64
import io
import os
import warnings
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from ctfast.artifact.record import Fitted
from ctfast.base import __version__
from ctfast.base.atomic import replacing
from ctfast.report import figures
from ctfast.report.answers import Answered
from ctfast.report.diagnosis import Diagnosis
from ctfast.report.findings import findings
from ctfast.report.html import model_facts, render


def _svg(figure: Figure) -> str:
    """As an SVG URL. The browser sets its text, having more letters than matplotlib's font."""
    svg = io.BytesIO()
    # The filter stays, and holds for this module alone: undoing it would race with other threads.
    warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not", module=__name__)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"


def sentence(warning: str) -> str:
    return f"{warning[0].upper()}{warning[1:]}."


def write_html(path: str | os.PathLike, template: str, **values: Any) -> None:
    page = render(template, svg=_svg, version=__version__, **values)
    with replacing(path) as temporary:
        temporary.write_text(page, encoding="utf-8")


def write_page(
    path: str | os.PathLike, fitted: Fitted, diagnosis: Diagnosis, answered: Answered | None
) -> None:
    cautions = answered.warnings if answered else ()
    notes = [(True, sentence(text)) for text in cautions]
    feedback = diagnosis.feedback.sort_values("confounds", ascending=False, kind="stable")
    strengths = feedback.select_dtypes("float")
    feedback = feedback.assign(**strengths.where(strengths > 0))
    write_html(
        path,
        "page.html",
        fitted=fitted,
        facts=model_facts(fitted),
        diagnosis=diagnosis,
        answered=answered,
        findings=[*notes, *findings(diagnosis, fitted.method)],
        correlations=feedback.rename(columns=lambda name: name.replace("_", " ")),
        figures=figures,
    )
