"""Does the work of `estimate`, and holds what it found. docs/estimates.md describes each column."""

import math
import os
from functools import cached_property
from numbers import Real
from typing import TYPE_CHECKING, Any

import pandas as pd

from ctfast.analysis.estimate import tables
from ctfast.analysis.estimate.cross_fitting import fold_answers, read_study
from ctfast.analysis.estimate.regressors import Regressors
from ctfast.analysis.estimate.sensitivity import sensitivity_table
from ctfast.analysis.estimate.targeting import Analysis
from ctfast.base.atomic import as_path, check_writable
from ctfast.base.errors import InputError, collected, warn
from ctfast.data.files import Table
from ctfast.data.table.roles import Roles
from ctfast.engine.rollout import checked_interval

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Estimate:
    """Holds what `ctfast.estimate` found, in the frames `means`, `effects` and `support`."""

    def __init__(self, analysis: Analysis, interval: float, notes: list[str]) -> None:
        self._analysis = analysis
        self._study = analysis.study
        self._interval = interval
        self._notes = notes
        self.means: pd.DataFrame = tables.means_table(analysis, interval)
        self.effects: pd.DataFrame = tables.effects_table(analysis, interval)
        self.support: pd.DataFrame = tables.support_table(analysis)

    @cached_property
    def influence(self) -> pd.DataFrame:
        """Gives each unit's influence value for each mean, from which any contrast can be built.
        A mean's error is about the mean of its values.

        Example: result.influence.pivot(index="id", columns=["plan", "outcome", "step"])
        """
        return tables.influence_table(self._analysis)

    def __repr__(self) -> str:
        study = self._study
        what = f"beside {study.plans.names[study.baseline]!r}" if study.others else "of the means"
        frame = self.effects if study.others else self.means
        last = frame[frame["step"] == study.horizon].to_string(index=False, max_rows=40)
        return f"ctfast.Estimate {what}, with {100 * self._interval:g}% intervals\n{last}"

    def sensitivity(self, strength: float | None = None) -> pd.DataFrame:
        """Gives each difference's E-value, and the strength of hidden confounding at which it would
        vanish, beside the strength that leaving out each measured column amounts to. A `strength`
        adds the effect that would be left after such confounding.

        Example: result.sensitivity(0.1)
        """
        if not self._study.others:
            raise InputError("a sensitivity analysis needs an effect; give at least two plans")
        if not (strength is None or (isinstance(strength, Real) and math.isfinite(strength))):
            raise InputError(f"strength must be a number, not {strength!r}")
        return sensitivity_table(self._analysis, self._interval, strength)

    def plot(self) -> "Figure":
        """Draws each outcome's means and differences with their bands, and the support.

        Example: result.plot().savefig("effects.png")
        """
        from ctfast.analysis.report.figures import estimates, with_every_letter

        return with_every_letter(estimates(self._study, self.means, self.effects, self.support))

    def report(self, path: str | os.PathLike) -> None:
        """Writes all of it, and a paragraph of method, as a self-contained HTML page at `path`.

        Example: result.report("estimate.html")
        """
        from ctfast.analysis.report.pages import write_estimate

        check_writable(as_path(path))
        frames = {"means": self.means, "effects": self.effects, "support": self.support}
        frames["sensitivity"] = self.sensitivity() if self._study.others else None
        write_estimate(path, self._analysis, frames, self._interval, self._notes)


def estimate_from(table: Table, roles: Roles, options: dict[str, Any]) -> Estimate:
    """Runs an estimate. `options` holds the keyword arguments of `ctfast.estimate`."""
    interval = checked_interval(options["interval"])
    with collected() as notes:
        study, data = read_study(table, roles, options)
        regressors = Regressors.of(study, fold_answers(study, data, options))
        analysis = Analysis.of(regressors, regressors)
        for caution in tables.cautions(analysis):
            warn(caution)
    return Estimate(analysis, interval, notes)
