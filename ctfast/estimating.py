"""Declares `estimate`. It imports nothing heavy, since the command line takes its options here."""

from typing import TYPE_CHECKING, Any

from ctfast.base.options import passes_on_to
from ctfast.table.roles import read_roles

if TYPE_CHECKING:
    import torch

    from ctfast.result import Estimate
    from ctfast.table.files import Table
    from ctfast.table.plans import PlanSpec
    from ctfast.table.queries import Origins


@passes_on_to(read_roles)
def estimate(
    table: "Table",
    *,
    plans: "PlanSpec",
    horizon: int,
    baseline: Any = None,
    origins: "Origins" = "first",
    by: str | None = None,
    cluster: str | None = None,
    weights: str | None = None,
    folds: int = 5,
    interval: float = 0.95,
    epochs: int | None = None,
    hidden: int | None = None,
    layers: int | None = None,
    seed: int = 0,
    device: "str | torch.device" = "cpu",
    backend: str = "auto",
    progress: bool = True,
    **roles: Any,
) -> "Estimate":
    """Estimates the mean outcomes if every unit followed each plan, and the plans' effects. The
    estimates are doubly robust and cross-fitted, and have confidence intervals.

    Args:
        table: A data frame, or the path of a file, as for `fit`.
        **roles: unit, time, treatments, outcomes and the other options of `read_roles`.
        plans: As for `Model.predict`. A treatment may also be a rule, or a shift like "dose + 10".
        horizon: How many steps the plans last.
        baseline: The plan that the others are compared with; by default the first.
        origins: Where the plans start: first, all, or some times.
        by: A column whose subgroups get effects of their own.
        cluster: The column of groups of units, such as sites.
        weights: The column of each unit's survey weight.
        folds: The folds of units, for cross-fitting.
        interval: The level of the confidence intervals.
        epochs: The epochs of each fold's network; by default a few.
        hidden: The networks' width; by default 16.
        layers: Their Transformer blocks; by default 1.
        seed: Seeds the folds and the networks.
        device: cpu, cuda or cuda:N.
        backend: auto, cpu (C++), triton or reference (plain PyTorch).
        progress: Shows progress on standard error.

    Example:
        plans = {"never": {"vent": 0}, "always": {"vent": 1}}
        roles = {"unit": "id", "time": "hour", "treatments": "vent", "events": "died"}
        ctfast.estimate("icu.csv", **roles, plans=plans, horizon=12).effects
    """
    options = dict(locals())  # the arguments, by name
    from ctfast.result import estimate_from

    return estimate_from(table, read_roles(**roles), options)
