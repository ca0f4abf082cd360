"""Changes to Triton's interpreter, for the tests and the small benchmarks. No result changes."""

from dataclasses import replace
from functools import cache
from typing import Any

from triton.runtime import interpreter


def _hasten() -> None:
    """Drops two costs: patching the language again for every helper that a kernel calls, and
    computing overflow checks that only a debug build asserts."""
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    function = interpreter.InterpretedFunction
    run = function.run
    call = function.__call__
    patched: set[str] = set()

    def launch(self: Any, *arguments: Any, **options: Any) -> Any:
        patched.clear()
        return run(self, *arguments, **options)

    def helper(self: Any, *arguments: Any, **options: Any) -> Any:
        if self.fn.__module__ in patched:
            return self.rewrite()(*arguments, **options)
        patched.add(self.fn.__module__)
        return call(self, *arguments, **options)

    function.run = launch
    function.__call__ = helper


def _mend_loop_bounds() -> None:
    """Triton 3.6 turns a bound into an integer in a way that NumPy refuses from 2.4 on."""
    patch = interpreter._patch_lang_tensor

    def mended(tensor: Any, scope: Any) -> None:
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = mended


@cache
def adapt_interpreter() -> None:
    _hasten()
    _mend_loop_bounds()
