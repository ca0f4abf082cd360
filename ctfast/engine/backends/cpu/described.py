"""Describes columns, chains and rules as the C++ kernels take them; see csrc/columns.h."""

from functools import lru_cache
from typing import Any

from ctfast.engine.backends.native import native
from ctfast.engine.nn.chain import Chain
from ctfast.engine.nn.columns import Columns, Feature, Treatment
from ctfast.engine.nn.encodings import Outcome
from ctfast.engine.nn.regimes import SIGNS, Comparison, Rule, TextRule

_KINDS = ("level", "change", "relative", "binary")
_CONSTANTS = ("mean", "deviation", "usual_change", "floor", "log_mean", "log_deviation")


def _treatment(x: Treatment) -> Any:
    return native.Treatment(x.width, len(x.levels), x.centre, x.scale, *x.given or (0, 0), x.values)


def _covariate(x: Feature) -> Any:
    grid = native.Grid(x.values, x.tick)
    return native.Covariate(len(x.levels or ()), x.flagged, x.centre, x.scale, grid)


@lru_cache(maxsize=64)
def outcomes(described: tuple[Outcome, ...]) -> list:
    found = []
    for y in described:
        constants = (getattr(y.encoding, name, 0.0) for name in _CONSTANTS)
        flags = y.gaps, y.late, y.nonnegative, y.final
        grid = native.Grid(y.values, y.tick)
        found.append(native.Outcome(_KINDS.index(y.encoding.name), *constants, *flags, grid))
    return found


@lru_cache(maxsize=64)
def columns(described: Columns) -> Any:
    treatments = [_treatment(x) for x in described.treatments]
    covariates = [_covariate(x) for x in described.covariates]
    static = len(described.static)
    return native.Columns(treatments, outcomes(described.outcomes), covariates, static)


@lru_cache(maxsize=64)
def chain(described: Chain) -> Any:
    links = [(x.width, x.classes, x.gated, x.rounded) for x in described.links]
    return native.Chain(described.context, links)


def rule(described: Rule, over: Columns) -> Any:
    assert isinstance(described, TextRule)

    def comparison(x: Comparison) -> tuple:
        holds = (SIGNS[x.sign](side, 0) for side in (-1, 0, 1))
        return [*over.names, over.counter].index(x.column), x.bound, *holds

    conditions = [[list(map(comparison, both)) for both in x] for x in described.conditions]
    return native.Rule(described.choices, conditions)
