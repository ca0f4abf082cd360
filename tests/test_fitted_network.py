"""Tests a fitted model as a module, and both modules under PyTorch's tools."""

import numpy as np
import pytest
import torch
from cases import assert_close
from devices import DEVICE, triton_backend
from tables import BOTH_PLANS, PLANS, clinic, followed, followed_fit, quick_fit, same

import ctfast

pytestmark = pytest.mark.filterwarnings("ignore:the plan", "ignore:.*already have")


def predicted(model, table, plans, horizon):
    outcomes = list(model._fitted.schema.roles.outcomes)
    found = model.predict(table, plans, horizon)[outcomes].to_numpy()
    return found.reshape(-1, len(plans), horizon, len(outcomes))


def inputs_of(network, table, plans, horizon):
    return *network.encode(table), network.encode_plans(table, plans, horizon)


CASES = {
    "clinic": lambda **x: (quick_fit(clinic(), ensemble=2, epochs=1, **x), clinic(), PLANS, 4),
    "bare": lambda **x: (
        quick_fit(clinic(), covariates=None, static=None, epochs=1, context=3, **x),
        clinic(),
        PLANS,
        4,
    ),
    "events": lambda **x: (followed_fit(followed(), **x), followed(9, 1), BOTH_PLANS, 3),
}


@pytest.mark.parametrize("method", ["iterated", "paper"])
@pytest.mark.parametrize("case", CASES)
def test_the_module_predicts_what_the_model_does(case, method):
    model, *question = CASES[case](method=method)
    network = model.network()
    got = network(*inputs_of(network, *question)).detach()
    np.testing.assert_allclose(got, predicted(model, *question), rtol=1e-5, atol=1e-5)
    assert network.units(question[0]) == model.start(question[0]).units


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")  # the exporter's
@pytest.mark.parametrize(
    "case",
    [
        "bare",
        "events",
        "clinic",
    ],
)
def test_an_export_has_a_free_batch_and_length_and_runs_in_onnx_runtime(case, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    model, table, plans, horizon = CASES[case](method="iterated", layers=1)
    network = model.network()
    program = network.export(*inputs_of(network, table, plans, horizon))
    torch.onnx.export(program, f=tmp_path / "model.onnx", verbose=False)
    session = runtime.InferenceSession(tmp_path / "model.onnx")
    one = table[table["id"] == table["id"].iloc[0]]
    for rows, some in ((table[:40], plans), (one[:1], dict(list(plans.items())[:1]))):
        inputs = inputs_of(network, rows, some, horizon)
        want = predicted(model, rows, some, horizon)
        np.testing.assert_allclose(program.module()(*inputs).detach(), want, rtol=0, atol=1e-4)
        feed = {x.name: y.numpy() for x, y in zip(session.get_inputs(), inputs, strict=True)}
        np.testing.assert_allclose(session.run(None, feed)[0], want, rtol=0, atol=1e-4)


def test_attributions_are_the_derivatives_of_the_answer(model, table):
    network = model.network()
    inputs = list(inputs_of(network, table[:6], PLANS, 4))
    covariates = inputs[2].requires_grad_()
    (grad,) = torch.autograd.grad(network(*inputs)[0, 0, 3, 0], covariates)
    change = 0.01 * torch.randn(covariates.shape, generator=torch.Generator().manual_seed(0))
    ends = [
        network(*inputs[:2], covariates + x, *inputs[3:])[0, 0, 3, 0] for x in (change, -change)
    ]
    assert (ends[0] - ends[1]).item() == pytest.approx(2 * (grad * change).sum().item(), rel=0.05)


def test_fine_tuning_changes_only_the_copy_and_comes_back_as_a_model(model, table, tmp_path):
    before = model.predict(table, PLANS, 4)
    network = model.network().train()
    inputs = inputs_of(network, table, PLANS, 4)
    optimiser = torch.optim.Adam(network.parameters(), 0.01)
    for _ in range(3):
        optimiser.zero_grad()
        network(*inputs)[..., 0].mean().backward()
        optimiser.step()
    model.with_network(network).save(tmp_path / "tuned")
    tuned = predicted(ctfast.load(tmp_path / "tuned"), table, PLANS, 4)
    np.testing.assert_allclose(tuned, network.eval()(*inputs).detach(), rtol=1e-5, atol=1e-5)
    assert tuned[..., 0].mean() < before["bp"].mean()
    assert model.predict(table, PLANS, 4).equals(before)


def test_a_model_that_draws_gives_embeddings_and_no_prediction(sampler, model, table):
    network = sampler.network()
    inputs = inputs_of(network, table, PLANS, 4)
    assert network.embed(*inputs[:-1]).shape == (
        *inputs[0].shape[:2],
        network.config.representation,
    )
    with pytest.raises(ctfast.InputError, match="draws its answers"):
        network(*inputs)
    with pytest.raises(ctfast.InputError, match="fixed plans"):
        network.encode_plans(table, {"usual": "natural"}, 4)


@pytest.mark.parametrize("method", ["iterated", "g-computation"])
def test_the_members_answers_average_to_the_ensembles(method, table):
    model = quick_fit(table, method=method, ensemble=2, refits=5, epochs=1, layers=1)
    each = model.predict(table, PLANS, 4, members=True)
    assert each.groupby("member")["refit"].all().tolist() == [False] * 2 + [True] * 5
    first, second = (each[each["member"] == k].iloc[:, 2:].reset_index(drop=True) for k in (0, 1))
    assert not first["bp"].equals(second["bp"])
    outcomes = ["bp", "size"]
    first[outcomes] = (first[outcomes] + second[outcomes]) / 2
    same(first, model.predict(table, PLANS, 4))


def network_and_inputs(backend):
    device = "cpu"
    if backend == "triton":
        triton_backend()
        device = DEVICE
    torch.manual_seed(0)
    config = ctfast.Config(
        treatments=2, outcomes=1, covariates=3, targets=1, treatment_groups=(2,), heads=1
    )
    inputs = [torch.randn(2, 5, n, device=device, requires_grad=True) for n in (2, 1, 3)]
    return ctfast.Network(config, backend=backend).to(device), inputs


@pytest.mark.parametrize(
    "backend", ["cpu", "reference", pytest.param("triton", marks=pytest.mark.triton)]
)
def test_a_network_compiles_into_one_graph(backend):
    network, inputs = network_and_inputs(backend)
    lengths = torch.tensor([5, 3], device=inputs[0].device)
    found = []
    for run in (torch.compile(network, fullgraph=True, backend="aot_eager"), network):
        out = run(*inputs, lengths=lengths)
        loss = sum(x.square().sum() for x in out)
        found.append([*out, *torch.autograd.grad(loss, [*inputs, *network.parameters()])])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def test_a_fitted_network_compiles_into_one_graph(model, table):
    network = model.network()
    inputs = inputs_of(network, table, PLANS, 4)
    compiled = torch.compile(network, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*inputs), network(*inputs))
    assert not torch.equal(compiled.train()(*inputs), compiled(*inputs))  # by dropout


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_network_works_under_autocast(backend):
    network, inputs = network_and_inputs(backend)
    with torch.autocast("cpu"):
        got = network(*(x.bfloat16() for x in inputs)).next_outcome
    want = network(*inputs).next_outcome
    assert_close(got, want, 0.03)
    grads = [torch.autograd.grad(x.sum(), network.backbone)[0] for x in (got, want)]
    assert (grads[0] - grads[1]).norm() < 0.1 * grads[1].norm()
