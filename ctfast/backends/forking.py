"""Lets a process that has computed be forked, as gunicorn and `multiprocessing` do.

A child has none of its parent's threads, and GNU OpenMP would wait for them for ever. So they are
ended before a fork, and both processes start their own when they next compute.
"""

import ctypes
import os
from functools import partial
from types import ModuleType

_SOFT = 1  # omp_pause_soft, which keeps the number of threads


def end_threads_before_forks(extension: ModuleType) -> None:
    """For the OpenMP library that this compiled module uses, if any."""
    pause = getattr(ctypes.CDLL(extension.__file__), "omp_pause_resource_all", None)
    if pause is not None:
        os.register_at_fork(before=partial(pause, _SOFT))
