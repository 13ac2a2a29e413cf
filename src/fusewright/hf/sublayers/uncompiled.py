"""Keeps `torch.compile` out of a layer that is faster in our kernels than in any graph that it would make."""

from typing import Any

import torch
from torch import Tensor, nn

from fusewright.hf.recipe import Recipe, runs_hooks

LEAST_TOKENS = 2048
"""Shorter steps gain more from the CUDA graphs that the compiler may be asked for."""
Linears = tuple[tuple[str, tuple[str, ...]], ...]
"""Each sublayer with its projections."""


def is_large(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_cuda and x.dim() > 1 and x.numel() >= LEAST_TOKENS * x.size(-1)


def stays_out(linears: Linears, layer: nn.Module, args: tuple[Any, ...]) -> bool:
    if not (linears and args and layer.training and torch.is_grad_enabled() and is_large(args[0])):
        return False
    children: Any = layer._modules
    for sublayer, names in linears:
        parts = children[sublayer]._modules
        for name in names:
            if type(parts.get(name)) is not nn.Linear:
                return False
    return True


class _Bypass:
    """Takes the place of what `layer.compile()` made, so that a call which would leave the graph skips its guards.

    Another `layer.compile()` replaces it, and a copy or a pickle of the layer has neither. Hooks stay compiled, since a
    checkpoint's second run must save what its first did.
    """

    def __init__(self, layer: Any, fused: Any) -> None:
        compiled = layer._compiled_call_impl
        self.layer, self.fused = layer, fused
        self.compiled: Any = compiled.compiled if isinstance(compiled, _Bypass) else compiled

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        layer, recipe = self.layer, self.fused.recipe  # None after `unpatch`
        needs_compiler = recipe is None or torch.compiler.is_compiling() or runs_hooks(layer)
        if needs_compiler or not stays_out(recipe.linears, layer, args):
            return self.compiled(*args, **kwargs)
        if getattr(layer.forward, "__self__", None) is self.fused:
            return recipe.run(layer, *args, **kwargs)  # where the call would arrive, after the same checks again
        return layer._call_impl(*args, **kwargs)


@torch._disable_dynamo
def run(recipe: Recipe, layer: Any, *args: Any, **kwargs: Any) -> Any:
    """Ends the compiler's graph, which the caller must have allowed."""
    fused, compiled = getattr(layer.forward, "__self__", None), layer._compiled_call_impl
    if compiled and getattr(fused, "recipe", None) is recipe and getattr(compiled, "fused", None) is not fused:
        layer._compiled_call_impl = _Bypass(layer, fused)
    return recipe.run(layer, *args, **kwargs)
