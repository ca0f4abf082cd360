"""Declares `prepare`, `fit` and `estimate`. It imports nothing heavy, as commands read it."""

import os
from typing import TYPE_CHECKING, Any, Literal

from ctfast.base.options import passes_on_to
from ctfast.data.table.roles import Names, read_roles

if TYPE_CHECKING:
    import torch

    from ctfast.data.files import Table
    from ctfast.data.plans.plans import PlanSpec
    from ctfast.data.plans.question import Origins
    from ctfast.dataset import Dataset
    from ctfast.model import Model
    from ctfast.result import Estimate


@passes_on_to(read_roles)
def prepare(
    table: "Table",
    folder: str | os.PathLike,
    *,
    weights: str | None = None,
    distributed: bool | None = None,
    progress: bool = True,
    **roles: Any,
) -> "Dataset":
    """Turns a table of any size into a folder that `fit`, `predict` and `evaluate` read in parts.

    The same call goes on after a kill, and returns at once if the folder is finished.

    Args:
        table: A folder of Parquet or CSV files with their rows in any order, or any table of `fit`.
        folder: The folder to write. It must be new or empty.
        **roles: unit, time, treatments, outcomes and the other options of `read_roles`.
        weights: The column of each unit's survey weight.
        distributed: Whether to share the work with the other processes; by default, under torchrun.
        progress: Shows progress on standard error.

    Example:
        roles = {"unit": "id", "time": "hour", "treatments": "vent", "outcomes": "dbp"}
        model = ctfast.fit(ctfast.prepare("stays/", "stays.ctfast", **roles))
    """
    options = dict(locals())  # the arguments, by name
    from ctfast.preparing import prepare_folder

    return prepare_folder(table, read_roles(**roles), options)


@passes_on_to(read_roles, optional=True)
def fit(
    table: "Table",
    *,
    weights: str | None = None,
    method: str = "auto",
    horizon: int | None = None,
    preset: str | None = None,
    ensemble: int | None = None,
    refits: int | None = None,
    encoding: str | None = None,
    validation: float | None = None,
    epochs: int | None = None,
    patience: int | None = None,
    batch_size: int | None = None,
    token_budget: int | None = None,
    learning_rate: float | None = None,
    schedule: str | None = None,
    hidden: int | None = None,
    heads: int | None = None,
    layers: int | None = None,
    representation: int | None = None,
    head_hidden: int | None = None,
    max_distance: int | None = None,
    context: int | Literal["auto"] | None = "auto",
    dropout: float | None = None,
    crop: float | None = None,
    alpha: float | None = None,
    balancing: str | None = None,
    seed: int = 0,
    device: "str | torch.device" = "cpu",
    backend: str = "auto",
    precision: str = "float32",
    recompute: bool = False,
    distributed: bool | None = None,
    checkpoint: str | os.PathLike | None = None,
    resume: bool | str | os.PathLike = False,
    progress: bool = True,
    **roles: Any,
) -> "Model":
    """Trains a Causal Transformer on a table with one row for each unit and time.

    Only the table and the roles of its columns are needed. An option that is left as None comes
    from the preset, or is chosen to suit the table.

    Args:
        table: A data frame, or the path of a CSV, Parquet, Excel, Stata, SPSS, SAS or R file. A
            Dataset, or the path of a prepared folder, brings its own roles.
        **roles: unit, time, treatments, outcomes and the other options of `read_roles`.
        weights: The column of each unit's survey weight.
        method: auto, iterated, paper, or g-computation, which also takes rules as plans.
        horizon: The steps ahead that iterated trains for: 12, or 48 on long units.
        preset: paper takes the paper's sizes, encoding and training.
        ensemble: How many networks are averaged; by default 1.
        refits: Networks on resampled units, for confidence intervals of effects; such as 20.
        encoding: How outcomes are predicted: auto (the default), level, change or relative.
        validation: The share that is held out to stop early; by default 0.1.
        epochs: The most passes over the table.
        patience: Training stops after this many epochs without gain.
        batch_size: The units in a batch.
        token_budget: The steps in a batch, padding included.
        learning_rate: The rate of both optimisers; by default 0.01, or more for short units.
        schedule: How that rate changes: decay (the default) or constant.
        hidden: The network's width; by default 16, and up to 64 on large tables.
        heads: The attention heads; by default hidden / 8.
        layers: The Transformer blocks; by default 2.
        representation: The width of what the heads read; by default hidden.
        head_hidden: The width of the heads; by default hidden, and at least 24.
        max_distance: Longer lags share one relative position; by default 15.
        context: The most steps that attention reads, or none for all; auto is 64 on long units.
        dropout: The rate of dropout; by default 0.1.
        crop: The share of units trained from a random step; 0.3 for the paper's method.
        alpha: The weight of the balancing loss; by default 0.
        balancing: That loss: confusion (the default) or reversal.
        seed: The same seed gives the same model.
        device: cpu, cuda or cuda:N.
        backend: auto, cpu (C++), triton or reference (plain PyTorch).
        precision: On a GPU: float32, bfloat16 or float16.
        recompute: On a GPU, saves memory on very long units.
        distributed: Whether to train with the other processes; by default, under torchrun.
        checkpoint: The file that keeps the state of training.
        resume: Goes on from the file given as checkpoint.
        progress: Shows progress on standard error.

    Example:
        model = ctfast.fit("icu.csv", unit="id", time="hour", treatments="vent", outcomes="dbp")
    """
    options = dict(locals())  # the arguments, by name
    from ctfast.training import train

    return train(table, options)


@passes_on_to(read_roles)
def estimate(
    table: "Table",
    *,
    plans: "PlanSpec",
    horizon: int,
    baseline: Any = None,
    origins: "Origins" = "first",
    by: str | None = None,
    cluster: Names = None,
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
        plans: As for `Model.predict`. A treatment may also be a rule, a shift like "dose + 10", or
            a cap like "2 if natural > 2 else natural".
        horizon: How many steps the plans last.
        baseline: The plan that the others are compared with; by default the first.
        origins: Where the plans start: first, all, some times, or the name of a 0/1 column.
        by: A column whose subgroups get effects of their own.
        cluster: The column, or columns, of groups of units, such as sites.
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
