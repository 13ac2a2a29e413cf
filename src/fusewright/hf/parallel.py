"""transformers' tensor and expert parallelism, which wrap a module's `forward` in a closure that talks to the ranks.

Experts are fused inside that wrapper, where their weights are local. A head is fused around it, so that the wrapper
does not gather the logits.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from types import MethodType
from typing import Any

from torch import nn

from fusewright.ops.head.sharding import is_distributed

INSIDE, AROUND = "_fusewright_inside", "_fusewright_around"
"""The attributes that hold what the wrapper calls, and the wrapper itself."""
_HOME = "transformers.distributed."


def _wrapper(module: nn.Module) -> Any:
    function = module.__dict__.get("forward")
    return function if inspect.isfunction(function) and function.__module__.startswith(_HOME) else None


def _holders(owner: Any, stock: MethodType) -> Iterator[Callable[[Any], None]]:
    """A setter for each place where the wrapper keeps the module's own forward."""
    if inspect.isfunction(owner):
        places = [(cell, "cell_contents") for cell in owner.__closure__ or ()]
    else:
        places = [(owner, name) for name in vars(owner)]
    for holder, name in places:
        if type(value := getattr(holder, name)) is MethodType and value == stock:
            yield partial(setattr, holder, name)
        elif type(value).__module__.startswith(_HOME):
            yield from _holders(value, stock)


def _own_holders(module: nn.Module) -> list[Callable[[Any], None]]:
    wrapper = _wrapper(module)
    return [] if wrapper is None else list(_holders(wrapper, MethodType(type(module).forward, module)))


def is_sharded_head(weight: Any) -> bool:
    return is_distributed(weight) and len(weight.placements) == 1 and weight.placements[0].is_shard(0)


def slot_for(module: nn.Module, is_head: bool) -> str | None:
    """Where a head or experts under such a wrapper can be patched."""
    if not _own_holders(module):
        return None
    if not is_head:
        return INSIDE
    style = inspect.getclosurevars(_wrapper(module)).nonlocals.get("self")
    layouts = [getattr(style, name, None) for name in ("input_layouts", "output_layouts")]
    is_whole = all(hasattr(layout, "is_replicate") and layout.is_replicate() for layout in layouts)  # type: ignore[union-attr]
    return "forward" if is_whole and getattr(style, "use_local_output", False) else None


def make_room(module: nn.Module, slot: str) -> None:
    state = module.__dict__
    if slot == INSIDE:
        for put in _own_holders(module):
            put(lambda *args, **kwargs: state[INSIDE](*args, **kwargs))
    elif slot == "forward" and _wrapper(module):
        state[AROUND] = state.pop("forward")
