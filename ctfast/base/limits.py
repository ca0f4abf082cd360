"""Sets the sizes past which input is refused before any memory is allocated for it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

STEPS = 1 << 24  # of one unit; also bounds `context`
GRID_GROWTH = 50  # steps on the time grid for each row of a table ...
GRID_FLOOR = 1_000_000  # ... once there are more steps than this
PERIODS = 50_000_000  # that rows with a start and a stop are expanded to
LEVELS = 1_000  # of one categorical column
HORIZON = 10_000
DEPTH = 256  # the horizon that is trained
RESULT_ROWS = 200_000_000
WIDTH = 1 << 16  # of a stream, or of any layer
LAYERS = 64
MAX_DISTANCE = 1 << 16
PARAMETERS = 1 << 29
FEWEST_REFITS = 5  # that give a confidence interval
NETWORKS = 1_000  # of an ensemble, or refits
TREATMENT_CLASSES = 4_096  # the levels and dose bins of all treatments together
PLAN_STEPS = 10_000_000  # plans times horizon, in a mapping
RULE_LENGTH = 2_000  # characters
DRAWS = 100_000
BRANCH_FLOATS = 1 << 29  # in all the futures that are held at once for one origin
PLOTTED = 12  # units, and plans, in one picture
BEAM = 1_000_000
SEARCH_OPTIONS = 4_096  # combinations of treatments at one step
FOLDS = 100
ASSIGNMENTS = 64  # different ways to treat at one step, among an estimate's plans
REGRESSORS = 1_000  # an estimate's inputs at one step
POSITIONS = 32  # steps from the origin that have a column of their own there
ESTIMATE_FLOATS = 1 << 30
MODEL_BYTES = 1 << 35
DESCRIPTION_BYTES = 1 << 26  # of a model file's JSON

# Of one request to the server. See docs/serving.md.
SERVED_BYTES = 1 << 23
SERVED_STEPS = 20_000  # its rows, and the steps that they fill
SERVED_KEYS = 4_096  # the steps of one unit that attention reads
SERVED_ANSWERS = 100_000  # rows
SERVED_WORK = 50_000_000

_GRID: ContextVar[int] = ContextVar("grid", default=1 << 62)


@contextmanager
def grid_of(steps: int) -> Iterator[None]:
    """Limits the steps that a table's rows may fill, for this thread and within the block."""
    token = _GRID.set(steps)
    try:
        yield
    finally:
        _GRID.reset(token)


def on_grid(usual: int) -> int:
    """Gives the `usual` limit on the steps that rows fill, or a lower one set by `grid_of`."""
    return min(usual, _GRID.get())
