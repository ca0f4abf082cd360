"""A card that is not there. Its tensors lie on the meta device and read as zeros. Kernels are
compiled for it by Triton's own launchers, and counted in place of being run."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.fx.experimental import _config as shapes_config
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from ctfast.kernels import tiles

DEVICE = torch.device("meta")
_FREE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}
_TWICE = {"addmm", "baddbmm"}  # they may copy the bias first
_BY_VALUE = {"nonzero", "masked_select"}  # others of their kind raise on the meta device
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_MAKERS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)


@dataclass
class Tally:
    """By name. A PyTorch operation or a copy counts as a launch, unless it computes nothing."""

    launches: Counter[str] = field(default_factory=Counter)
    waits: Counter[str] = field(default_factory=Counter)
    compiled: list[tuple[str, Any]] = field(default_factory=list)  # some may be still to come

    @property
    def binaries(self) -> dict[str, Any]:
        """Each kernel's name and binary, by its hash."""
        ready = ((name, x.result() if hasattr(x, "result") else x) for name, x in self.compiled)
        return {binary.hash: (name, binary) for name, binary in ready}

    def restart(self) -> None:
        self.launches.clear()
        self.waits.clear()


def _tensors(*trees: Any) -> list[Tensor]:
    return [x for x in tree_leaves(trees) if isinstance(x, Tensor)]


class _Operations(TorchDispatchMode):
    def __init__(self, tally: Tally) -> None:
        super().__init__()
        self._tally = tally

    def __torch_dispatch__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch._C._dispatch_has_kernel_for_dispatch_key(
            call.name(), _COMPOSITE
        ):  # inference mode leaves these whole
            with self:
                return call._op_dk(_COMPOSITE, *args, **kwargs)
        name = call.overloadpacket.__name__
        there = [x for x in _tensors(args, kwargs) if x.is_meta]
        if there and name == "_local_scalar_dense":
            self._tally.waits["reading a number"] += 1
            return 0
        if there and name == "_to_copy" and kwargs.get("device", DEVICE) != DEVICE:
            self._tally.waits["download"] += 1
            return torch.zeros(args[0].shape, dtype=kwargs.get("dtype", args[0].dtype))
        masked = name.startswith("index") and any(x.dtype == torch.bool for x in _tensors(args[1]))
        if there and (masked or name in _BY_VALUE):
            self._tally.waits[f"the size of {name}"] += 1
        result = call(*args, **kwargs)
        made = [x for x in _tensors(result) if x.is_meta and x.numel()]
        if made and not call.is_view and name not in _FREE:
            self._tally.launches[name] += 1 + (name in _TWICE)
            uploads = any(x.ndim and not x.is_meta for x in _tensors(args, kwargs))
            if uploads and not kwargs.get("non_blocking"):
                self._tally.waits[f"upload for {name}"] += 1
        return result


class _Literals(TorchFunctionMode):
    """Python's lists reach the meta device without an operation, and a real one by a wait."""

    def __init__(self, tally: Tally) -> None:
        super().__init__()
        self._tally = tally

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = call(*args, **kwargs or {})
        literal = call in _MAKERS and not isinstance(args[-1], Tensor) and result.is_meta
        if call in (Tensor.__getitem__, Tensor.__setitem__) and args[0].is_meta:
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            literal = any(hasattr(x, "__len__") and not isinstance(x, Tensor) for x in indices)
        if literal:
            self._tally.waits["upload of a list"] += 1
        return result


@contextmanager
def standing_in(card: str, compiles: bool = True) -> Iterator[Tally]:
    """Within it, the device "meta" is that card, such as "sm_90" or "gfx942".
    TRITON_INTERPRET must not be set."""
    tally = Tally()
    real_run = JITFunction.run
    table = tiles.TILES["default"] | tiles.TILES.get(card, {})

    def run(kernel: Any, *arguments: Any, warmup: bool, **options: Any) -> None:
        name = f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}"
        tally.launches[name] += 1
        if compiles:
            tally.compiled.append((name, real_run(kernel, *arguments, warmup=True, **options)))

    nvidia = card.startswith("sm_")
    target = GPUTarget("cuda", int(card[3:]), 32) if nvidia else GPUTarget("hip", card, 64)
    absent = mock.Mock(spec=["get_current_target", "get_current_device", "get_current_stream"])
    absent.get_current_target.return_value = absent.get_current_device.return_value = target
    changes: list[Any] = [
        mock.patch.object(driver, "_active", absent),
        mock.patch.object(JITFunction, "run", run),
        mock.patch.object(tiles, "table_for", lambda device: table),
        mock.patch("ctfast.engine.backends.triton.device_type", lambda: DEVICE.type),
        mock.patch("ctfast.training.find_device", torch.device),
        mock.patch("ctfast.model.find_device", torch.device),
        shapes_config.patch(meta_nonzero_assume_all_nonzero=True),  # type: ignore[attr-defined]
        _Operations(tally),
        _Literals(tally),
    ]
    with ExitStack() as stack:
        for change in changes:
            stack.enter_context(change)
        yield tally
