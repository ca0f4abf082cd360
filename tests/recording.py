"""Stands in for a CUDA graph on the CPU, by recording operations and then replaying them."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Recording(TorchDispatchMode):
    """As in a real graph, Python numbers are frozen, and reading a tensor's value is an error."""

    def __init__(self):
        super().__init__()
        self.operations, self.overwritten = [], []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        masks = [x for x in tree_leaves(arguments[1:]) if getattr(x, "dtype", None) == torch.bool]
        if _WAITING & set(operation.tags) and (operation != torch.ops.aten.index.Tensor or masks):
            raise RuntimeError(f"{operation} would wait for the device")
        if operation._schema.is_mutable and isinstance(arguments[0], torch.Tensor):
            self.overwritten.append((arguments[0], arguments[0].detach().clone()))
        result = operation(*arguments, **options or {})
        self.operations.append((operation, arguments, options or {}, result))
        return result

    @contextmanager
    def capturing(self, *where, **options):
        """Capturing a graph runs nothing, so what was written in place is put back."""
        with self:
            yield
        for tensor, before in reversed(self.overwritten):
            tensor.data.copy_(before)

    @torch.no_grad()
    def replay(self):
        for operation, arguments, options, result in self.operations:
            if not operation.is_view:
                for old, new in zip(
                    tree_leaves(result), tree_leaves(operation(*arguments, **options)), strict=True
                ):
                    old.data.copy_(new)
