"""The object that replaces one module instance's `forward`. Its class is never touched."""

import copy
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from types import MethodType
from typing import Any

import torch
from torch import nn

from fusewright.hf import callers, hub, parallel, sharded
from fusewright.hf.heads import HeadRecipe
from fusewright.hf.logits_readers import Readers
from fusewright.hf.recipe import (
    FP8,
    HANDLE,
    OWN_CODE,
    PATCHED,
    REDUCE,
    SLOTS,
    Recipe,
    Waiting,
    free_slot,
    is_linear,
    patch_of,
    stock_forward,
)
from fusewright.hf.recognise import KINDS, Recogniser
from fusewright.hf.settings_watch import SettingsWatch
from fusewright.runtime.decisions import Record, recorded
from fusewright.runtime.dispatch import only_seems_to_record
from fusewright.runtime.errors import FusewrightError

PICKLE_VERSION = 1


def installed(module: nn.Module) -> "FusedForward | None":
    fused = patch_of(module)
    return fused if isinstance(fused, FusedForward) else None


def patches_in(model: nn.Module) -> "dict[nn.Module, FusedForward]":
    return {module: fused for module in model.modules() if (fused := installed(module))}


def kinds_in(model: nn.Module) -> frozenset[str]:
    """The options of `patch` that were on for each of the model's patched modules."""
    return KINDS.intersection(*(fused.kinds for fused in patches_in(model).values()))


@contextmanager
def switched_off(model: nn.Module) -> Iterator[None]:
    """For now, every patched module runs its own code, and none is marked for FP8."""
    patches = patches_in(model).values()
    for fused in patches:  # while the marks, which probing reads, are in place
        fused.recognise_again()
    with ExitStack() as undo:
        for fused in patches:
            undo.callback(setattr, fused, "recipe", fused.recipe)
            fused.recipe = None
        for module in model.modules():
            if mark := module.__dict__.pop(FP8, None):
                undo.callback(module.__dict__.__setitem__, FP8, mark)
        yield


def _patch_new_head(parent: nn.Module, name: str, new: nn.Module | None) -> None:
    old = parent._modules.get(name)
    fused = None if old is None else installed(old)
    if fused and fused.is_head and fused.recipe and new is not None and is_linear(new):
        if not installed(new) and (slot := free_slot(new)):
            FusedForward(new, HeadRecipe(), fused.kinds).install(slot)


@cache
def _follow_heads() -> None:
    """A linear layer that takes a patched head's place, as in `resize_token_embeddings`, is patched in its turn."""
    nn.modules.module.register_module_module_registration_hook(_patch_new_head)


