"""A GPU's kernels are held against the C++ ones at their first use, and tuned on request."""

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import Future
from functools import partial
from unittest import mock

import pytest
import torch
from devices import DEVICE, ON_GPU
from torch.utils._pytree import tree_leaves

import ctfast
from bench.tables import fit_table, random_table
from ctfast.engine.backends import find_backend, first_use
from ctfast.engine.train import job

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("ignore::UserWarning")]
launching = pytest.importorskip("ctfast.kernels.launching")
tiles = pytest.importorskip("ctfast.kernels.tiles")

SMALL = {"hidden": 4, "heads": 1, "layers": 1, "head_hidden": 4, "epochs": 1, "validation": 0}
ATTENTION = [f"{kind}.{x}" for kind in ("near", "far") for x in ("forward", "queries", "keys")]
# Each kernel, under the cheapest use that launches it.
KERNELS = {
    "attention": ATTENTION,
    "wide network": ["linear._finish"],
    "paper": [
        *("linear._product", "linear._weight_sums", "norm._forward", "norm._backward"),
        *("stream_mean._stream_mean", "heads._group_loss", "adam_ema._adam_ema", "decode._decode"),
    ],
    "iterated": [
        f"plan_head._{x}{way}" for x in ("states", "results") for way in ("", "_backward")
    ],
    "g-computation": [
        *("chain._losses", "chain._losses_backward", "draws._treatments", "draws._results"),
    ],
}


class Checked(Exception):
    """Ends a fit once its kernels have passed."""


@pytest.fixture(autouse=True)
def due(monkeypatch, tmp_path):
    """Makes the checks due, and as cheap as they can be, since the interpreter is slow."""
    for module in (first_use, job):
        monkeypatch.setattr(module, "is_due", lambda backend, device: backend.name == "triton")
    monkeypatch.setattr(first_use, "_passed", set())
    monkeypatch.setattr(job, "Run", mock.Mock(side_effect=Checked))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    if not ON_GPU:
        monkeypatch.setattr(first_use, "_ATTEMPTS", 1)
        monkeypatch.setattr(first_use, "_CALLS", 1)
        monkeypatch.setattr(job, "_TRIAL_STEPS", 4)
        for module in ("kernels.attention", "engine.backends.trials"):
            monkeypatch.setattr(f"ctfast.{module}.FAR_FROM", 72)
    yield
    tiles.table_for.cache_clear()


def use(name):
    torch.manual_seed(0)
    if name == "attention":
        q = torch.randn(1, 1, 300 if ON_GPU else 80, 4, device=DEVICE, requires_grad=True)
        ctfast.attention(q, q, q, q[0, 0, :3], q[0, 0, :3], backend="triton").sum().backward()
    elif name == "wide network":
        sizes = {
            "treatments": 1,
            "outcomes": 1,
            "targets": 1,
            "hidden": 64,
            "heads": 1,
            "layers": 1,
        }
        network = ctfast.Network(ctfast.Config(**sizes, treatment_groups=(1,)), backend="triton")
        network.to(DEVICE)(*torch.randn(2, 1, 3, 1, device=DEVICE))
    else:
        options = {"horizon": 2} if name == "iterated" else {}
        table = random_table(12, 4, name != "paper")
        with pytest.raises(Checked):
            fit_table(table, method=name, device=DEVICE, backend="triton", **SMALL, **options)


def plant(monkeypatch, name):
    """Makes one kernel write numbers that are a fifth too large, and 0.1 in place of 0."""
    launch = launching.Kernel.launch

    def faulty(kernel, grid, *arguments, **options):
        floats = [x for x in tree_leaves(arguments) if torch.is_tensor(x) and x.is_floating_point()]
        before = [x.clone() for x in floats] if kernel.name == name else []
        launch(kernel, grid, *arguments, **options)
        for x, old in zip(floats, before, strict=False):
            if 0 not in x.stride():
                x.data.copy_(torch.where(x == old, x, (1.2 * x).masked_fill(x == 0, 0.1)))

    monkeypatch.setattr(launching.Kernel, "launch", faulty)


def test_every_kernel_has_a_use():
    modules = [x for name, x in sys.modules.items() if name.startswith("ctfast.kernels.")]
    found = {x.name for m in modules for x in vars(m).values() if isinstance(x, launching.Kernel)}
    assert found == {name for names in KERNELS.values() for name in names}


@pytest.mark.parametrize("name", KERNELS)
def test_right_kernels_pass_and_are_checked_once(name, monkeypatch):
    use(name)
    monkeypatch.setattr(first_use, "_try", mock.Mock(side_effect=AssertionError))
    use(name)


@pytest.mark.parametrize(("name", "kernel"), [(x, k) for x, own in KERNELS.items() for k in own])
def test_a_fault_in_any_kernel_is_refused(name, kernel, monkeypatch):
    plant(monkeypatch, kernel)
    with pytest.raises(ctfast.BackendError, match=r"computes .* wrongly"):
        use(name)


