"""Predicts counterfactual outcomes over time, with the Causal Transformer on fused kernels."""

from importlib import import_module
from pkgutil import extend_path
from typing import TYPE_CHECKING, Any

# Python started in a checkout imports this folder; the compiled extension is in the installed one.
__path__ = extend_path(__path__, __name__)

from ctfast.base import __version__ as __version__
from ctfast.stored.migrations import add_old_modules

if TYPE_CHECKING:
    from ctfast.analysis.checks.diagnosis import Diagnosis as Diagnosis
    from ctfast.api import estimate as estimate
    from ctfast.api import fit as fit
    from ctfast.api import prepare as prepare
    from ctfast.base.errors import BackendError as BackendError
    from ctfast.base.errors import InputError as InputError
    from ctfast.dataset import Dataset as Dataset
    from ctfast.engine.nn.config import Config as Config
    from ctfast.model import Model as Model
    from ctfast.model import load as load
    from ctfast.network import Network as Network
    from ctfast.network import attention as attention
    from ctfast.result import Estimate as Estimate
    from ctfast.serving.state import State as State

add_old_modules()

# Imported on first use, since torch takes seconds and `ctfast --help` does not need it.
_HOMES = {
    "BackendError": "base.errors",
    "Config": "engine.nn.config",
    "Dataset": "dataset",
    "Diagnosis": "analysis.checks.diagnosis",
    "Estimate": "result",
    "InputError": "base.errors",
    "Model": "model",
    "Network": "network",
    "State": "serving.state",
    "attention": "network",
    "estimate": "api",
    "fit": "api",
    "load": "model",
    "prepare": "api",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ctfast' has no attribute {name!r}")
    return getattr(import_module(f"ctfast.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
