"""Makes a copy of a function that sees other globals. The code object is shared, and the original is untouched."""

import dis
import inspect
from collections.abc import Callable
from types import CellType, CodeType, FunctionType
from typing import Any

from fusewright.hf.recipe import Declined


class _Overlay(dict[str, Any]):
    """A few names over a module's live globals."""

    def __init__(self, base: dict[str, Any], names: dict[str, Any]) -> None:
        super().__init__({key: value for key, value in base.items() if key.startswith("__")} | names)
        self.base = base

    def __missing__(self, key: str) -> Any:
        return self.base[key]


def _names(code: CodeType) -> list[str]:
    return [*code.co_names, *(name for inner in code.co_consts if type(inner) is CodeType for name in _names(inner))]


def globals_used(function: Callable[..., Any]) -> dict[str, Any]:
    """The globals that a function or a lambda in it names, under any decorators."""
    inner = inspect.unwrap(function)
    if not isinstance(inner, FunctionType):
        return {}
    return {name: inner.__globals__[name] for name in _names(inner.__code__) if name in inner.__globals__}


def _copy(function: FunctionType, namespace: dict[str, Any], closure: Any) -> FunctionType:
    copy = FunctionType(function.__code__, namespace, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def under_decorators(function: Any, change: Callable[[FunctionType], Any]) -> Any:
    """`function`'s decorators, rebuilt around `change(the undecorated function)`."""
    if not isinstance(function, FunctionType):
        raise Declined(f"its forward is wrapped in a {type(function).__name__}, which cannot be rebuilt")
    inner, closure = getattr(function, "__wrapped__", None), function.__closure__ or ()
    if inner is None:
        return change(function)
    holds_inner = [cell == CellType(inner) for cell in closure]
    if not any(holds_inner):
        raise Declined("its forward has a decorator that cannot be rebuilt")
    replacement = CellType(under_decorators(inner, change))
    cells = tuple(replacement if holds else cell for cell, holds in zip(closure, holds_inner, strict=True))
    return _copy(function, function.__globals__, cells)


def rebind(function: Any, names: dict[str, Any], *, traceable: bool = False) -> FunctionType:
    """`function` with `names` in place of those globals. Decorators are rebuilt around the copy.

    A `traceable` copy is for `torch.compile`, and sees the other globals as they are now. Dynamo needs a plain dict,
    and one without `__name__`, or it would read the globals of the module so named.
    """

    def with_names(inner: FunctionType) -> FunctionType:
        if any(step.opname == "STORE_GLOBAL" for step in dis.get_instructions(inner)):
            raise Declined("its forward assigns to a global")
        if not traceable:
            return _copy(inner, _Overlay(inner.__globals__, names), inner.__closure__)
        namespace = {key: value for key, value in inner.__globals__.items() if key != "__name__"}
        return _copy(inner, namespace | names, inner.__closure__)

    return under_decorators(function, with_names)
