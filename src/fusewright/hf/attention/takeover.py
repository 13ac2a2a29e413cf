"""Gives one attention module its own view of transformers' attention functions.

The config keeps the name "sdpa": it may be shared with other models, and some code chooses its masks by that name.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import nn

from fusewright.hf import rebind
from fusewright.hf.attention import unpadded
from fusewright.hf.attention.eager import Definition, definition_of
from fusewright.hf.attention.functions import (
    as_defined,
    attention_forward,
    in_replaced_sdpa,
    instead_of_eager,
    instead_of_sdpa,
    over_long_rows,
    with_whole_mask,
)
from fusewright.hf.recipe import Declined, Recipe, stock_forward
from fusewright.runtime.decisions import note

FUSED = "attention, which skips padding, other documents and what a window hides"
INTERFACE, _SDPA = "ALL_ATTENTION_FUNCTIONS", "transformers.integrations.sdpa_attention"
_TAKEN = (
    "only 'sdpa' is taken over, and 'eager' where it can have sinks or a soft cap. "
    "Load the model without attn_implementation, so that whole layers are fused"
)
_KERNELS = {"softmax", "scaled_dot_product_attention"}
ULYSSES = "deepspeed.runtime.sequence_parallel.ulysses_sp"


def sdpa_is_replaced() -> bool:
    return not inspect.isbuiltin(F.scaled_dot_product_attention)


class _Interface:
    def __init__(self, stock: Any, definition: Definition | None) -> None:
        self._stock, self._definition = stock, definition

    def _fused(self, stock: Callable[..., Any]) -> Callable[..., Any]:
        definition, function, home = self._definition, stock, getattr(stock, "__module__", None)
        if sdpa_is_replaced() and (home == _SDPA or stock is attention_forward):
            function = partial(in_replaced_sdpa, definition, stock)
        elif home == _SDPA:
            function = partial(instead_of_sdpa, stock)
            function = function if definition is None else partial(as_defined, definition, function)
        elif definition is not None and stock is definition.function:
            function = partial(instead_of_eager, definition)
        elif stock is not attention_forward and home != ULYSSES:
            note("attention, in the implementation that the model is set to", _TAKEN)
            return partial(unpadded.attend, partial(with_whole_mask, stock))
        return partial(unpadded.attend, partial(over_long_rows, definition, function))

    def get_interface(self, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        return self._fused(self._stock.get_interface(*args, **kwargs))

    def __getitem__(self, name: str) -> Callable[..., Any]:
        return self._fused(self._stock[name])

    def __contains__(self, name: str) -> bool:
        return name in self._stock

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_stock"), name)


class _TracedInterface(_Interface):
    """Compiled code keeps the stock functions, but must not lose what SDPA drops."""

    def get_interface(self, name: str, default: Callable[..., Any]) -> Callable[..., Any]:  # type: ignore[override]
        function = self._stock.get_interface(name, default)
        if self._definition is not None and getattr(function, "__module__", None) == _SDPA:
            return partial(as_defined, self._definition, function)
        return function


@cache
def _traceable(forward: Callable[..., Any], definition: Definition) -> Callable[..., Any]:
    """One for all layers, so that they share their compiled graph."""
    return rebind.rebind(forward, {INTERFACE: _TracedInterface(_interface_of(forward), definition)}, traceable=True)


@cache
def _interface_of(forward: Callable[..., Any]) -> Any:
    return rebind.globals_used(forward)[INTERFACE]


def is_taken_over(forward: Callable[..., Any], implementation: str, has_definition: bool) -> bool:
    """Whether this code would reach a known function. Sequence parallelism registers its own as "sdpa"."""
    function = _interface_of(forward).get(implementation)
    if function is None:
        return has_definition and implementation == "eager"
    return function is attention_forward or getattr(function, "__module__", None) == _SDPA


def _attends(kind: type) -> bool:
    """Whether a class is named for attention, and takes a softmax itself."""
    functions = [inspect.unwrap(f) for base in kind.__mro__ for f in vars(base).values() if inspect.isfunction(f)]
    named = "attention" in kind.__name__.lower() or "attn" in kind.__name__.lower()
    return named and any(
        _KERNELS.intersection(getattr(getattr(f, "__code__", None), "co_names", ())) for f in functions
    )


class Takeover(NamedTuple):
    names: dict[str, Any]
    """The globals to rebind."""
    definition: Definition | None
    traceable: Callable[..., Any] = stock_forward

    def __str__(self) -> str:
        found = self.definition
        return (
            FUSED + ", with sinks" * bool(found and found.sinks) + ", with any soft cap" * bool(found and found.softcap)
        )


def takeover_of(module: nn.Module) -> Takeover | None:
    """None for a module that is not attention. It declines attention that it cannot reach."""
    forward = type(module).forward
    if (interface := rebind.globals_used(forward).get(INTERFACE)) is None:
        if _attends(type(module)):
            raise Declined("its attention does not call transformers' attention interface")
        return None
    chosen, why = getattr(getattr(module, "config", None), "_attn_implementation", "sdpa"), _TAKEN
    try:
        definition = definition_of(module)
    except Declined as reason:
        definition, why = None, str(reason) if chosen == "eager" else why
    if chosen not in ("sdpa", "fusewright") and not (definition and chosen == "eager"):
        raise Declined(f"its attention stays {chosen or 'eager'!r}, since {why}")
    names = {INTERFACE: _Interface(interface, definition)}
    return Takeover(names, definition, _traceable(forward, definition) if definition else stock_forward)


@dataclass(frozen=True)
class AttentionRecipe(Recipe):
    forward: Callable[..., Any]
    takeover: Takeover
    rotation: str = ""
    """Why its rotary function is left alone, if it has one."""

    def __str__(self) -> str:
        return f"{self.takeover}; {self.rotation}" if self.rotation else str(self.takeover)

    def run(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if self.rotation:
            note("the rotation, in the model's own code", self.rotation)
        return self.forward(module, *args, **kwargs)

    def trace(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return self.takeover.traceable(module, *args, **kwargs)


def recognise(module: nn.Module) -> AttentionRecipe | None:
    """For attention whose rotation, if any, is not fused. Otherwise `rotary.for_instance` adds the takeover."""
    takeover = takeover_of(module)
    return takeover and AttentionRecipe(rebind.rebind(type(module).forward, takeover.names), takeover)
