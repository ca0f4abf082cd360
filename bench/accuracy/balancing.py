"""The balancing study: what the confusion loss does to an effect, and to the representation."""

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor

from bench.accuracy.comparison import ours
from bench.accuracy.runs import Job, Runner, grid, show
from bench.accuracy.simulators.feedback import PLANS, ROLES, SYSTEMS
from bench.accuracy.variants import PAPER, VARIANTS, balance, timed_fit
from ctfast.engine.backends.interface import Optimiser
from ctfast.engine.backends.reference import Reference
from ctfast.engine.nn.config import Part, linear_shapes
from ctfast.engine.nn.heads import fit_propensity

_WIDTH, _UNITS, _BATCH, _RATE, _EFFECT = 16, 5000, 256, 0.003, 2
_BACKBONE = Part(
    linear_shapes(["hidden"], _WIDTH, 1)
    | linear_shapes(["phi"], _WIDTH, _WIDTH)
    | linear_shapes(["outcome"], 1, _WIDTH + 1)
)
_CLASSIFIER = Part(linear_shapes(["classifier"], 1, _WIDTH))
_SAMPLED = [f"{x} log_loss" for x in ("class shares", "representation", "history")]


def _sample(generator: torch.Generator) -> tuple[Tensor, ...]:
    z, noise = torch.randn(2, _UNITS, 1, generator=generator)
    a = torch.bernoulli(torch.sigmoid(2.5 * z), generator=generator)
    return z, a, _EFFECT * a + 3 * z + noise


def _linear(weights: dict[str, Tensor], name: str, x: Tensor) -> Tensor:
    return F.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])


def _represent(weights: dict[str, Tensor], z: Tensor) -> Tensor:
    return F.elu(_linear(weights, "phi", F.elu(_linear(weights, "hidden", z))))


def _train(
    data: tuple[Tensor, ...], alpha: float, decay: float, updates: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """The model's two-part step on a network of one input. With a decay of 0 there is no EMA."""
    backbone, classifier = (Optimiser.of(x.initial(generator)) for x in (_BACKBONE, _CLASSIFIER))
    for update in range(1, updates + 1):
        rows = torch.randint(_UNITS, (_BATCH,), generator=generator)
        z, a, y = (x[rows] for x in data)
        schedule = torch.tensor([update, _RATE, min(decay, (1 + update) / (10 + update))])

        flat = backbone.weights.detach().requires_grad_()
        phi = _represent(weights := _BACKBONE.views(flat), z)
        logit = _linear(_CLASSIFIER.views(classifier.average), "classifier", phi)
        loss = F.mse_loss(_linear(weights, "outcome", torch.cat([phi, a], 1)), y)
        loss = loss + alpha * F.binary_cross_entropy_with_logits(logit, torch.full_like(a, 0.5))
        Reference().adam_ema(backbone, torch.autograd.grad(loss, flat)[0], schedule)

        flat = classifier.weights.detach().requires_grad_()
        phi = _represent(_BACKBONE.views(backbone.average), z)
        logit = _linear(_CLASSIFIER.views(flat), "classifier", phi)
        loss = F.binary_cross_entropy_with_logits(logit, a)
        Reference().adam_ema(classifier, torch.autograd.grad(loss, flat)[0], schedule)
    return backbone.average, classifier.average


def one_step(alpha: float, ema: bool, seed: int, tiny: bool) -> Job:
    """Accuracies are on new units."""
    generator = torch.Generator().manual_seed(seed)
    (z, a, y), (new_z, new_a, _) = _sample(generator), _sample(generator)
    backbone, classifier = _train((z, a, y), alpha, 0.99 * ema, 20 if tiny else 3000, generator)
    weights = _BACKBONE.views(backbone)
    phi, new_phi = _represent(weights, z), _represent(weights, new_z)
    probe = fit_propensity(phi.numpy(), a.long().numpy(), (2,), 20 if tiny else 400)
    guesses = {
        "own classifier": _linear(_CLASSIFIER.views(classifier), "classifier", new_phi)[:, 0] > 0,
        "fresh probe": torch.tensor(probe.chances(new_phi.numpy())[0].argmax(1)),
        "class shares": a.mean() > 0.5,
    }
    naive, adjusted = (
        float(np.linalg.lstsq(torch.cat([*x, a**0], 1).numpy(), y.numpy())[0][0, 0])
        for x in ([a], [a, z])
    )
    estimates = {"naive": naive, "adjusted": adjusted}
    estimates["balanced"] = float(weights["outcome.weight"][0, -1])
    return estimates | {k: float((x == new_a[:, 0]).float().mean()) for k, x in guesses.items()}


def short_series(method: str, seed: int, tiny: bool) -> Job:
    """Four steps of the feedback system, with the effect of always against never from the first."""
    system, units = SYSTEMS["linear"], 100 if tiny else 5000
    table, new = system.table(units, 2 * seed, 4), system.table(units // 2, 2 * seed + 1, 4)
    model, _ = timed_fit(table, tiny, **ROLES, **VARIANTS[method], seed=seed)
    effect = model.average_effect(new, PLANS, 3, baseline="never", origins="first")["y"]
    bias = effect - system.effect(new[new["time"] == 0], 3)
    return {f"bias {step + 1}": x for step, x in enumerate(bias)} | balance(model, new)


def _draw(results: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(9, 3.3), dpi=120, layout="constrained")
    left, right = figure.subplots(1, 2, sharex=True)
    for (ema, rows), colour in zip(results.groupby("ema"), ("C0", "C1"), strict=True):
        name, by_alpha = "with EMA" if ema else "without EMA", rows.groupby("alpha")
        lines = (left, "balanced", "-"), (right, "fresh probe", "-"), (right, "own classifier", ":")
        for axes, column, style in lines:
            mean, spread = by_alpha[column].mean(), by_alpha[column].std().fillna(0)
            axes.errorbar(
                mean.index, mean, spread, fmt=f"o{style}", color=colour, label=f"{column}, {name}"
            )
    left.axhline(_EFFECT, color="black", linewidth=0.8, label="truth")
    left.axhline(results["naive"].mean(), color="grey", linestyle="--", label="naive")
    right.axhline(
        results["class shares"].mean(), color="black", linewidth=0.8, label="class shares"
    )
    for axes, label in ((left, "estimated effect"), (right, "treatments guessed right")):
        axes.set_xscale("symlog", linthresh=1, base=2)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set(xlabel="α", ylabel=label, xlim=(-0.3, 1.3 * results["alpha"].max()))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, fontsize=8)
    return figure


def balancing(run: Runner) -> None:
    """Whether balancing helps: in one step, in a short series, and on tumours."""
    alphas = [0, 4] if run.tiny else [0, 1, 2, 4, 16, 64]
    results = run(one_step, grid(ema=[False, True], alpha=alphas, seed=run.seeds))
    columns = ["naive", "adjusted", "balanced", "own classifier", "fresh probe", "class shares"]
    show("One step; the true effect is 2", results, ["ema", "alpha"], columns)
    _draw(results).savefig(run.folder / "balancing.png")

    methods = ["α = 1"] if run.tiny else [PAPER, "α = 0.01", "α = 1", "α = 10"]
    results = run(short_series, grid(method=methods, seed=run.seeds))
    show("A short series", results, ["method"], ["bias 1", "bias 2", "bias 3", *_SAMPLED])
    results = run(ours, grid(method=methods, gamma=[4], seed=run.seeds))
    show("Tumours at γ = 4", results, ["method"], ["step 1", "sliding 6", *_SAMPLED])
