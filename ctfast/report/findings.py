"""The few sentences at the top of a report."""

from collections.abc import Iterator

from ctfast.base.errors import listing
from ctfast.checks.rivals import Rivals, problems
from ctfast.methods import Ability, Method, method_with
from ctfast.report.diagnosis import Diagnosis

_OUTSIDE = 0.1  # the share of histories without overlap that is worth a caution


def findings(diagnosis: Diagnosis, method: Method) -> Iterator[tuple[bool, str]]:
    """Whether each calls for caution, and its text."""
    judged = [Rivals(*row) for row in diagnosis.rivals.itertuples(index=False)]
    events = method.columns.events
    found_wanting = problems(judged, events)
    for problem in found_wanting.values():
        yield True, f"The model has learned little: {problem}. Its effects may be spurious."

    errors = diagnosis.errors
    if errors is None or not errors["n"].any():
        yield True, "Nothing was held out, so the forecasts have not been tested."
    else:
        for name, rows in errors[errors["n"] > 0].groupby("outcome", sort=False):
            last = rows.iloc[-1]
            if name in events:
                yield (
                    last["brier"] > last["constant_brier"] or name in found_wanting,
                    f"By step {last['step']}, the risk of {name} is predicted as "
                    f"{last['predicted']:.1%} on average, and observed as {last['observed']:.1%}. "
                    f"The Brier score is {last['brier']:.3g}, where giving all the same risk has "
                    f"{last['constant_brier']:.3g}.",
                )
                continue
            yield (
                last["rmse"] >= last["carry_forward_rmse"] or name in found_wanting,
                f"At step {last['step']}, forecasts of {name} are off by {last['rmse']:.3g} (root "
                "mean square), where carrying the last value forward is off by "
                f"{last['carry_forward_rmse']:.3g}.",
            )

    worst = diagnosis.overlap.loc[diagnosis.overlap["almost_never"].idxmax()]
    if worst["almost_never"] < 0.005:
        yield False, "No sign of poor overlap: nearly all histories sometimes get each treatment."
    else:
        share = worst["almost_never"]
        weakest = f"Overlap is weakest for {worst['treatment']} = {worst['value']}"
        yield share > _OUTSIDE, f"{weakest}: {share:.0%} of histories almost never get it next."

    feedback = diagnosis.feedback
    names = listing(feedback.loc[feedback["confounds"].astype(bool), "covariate"], 6, str)
    found = f"Some covariates drive both treatment and outcome ({names})."
    if names and Ability.FEEDBACK in method.abilities:
        yield False, f"{found} This model allows for them, by {method.title}."
    elif names:
        better = method_with(Ability.FEEDBACK).title
        yield (
            True,
            f"{found} This model does not see them after the origin, so its effects beyond one "
            f"step may be wrong, even in sign. Fit again with {better}.",
        )
    elif len(feedback):
        yield False, "No covariate was found to drive both treatment and outcome."

    if diagnosis.leaving["left_early"].any():
        meaning = "Predictions are for a unit that is still observed."
        if events:
            meaning = "Risks are those that would hold if no one were censored."
        yield True, f"Some units leave early. {meaning}"
    yield True, "No check can show that the table holds every cause of both treatment and outcome."
