"""Offers a fitted model as a torch module, for embeddings, attribution, fine-tuning and export."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ctfast.base.errors import InputError, real, whole
from ctfast.data.files import History
from ctfast.data.plans.plans import PlanSpec, read_plans
from ctfast.data.plans.question import find_queries
from ctfast.data.table.rows import labels_of, plain_label
from ctfast.data.table.schema import Histories
from ctfast.engine.methods import Ability, require
from ctfast.engine.methods.protocol import TensorQuestion
from ctfast.engine.nn.batches import Streams
from ctfast.engine.nn.config import layout_of
from ctfast.engine.rollout import tensor_risks
from ctfast.network import check_shape, fresh_dropout, represent, step_counts
from ctfast.stored.model_file import packed, unpacked
from ctfast.stored.record import Fitted


class Inputs(NamedTuple):
    """Holds encoded histories, a row for each unit in `predict`'s order. Padding is 0."""

    treatments: Tensor  # [units, steps, width]: those given just before each step
    outcomes: Tensor  # [units, steps, width]
    covariates: Tensor  # [units, steps, width]; the width may be 0
    static: Tensor  # [units, width]
    lengths: Tensor  # [units], int64
    levels: Tensor  # [units, outcomes], float64: as last measured, in the table's own units


class FittedNetwork(nn.Module):
    """Runs a fitted model on tensors. `Model.network` makes one, in evaluation mode.

    `backbones` and `heads` hold its own copy of each ensemble member's two buffers of weights.
    """

    def __init__(self, fitted: Fitted, backend: str) -> None:
        super().__init__()
        self._fitted = fitted
        self._method = fitted.method
        self.config = fitted.config
        self.backend = backend
        self.dropout = real("dropout", fitted.settings.get("dropout", 0), 0, 1)
        self.backbones = nn.ParameterList(x.backbone.clone() for x in fitted.ensemble)
        self.heads = nn.ParameterList(x.heads.clone() for x in fitted.ensemble)
        self._trunk_size = layout_of(fitted.config).trunk.size
        self.eval()

    def __getstate__(self) -> dict:
        """A pickle holds the model's file, and so names none of the model's classes."""
        return super().__getstate__() | {"_fitted": packed(self._fitted), "_method": None}

    def __setstate__(self, state: dict) -> None:
        super().__setstate__(state)
        if isinstance(state["_fitted"], tuple):
            self._fitted = unpacked(*state["_fitted"])
        self._method = self._fitted.method

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(array)).to(self.backbones[0].device)

    def _histories(self, history: History) -> Histories:
        schema = self._fitted.schema
        panel = schema.read(history)
        lengths = panel.timeline.lengths
        return Histories.through(schema, panel, np.arange(len(lengths)), lengths - 1)

    def units(self, history: History) -> list:
        """Lists the units of `history`, in the order of the rows of `encode`.

        Example: dict(zip(network.units(history), answers))
        """
        return [plain_label(x) for x in labels_of(self._histories(history).timeline.units)]

    def encode(self, history: History) -> Inputs:
        """Turns the table `history` into the tensors that `embed` and `forward` take.

        Example: inputs = network.encode("new.csv")
        """
        encoded = self._histories(history).encoded
        present = np.arange(encoded.lengths.max()) < encoded.lengths[:, None]
        streams = []
        for rows in (*encoded.streams, encoded.streams[0][:, :0])[:3]:
            streams.append(np.zeros((*present.shape, rows.shape[1]), np.float32))
            streams[-1][present] = rows
        levels = encoded.levels[encoded.starts + encoded.lengths - 1]
        return Inputs(*map(self._tensor, (*streams, encoded.static, encoded.lengths, levels)))

    def encode_plans(self, history: History, plans: PlanSpec, horizon: int) -> Tensor:
        """Turns `plans` for the units of `history` into [units, plans, `horizon`, width]. Every
        unit needs every plan, and none may be a rule.

        Example: planned = network.encode_plans("new.csv", {"on": {"vent": 1}}, 3)
        """
        schema = self._fitted.schema
        timeline = self._histories(history).timeline
        read = read_plans(plans, schema, timeline, horizon)
        queries = find_queries(read, None, timeline, schema.roles)
        shape = len(timeline.lengths), len(read.names), read.horizon, -1
        fixed_from_last = not read.regimes.rules and read.origin is None
        if not fixed_from_last or len(queries.unit) != shape[0] * shape[1]:
            raise InputError(
                "a network takes fixed plans from the last rows, and each for every unit; use "
                "model.predict for rules and origins"
            )
        values = read.regimes.values[queries.regime]
        return self._tensor(schema.treatment_inputs(values).reshape(shape))

    def _streams(self, inputs: Inputs) -> Streams:
        config = self.config
        device = self.backbones[0].device
        check_shape("treatments", inputs.treatments, (None, None, config.treatments), device)
        batch, steps, _ = inputs.treatments.shape
        check_shape("outcomes", inputs.outcomes, (batch, steps, config.outcomes), device)
        check_shape("covariates", inputs.covariates, (batch, steps, config.covariates), device)
        check_shape("static", inputs.static, (batch, config.static), device)
        check_shape("levels", inputs.levels, (batch, config.targets), device)
        most = torch.full((batch,), steps, device=device)
        lengths = step_counts("lengths", inputs.lengths, most, 1)  # a prediction starts from a step
        values = inputs.treatments, inputs.outcomes, inputs.covariates
        return Streams(values[: len(config.widths)], inputs.static, lengths, lengths)

    def _phi(self, member: int, streams: Streams) -> Tensor:
        trunk = self.backbones[member][: self._trunk_size]
        dropout = fresh_dropout(self.dropout if self.training else 0, None, trunk.device)
        return represent(self.config, trunk, streams, dropout, self.backend)

    def embed(self, *inputs: Tensor, member: int = 0) -> Tensor:
        """Gives one ensemble `member`'s Φ, [units, steps, width], for the `inputs` from `encode`.

        Example: network.embed(*inputs)
        """
        member = whole("member", member, 0, len(self.backbones) - 1)
        return self._phi(member, self._streams(Inputs(*inputs)))

    def forward(
        self,
        treatments: Tensor,
        outcomes: Tensor,
        covariates: Tensor,
        static: Tensor,
        lengths: Tensor,
        levels: Tensor,
        plans: Tensor,
    ) -> Tensor:
        """Answers as `predict` does from each last row: float64 [units, plans, horizon, outcomes].
        `plans` comes from `encode_plans`, and the other arguments from `encode`.

        Example: network(*inputs, planned)
        """
        require(self._method, Ability.GRADIENTS, "a network's own prediction")
        streams = self._streams(Inputs(treatments, outcomes, covariates, static, lengths, levels))
        shape = treatments.shape[0], None, None, self.config.treatments
        check_shape("plans", plans, shape, treatments.device)
        each = []
        for member, network in enumerate(self._fitted.ensemble):
            encoded = TensorQuestion(partial(self._phi, member), streams, levels, plans)
            own = replace(network, backbone=self.backbones[member], heads=self.heads[member])
            each.append(self._method.expected(encoded, own))
        answers = torch.stack(each).mean(0)
        if not self._method.columns.events:
            return answers
        events = self._method.columns.event_columns
        return torch.cat([answers[..., : events.start], tensor_risks(answers[..., events])], -1)

    def export(self, *inputs: Tensor) -> torch.export.ExportedProgram:
        """Exports `forward` for any number of units, steps and plans, at the horizon of `inputs`.

        Example: torch.onnx.export(network.export(*inputs, planned), f="model.onnx")
        """
        free = torch.export.Dim.DYNAMIC
        axes = [(0, 1), (0, 1), (0, 1), (0,), (0,), (0,), (0, 1)]
        examples = []
        for x, own in zip(inputs, axes, strict=True):
            # An example's axis of one would be taken for a constant.
            copies = [2 if axis in own and size == 1 else 1 for axis, size in enumerate(x.shape)]
            examples.append(x.detach().repeat(copies))
        shapes = [dict.fromkeys(own, free) for own in axes]
        return torch.export.export(self, tuple(examples), dynamic_shapes=tuple(shapes))

    def fitted(self) -> Fitted:
        """Gives the model with these weights, without the refits and intervals of the old ones."""
        weights = zip(self._fitted.ensemble, self.backbones, self.heads, strict=True)
        networks = tuple(
            replace(x, backbone=_stored(backbone), heads=_stored(heads))
            for x, backbone, heads in weights
        )
        settings = self._fitted.settings | {"refits": 0}
        return replace(self._fitted, networks=networks, settings=settings, calibration=None)


def _stored(weights: Tensor) -> Tensor:
    if not weights.isfinite().all():
        raise InputError("the network has weights that are not finite; lower the learning rate")
    return weights.detach().to("cpu", torch.float32, copy=True)