def test_a_loaded_model_is_checked_too(monkeypatch, tmp_path):
    table = random_table(12, 4, 0)
    monkeypatch.undo()
    fit_table(table, **SMALL).save(tmp_path / "model")
    monkeypatch.setattr(first_use, "is_due", lambda backend, device: backend.name == "triton")
    monkeypatch.setattr(first_use, "_passed", set())
    plant(monkeypatch, "decode._decode")
    with pytest.raises(ctfast.BackendError, match="wrongly"):
        model = ctfast.load(tmp_path / "model", backend="triton", device=DEVICE)
        model.predict(table, {"on": {"a": 1, "b": 1}}, 2)


def test_a_check_inherits_neither_inference_mode_nor_an_autocast():
    q = torch.randn(1, 1, 3, 4, device=DEVICE)
    with torch.inference_mode(), torch.autocast(DEVICE, torch.float16):
        ctfast.attention(q, q, q, q[0, 0], q[0, 0], dropout=0.1, backend="triton")
    assert len(first_use._passed) == 1


@pytest.mark.parametrize("method", ["iterated", "paper", "g-computation"])
def test_a_trial_survives_kernels_that_do_not_run(method, monkeypatch, nan_in_fresh_tensors):
    """So it is while they compile. Every result is then NaN here."""
    monkeypatch.setattr(launching.Kernel, "launch", lambda *arguments, **options: None)
    with pytest.raises(ctfast.BackendError, match="off by inf"):
        use(method)


def test_a_wait_for_the_compiler_that_outlasts_the_cpus_fit_is_told(capsys):
    def watched(cpu_seconds):
        compilers = launching.Compilers()
        compilers.compiles.append(slow := Future())
        threading.Timer(0.6, partial(slow.set_result, None)).start()
        first_use._watch(True, cpu_seconds, compilers)
        return capsys.readouterr().err

    assert watched(0.1).count("would have finished") == 1
    assert "would have finished" not in watched(100)


def test_a_card_that_is_too_old_is_refused_by_name(monkeypatch):
    monkeypatch.setattr("ctfast.engine.backends.triton.device_type", lambda: "cuda")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla T4")
    with pytest.raises(ctfast.BackendError, match=r"Tesla T4 has compute capability 7\.5"):
        find_backend("auto", torch.device("cuda"))


def command(*arguments):
    main = "import devices; devices.triton_backend(); from ctfast.cli import main; main()"
    path = os.pathsep.join(sys.path)
    done = subprocess.run(
        [sys.executable, "-c", main, *arguments],
        capture_output=True,
        env=os.environ | {"PYTHONPATH": path},
    )
    return done.stdout.decode() + done.stderr.decode()


def test_tuned_tiles_are_kept_and_read_and_a_spoilt_table_is_named():
    device = torch.device(DEVICE)
    sizes = "--steps", "8", "--hidden", "64", "--heads", "4", "--device", DEVICE
    assert "take their tiles from" in command("tune", *sizes)
    kept = json.loads(tiles.tuned_file(device).read_text())
    attention = {f"{name}/32/16" for name in ATTENTION[:3]}
    assert set(kept) == attention | {f"product/32/64/{x}" for x in (128, 256, 448)}
    assert f"6 tuned, from {tiles.tuned_file(device)}" in command("info")

    tiles.tuned_file(device).write_text(json.dumps(kept | {"near.keys/32/16": [64, 16, 4, 1]}))
    tiles.table_for.cache_clear()
    assert tiles.tile_for("near.keys", torch.zeros(8, device=device)) == (64, 16, 4, 1)
    for spoilt in ("{", "[]", '{"near.keys/32/16": [48, 16, 4, 1]}'):
        tiles.tuned_file(device).write_text(spoilt)
        with pytest.raises(ctfast.BackendError, match="is not a table of tiles"):
            tiles.tuned(device)


def test_tuning_leaves_out_a_fast_tile_that_computes_wrongly(monkeypatch):
    from ctfast.engine.backends.triton import tuning

    launch = launching.Kernel.launch

    def lazy(kernel, grid, *arguments, **options):
        if options["num_warps"] != 2:
            launch(kernel, grid, *arguments, **options)

    monkeypatch.setattr(launching.Kernel, "launch", lazy)
    config = ctfast.Config(treatments=1, outcomes=1, targets=1, treatment_groups=(1,))
    device = torch.device("cuda" if ON_GPU else "cpu:0")  # not as a tensor names it
    timing = next(tuning.Tuning(config, 8, torch.float32, 0, device).timings())
    assert timing.times[32, 32, 2, 1] == torch.inf
    assert timing.best[2] != 2
