"""Sizes past which input is refused before memory is allocated for it. See docs/tables.md."""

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
NETWORKS = 1_000  # of an ensemble, or refits
TREATMENT_CLASSES = 4_096  # the levels and dose bins of all treatments together
PLAN_STEPS = 10_000_000  # plans times horizon, in a mapping
RULE_LENGTH = 2_000  # characters
DRAWS = 100_000
BRANCH_FLOATS = 1 << 29  # in all the futures that are held at once for one origin
PLOTTED = 12  # units, and plans, in one picture
BEAM = 1_000_000
SEARCH_OPTIONS = 4_096  # combinations of treatments at one step
MODEL_BYTES = 1 << 35
DESCRIPTION_BYTES = 1 << 26  # of a model file's JSON
