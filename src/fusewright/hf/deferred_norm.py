"""Puts off a norm until the rotary function that reads it, so that one op does both.

Only norms whose results were seen to get there through nothing but `transpose` are put off. Any other use that a real
call makes of the placeholder computes the norm.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from fusewright.hf import probe, rebind
from fusewright.hf.placeholder import Placeholder


class _Local(threading.local):
    norms: tuple[nn.Module, ...] = ()
    """The norms of q and k that may return a `DeferredNorm` now."""


local = _Local()


class DeferredNorm(Placeholder):
    """`finish()`, which is `rms_norm(x, weight)` under `settings`, not yet computed."""

    __slots__ = ("settings", "weight", "x")

    def __init__(
        self,
        x: Tensor,
        weight: Tensor,
        settings: tuple[float, float, bool, torch.dtype],
        finish: Callable[[], Tensor],
        parent: "DeferredNorm | None" = None,
    ) -> None:
        super().__init__(finish, parent)
        self.x, self.weight = x, weight
        self.settings = settings
        """eps, offset, whether the cast comes before the weight, and the result's dtype."""

    @property
    def shape(self) -> torch.Size:
        return self.x.shape

    def size(self, *dim: int) -> Any:
        return self.x.size(*dim)

    def transpose(self, first: int, second: int) -> Any:
        if min(first, second) < 0 or max(first, second) >= self.x.dim() - 1:
            return self.compute().transpose(first, second)
        x = self.x.transpose(first, second)
        return DeferredNorm(x, self.weight, self.settings, lambda: self.compute().transpose(first, second), self)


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
    linears = probe.linear_children(module)
    norms = {name for name, child in module.named_children() if [p.dim() for p in child.parameters()] == [1]}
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
