"""The report: one HTML page that runs no script and fetches nothing."""

import base64
import io
import os
import warnings
from collections.abc import Iterator
from importlib.resources import files

import matplotlib
from matplotlib.figure import Figure

from ctfast.artifact.record import Fitted
from ctfast.base import __version__
from ctfast.base.atomic import replacing
from ctfast.report import figures
from ctfast.report.answers import Answered
from ctfast.report.diagnosis import Diagnosis
from ctfast.report.findings import findings
from ctfast.report.markup import Html, bullets, table, tag
from ctfast.report.summary import summary_html

_ASSUMPTIONS = {
    "Consistency": (
        "A treatment in a plan is the same thing as that treatment in the records. This page "
        "cannot check it."
    ),
    "Overlap": (
        "Units with any given history sometimes got each treatment that a plan gives them. The "
        "section on overlap checks this one step at a time; a long plan can be rare even if each "
        "step is not."
    ),
    "No hidden confounding": (
        "Everything that influenced both the choice of treatment and the outcome is in the "
        "table, and leaving depends only on what was recorded. Neither this page nor any data "
        "can check it."
    ),
}


def _image(figure: Figure, description: str) -> Html:
    """A figure as SVG. The browser sets its text, having more letters than matplotlib's font."""
    svg = io.BytesIO()
    with (
        matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    encoded = base64.b64encode(svg.getvalue()).decode()
    return tag("img", alt=description, src=f"data:image/svg+xml;base64,{encoded}")


def _plans(fitted: Fitted, answered: Answered) -> Iterator[Html]:
    roles = fitted.schema.roles
    yield tag("h2", "What the plans would do")
    yield table(answered.plans)
    for name in fitted.schema.final:
        yield tag(
            "p",
            f"{name} ends a unit's records. Its figures are hazards: the chance at that step, for "
            "a unit that has come that far. They are not cumulative risks.",
        )
    if answered.averages is not None:
        bounded = roles.with_bounds[1] in answered.averages
        yield tag("h3", f"Average effect, beside “{answered.baseline}”")
        yield tag(
            "p",
            "Each plan's predicted outcome minus the baseline's, averaged over n histories. ",
            "The 90% confidence intervals come from refitting on resampled units. They cover "
            "chance, not bias."
            if bounded
            else "For confidence intervals, fit the model with refits (--refits 20).",
        )
        bounds = zip(roles.with_bounds[1::3], roles.with_bounds[2::3], strict=True)
        outcomes = dict(zip(roles.outcomes, bounds, strict=True))
        picture = figures.effects(answered.averages, outcomes, list(answered.plans.iloc[:, 0]))
        yield _image(picture, "The average effect of each plan, by step")
        yield table(answered.averages)
    for name, rows in answered.subgroups.items():
        yield tag("h3", f"Effect at the last step, by {name}")
        yield table(rows)
    yield tag("h3", "Single units")
    yield tag(
        "p",
        "Black is the record, and colours are predictions. ",
        "A band should hold the unit's own outcome nine times in ten."
        if answered.bounded
        else "There are no intervals, since too few held-out units reach this horizon.",
    )
    yield _image(answered.curves, "A few units' records and predicted outcomes")


def _reading(diagnosis: Diagnosis) -> Iterator[Html]:
    yield tag("h2", "What was read")
    yield table(diagnosis.size)
    yield tag(
        "p",
        "A value is set aside if it is outside its valid range, or a level that training did not "
        "see.",
    )
    yield table(diagnosis.columns, ["missing"], set_aside="set aside")
    yield tag("h3", "Leaving early")
    yield tag("p", "Units that end before the others, by the last treatment that they got.")
    yield table(diagnosis.leaving, ["per_step"], left_early="units that left", per_step="per step")


def _forecasts(fitted: Fitted, diagnosis: Diagnosis) -> Iterator[Html]:
    yield tag("h2", "How well it forecasts")
    if diagnosis.errors is not None:
        yield tag(
            "p",
            "On the part of this table that training held out, which also chose the epoch. "
            if diagnosis.is_training_table
            else "On all of this table: a fair test only if training saw none of its units. ",
            "Forecasts follow the treatments really given. A low error does not show that "
            "effects are right.",
        )
        series = {"this model": "rmse", "carrying forward": "carry_forward_rmse"}
        yield _image(figures.by_step(diagnosis.errors, "outcome", series, True), "Error by horizon")
        headings = {
            "rmse": "error",
            "carry_forward_rmse": "carrying forward",
            "coverage": "within the 90% interval",
        }
        yield table(diagnosis.errors, ["coverage"], **headings)
    if len(diagnosis.learning):
        yield tag("h3", "Learning curves")
        yield tag("p", "The line marks the epoch whose weights were kept.")
        picture = figures.learning(diagnosis.learning, fitted.networks[0].best_epoch)
        yield _image(picture, "Losses by epoch")


def _treatment(diagnosis: Diagnosis) -> Iterator[Html]:
    yield tag("h2", "Overlap")
    yield tag(
        "p",
        "The chance of each treatment given the recent history, from a classifier trained on "
        "other units. Where the chance is near 0, the records say little about what that "
        "treatment would do.",
    )
    picture = figures.overlap(diagnosis.propensities)
    yield _image(picture, "Histograms of the chance of each treatment")
    headings = {
        "p05": "5th percentile",
        "p95": "95th",
        "almost_never": "histories that almost never get it",
    }
    yield table(diagnosis.overlap, ["share", "p05", "median", "p95", "almost_never"], **headings)
    yield tag("h2", "Balance")
    yield tag(
        "p",
        "How well a freshly trained probe guesses the next treatment. A fully balanced "
        "representation would do no better than the class shares. That is not needed for right "
        "answers: the representation must keep whatever drives both treatment and outcome.",
    )
    yield table(diagnosis.balance, ["accuracy"], guessed_from="guessed from", log_loss="log loss")


def _feedback(diagnosis: Diagnosis) -> Iterator[Html]:
    yield tag("h2", "Feedback through covariates")
    if len(diagnosis.feedback):
        yield tag(
            "p",
            "Partial correlations, given the past of treatments and outcomes. A blank is weak or "
            "within chance. The check can miss a link that is far from linear.",
        )
        links = diagnosis.feedback.sort_values("confounds", ascending=False, kind="stable")
        strengths = links.select_dtypes("float")
        links = links.assign(**strengths.where(strengths > 0))
        yield table(links, **{name: name.replace("_", " ") for name in links})
    else:
        yield tag("p", "The model has no covariates that change over time.")
    if diagnosis.natural_course is not None:
        yield tag("h3", "The natural course")
        yield tag(
            "p",
            "Simulated from each unit's first row, treating as the records did. Where a "
            "simulated mean drifts from the observed one, the model is wrong about that column, "
            "or leaving is informative.",
        )
        series = {"observed": "observed", "simulated": "simulated"}
        course = diagnosis.natural_course
        yield _image(figures.by_step(course, "variable", series), "Observed and simulated means")
        if course["variable"].nunique() > figures.PANELS:
            yield tag("p", "Only the first columns are drawn. Here are all, at the last step.")
            yield table(course[course["step"] == course["step"].max()])


def write_page(
    path: str | os.PathLike, fitted: Fitted, diagnosis: Diagnosis, answered: Answered | None
) -> None:
    roles = fitted.schema.roles
    title = f"{', '.join(roles.outcomes)} under {', '.join(roles.treatments)}"
    cautions = answered.warnings if answered else ()
    notes = [(True, f"{text[0].upper()}{text[1:]}.") for text in cautions]
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", Html(files(__package__).joinpath("page.css").read_text())),
    )
    body = tag(
        "body",
        tag("h1", title),
        summary_html(fitted),
        tag("h2", "In short"),
        *(
            tag("p", text, class_="finding" + " caution" * bool(caution))
            for caution, text in (*notes, *findings(diagnosis, fitted.method))
        ),
        *(_plans(fitted, answered) if answered else ()),
        *_reading(diagnosis),
        *_forecasts(fitted, diagnosis),
        *_treatment(diagnosis),
        *_feedback(diagnosis),
        tag("h2", "When the answers are causal"),
        bullets(tag("span", tag("b", f"{name}. "), text) for name, text in _ASSUMPTIONS.items()),
        tag(
            "footer",
            f"Made by ctfast {__version__}. Large tables are checked on a random sample of their "
            "steps.",
        ),
    )
    page = tag("html", head, body, lang="en")
    with replacing(path) as temporary:
        temporary.write_text(f"<!DOCTYPE html>{page}", encoding="utf-8")
