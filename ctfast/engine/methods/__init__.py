"""Lists the ways to learn and answer a plan, and refuses what a method cannot do."""

from ctfast.base.errors import InputError
from ctfast.engine.methods.gformula import GComputation
from ctfast.engine.methods.iterated import Iterated
from ctfast.engine.methods.paper import Paper
from ctfast.engine.methods.protocol import Ability, Method, Sampling

__all__ = ["METHODS", "Ability", "Method", "Sampling", "method_with", "require"]
METHODS: dict[str, type[Method]] = {kind.name: kind for kind in (Iterated, Paper, GComputation)}

_NEEDS = '{what} needs a model fitted with method="{able.name}", which simulates whole futures'
_REFUSALS = {
    Ability.RULES: _NEEDS,
    Ability.DRAWS: _NEEDS,
    Ability.CALIBRATION: "{method.title}'s {what} come from its draws, and are not calibrated",
    Ability.GRADIENTS: '{what} needs method="{able.name}", since {method.title} draws its answers',
    Ability.BALANCING: 'method="{method.name}" does not balance; leave {what} out',
}


def method_with(ability: Ability) -> type[Method]:
    """Gives the method to recommend for an ability."""
    return next(kind for kind in METHODS.values() if ability in kind.abilities)


def require(method: Method | type[Method], ability: Ability, what: str) -> None:
    """Refuses `what` the user asked for, unless the method has that ability."""
    if ability not in method.abilities:
        refusal = _REFUSALS[ability].format(what=what, method=method, able=method_with(ability))
        raise InputError(refusal)
