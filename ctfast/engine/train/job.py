"""Prepares the training of a model's networks, from arrays."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ctfast.base.errors import InputError
from ctfast.base.hashing import absorb
from ctfast.engine.backends.first_use import Attempt, Trial, is_due, verify
from ctfast.engine.backends.interface import Backend, Optimiser
from ctfast.engine.backends.packing import Packer
from ctfast.engine.backends.trials import trial_steps
from ctfast.engine.methods import METHODS
from ctfast.engine.methods.protocol import Ability, Constants, Method, Trained
from ctfast.engine.methods.step import Trainer
from ctfast.engine.methods.trials import rollout_trial, step_trial
from ctfast.engine.nn.batches import Batch
from ctfast.engine.nn.config import layout_of
from ctfast.engine.train.epochs import Run
from ctfast.engine.train.loader import Loader, cut_windows, weighing
from ctfast.engine.train.processes import ALONE, Processes
from ctfast.engine.train.settings import NO_LIMIT, Settings, widening
from ctfast.engine.train.stream import Pieces, Stream
from ctfast.engine.trajectories import Trajectories

_TREATMENT_WEIGHT = 3.0  # well into the curve of ELU
_TRIAL_STEPS = 1024  # in the batch on which a GPU's kernels are checked


@dataclass(frozen=True)
class Job:
    """Holds what all the networks of a model train from. Every setting has been chosen."""

    method: Method
    settings: Settings
    training: Loader
    validation: Loader
    stream: Stream | None = None  # of a large table, of which `training` is then a sample

    @staticmethod
    def of(
        settings: Settings,
        data: Trajectories,
        kept: np.ndarray,
        backend: Backend,
        device: torch.device,
        weights: np.ndarray | None = None,
        processes: Processes = ALONE,
        pieces: Pieces | None = None,
    ) -> "Job":
        """Prepares to train on each unit's first `kept` steps, and to validate on the rest. With
        `pieces`, the networks train on those, and `data` is the sample for all else."""
        steps = pieces.steps if pieces else int(data.lengths.sum())
        sizes = settings.sizes(int(data.lengths.max()), steps)
        config = data.columns.config(**sizes)
        method = METHODS[settings.method](data.columns, config)
        border = np.maximum(kept - 1, 0)  # step t scores row t + 1
        trained_on = cut_windows(data.encoded, config, np.zeros_like(border), border)
        held_out = cut_windows(data.encoded, config, border, data.lengths - 1)
        on_gpu = device.type == "cuda"
        counted = weighing(trained_on, weights)
        has_limits = settings.batch_size or settings.token_budget
        widened = 1 if has_limits else widening(len(counted), counted.scored)
        updates = method.updates / widened**0.5
        rate = settings.learning_rate or method.learning_rate * widened**0.5
        settings = replace(settings, **sizes, learning_rate=rate)
        settings = settings.with_batch_limits(len(counted), on_gpu, widened)
        graphs = on_gpu and backend.name == "triton"
        packer = Packer(data.encoded, backend, device, graphs, method.reads_ahead)
        targets = method.targets(data, kept)
        limits = settings.batch_size or NO_LIMIT, settings.token_budget or NO_LIMIT
        training = Loader(
            packer, method, targets, trained_on, limits, settings.seed, processes, weights
        )
        batches = training.epoch(0).count
        if not batches:
            raise InputError("no unit with a weight above 0 has two rows to train on")
        validation = replace(training, windows=held_out)
        if pieces is None:
            return Job(method, settings.with_duration(batches, updates), training, validation)
        stream = Stream.of(training, pieces, method.targeter(data, kept), settings, updates)
        patience = replace(settings, epochs=stream.epochs).with_duration(batches, updates).patience
        settings = replace(settings, epochs=stream.passes, patience=patience)
        return Job(method, settings, training, validation, stream)

    def _initial(self, seed: int) -> tuple[Tensor, Tensor]:
        """Treatments start with large weights in the outcome head, so that each switches different
        units on. With small ones the head is additive for long, and misses how an effect varies."""
        method = self.method
        generator = torch.Generator().manual_seed(seed)
        part = layout_of(method.config).backbone
        backbone = part.initial(generator)
        heads = method.initial_heads(generator)
        named = part.views(backbone)
        named["outcome.out.bias"] += torch.tensor([y.usual for y in method.columns.outcomes])
        if self.settings.preset is None:
            bound = _TREATMENT_WEIGHT / len(method.columns.treatments) ** 0.5
            weights = named["outcome.hidden.weight"][:, method.config.representation :]
            weights.uniform_(-bound, bound, generator=generator)
        return backbone, heads

    def _constants(self, training: Loader, first: Constants | None) -> Constants:
        device = training.packer.device
        processes = training.processes
        if Ability.LINEAR not in self.method.abilities:
            return self.method.fit_constants(training, device, processes.total, first)
        # Every process fits it to all the rows. Their last bits may differ, so the first's count.
        every_row = replace(training, processes=ALONE)
        own = self.method.fit_constants(every_row, device, processes.total, first)
        return {name: processes.total(x * (processes.rank == 0)) for name, x in own.items()}

    def _trainer(self, packer: Packer, constants: Constants, seed: int) -> Trainer:
        method = self.method
        backbone, heads = (Optimiser.of(x.to(packer.device)) for x in self._initial(seed))
        return Trainer(
            method.config,
            packer.backend,
            method.learner(asdict(self.settings), constants, packer.device),
            backbone,
            heads,
            dropout=self.settings.dropout,
            ema_decay=method.ema_decay,
            seed=seed,
            graphs=packer.few_shapes,
        )

    def _trials(self, trainer: Trainer, constants: Constants) -> list[Trial]:
        """Gives the trials of a GPU's kernels. The rollout's is not left until training is over."""
        training = self.training
        windows = training.windows
        steps = trial_steps(int(windows.lengths.max()) + 1, self.method.config.context)
        longest = windows[np.argsort(-windows.lengths, kind="stable")]
        lengths = np.minimum(longest.lengths, steps)
        few = replace(longest, lengths=lengths, lead=0 * lengths)[lengths.cumsum() <= _TRIAL_STEPS]

        def prepare(attempt: Attempt) -> tuple[Trainer, Batch]:
            graphs = training.packer.few_shapes and attempt.backend.name == "triton"
            packer = replace(training.packer, backend=attempt.backend, device=attempt.device)
            batch = packer.sent(packer.batch(few, training.targets, few.lengths))
            return self._trainer(replace(packer, few_shapes=graphs), constants, attempt.seed), batch

        assert self.settings.epochs
        scored = self.stream.pieces.steps if self.stream else windows.lengths.sum()
        work = scored * self.settings.epochs * (self.settings.ensemble + self.settings.refits)
        backbone, heads = trainer.averages()
        return [
            step_trial(self.method, trainer, prepare, self.settings.alpha, (steps, work)),
            rollout_trial(self.method, Trained(backbone, heads, constants, [], 0)),
        ]

    def begin(
        self,
        earlier: Sequence[Trained] = (),
        constants: Constants | None = None,
        progress: bool = False,
    ) -> Run:
        """Begins the network after the `earlier` ones: a member of the ensemble or, once that is
        complete, a refit on resampled units. A resumed one brings its `constants`. With
        `progress`, a GPU shows its compiles."""
        settings = self.settings
        packer = self.training.packer
        processes = self.training.processes
        seed = absorb(settings.seed, 0, len(earlier)) if earlier else settings.seed
        training = replace(self.training, seed=seed)
        if is_refit := len(earlier) >= settings.ensemble:
            training = training.resampled()
        if constants is None:
            constants = self._constants(training, earlier[0].constants if earlier else None)
        trainer = replace(
            self._trainer(packer, constants, seed),
            seed=absorb(seed, processes.rank) if processes.rank else seed,
            scale_loss=settings.precision == "float16",
            all_reduce=processes.total if processes.size > 1 else None,
        )
        if is_due(packer.backend, packer.device):
            verify(packer.backend, packer.device, *self._trials(trainer, constants), show=progress)
        stream = self.stream and replace(self.stream, sample=training, resampled=is_refit)
        settings = replace(settings, epochs=stream.epochs) if stream else settings
        run = Run(trainer, constants, stream or training, self.validation, settings)
        if settings.rounds > 1 and trainer.learner.can_stay_linear:
            run.try_alone()
        return run
