"""Trains a table's networks one after another, from wherever a checkpoint left off."""

import hashlib
import sys
import warnings
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ctfast.artifact.record import Fitted, HeldOut, Trained
from ctfast.backends import find_backend
from ctfast.backends.seam import Backend
from ctfast.base.errors import listing
from ctfast.base.hashing import absorb
from ctfast.checks.feedback import covariate_links
from ctfast.checks.scoring import Followed, calibrate
from ctfast.checks.support import Support
from ctfast.methods.gformula.line import fit_lines
from ctfast.methods.gformula.links import joint_targets
from ctfast.methods.gformula.objective import JointTrainer
from ctfast.methods.step import Trainer
from ctfast.nn.series import Packer
from ctfast.rollout.ensemble import Forecaster
from ctfast.rollout.histories import Histories
from ctfast.table.learning import TrainingTable
from ctfast.table.records import Records
from ctfast.train.checkpoint import Checkpoint, Saved, check_resumable
from ctfast.train.epochs import Run, run_epochs
from ctfast.train.loader import Loader, cut_sequences
from ctfast.train.processes import Processes
from ctfast.train.settings import NO_LIMIT, Settings

_CALIBRATED = 24  # steps ahead
_TREATMENT_WEIGHT = 3.0  # well into the bend of ELU


def _digest(records: Records) -> str:
    """Of the cells as read. The encoded ones differ in their last bits between processors."""
    digest = hashlib.sha256(records.timeline.lengths.tobytes())
    for _, values in sorted((records.values | records.static).items()):
        digest.update(np.where(np.isnan(values), np.inf, values).data)
    return digest.hexdigest()


def _initial(fitted: Fitted, seed: int) -> tuple[Tensor, Tensor]:
    """Treatments start with large weights in the outcome head, so that each switches different
    units on. With small ones the head is additive for long, and misses how an effect varies."""
    (part, classifier), generator = fitted.parts, torch.Generator().manual_seed(seed)
    backbone, head = (x.initial(generator) for x in (part, fitted.chain or classifier))
    if fitted.settings["preset"] is None:
        bound = _TREATMENT_WEIGHT / len(fitted.schema.treatments) ** 0.5
        weights = part.views(backbone)["outcome.hidden.weight"][:, fitted.config.representation :]
        weights.uniform_(-bound, bound, generator=generator)
    return backbone, head


def _resampled(loader: Loader) -> Loader:
    """As many units as before, drawn with replacement."""
    units, unit = np.unique(loader.sequences.unit, return_inverse=True)
    drawn = np.random.default_rng(loader.seed).integers(len(units), size=len(units))
    copies = np.bincount(drawn, minlength=len(units))[unit]
    return replace(loader, sequences=loader.sequences[np.repeat(np.arange(len(unit)), copies)])


