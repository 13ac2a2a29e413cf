"""Recognises a layer whose RMSNorms feed fused sublayers, and lets those norms wait for them."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusewright.hf import deferred_norm, probe, rebind
from fusewright.hf.deferred_norm import DeferredNorm
from fusewright.hf.norms import NormRecipe
from fusewright.hf.placeholder import computed
from fusewright.hf.recipe import Recipe, may_break_graph, recipe_of, stock_forward
from fusewright.hf.rotary import RotaryRecipe
from fusewright.hf.sublayers import replay, uncompiled
from fusewright.hf.sublayers.branch import Branch
from fusewright.hf.sublayers.linears import refusal
from fusewright.runtime.decisions import note


class Pair(NamedTuple):
    norm: str
    sublayer: str
    adds: bool
    """Whether the sublayer's result goes straight into a sum with the norm's input."""


@dataclass(frozen=True)
class LayerRecipe(Recipe):
    pairs: tuple[Pair, ...]
    linears: uncompiled.Linears
    """Empty unless the layer is nothing but its pairs."""
    replays: bool
    forwards: dict[Any, Callable[..., Any]] = field(default_factory=dict, compare=False)

    def __str__(self) -> str:
        parts = [f"{norm}{' and the residual add' * adds} inside {sublayer}" for norm, sublayer, adds in self.pairs]
        return f"{'; '.join(parts)}, on a GPU"

    def run(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        stock = type(module).forward  # FSDP2 changes the class
        if stock not in self.forwards:
            # A decorator may be a checkpoint, whose second run calls only what is under it.
            self.forwards[stock] = rebind.under_decorators(stock, lambda code: wraps(code)(partial(self._run, code)))
        return self.forwards[stock](module, *args, **kwargs)

    def _run(self, code: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self.replays and (result := replay.run(self._fused, code, module, args, kwargs)) is not None:
            return result
        return self._fused(code, module, *args, **kwargs)

    def _fused(self, code: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if reason := refusal(args[0] if args else kwargs.get("hidden_states")):
            note("its modules, one by one", reason)
            return code(module, *args, **kwargs)
        note("its modules, each norm handed to the one that reads it")
        children, local = module._modules, deferred_norm.local
        outer = local.entries
        local.entries = {
            children[norm]: adds
            for norm, sublayer, adds in self.pairs
            if type(recipe_of(children.get(norm))) is NormRecipe
            and (recipe := recipe_of(children.get(sublayer)))
            and recipe.projections
        }
        try:
            return code(module, *args, **kwargs)
        finally:
            local.entries = outer

    def trace(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """In training, a layer that is fused whole is faster than any graph that the compiler makes of it."""
        if uncompiled.stays_out(self.linears, module, args) and may_break_graph():
            return uncompiled.run(self, module, *args, **kwargs)
        return stock_forward(module, *args, **kwargs)


class _Run:
    """One call of a stand-in whose children are simple functions. With `deferring`, they pass placeholders."""

    def __init__(self, module: nn.Module, recipes: dict[str, Any], deferring: bool) -> None:
        self.recipes, self.deferring = recipes, deferring
        self.copy = probe.stand_in(module, lambda name, child: probe.with_forward(child, partial(self._child, name)))
        self.made: dict[DeferredNorm, str] = {}
        self.fed: list[tuple[DeferredNorm, str, Branch]] = []

    def _child(self, name: str, *args: Any, **kwargs: Any) -> Any:
        x, recipe = args[0] if args else kwargs["hidden_states"], self.recipes[name]
        computed((args[1:], [value for key, value in kwargs.items() if args or key != "hidden_states"]))
        function = partial(_mix, list(self.recipes).index(name))
        result: Any
        if self.deferring and _is_entry(recipe):
            x = computed(x)
            result = DeferredNorm(x, x, (), partial(function, x))
            self.made[result] = name
        elif type(x) is DeferredNorm and isinstance(recipe, Recipe) and recipe.projections:
            result = Branch(lambda: function(x.finish()), x.x, lambda: x.x + function(x.finish()))
            self.fed.append((x, name, result))
        else:
            result = function(computed(x))
        return (result, None) if isinstance(recipe, RotaryRecipe) else result

    def result(self, x: Tensor, training: bool) -> Any:
        names, required = probe.parameter_names(self.copy.forward)
        torch.default_generator.manual_seed(0)
        found = computed(self.copy.train(training).forward(x, **dict.fromkeys(names[1:required])))
        return found[0] if isinstance(found, tuple) else found

    def pairs(self) -> list[Pair]:
        norms = [self.made[normed] for normed, _, _ in self.fed]
        return [
            Pair(norm, name, branch.residual is None and branch.value is None)
            for norm, (normed, name, branch) in zip(norms, self.fed, strict=True)
            if normed.value is None and norms.count(norm) == list(self.made.values()).count(norm) == 1
        ]


def _mix(seed: int, x: Tensor) -> Tensor:
    return (x + seed).sin()


def _is_entry(recipe: Any) -> bool:
    return isinstance(recipe, NormRecipe) and recipe.can_wait


def _checkpoints_parts(kind: type) -> bool:
    """A checkpoint inside the layer, which may be switched on later, would not take a placeholder for a tensor."""
    bases = [
        base for base in kind.__mro__ if not base.__module__.startswith(("torch.", "transformers.modeling_layers"))
    ]
    functions = [inspect.unwrap(f) for base in bases for f in vars(base).values() if inspect.isfunction(f)]
    return any("checkpoint" in name for f in functions if f.__name__ != "__init__" for name in f.__code__.co_names)


def recognise(recipe_for: Callable[[nn.Module], Any], graphs: bool, module: nn.Module) -> LayerRecipe | None:
    """It never declines: the children are fused, or reported, in their own right."""
    children = dict(module.named_children())
    if not any(not child._modules and [p.dim() for p in child.parameters()] == [1] for child in children.values()):
        return None
    called_plainly = {name for name, child in children.items() if type(child).__call__ is nn.Module.__call__}
    recipes: dict[str, Any] = {
        name: recipe_for(child) if name in called_plainly else None for name, child in children.items()
    }
    sublayers = {name: recipe.projections for name, recipe in recipes.items() if getattr(recipe, "projections", ())}
    width = next((recipe.width for recipe in recipes.values() if _is_entry(recipe)), None)
    if not sublayers or not width or _checkpoints_parts(type(module)):
        return None
    seen = []
    for training in (True, False):
        x, run = probe.random_leaf(2, 3, width), _Run(module, recipes, deferring=True)
        try:  # x is a leaf, so code that writes to it raises
            rebind.under_decorators(type(module).forward, lambda code: code)
            if not probe.same_function(run.result(x, training), _Run(module, recipes, False).result(x, training), [x]):
                return None
        except Exception:
            return None
        seen.append(run.pairs())
    pairs = tuple(pair for pair in seen[0] if pair in seen[1])
    whole = len(children) == 2 * len(pairs) == 4 and all(pair.adds for pair in pairs)
    linears = tuple(sublayers.items()) if whole else ()
    return LayerRecipe(pairs, linears, graphs and len(pairs) == 2) if pairs else None
