"""Finds, by running a few tokens, which norms are read by int8 layers alone, and installs the fused steps."""

import warnings
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fusewright.hf.fused_forward import installed
from fusewright.hf.mlps import MlpRecipe
from fusewright.hf.norms import NormRecipe
from fusewright.hf.patch import patch
from fusewright.hf.recipe import Declined, Recipe
from fusewright.hf.rotary import RotaryAttentionRecipe
from fusewright.nn.int8 import Int8Linear, QuantizedLinear
from fusewright.nn.narrow import NarrowLinear
from fusewright.quant import batches
from fusewright.quant.fusion.recipes import READERS, Int8Attention, Int8Mlp, Int8Norm
from fusewright.quant.fusion.results import Normed
from fusewright.quant.survey import hooked


def _recipes(model: nn.Module) -> dict[nn.Module, Any]:
    return {module: fused.recipe for module in model.modules() if (fused := installed(module)) and fused.recipe}


def _set(module: nn.Module, recipe: Recipe) -> None:
    fused = installed(module)
    assert fused is not None
    fused.recipe = recipe


def _run(model: Any) -> None:
    """A classifier with no pad token refuses a batch of two."""
    with torch.no_grad():
        batches.run(model, torch.arange(6).view(2 if model.can_generate() else 1, -1), every_position=False)


def _alike(layers: list[Any]) -> bool:
    """Whether they quantise their input in the same way."""
    first = layers[0]
    if any(layer.format != first.format for layer in layers):
        return False
    return first.input_scale is None or all(torch.equal(layer.input_scale, first.input_scale) for layer in layers)


def _readers(model: nn.Module, norms: list[nn.Module]) -> dict[nn.Module, tuple[QuantizedLinear, ...]]:
    made = torch.utils.weak.WeakIdKeyDictionary()
    found: dict[nn.Module, dict[Any, None]] = defaultdict(dict)

    def note_result(norm: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        if len(args) == 1 and isinstance(result, Tensor) and result.dtype is args[0].dtype:
            made[result] = norm

    def note_input(layer: nn.Module, args: Any, kwargs: Any) -> None:
        if args and isinstance(args[0], Tensor) and args[0] in made:
            found[made[args[0]]][layer] = None

    layers = [module for module in model.modules() if isinstance(module, QuantizedLinear)]
    with hooked(norms, None, note_result), hooked(layers, note_input):
        _run(model)
    return {norm: tuple(layers) for norm, layers in found.items() if _alike(list(layers))}


def _mlp_recipe(module: nn.Module, floats: MlpRecipe) -> Recipe:
    projections, down = [module._modules[name] for name in floats.inputs], module._modules[floats.tail[0]]
    if floats.activation == "silu" and isinstance(down, Int8Linear) and down.activations != "tensor":
        return Int8Mlp(floats, Int8Mlp.SWIGLU)
    if not all(isinstance(layer, QuantizedLinear) for layer in projections):
        return floats
    if floats.activation == "silu" and type(down) is NarrowLinear:
        return Int8Mlp(floats, Int8Mlp.INSIDE)
    has_epilogue = floats.activation == "silu" and list(map(type, projections)) == [Int8Linear] * 2
    return Int8Mlp(floats, Int8Mlp.EPILOGUE if has_epilogue else str(floats))


def _attention_recipe(module: nn.Module, floats: RotaryAttentionRecipe, read: set[Int8Linear]) -> Recipe:
    layers = {name: child for name, child in module.named_children() if type(child) is Int8Linear}
    outputs = [name for name, layer in layers.items() if layer not in read]
    if len(layers) == 4 and len(outputs) == 1 and not floats.norms:
        if all(layer.output_scales is not None for layer in layers.values()):
            with suppress(Declined):
                return Int8Attention.around(floats, module, outputs[0])
    return floats


class _Watching(Recipe):
    def __init__(self, recipe: Int8Norm) -> None:
        self.recipe = recipe
        self.results: list[Any] = []

    def __str__(self) -> str:
        return str(self.recipe)

    def run(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        self.results.append(self.recipe.run(module, *args, **kwargs))
        return self.results[-1]


def _surviving(model: nn.Module, tried: dict[nn.Module, Int8Norm]) -> dict[nn.Module, Int8Norm]:
    """The norms whose float result nothing asked for."""
    watching = {norm: _Watching(recipe) for norm, recipe in tried.items()}
    try:
        for norm, recipe in watching.items():
            _set(norm, recipe)
        _run(model)
    finally:
        for norm, watcher in watching.items():
            _set(norm, watcher.recipe.floats)
    return {
        norm: watcher.recipe
        for norm, watcher in watching.items()
        if all(type(result) is Normed and result.value is None for result in watcher.results)
    }


def _fuse_norms(model: nn.Module, recipes: dict[nn.Module, Any], readers: dict[nn.Module, Any]) -> set[Int8Linear]:
    """Returns the layers that now get int8."""
    split = {
        child
        for module, recipe in recipes.items()
        if isinstance(recipe, Int8Mlp) and recipe.step == Int8Mlp.EPILOGUE
        for child in module.children()
    }
    tried = {}
    for norm, layers in readers.items():
        joins = len(layers) > 1 and len({layer.bias is None for layer in layers}) == 1 and layers[0] not in split
        if (is_int8 := type(layers[0]) is Int8Linear) or joins:
            norm.__dict__[READERS] = layers
            tried[norm] = Int8Norm(recipes[norm], len(layers), joins, layers[0].format == "tensor", not is_int8)
    try:
        kept = _surviving(model, tried)
    except RuntimeError:  # code that views a layer's result as if its rows were adjacent
        kept = _surviving(model, {norm: replace(recipe, joins=False) for norm, recipe in tried.items()})
    for norm in tried:
        if norm in kept:
            _set(norm, kept[norm])
        else:
            del norm.__dict__[READERS]
    return {layer for norm in kept for layer in readers[norm]}


def _install(model: nn.Module) -> None:
    patch(model, attention=False, embeddings=False, loss=False)
    recipes = _recipes(model)
    readers = _readers(model, [m for m, recipe in recipes.items() if isinstance(recipe, NormRecipe) and recipe.plain])
    for module, recipe in recipes.items():
        if isinstance(recipe, MlpRecipe):
            _set(module, _mlp_recipe(module, recipe))
    read = _fuse_norms(model, _recipes(model), readers)
    for module, recipe in recipes.items():
        if isinstance(recipe, RotaryAttentionRecipe):
            _set(module, _attention_recipe(module, recipe, read))


def fuse(model: nn.Module) -> dict[str, str]:
    """Returns each module's int8 step. A model whose code cannot take them is still right without, and says so."""
    try:
        _install(model)
    except Exception as error:
        warnings.warn(f"this model's norms cannot emit int8, so it runs slower: {error!r}", stacklevel=2)
    recipes = _recipes(model)
    steps = Int8Norm, Int8Mlp, Int8Attention
    return {path: str(recipes[m]) for path, m in model.named_modules() if isinstance(recipes.get(m), steps)}
