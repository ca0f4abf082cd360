"""Options and fixtures that the test modules share."""

from pathlib import Path

import pytest
import torch
from tables import clinic, quick_fit

from ctfast.backends.cpu import VARIANTS, Cpu
from ctfast.backends.reference import Reference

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


def pytest_generate_tests(metafunc):
    if "golden_file" in metafunc.fixturenames:
        folder = metafunc.config.getoption("golden")
        files = sorted(folder.glob("*.npz"))
        if not files:
            raise pytest.UsageError(f"there are no .npz files in {folder}")
        metafunc.parametrize("golden_file", files, ids=[file.stem for file in files])


@pytest.fixture(params=BACKENDS)
def backend(request):
    return BACKENDS[request.param]


@pytest.fixture(params=KERNELS)
def kernels(request):
    """Every backend but the reference."""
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
    return quick_fit(clinic())
