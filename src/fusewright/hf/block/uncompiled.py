"""Keeps `torch.compile` out of a layer that is faster in our kernels than in any graph that it would make."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from fusewright.hf.block.description import Block
from fusewright.hf.recipe import Recipe, patch_of, runs_hooks

LEAST_TOKENS = 2048
"""Shorter steps gain more from the CUDA graphs that the compiler may be asked for."""


def is_large(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_cuda and x.ndim > 1 and x.numel() >= LEAST_TOKENS * x.shape[-1]


def stays_out(block: Block, layer: nn.Module, args: tuple[Any, ...]) -> bool:
    if not (args and layer.training and torch.is_grad_enabled() and is_large(args[0])):
        return False
    children: Any = layer._modules
    linears = [children[block.attention.inner]._modules.get(name) for name in block.form.projections]
    return all(type(child) is nn.Linear for child in linears) and _has_only_linears(children[block.feed_forward.inner])


def _has_only_linears(mlp: nn.Module) -> bool:
    return all(type(child) is nn.Linear or not (child._modules or child._parameters) for child in mlp.children())


def _bypass(layer: Any, fused: Any) -> Any:
    """Takes the place of what `layer.compile()` made, so that a call which would leave the graph skips its guards.

    Such a call must cost the host no more than one of an uncompiled layer. So the projections are not checked again:
    they decide only which way is faster. Another `layer.compile()` replaces this, and a copy or a pickle of the layer
    has neither. Hooks stay compiled, since a checkpoint's second run must save what its first did.
    """
    compiled, forward = layer._compiled_call_impl, layer.forward
    if hasattr(compiled, "fused"):  # from before the layer was patched again
        compiled = compiled.compiled

    def call(*args: Any, **kwargs: Any) -> Any:
        recipe = fused.recipe  # None after `unpatch`
        trains = recipe is not None and not is_compiling() and args and layer.training and torch.is_grad_enabled()
        if not (trains and is_large(args[0])) or runs_hooks(layer):
            return compiled(*args, **kwargs)
        if layer.forward is forward:
            return fused.run_recipe(layer, args, kwargs)  # where the call would arrive, after the same checks again
        return layer._call_impl(*args, **kwargs)

    vars(call).update(fused=fused, compiled=compiled)
    return call


@torch._disable_dynamo
def run(recipe: Recipe, layer: Any, *args: Any, **kwargs: Any) -> Any:
    """Ends the compiler's graph, which the caller must have allowed."""
    fused, compiled = getattr(layer.forward, "__self__", None), layer._compiled_call_impl
    if compiled and getattr(fused, "recipe", None) is recipe and getattr(compiled, "fused", None) is not fused:
        layer._compiled_call_impl = _bypass(layer, fused)
    return patch_of(layer).run_recipe(layer, args, kwargs)
