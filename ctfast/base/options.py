"""Lets options be declared once, in one function's signature and the Args of its docstring."""

import inspect
import re
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable)


def options_of(function: Callable) -> list[inspect.Parameter]:
    parameters = inspect.signature(function).parameters.values()
    return [x for x in parameters if x.kind is x.KEYWORD_ONLY]


def descriptions(function: Callable) -> dict[str, str]:
    """Gives what the docstring says of each argument."""
    entries = re.findall(r"^ {4}(\w+): (.*(?:\n {8}.*)*)", inspect.getdoc(function) or "", re.M)
    return dict(entries)


def show_options(options: Iterable[inspect.Parameter], function: Function) -> Function:
    """Puts `options` in the place of a function's **options, in the signature that tools read."""
    signature = inspect.signature(function)
    own = [x for x in signature.parameters.values() if x.kind is not x.VAR_KEYWORD]
    added = [x for x in options if x.name not in signature.parameters]
    in_order = sorted([*added, *own], key=lambda x: (x.kind, x.default is not x.empty))
    vars(function)["__signature__"] = signature.replace(parameters=in_order)
    return function


def passes_on_to(
    declaration: Callable, *, optional: bool = False
) -> Callable[[Function], Function]:
    """Marks a function whose **roles go to another, so that its signature and help have them. If
    they are `optional`, even those may be left out which the other needs."""
    roles = options_of(declaration)
    if optional:
        roles = [x.replace(default=None) if x.default is x.empty else x for x in roles]

    def decorate(function: Function) -> Function:
        described = "".join(f"    {x}: {text}\n" for x, text in descriptions(declaration).items())
        doc = inspect.getdoc(function) or ""
        function.__doc__ = re.sub(r" {4}\*\*roles: .*\n", lambda _: described, doc)
        signature = inspect.signature(show_options(roles, function))

        @wraps(function)
        def checked(*arguments: Any, **options: Any) -> Any:
            try:
                signature.bind(*arguments, **options)
            except TypeError as error:
                raise TypeError(f"{function.__name__}() {error}") from None
            return function(*arguments, **options)

        return cast(Function, checked)

    return decorate
