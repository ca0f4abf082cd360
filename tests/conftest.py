"""Options and fixtures that the test modules share."""

import os
import sys
from pathlib import Path

import pytest
import torch
from devices import ON_GPU, triton_backend
from tables import clinic, followed, followed_fit, quick_fit

import ctfast
from bench.accuracy.simulators.feedback import ROLES, SYSTEMS
from ctfast.engine.backends.cpu import VARIANTS, Cpu
from ctfast.engine.backends.reference import Reference

if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"

KERNELS = {f"cpu-{name}": Cpu(name) for name in VARIANTS}
BACKENDS = {"reference": Reference(), **KERNELS}


def pytest_addoption(parser):
    parser.addoption(
        "--golden",
        type=Path,
        default=Path(__file__).parent / "golden",
        metavar="DIR",
        help="run the golden tests on every .npz file in DIR",
    )


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    """The workers fill the cores, so each gets one thread, as do the processes that it starts."""
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """After a kernel's fault every CUDA call in the process fails, and so would every test."""
    result = yield
    if torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:
            message = f"a kernel's fault in {item.nodeid} has spoiled this process: {error}"
            if hasattr(item.config, "workerinput"):
                print(f"\n{message}", file=sys.stderr, flush=True)
                os._exit(1)  # xdist fails this test, and starts another worker for the rest
            pytest.exit(message, 1)
    return result


def pytest_generate_tests(metafunc):
    if "golden_file" in metafunc.fixturenames:
        folder = metafunc.config.getoption("golden")
        files = sorted(folder.glob("*.npz"))
        if not files:
            raise pytest.UsageError(f"there are no .npz files in {folder}")
        metafunc.parametrize("golden_file", files, ids=[file.stem for file in files])


@pytest.fixture(autouse=True)
def interpreter(request):
    """Adapts Triton's interpreter for a test that reaches the kernels by a public name."""
    if request.node.get_closest_marker("triton"):
        triton_backend()


@pytest.fixture(params=BACKENDS)
def backend(request):
    return BACKENDS[request.param]


@pytest.fixture(params=[*BACKENDS, pytest.param("triton", marks=pytest.mark.triton)])
def any_backend(request):
    """Triton too, which is slow where it is interpreted."""
    return BACKENDS.get(request.param) or triton_backend()


@pytest.fixture(params=KERNELS)
def kernels(request):
    """Each instruction set of the C++ backend."""
    return KERNELS[request.param]


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def table():
    return clinic()


@pytest.fixture(scope="session")
def model():
    """By the default method, which here is iterated regression."""
    return quick_fit(clinic())


@pytest.fixture(scope="session")
def paper():
    return quick_fit(clinic(), method="paper")


@pytest.fixture(scope="session")
def sampler():
    return quick_fit(clinic(), method="g-computation")


@pytest.fixture(params=["model", "paper", "sampler"])
def either(request):
    """A model of each method."""
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session", params=["iterated", "paper", "g-computation"])
def of_events(request):
    """A model of each method, with two events and censoring, under within-row timing."""
    return followed_fit(followed(), method=request.param)


@pytest.fixture(scope="session")
def feedback():
    """G-computation on the linear feedback system, and new units' histories."""
    system = SYSTEMS["linear"]
    options = {"method": "g-computation", "epochs": 16, "layers": 1, "progress": False}
    return ctfast.fit(system.table(5000, 0, 10), **ROLES, **options), system.table(400, 1, 4)


@pytest.fixture
def nan_in_fresh_tensors():
    """In this mode torch.empty gives NaN, so a cell that no kernel wrote fails the test."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
