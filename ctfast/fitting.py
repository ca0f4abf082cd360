"""`fit`: from a table and its roles to a Model."""

import math
import sys

import numpy as np
import torch

from ctfast import limits
from ctfast.backends import find_backend, find_device
from ctfast.encodings import ENCODINGS
from ctfast.epochs import Loader, run_epochs
from ctfast.errors import one_of, real, whole
from ctfast.layout import layout_of
from ctfast.model import Model
from ctfast.model_file import Fitted
from ctfast.series import Packer, Sequences
from ctfast.table.files import Table
from ctfast.table.learning import read_training_table
from ctfast.table.roles import Names, Ranges, Roles
from ctfast.trainer import BALANCING, Trainer

_MOST = 1 << 40


def fit(
    table: Table,
    *,
    unit: str,
    time: str,
    treatments: Names,
    outcomes: Names,
    covariates: Names = None,
    static: Names = None,
    categorical: Names = None,
    valid: Ranges | None = None,
    missing_treatment: str = "error",
    date_format: str | None = None,
    encoding: str = "auto",
    validation: float = 0.1,
    epochs: int | None = None,
    patience: int | None = None,
    batch_size: int | None = None,
    token_budget: int | None = None,
    learning_rate: float = 0.004,
    hidden: int | None = None,
    heads: int | None = None,
    layers: int = 1,
    max_distance: int = 15,
    context: int | None = None,
    dropout: float = 0.1,
    alpha: float = 0.01,
    balancing: str = "confusion",
    seed: int = 0,
    device: str | torch.device = "cpu",
    backend: str = "auto",
    precision: str = "float32",
    recompute: bool = False,
    progress: bool = True,
) -> Model:
    """Trains a Causal Transformer on a table with one row for each unit and time.

    A row holds what was seen at that time and the treatment given after it. Only the table and the
    roles are needed; options left as None are chosen from the table's size. docs/python.md
    describes each.
    """
    roles = Roles.of(
        unit=unit,
        time=time,
        treatments=treatments,
        outcomes=outcomes,
        covariates=covariates,
        static=static,
        categorical=categorical,
        valid=valid,
        missing_treatment=missing_treatment,
        date_format=date_format,
    )
    one_of("encoding", encoding, ("auto", *ENCODINGS))
    one_of("balancing", balancing, BALANCING)
    validation, dropout = real("validation", validation, 0, 1), real("dropout", dropout, 0, 1)
    learning_rate, alpha = (
        real("learning_rate", learning_rate, sys.float_info.min),
        real("alpha", alpha, 0),
    )
    seed = whole("seed", seed, 0, 2**32 - 1)
    counts = {
        "epochs": epochs,
        "patience": patience,
        "batch_size": batch_size,
        "token_budget": token_budget,
        "hidden": hidden,
        "heads": heads,
    }
    epochs, patience, batch_size, token_budget, hidden, heads = (
        None if count is None else whole(name, count, 1, _MOST) for name, count in counts.items()
    )
    place = find_device(device)
    kernels = find_backend(backend, place, precision, recompute)
    graphs = place.type == "cuda" and kernels.name == "triton"

    data = read_training_table(table, roles, encoding=encoding, validation=validation, seed=seed)
    schema = data.schema
    if heads is None:
        heads = (
            3
            if hidden is None
            else max(
                n for n in range(1, max(min(hidden, limits.WIDTH) // 8, 1) + 1) if hidden % n == 0
            )
        )
    hidden = hidden or 8 * heads
    config = schema.config(
        hidden=hidden,
        heads=heads,
        layers=layers,
        max_distance=max_distance,
        context=context,
        representation=hidden,
        head_hidden=max(hidden, 24),
    )
    series = schema.encode(data.records)
    targets = schema.targets(data.records, series)
    everyone = Sequences(np.arange(len(series.lengths)), series.starts, series.lengths - 1)
    held_out, usable = data.held_out[series.starts], everyone.lengths > 0
    training, checking = everyone[usable & ~held_out], everyone[usable & held_out]
    del data

    # Small tables get small batches, so that an epoch still has some sixteen updates.
    batch_size = batch_size or (_MOST if token_budget else min(max(len(training) // 16, 4), 64))
    packer = Packer(series, kernels, place, few_shapes=graphs)
    loaders = [
        Loader(packer, targets, sequences, batch_size, token_budget or _MOST, seed)
        for sequences in (training, checking)
    ]
    epochs = epochs or min(max(math.ceil(3000 / loaders[0].epoch(0).count), 5), 200)
    patience = patience or max(epochs // 4, 10)

    generator, layout = torch.Generator().manual_seed(seed), layout_of(config)
    weights = (part.initial(generator).to(place) for part in (layout.backbone, layout.classifier))
    trainer = Trainer(
        config,
        kernels,
        *weights,
        dropout=dropout,
        balancing=balancing,
        seed=seed,
        graphs=graphs,
        scale_loss=precision == "float16",
    )
    if progress:
        chosen = ", ".join(
            f"{outcome.name} as {outcome.encoding.name}" for outcome in schema.outcomes
        )
        print(
            f"{len(training):,} units to train on and {len(checking):,} to validate; a step is "
            f"{schema.clock}; encoding {chosen}; backend {kernels.name}",
            file=sys.stderr,
        )
    try:
        result = run_epochs(
            trainer,
            *loaders,
            epochs=epochs,
            patience=patience,
            learning_rate=learning_rate,
            alpha=alpha,
            progress=progress,
        )
    finally:
        kernels.release()
    settings = {
        "epochs": epochs,
        "best_epoch": result.best_epoch,
        "patience": patience,
        "batch_size": None if batch_size == _MOST else batch_size,
        "token_budget": token_budget,
        "learning_rate": learning_rate,
        "dropout": dropout,
        "alpha": alpha,
        "balancing": balancing,
        "validation": validation,
        "seed": seed,
        "precision": precision,
    } | {
        name: getattr(config, name)
        for name in ("hidden", "heads", "layers", "max_distance", "context")
    }
    return Model(
        Fitted(
            schema, config, result.backbone.cpu(), result.classifier.cpu(), settings, result.log
        ),
        backend,
        place,
    )
