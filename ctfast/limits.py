"""Sizes past which input is refused before memory is allocated for it. See docs/tables.md."""

STEPS = 1 << 24  # of one unit; also bounds `context`
GRID_GROWTH = 50  # steps on the time grid for each row of a table ...
GRID_FLOOR = 1_000_000  # ... once there are more steps than this
LEVELS = 1_000  # of one categorical column
HORIZON = 10_000
RESULT_ROWS = 200_000_000
WIDTH = 1 << 16  # of a stream, or of any layer
LAYERS = 64
MAX_DISTANCE = 1 << 16
PARAMETERS = 1 << 29
