"""One unit's state, and the limits on the work that a request may ask of the networks."""

from ctfast.artifact.record import Fitted
from ctfast.base import limits
from ctfast.methods import Sampling
from ctfast.rollout.ensemble import Ensemble
from ctfast.server.bodies import Asked, TooLarge
from ctfast.state import State
from ctfast.table.appending import Arrival
from ctfast.table.plans import Plans

_STEP_COST = 100  # of all but a step's attention, in keys
_QUICK_WORK = 50_000  # about a millisecond's


class NotQuick(Exception):
    """A call that was to be `quick` would take longer, and has changed nothing."""


def check_length(fitted: Fitted, steps: int) -> None:
    if min(steps, fitted.config.context or steps) > limits.SERVED_KEYS:
        raise TooLarge(
            f"a unit of {steps:,} steps passes the limit of {limits.SERVED_KEYS:,}; send only its "
            "latest rows, or serve a model that was fitted with a shorter context"
        )


def sampling_for(
    fitted: Fitted, ensemble: Ensemble, asked: Asked, units: int, steps: int, quick: bool = False
) -> Sampling:
    """Of a question within the limits, for units of up to that many steps."""
    sampling = ensemble.sampling(asked.draws, asked.seed, asked.interval, asked.hazards)
    rows = units * len(asked.plans) * asked.horizon
    keys = min(steps + asked.horizon, fitted.config.context or limits.STEPS)
    work = rows * sampling.draws * len(ensemble.engines) * (keys + _STEP_COST)
    if rows > limits.SERVED_ANSWERS or work > limits.SERVED_WORK:
        raise TooLarge(
            f"this asks for {rows:,} rows and {work:,} of work, and the limits are "
            f"{limits.SERVED_ANSWERS:,} and {limits.SERVED_WORK:,}; ask for fewer units, plans, "
            "steps or draws at a time"
        )
    if quick and work > _QUICK_WORK:
        raise NotQuick
    return sampling


class Bed(State):
    """The state of one unit, within the server's limits."""

    steps = 0

    def _take(self, arrival: Arrival, afresh: bool) -> None:
        (stay,) = arrival.stays.values()
        check_length(self._fitted, stay.length)
        super()._take(arrival, afresh)
        self.steps = stay.length

    def append_usual(self, rows: list[dict]) -> None:
        calendar = self._cached.calendar
        arrival = calendar and self._next_rows.read(calendar, self._cached.stays, rows)
        if not arrival:
            raise NotQuick
        self._take(arrival, afresh=False)

    def answer(self, plans: Plans | dict, horizon: int, sampling: Sampling) -> tuple[Plans, list]:
        """The plans as they were read, and the rows."""
        question, answers = self._answer(plans, horizon, None, sampling)
        return question.plans, question.rows(answers)
