"""A result that is not computed yet, so that the kernel which reads it can compute it on the way."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


class Placeholder:
    """Stands for `finish()`. Any use that a subclass does not record computes it, once."""

    __slots__ = ("finish", "grad_enabled", "parent", "value")

    def __init__(self, finish: Callable[[], Tensor], parent: "Placeholder | None") -> None:
        self.finish = finish
        self.parent = parent
        """The placeholder that this one is a view of."""
        self.grad_enabled = torch.is_grad_enabled()
        self.value: Tensor | None = None

    def is_pending(self) -> bool:
        """Whether computing it now, elsewhere, gives the same: it has not been written to, and the grad mode holds."""
        unchanged = self.value is None and self.grad_enabled == torch.is_grad_enabled()
        return unchanged and (self.parent is None or self.parent.is_pending())

    def compute(self) -> Tensor:
        if self.value is None:
            with torch.set_grad_enabled(self.grad_enabled):
                self.value = self.finish()
        return self.value

    def __getattr__(self, name: str) -> Any:
        return getattr(self.compute(), name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = computed((args, kwargs or {}))
        return func(*args, **kwargs)


def computed(values: Any) -> Any:
    return tree_map_only(Placeholder, Placeholder.compute, values)


def _add_operators() -> None:
    def method(function: Callable[..., Any], order: int) -> Callable[..., Any]:
        return lambda *args: function(*computed(args[::order]))

    for name in ("add", "sub", "mul", "truediv", "matmul", "pow"):
        setattr(Placeholder, f"__{name}__", method(getattr(operator, name), 1))
        setattr(Placeholder, f"__i{name}__", method(getattr(operator, f"i{name}"), 1))
        setattr(Placeholder, f"__r{name}__", method(getattr(operator, name), -1))
    for name in ("getitem", "setitem", "neg", "abs", "lt", "le", "gt", "ge"):
        setattr(Placeholder, f"__{name}__", method(getattr(operator, name), 1))


_add_operators()
