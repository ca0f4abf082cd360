"""A doubly robust estimate, from the regressors of its two sides."""

from dataclasses import dataclass

from ctfast.population.means import plan_means
from ctfast.population.regressors import Regressors
from ctfast.population.sensitivity import exposed_inputs
from ctfast.population.sequential import Terms, sequential_terms
from ctfast.population.study import Study
from ctfast.population.tables import Found
from ctfast.population.weights import Weights, plan_weights


@dataclass(frozen=True)
class Analysis:
    study: Study
    weights: list[Weights]  # of each plan
    terms: Terms
    found: Found

    @staticmethod
    def of(for_outcomes: Regressors, for_weights: Regressors) -> "Analysis":
        """The estimate is consistent if either can tell what it is asked to."""
        study = for_outcomes.study
        weights = plan_weights(for_weights)
        terms = sequential_terms(for_outcomes, weights, sorted(set(exposed_inputs(study).values())))
        found = {
            (plan, group): plan_means(study, terms, own, plan, origins)
            for plan, own in enumerate(weights)
            for group, origins in study.groups.items()
        }
        return Analysis(study, weights, terms, found)
