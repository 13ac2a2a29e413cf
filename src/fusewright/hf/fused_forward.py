"""The object that replaces one module instance's `forward`. Classes and globals are never touched."""

import copy
import inspect
import weakref
from types import MethodType
from typing import Any

import torch
from torch import nn

from fusewright.hf.heads import HeadRecipe
from fusewright.hf.recipe import Recipe, stock_forward
from fusewright.hf.recognise import Recogniser
from fusewright.runtime.errors import FusewrightError

PICKLE_VERSION = 1
_SLOTS = ("forward", "_old_forward")
"""Accelerate's device hooks take `forward`, and call what was there through `_old_forward`."""
_HANDLE = "_replicate_for_data_parallel"


def free_slot(module: nn.Module) -> str | None:
    """The attribute through which the class's own forward is reached, or None if other code has replaced it."""
    if "forward" not in module.__dict__:
        return "forward"
    stock = MethodType(type(module).forward, module)
    return next((slot for slot in _SLOTS if module.__dict__.get(slot) == stock), None)


def installed(module: nn.Module) -> "FusedForward | None":
    handle = module.__dict__.get(_HANDLE)
    return handle.fused if isinstance(handle, _Replicator) else None


class FusedForward:
    """Refers to its module weakly, so that `del model` frees the weights at once."""

    __slots__ = ("__weakref__", "_module", "is_head", "recipe", "shadowed", "unpickled")

    def __init__(self, module: nn.Module, recipe: Recipe | None, shadowed: bool = False) -> None:
        self._module = weakref.ref(module)
        self.recipe = recipe
        self.is_head = isinstance(recipe, HeadRecipe)
        self.shadowed = shadowed
        """Whether the slot held the stock forward as an instance attribute, which `remove` puts back."""
        self.unpickled = False

    @property
    def module(self) -> nn.Module:
        module = self._module()
        if module is None:
            raise FusewrightError("this forward belongs to a deleted module; copy patched modules with copy.deepcopy")
        return module

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(MethodType(type(self.module).forward, self.module))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        if self.unpickled:
            self.recognise_again()
        if self.recipe is None:
            return stock_forward(module, *args, **kwargs)
        if torch.compiler.is_compiling():
            return self.recipe.trace(module, *args, **kwargs)
        return self.recipe.run(module, *args, **kwargs)

    def recognise_again(self) -> None:
        """A pickle holds no recipe, since the model's code may differ where it is loaded."""
        if self.unpickled and not torch.compiler.is_compiling():
            verdict = Recogniser()(self.module, self.is_head)
            self.recipe, self.unpickled = verdict if isinstance(verdict, Recipe) else None, False

    def install(self, slot: str) -> None:
        state = self.module.__dict__
        self.shadowed = slot in state
        state[slot], state[_HANDLE] = self, _Replicator(self)

    def remove(self) -> None:
        module = self.module
        state = module.__dict__
        self.recipe, self.unpickled = None, False  # in case a later wrapper still calls this object
        del state[_HANDLE]
        for slot in _SLOTS:
            if state.get(slot) is self:
                if self.shadowed or slot != "forward":
                    state[slot] = MethodType(type(module).forward, module)
                else:
                    del state[slot]

    def for_module(self, module: nn.Module) -> "FusedForward":
        twin = FusedForward(module, self.recipe, self.shadowed)
        twin.is_head, twin.unpickled = self.is_head, self.unpickled
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "FusedForward":
        return self.for_module(copy.deepcopy(self.module, memo))

    def __reduce__(self) -> tuple[Any, ...]:
        return load_pickled, (PICKLE_VERSION, "forward", self.module, self.is_head, self.shadowed)


class _Replicator:
    """Marks a patched module, and gives each `nn.DataParallel` replica a forward of its own instead of the original's."""

    def __init__(self, fused: FusedForward) -> None:
        self.fused = fused

    def __call__(self) -> nn.Module:
        module = self.fused.module
        replica = type(module)._replicate_for_data_parallel(module)
        self.fused.for_module(replica).install(
            next((s for s in _SLOTS if module.__dict__.get(s) is self.fused), "forward")
        )
        return replica

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Replicator":
        return _Replicator(copy.deepcopy(self.fused, memo))

    def __reduce__(self) -> tuple[Any, ...]:
        return load_pickled, (PICKLE_VERSION, "handle", self.fused)


def load_pickled(version: int, kind: str, *fields: Any) -> Any:
    """The only fusewright name in a patched model's pickle. Stored files refer to it, so it must stay here."""
    if version != PICKLE_VERSION:
        raise FusewrightError(f"this model was pickled in patch format {version}; upgrade fusewright to load it")
    if kind == "handle":
        return _Replicator(*fields)
    module, is_head, shadowed = fields
    fused = FusedForward(module, None, shadowed)
    fused.is_head, fused.unpickled = is_head, True
    return fused
