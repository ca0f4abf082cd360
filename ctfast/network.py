"""The Causal Transformer as a torch module, for people with their own training loop."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ctfast.backends import NAMES, PRECISIONS
from ctfast.base.errors import InputError, one_of, real
from ctfast.functional import check_shape, fresh_dropout, represent, step_counts
from ctfast.nn.config import Config
from ctfast.nn.heads import Head, open_backbone
from ctfast.nn.layout import layout_of
from ctfast.nn.series import Streams


class Output(NamedTuple):
    """Each is [batch, steps, width], and 0 past a sequence's length."""

    phi: Tensor
    treatment_logits: Tensor  # of A(t)
    next_outcome: Tensor  # Y(t + 1) under A(t)


class Network(nn.Module):
    """Runs the Causal Transformer on tensors. Its flat parameters are `backbone` and `classifier`.

    Args:
        config: The sizes.
        dropout, backend, precision, recompute: As for `ctfast.fit`.

    Example:
        config = ctfast.Config(treatments=1, outcomes=1, targets=1, treatment_groups=(1,))
        ctfast.Network(config)(torch.ones(8, 30, 1), torch.randn(8, 30, 1)).next_outcome
    """

    def __init__(
        self,
        config: Config,
        *,
        dropout: float = 0.0,
        backend: str = "auto",
        precision: str = "float32",
        recompute: bool = False,
    ) -> None:
        super().__init__()
        self.config = config
        self.dropout = real("dropout", dropout, 0, 1)
        self.backend = one_of("backend", backend, NAMES)
        self.precision = one_of("precision", precision, PRECISIONS)
        self.recompute = recompute
        self.backbone = nn.Parameter(layout_of(config).backbone.initial(None))
        self.classifier = nn.Parameter(layout_of(config).classifier.initial(None))

    def named_weights(self) -> dict[str, Tensor]:
        """Gives views of the parameters by name. Writing to one changes the network.

        Example: network.named_weights()["relative_keys"].zero_()
        """
        layout = layout_of(self.config)
        backbone = layout.backbone.views(self.backbone.detach())
        return backbone | layout.classifier.views(self.classifier.detach())

    def forward(
        self,
        treatments: Tensor,
        outcomes: Tensor,
        covariates: Tensor | None = None,
        static: Tensor | None = None,
        *,
        lengths: Tensor | None = None,
        splits: Tensor | None = None,
    ) -> Output:
        """Computes Φ, the treatments' logits and the next outcomes.

        Args:
            treatments, outcomes, covariates: A(t), Y(t) and X(t), each [batch, steps, width].
            static: [batch, width].
            lengths: [batch]. The steps from there on are ignored.
            splits: [batch]. The covariates from there on are ignored.

        Example: network(treatments, outcomes, lengths=torch.tensor([30, 12])).phi
        """
        config = self.config
        device = self.backbone.device
        check_shape("treatments", treatments, (None, None, config.treatments), device)
        batch, steps, _ = treatments.shape
        check_shape("outcomes", outcomes, (batch, steps, config.outcomes), device)
        if static is None and not config.static:
            static = treatments.new_zeros(batch, 0)
        check_shape("static", static, (batch, config.static), device)
        assert static is not None
        values = [F.pad(treatments, (0, 0, 1, 0))[:, :-1], outcomes]
        if config.covariates:
            check_shape("covariates", covariates, (batch, steps, config.covariates), device)
            assert covariates is not None
            values.append(covariates)
        elif covariates is not None:
            raise InputError("covariates were given to a network whose Config has none")
        lengths = step_counts("lengths", lengths, torch.full((batch,), steps, device=device))
        streams = Streams(tuple(values), static, lengths, step_counts("splits", splits, lengths))

        trunk, outcome_head = open_backbone(config, self.backbone)
        dropout = fresh_dropout(self.dropout if self.training else 0, None, device)
        phi = represent(
            config, trunk, streams, dropout, self.backend, self.precision, self.recompute
        )
        present = (torch.arange(steps, device=device) < lengths[:, None])[..., None]
        logits = Head.of(self.classifier, config.representation, config.head_hidden)(phi)
        next_outcome = outcome_head(phi, treatments.where(present, 0))
        return Output(phi, logits.where(present, 0), next_outcome.where(present, 0))