@cache
def _forward_function(stock: Callable[..., Any]) -> Callable[..., Any]:
    """One function for all instances of a class, so that `torch.compile` reuses a layer's graph for the next layer."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        # Accelerate takes the function out of a model's bound forward, and binds it to the model.
        fused = self if isinstance(self, FusedForward) else installed(self)
        return stock(self, *args, **kwargs) if fused is None else fused.run(args, kwargs)

    forward.__wrapped__ = stock  # type: ignore[attr-defined]  # for `inspect.signature`
    forward.__doc__ = stock.__doc__
    return forward


class FusedForward:
    """Its `forward`, `replicate` and `reduce` become attributes of one module. It refers to the module weakly, so that
    `del model` frees the weights at once."""

    def __init__(self, module: nn.Module, recipe: Recipe | None, kinds: frozenset[str] = KINDS) -> None:
        self._module, PATCHED[id(module)] = weakref.ref(module), module
        module.__dict__[REDUCE] = self.reduce
        self.recipe = recipe
        self.is_head = isinstance(recipe, HeadRecipe)
        self.kinds = kinds
        """Those of `patch`'s options that were on."""
        self.shadowed = False
        """Whether the slot held the stock forward as an instance attribute, which `remove` puts back."""
        self.hub_kernel: Callable[..., Any] | None = None
        """The hub's kernel that the module would have without the patch, which `remove` gives it."""
        self.record: Record | None = None
        """What its last call ran."""
        self.replays: Any = None
        """A block's CUDA graphs."""
        self.readers = Readers()
        self.memo: Any = None
        """What was last read from a block's children."""
        self._watch = recipe and SettingsWatch(module, recipe.probed)
        if hub.is_eligible(module):
            hub.protect_patches(installed)

    @property
    def module(self) -> nn.Module:
        module = self._module()
        if module is None:
            raise FusewrightError("this forward belongs to a deleted module; copy patched modules with copy.deepcopy")
        return module

    @property
    def forward(self) -> MethodType:
        return MethodType(_forward_function(type(self.module).forward), self)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module = self.module
        if "attention" not in self.kinds and self.recipe is not None:
            callers.refuse_split_rows(kwargs)
        if torch.compiler.is_compiling():
            return (stock_forward if self.recipe is None else self.recipe.trace)(module, *args, **kwargs)
        self.recognise_again()
        if self.recipe is None:
            return stock_forward(module, *args, **kwargs)
        return self.run_recipe(module, args, kwargs)

    def run_recipe(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        assert self.recipe is not None
        # A checkpoint's second run adds to the record, since it may stop early.
        if self.record is None or torch._C._current_graph_task_id() < 0:
            self.record = {}
        if only_seems_to_record():
            with torch.no_grad():
                return recorded(self.record, self.recipe.run, module, *args, **kwargs)
        return recorded(self.record, self.recipe.run, module, *args, **kwargs)

    def recognise_again(self) -> None:
        """If it has yet to be, or if a setting has changed."""
        if self.recipe is None or torch.compiler.is_compiling():
            return
        if type(self.recipe) is Waiting or (self._watch and not self._watch.holds(self.module)):
            with sharded.whole_shapes(self.module):
                verdict = Recogniser(self.kinds)(self.module, self.is_head)
            self.recipe = verdict if isinstance(verdict, Recipe) else None
            self._watch = self.recipe and SettingsWatch(self.module, self.recipe.probed)
            if isinstance(verdict, str):
                self.record = {OWN_CODE: verdict}

    def goes_without_graphs(self) -> None:
        """A training step that does needs the memory of the activations that they own."""
        if self.replays and torch.is_grad_enabled():
            self.replays.unsettle()

    def install(self, slot: str) -> None:
        state = self.module.__dict__
        parallel.make_room(self.module, slot)
        self.hub_kernel = hub.kernel_in(self.module, state.get(slot))
        self.shadowed = slot in state and self.hub_kernel is None
        state[slot], state[HANDLE] = self.forward, self.replicate
        if self.is_head:
            _follow_heads()

    def _slots(self, module: nn.Module) -> list[str]:
        return [slot for slot in SLOTS if getattr(module.__dict__.get(slot), "__self__", None) is self]

    def remove(self, module: nn.Module) -> None:
        """From its own module, or from one that was given a copy of that one's `__dict__`."""
        module.__dict__.pop(REDUCE, None)
        if module is self._module():
            self.recipe = self.replays = self.memo = None  # in case a later wrapper still calls this object
        del module.__dict__[HANDLE]
        for slot in self._slots(module):
            if parallel.AROUND in module.__dict__:
                module.__dict__[slot] = module.__dict__.pop(parallel.AROUND)
            elif self.hub_kernel or self.shadowed or slot != "forward":
                module.__dict__[slot] = MethodType(self.hub_kernel or type(module).forward, module)
            else:
                del module.__dict__[slot]

    def replicate(self) -> nn.Module:
        """Gives an `nn.DataParallel` replica a forward of its own, where it would inherit the original's."""
        return self._adopted(type(self.module)._replicate_for_data_parallel(self.module))

    def reduce(self, protocol: int) -> Any:
        """Does the same for a shallow copy. Deep copies and pickles get theirs from the methods below."""
        reduced: Any = type(self.module).__reduce_ex__(self.module, protocol)
        make, arguments, state, *rest = reduced
        if sys._getframe(1).f_code is copy.copy.__code__:
            twin = make(*arguments)
            twin.__setstate__(state)
            return self._adopted, (twin,)
        if isinstance(state, dict):
            state = {name: value for name, value in state.items() if name != REDUCE}
        return make, arguments, state, *rest

    def _adopted(self, module: nn.Module) -> nn.Module:
        twin = self._for_module(module)
        module.__dict__.update(dict.fromkeys(self._slots(module), twin.forward), **{HANDLE: twin.replicate})
        return module

    def _for_module(self, module: nn.Module) -> "FusedForward":
        twin = FusedForward(module, None, self.kinds)  # a copy that is being made has no settings yet
        twin.recipe, twin._watch = self.recipe, self._watch
        twin.is_head, twin.shadowed, twin.hub_kernel = self.is_head, self.shadowed, self.hub_kernel
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "FusedForward":
        module = copy.deepcopy(self.module, memo)  # reached from a shallow copy, this copies `self` on its way
        return memo.get(id(self)) or self._for_module(module)

    def __reduce__(self) -> tuple[Any, ...]:
        return load_pickled, (PICKLE_VERSION, self.module, self.is_head, self.shadowed, sorted(KINDS - self.kinds))


def load_pickled(version: int, *fields: Any) -> FusedForward:
    """Stored pickles name this function, and the `forward` and `replicate` of its result, so all three must stay."""
    if version != PICKLE_VERSION:
        raise FusewrightError(f"this model was pickled in patch format {version}; upgrade fusewright to load it")
    module, is_head, shadowed, kinds_off = fields
    # A pickle holds no recipe, since the model's code may differ where it is loaded.
    fused = FusedForward(module, Waiting(), KINDS.difference(kinds_off))
    fused.is_head, fused.shadowed = is_head, shadowed
    if is_head:
        _follow_heads()
    return fused
