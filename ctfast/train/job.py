"""Trains a table's networks one after another, from wherever a checkpoint left off."""

import hashlib
import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ctfast.artifact.record import Fitted, HeldOut, Trained
from ctfast.backends import find_backend
from ctfast.backends.packing import Packer
from ctfast.backends.seam import Backend, Optimiser
from ctfast.base.errors import InputError
from ctfast.base.hashing import absorb
from ctfast.base.notices import warn
from ctfast.checks.cautions import warn_of_hazards
from ctfast.checks.feedback import warn_of_feedback
from ctfast.checks.followed import Followed, calibrate
from ctfast.checks.layout import warn_of_layout
from ctfast.checks.propensity import learn_support
from ctfast.checks.rivals import rivals, warn_of_rivals
from ctfast.methods import METHODS
from ctfast.methods.protocol import Ability, Constants
from ctfast.methods.step import Trainer
from ctfast.nn.layout import layout_of
from ctfast.rollout.ensemble import Ensemble
from ctfast.rollout.histories import Histories
from ctfast.table.learning import TrainingTable
from ctfast.table.roles import TIMINGS
from ctfast.train.checkpoint import Checkpoint, Saved, check_resumable, restore
from ctfast.train.epochs import Run
from ctfast.train.loader import Loader, cut_sequences
from ctfast.train.processes import ALONE, Processes
from ctfast.train.settings import NO_LIMIT, Settings

Loaders = tuple[Loader, Loader]  # for training, and for validation
_CHECKED = 5000  # steps
_CALIBRATED = 24  # steps ahead
_TREATMENT_WEIGHT = 3.0  # well into the bend of ELU


def _digest(data: TrainingTable) -> str:
    """Of the cells as read. The encoded ones differ in their last bits between processors."""
    records = data.records
    digest = hashlib.sha256(records.timeline.lengths.tobytes())
    for _, values in sorted((records.values | records.static).items()):
        digest.update(np.where(np.isnan(values), np.inf, values).data)
    if data.weights is not None:
        digest.update(data.weights.astype(np.float32).data)
    return digest.hexdigest()


def _initial(fitted: Fitted, seed: int) -> tuple[Tensor, Tensor]:
    """Treatments start with large weights in the outcome head, so that each switches different
    units on. With small ones the head is additive for long, and misses how an effect varies."""
    generator = torch.Generator().manual_seed(seed)
    part = layout_of(fitted.config).backbone
    backbone = part.initial(generator)
    heads = fitted.method.initial_heads(generator)
    part.views(backbone)["outcome.out.bias"] += torch.tensor(
        [y.usual for y in fitted.schema.outcomes]
    )
    if fitted.settings["preset"] is None:
        bound = _TREATMENT_WEIGHT / len(fitted.schema.treatments) ** 0.5
        weights = part.views(backbone)["outcome.hidden.weight"][:, fitted.config.representation :]
        weights.uniform_(-bound, bound, generator=generator)
    return backbone, heads


