"""Gives one attention module its own view of transformers' attention functions.

The config keeps the name "sdpa": it may be shared with other models, and some code chooses its masks by that name.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from torch import nn

from fusewright.hf import rebind
from fusewright.hf.attention.functions import attention_forward, instead_of_sdpa
from fusewright.hf.block import unpadded
from fusewright.hf.recipe import Declined, Recipe
from fusewright.runtime.decisions import note

FUSED = "attention, for padded and packed batches on a GPU"
INTERFACE, _SDPA = "ALL_ATTENTION_FUNCTIONS", "transformers.integrations.sdpa_attention"
_KERNELS = {"softmax", "scaled_dot_product_attention"}


class _Interface:
    def __init__(self, stock: Any) -> None:
        self._stock = stock

    def _fused(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if getattr(function, "__module__", None) == _SDPA:
            return partial(unpadded.attend, partial(instead_of_sdpa, function))
        if function is attention_forward:
            return partial(unpadded.attend, function)
        note("attention, in the implementation that the model is set to", "only 'sdpa' is taken over")
        return function

    def get_interface(self, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        return self._fused(self._stock.get_interface(*args, **kwargs))

    def __getitem__(self, name: str) -> Callable[..., Any]:
        return self._fused(self._stock[name])

    def __contains__(self, name: str) -> bool:
        return name in self._stock

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_stock"), name)


@cache
def _interface_of(forward: Callable[..., Any]) -> Any:
    return rebind.globals_used(forward)[INTERFACE]


def is_taken_over(module: nn.Module, implementation: str) -> bool:
    """Whether the module's code would reach SDPA. Sequence parallelism registers its own function under that name."""
    function = _interface_of(type(module).forward).get(implementation)
    return function is attention_forward or getattr(function, "__module__", None) == _SDPA


def _attends(kind: type) -> bool:
    """Whether a class is named for attention, and takes a softmax itself."""
    functions = [inspect.unwrap(f) for base in kind.__mro__ for f in vars(base).values() if inspect.isfunction(f)]
    named = "attention" in kind.__name__.lower() or "attn" in kind.__name__.lower()
    return named and any(
        _KERNELS.intersection(getattr(getattr(f, "__code__", None), "co_names", ())) for f in functions
    )


def names_for(module: nn.Module) -> dict[str, Any]:
    """The globals to rebind; none for a module that is not attention. It declines attention that it cannot reach."""
    interface = rebind.globals_used(type(module).forward).get(INTERFACE)
    if interface is None:
        if _attends(type(module)):
            raise Declined("its attention has no seam: it does not call transformers' attention interface")
        return {}
    chosen = getattr(getattr(module, "config", None), "_attn_implementation", "sdpa")
    if chosen not in ("sdpa", "fusewright"):
        raise Declined(f"its attention stays {chosen or 'eager'!r}, since only 'sdpa' is taken over")
    return {INTERFACE: _Interface(interface)}


@dataclass(frozen=True)
class AttentionRecipe(Recipe):
    forward: Callable[..., Any]
    rotation: str = ""
    """Why its rotary function is left alone, if it has one."""

    def __str__(self) -> str:
        return f"{FUSED}; {self.rotation}" if self.rotation else FUSED

    def run(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if self.rotation:
            note("the rotation, in the model's own code", self.rotation)
        return self.forward(module, *args, **kwargs)


def recognise(module: nn.Module) -> AttentionRecipe | None:
    """For attention whose rotation, if any, is not fused. Otherwise `rotary.for_instance` adds these names."""
    names = names_for(module)
    return AttentionRecipe(rebind.rebind(type(module).forward, names)) if names else None
