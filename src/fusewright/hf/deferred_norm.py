"""Puts off the norms of q and k until the rotary function, so that one kernel does both.

Only norms whose results were seen to reach that function through nothing but `transpose` are put off. Any other use
that a real call makes of the placeholder computes the norm.
"""

import operator
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from fusewright.hf import probe, rebind


class _Local(threading.local):
    norms: tuple[nn.Module, ...] = ()
    """The norm modules that may return a `DeferredNorm` now."""


local = _Local()


class DeferredNorm:
    """`finish()`, which is `rms_norm(x, weight)` under `settings`, not yet computed."""

    __slots__ = ("finish", "grad_enabled", "parent", "settings", "value", "weight", "x")

    def __init__(
        self,
        x: Tensor,
        weight: Tensor,
        settings: tuple[Any, ...],
        finish: Callable[[], Tensor],
        parent: "DeferredNorm | None" = None,
    ) -> None:
        self.x, self.weight, self.finish, self.parent = x, weight, finish, parent
        self.settings = settings
        """eps, offset, whether the cast comes before the weight, and the result's dtype."""
        self.grad_enabled = torch.is_grad_enabled()
        self.value: Tensor | None = None

    def is_pending(self) -> bool:
        """Whether computing it now, elsewhere, gives the same: it has not been written to, and the grad mode holds."""
        unchanged = self.value is None and self.grad_enabled == torch.is_grad_enabled()
        return unchanged and (self.parent is None or self.parent.is_pending())

    def transpose(self, first: int, second: int) -> Any:
        if min(first, second) < 0 or max(first, second) >= self.x.dim() - 1:
            return self.compute().transpose(first, second)
        x = self.x.transpose(first, second)
        return DeferredNorm(x, self.weight, self.settings, lambda: self.compute().transpose(first, second), self)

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
    return tree_map_only(DeferredNorm, DeferredNorm.compute, values)


def _add_operators() -> None:
    def method(function: Callable[..., Any], order: int) -> Callable[..., Any]:
        return lambda *args: function(*computed(args[::order]))

    for name in ("add", "sub", "mul", "truediv", "matmul", "pow"):
        setattr(DeferredNorm, f"__{name}__", method(getattr(operator, name), 1))
        setattr(DeferredNorm, f"__i{name}__", method(getattr(operator, f"i{name}"), 1))
        setattr(DeferredNorm, f"__r{name}__", method(getattr(operator, name), -1))
    for name in ("getitem", "setitem", "neg", "abs", "lt", "le", "gt", "ge"):
        setattr(DeferredNorm, f"__{name}__", method(getattr(operator, name), 1))


_add_operators()


class _Marker:
    """A norm's result in the probe. It can be transposed, and nothing else."""

    def __init__(self, name: str) -> None:
        self.name = name

    def transpose(self, first: int, second: int) -> "_Marker":
        return self


class _Marking(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def forward(self, x: Tensor) -> _Marker:
        return _Marker(self.name)


def find(module: nn.Module, rotary_names: tuple[str, ...]) -> tuple[str, ...]:
    """The two children whose results are the q and k of the module's first rotary call, or nothing."""
    children = dict(module.named_children())
    linears = {name: widths for name, child in children.items() if (widths := probe.linear_widths(child))}
    norms = {name for name, child in children.items() if [p.dim() for p in child.parameters()] == [1]}
    if len(norms) < 2 or not linears:
        return ()
    found: list[Any] = []

    def stop(*args: Any, **kwargs: Any) -> None:
        found.extend(args[:2])
        raise StopIteration

    pool = {name: probe.random_leaf(2, 3, widths[1]) * 1 for name, widths in linears.items()}
    x = probe.random_leaf(2, 3, next(iter(linears.values()))[0])
    names, required = probe.parameter_names(type(module).forward)
    others = {name: None for name in names[2:required]} | {name: (x, x) for name in names if "position_emb" in name}
    with suppress(Exception):
        copy = probe.stand_in(module, lambda name, _: _Marking(name) if name in norms else probe.Stub(name, pool, []))
        rebind.rebind(type(module).forward, dict.fromkeys(rotary_names, stop))(copy, x, **others)
    return tuple(marker.name for marker in found) if [type(marker) for marker in found] == [_Marker] * 2 else ()