@dataclass(frozen=True)
class Job:
    """One call of `fit`: how and where it trains."""

    settings: Settings
    backend: Backend
    device: torch.device
    processes: Processes = ALONE
    progress: bool = False
    new_trainer: Callable[..., Trainer] = Trainer  # an experiment may bring its own

    @property
    def _graphs(self) -> bool:
        return self.device.type == "cuda" and self.backend.name == "triton"

    def run(self, data: TrainingTable, saved: Saved | None, target: Path | None) -> Fitted:
        """Goes on from the checkpoint `saved`, and keeps one at `target`."""
        histories = Histories.of(data.schema, data.records)
        fitted, loaders = self._prepare(histories, data)
        digest = _digest(data) if target or self.processes.size > 1 else ""
        checkpoint = Checkpoint(target, digest, self.processes) if target else None
        if saved:
            check_resumable(saved, fitted, digest)
            fitted = replace(fitted, networks=saved.fitted.networks[:-1])
        if self.processes.size > 1:
            state = digest, data.schema.roles, fitted.settings, saved and saved.position
            self.processes.check_same(hashlib.sha256(repr(state).encode()).hexdigest())

        if self.progress:
            print(self._summary(fitted, loaders), file=sys.stderr)
        if self.processes.rank == 0:
            warn_of_layout(Followed.drawn(histories, 0, histories.series.lengths, _CHECKED))
            warn_of_hazards(data.schema, wanted=False)
            if Ability.FEEDBACK not in fitted.method.abilities:
                warn_of_feedback(
                    fitted.method, Followed.drawn(histories, 0, data.kept - 1, _CHECKED)
                )

        while len(fitted.networks) < self.settings.ensemble + self.settings.refits:
            network = self._next_network(fitted, loaders, saved, checkpoint)
            fitted = replace(fitted, networks=(*fitted.networks, network))
            saved = None  # it held only the network that was in training
        return self._with_checks(fitted, histories, data.kept, loaders[0])

    def cross_fit(
        self, histories: Histories, data: TrainingTable, folds: np.ndarray
    ) -> Iterator[Fitted]:
        """For each fold in turn, a model that did not train on it. `folds` gives each unit's."""
        fitted, (training, validation) = self._prepare(histories, data)
        for fold in range(folds.max() + 1):
            sequences = training.sequences[folds[training.sequences.unit] != fold]
            loaders = replace(training, sequences=sequences), validation
            settings = replace(Settings(**fitted.settings), epochs=self.settings.epochs)
            own = replace(fitted, settings=asdict(settings.briefly(loaders[0].epoch(0).count)))
            yield replace(own, networks=(self._next_network(own, loaders, None, None),))

    def _prepare(self, histories: Histories, data: TrainingTable) -> tuple[Fitted, Loaders]:
        """The model without its networks, with every setting chosen, and its batches."""
        kept = data.kept
        schema = histories.schema
        series = histories.series
        sizes = self.settings.sizes(int(series.lengths.max()))
        config = schema.config(**sizes)
        method = METHODS[self.settings.method](schema, config)
        border = np.maximum(kept - 1, 0)  # step t scores row t + 1
        trained_on = cut_sequences(series, config, 0 * border, border)
        held_out = cut_sequences(series, config, border, series.lengths - 1)
        settings = replace(self.settings, **sizes)
        settings = settings.with_batch_limits(len(trained_on), self.device.type == "cuda")
        training = Loader(
            Packer(series, self.backend, self.device, self._graphs, method.reads_ahead),
            method.targets(histories.records, series, kept),
            trained_on,
            settings.batch_size or NO_LIMIT,
            settings.token_budget or NO_LIMIT,
            settings.seed,
            self.processes,
            method.masks_covariates,
            schema.looking_back,
            bool(schema.final),
            data.weights,
        )
        batches = training.epoch(0).count
        if not batches:
            raise InputError("no unit with a weight above 0 has two rows to train on")
        settings = settings.with_duration(batches)
        validation = replace(training, sequences=held_out)
        return Fitted(schema, config, asdict(settings)), (training, validation)

    def _trainer(
        self, fitted: Fitted, constants: Constants, weights: tuple[Tensor, Tensor], seed: int
    ) -> Trainer:
        rank = self.processes.rank
        return self.new_trainer(
            fitted.config,
            self.backend,
            fitted.method.learner(fitted.settings, constants, self.device),
            *(Optimiser.of(x.to(self.device)) for x in weights),
            dropout=self.settings.dropout,
            ema_decay=fitted.method.ema_decay,
            seed=absorb(seed, rank) if rank else seed,
            graphs=self._graphs,
            scale_loss=self.settings.precision == "float16",
            all_reduce=self.processes.total if self.processes.size > 1 else None,
        )

    def _constants(self, fitted: Fitted, training: Loader) -> Constants:
        method = fitted.method
        first = fitted.networks[0].constants if fitted.networks else None
        total = self.processes.total
        if Ability.LINEAR not in method.abilities:
            return method.fit_constants(training, self.device, total, first)
        # Every process fits it to all the rows. Their last bits may differ, so the first's count.
        own = method.fit_constants(replace(training, processes=ALONE), self.device, total, first)
        return {name: total(x * (self.processes.rank == 0)) for name, x in own.items()}

    def _next_network(
        self, fitted: Fitted, loaders: Loaders, saved: Saved | None, checkpoint: Checkpoint | None
    ) -> Trained:
        """A member of the ensemble or, once that is complete, a refit on resampled units."""
        settings = Settings(**fitted.settings)
        index = len(fitted.networks)
        seed = absorb(settings.seed, 0, index) if index else settings.seed
        training, validation = loaders
        training = replace(training, seed=seed)
        if index >= settings.ensemble:
            training = training.resampled()

        constants = (
            saved.fitted.networks[-1].constants if saved else self._constants(fitted, training)
        )
        trainer = self._trainer(fitted, constants, _initial(fitted, seed), seed)
        run = Run(trainer, constants, training, validation, settings, fitted.method.slack)
        if settings.rounds > 1 and trainer.learner.can_stay_linear:
            run.try_alone()
        if saved:
            restore(run, saved, self.processes)

        count = settings.ensemble + settings.refits
        name = "training" if count == 1 else f"training {index + 1} of {count}"
        title = name if self.progress else None
        with checkpoint.kept(fitted, run) if checkpoint else nullcontext(lambda: None) as pause:
            run.finish(title, pause)
        if run.stays_linear:
            return replace(run.trained(), heads=run.initial[1].cpu(), best_epoch=0)
        if not run.settled and self.processes.rank == 0:
            warn(
                f"the model has learned little of the later steps: after {len(run.log)} epochs, "
                "held-out rows still show errors that build up past the first step. More epochs "
                "or more units may help"
            )
        return run.trained()

    def _with_checks(
        self, fitted: Fitted, histories: Histories, kept: np.ndarray, training: Loader
    ) -> Fitted:
        """Adds the support and the calibration, and warns if the model has learned little. Their
        effort follows that of training."""
        epoch = training.epoch(0)
        epochs = len(fitted.networks[0].log)
        updates = min(max(epoch.count * epochs // 2, 40), 600)
        support = learn_support(Followed.drawn(histories, 0, kept - 1, 100 * updates), updates)
        fitted = replace(fitted, support=support, held_out=HeldOut(histories.digest, kept))
        most = min(max(int(epoch.count * epoch.mean_steps) * epochs // 1000, 300), 10_000)
        unseen = Followed.unseen(fitted, histories, most)
        interpreted = self.backend.name == "triton" and self.device.type == "cpu"
        backend = find_backend("cpu", self.device) if interpreted else self.backend
        ensemble = Ensemble.of(fitted, fitted.ensemble, backend, self.device)
        if self.processes.rank == 0:
            warn_of_rivals(rivals(fitted, ensemble, histories), fitted.schema.roles.events)
        if Ability.CALIBRATION not in fitted.method.abilities or not len(unseen.unit):
            return fitted
        horizon = max(_CALIBRATED, self.settings.horizon or 0)
        return replace(fitted, calibration=calibrate(ensemble, unseen, horizon))

    def _summary(self, fitted: Fitted, loaders: Loaders) -> str:
        schema = fitted.schema
        training, validation = (
            f"{(x.lengths - x.lead).sum():,} steps of {len(np.unique(x.unit)):,} units"
            for x in (loader.sequences for loader in loaders)
        )
        facts = [f"method {fitted.method.name}"]
        facts += [f"training on {training}, validating on {validation}"]
        facts += [f"a step is {schema.clock}"]
        facts += [f"{y.name} is {schema.manner(y)}" for y in schema.outcomes]
        if fitted.config.context:
            facts.append(f"the context is {fitted.config.context} steps")
        processes = f" in {self.processes.size} processes" if self.processes.size > 1 else ""
        facts.append(f"backend {self.backend.name}{processes}")
        if self.device.type == "cpu" and torch.cuda.device_count():
            facts.append('a GPU is present but unused; device="cuda" (--device cuda) takes it')
        timing = schema.roles.treatment_timing
        return "; ".join(facts) + f'\nThe timing is "{timing}": {TIMINGS[timing]}.'