@dataclass(frozen=True)
class Training:
    settings: Settings
    backend: Backend
    device: torch.device
    processes: Processes
    progress: bool

    @property
    def _graphs(self) -> bool:
        return self.device.type == "cuda" and self.backend.name == "triton"

    def run(self, data: TrainingTable, saved: Saved | None, target: Path | None) -> Fitted:
        histories = Histories.of(data.schema, data.records)
        fitted, training, validation = self._prepare(histories, data.kept)
        needed = target or self.processes.size > 1
        digest = _digest(data.records) if needed else ""
        if saved:
            check_resumable(saved, fitted, digest)
            fitted = replace(fitted, networks=saved.fitted.networks[:-1])
        if self.processes.size > 1:
            state = digest, data.schema.roles, fitted.settings, saved and saved.position
            self.processes.check_same(hashlib.sha256(repr(state).encode()).hexdigest())
        if self.progress:
            print(self._summary(fitted, training, validation), file=sys.stderr)
        if not fitted.chain and self.processes.rank == 0:
            _warn_of_feedback(Followed.drawn(histories, 0, data.kept - 1, 5000))
        while len(fitted.networks) < self.settings.ensemble + self.settings.refits:
            network = self._network(fitted, training, validation, saved, target, digest)
            fitted, saved = replace(fitted, networks=(*fitted.networks, network)), None
        return self._checked(fitted, histories, data.kept, training)

    def _prepare(self, histories: Histories, kept: np.ndarray) -> tuple[Fitted, Loader, Loader]:
        """The model without its networks, and the loaders for training and validation."""
        settings, schema, series = self.settings, histories.schema, histories.series
        targets, paper = schema.targets(histories.records, series), settings.method == "paper"
        if not paper:
            targets = joint_targets(schema, histories.records, series, targets)
        sizes = settings.sizes(int(series.lengths.max()))
        config, border = schema.config(**sizes), np.maximum(kept - 1, 0)  # step t scores row t + 1
        parts = (
            cut_sequences(series, config, 0 * border, border),
            cut_sequences(series, config, border, series.lengths - 1),
        )
        packer = Packer(series, self.backend, self.device, few_shapes=self._graphs)
        size, budget = settings.batch_limits(len(parts[0]))
        limits = size or NO_LIMIT, budget or NO_LIMIT
        training, validation = (
            Loader(
                packer,
                targets,
                part,
                *limits,
                settings.seed,
                self.processes,
                paper,
                schema.looking_back,
            )
            for part in parts
        )
        epochs, patience = settings.duration(training.epoch(0).count)
        chosen = {
            "epochs": epochs,
            "patience": patience,
            "batch_size": size,
            "token_budget": budget,
        }
        return Fitted(schema, config, asdict(settings) | sizes | chosen), training, validation

    def _network(
        self,
        fitted: Fitted,
        training: Loader,
        validation: Loader,
        saved: Saved | None,
        target: Path | None,
        digest: str,
    ) -> Trained:
        settings, index, chain = self.settings, len(fitted.networks), fitted.chain
        seed = absorb(settings.seed, 0, index) if index else settings.seed
        training = replace(training, seed=seed)
        if index >= settings.ensemble:
            training = _resampled(training)
        lines = saved.fitted.networks[-1].lines if saved else None
        first = fitted.networks[0].lines if index else None
        if chain and not saved and (first is not None or not index):
            batches = training.epoch(0).batches
            lines = fit_lines(fitted.schema, chain, batches, self.device, self.processes, first)
        kind: Any = partial(JointTrainer, fitted.schema, lines) if chain else Trainer
        trainer = kind(
            fitted.config,
            self.backend,
            *(x.to(self.device) for x in _initial(fitted, seed)),
            dropout=settings.dropout,
            balancing=settings.balancing,
            outcome_groups=fitted.schema.outcome_groups,
            seed=seed,
            graphs=self._graphs and self.processes.size == 1,
            scale_loss=settings.precision == "float16",
            processes=self.processes,
        )
        run = Run(torch.zeros(3, device=self.device), lines=lines)
        checkpoint = target and Checkpoint(target, trainer, run, fitted, digest)
        if checkpoint and saved:
            checkpoint.restore(saved)
        count = settings.ensemble + settings.refits
        with checkpoint.kept() if checkpoint else nullcontext(lambda: None) as pause:
            run_epochs(
                run,
                trainer,
                training,
                validation,
                replace(
                    settings, **{name: fitted.settings[name] for name in ("epochs", "patience")}
                ),
                "training" + f" {index + 1} of {count}" * (count > 1) if self.progress else None,
                pause,
            )
        return run.trained(trainer)

    def _checked(
        self, fitted: Fitted, histories: Histories, kept: np.ndarray, training: Loader
    ) -> Fitted:
        """Adds the support and the calibration. Their effort follows that of training."""
        epoch, epochs = training.epoch(0), len(fitted.networks[0].log)
        updates = min(max(epoch.count * epochs // 2, 40), 600)
        origins = Followed.drawn(histories, 0, kept - 1, 100 * updates)
        support = Support.learn(histories, origins.unit, origins.step, updates)
        fitted = replace(fitted, support=support, held_out=HeldOut(histories.digest, kept))
        most = min(max(int(epoch.count * epoch.mean_steps) * epochs // 1000, 300), 10_000)
        origins = Followed.unseen(fitted, histories, most)
        if fitted.chain or not len(origins.unit):
            return fitted
        interpreted = self.backend.name == "triton" and self.device.type == "cpu"
        backend = find_backend("cpu", self.device) if interpreted else self.backend
        forecaster = Forecaster.of(fitted, fitted.ensemble, backend, self.device)
        return replace(fitted, calibration=calibrate(forecaster, origins, _CALIBRATED))

    def _summary(self, fitted: Fitted, *loaders: Loader) -> str:
        schema, context, size = fitted.schema, fitted.config.context, self.processes.size
        training, validation = (
            f"{(x.lengths - x.lead).sum():,} steps of {len(np.unique(x.unit)):,} units"
            for x in (loader.sequences for loader in loaders)
        )
        facts = [
            f"training on {training}, validating on {validation}",
            f"a step is {schema.clock}",
            *(
                f"{outcome.name} is encoded as {outcome.encoding.name}"
                for outcome in schema.outcomes
            ),
            *(f"nothing follows {name}, so it is predicted as a hazard" for name in schema.final),
            *([f"the context is {context} steps"] if context else []),
            *(["a row's treatment precedes its outcomes and covariates"] * schema.roles.same_row),
            f"backend {self.backend.name}" + (f" in {size} processes" if size > 1 else ""),
        ]
        return "; ".join(facts)


def _warn_of_feedback(origins: Followed) -> None:
    links = covariate_links(origins.histories, origins.unit, origins.step)
    names = [link.covariate for link in links if link.confounds]
    if names and origins.reach(2) > 1:
        warnings.warn(
            f"some covariates drive both treatment and outcome ({listing(names, 6)}). The paper's "
            "rollout does not see them after the origin, so effects beyond one step can be wrong, "
            'even in sign; fit with method="g-computation" (--method g-computation)',
            stacklevel=4,
        )
