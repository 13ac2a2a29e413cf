"""Each recipe wraps the float one that `patch` found, and leaves to it the calls that it cannot take."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fusewright.hf import rebind
from fusewright.hf.mlps import MlpRecipe
from fusewright.hf.norms import NormRecipe
from fusewright.hf.placeholder import computed
from fusewright.hf.recipe import Recipe, has_hooks, is_plain, is_replaced
from fusewright.hf.rotary import FusedRotary, RotaryAttentionRecipe
from fusewright.nn.int8 import Int8Linear
from fusewright.nn.narrow import NarrowLinear
from fusewright.ops.int8.producers import int8_layer_norm, int8_quantize, int8_rms_norm, int8_rope, int8_swiglu
from fusewright.ops.narrow.reference import Before
from fusewright.quant.fusion.results import Normed, Static
from fusewright.runtime.device import autocast_dtype

READERS = "_int8_readers"
"""A norm's attribute: the layers that read its result. A recipe cannot hold them, since copies of a model share it."""


def is_bare(layer: Any) -> bool:
    return type(layer) in (Int8Linear, NarrowLinear) and not has_hooks(layer) and not is_replaced(layer)


def _needs_gradient(*tensors: Tensor | None) -> bool:
    """Such calls run unfused, where the backward pass raises. Under a static scale it would skip the layer instead."""
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def _is_one_token(x: Tensor) -> bool:
    """The 4-bit or FP8 product of one token includes the step before it."""
    return x.numel() == x.shape[-1] and autocast_dtype(x) is None


@dataclass(frozen=True)
class Int8Norm(Recipe):
    floats: NormRecipe
    readers: int
    joins: bool
    per_tensor: bool
    in_floats: bool = False
    """Whether its readers are of another scheme than int8, and only share a product."""

    def __str__(self) -> str:
        name = "layer_norm" if self.floats.plain and self.floats.plain.center else "rms_norm"
        step = f"{name}, quantised once" if self.per_tensor else f"{name} to int8"
        step = name if self.in_floats else step
        return f"{step}; one product for {self.readers} layers" if self.joins else step

    def run(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        finish, formula = partial(self.floats.run, module, *args, **kwargs), self.floats.plain
        readers = module.__dict__.get(READERS)
        if kwargs or len(args) != 1 or not formula or not readers or has_hooks(module) or not is_plain(x := args[0]):
            return finish()
        weight, bias = (getattr(module, name) if name else None for name in (formula.weight, formula.bias))
        fits = x.dim() in self.floats.ranks and x.shape[-1] == readers[0].in_features and all(map(is_bare, readers))
        if not fits or _needs_gradient(x, weight, bias) or readers[0].weight.device != x.device:
            return finish()
        scale = readers[0].scale_argument
        quantised: tuple[Tensor, Any]
        if self.in_floats:
            is_inside = _is_one_token(x) and self.joins and not formula.center and bias is None
            quantised = (x, Before("rms_norm", weight, formula.eps, formula.offset)) if is_inside else (finish(), None)
        elif self.per_tensor:
            quantised = int8_quantize(finish(), scale="tensor")
        elif formula.center:
            weight = weight + formula.offset if weight is not None and formula.offset else weight
            quantised = int8_layer_norm(x, weight, bias, eps=formula.eps, scale=scale)
        else:
            quantised = int8_rms_norm(x, weight, eps=formula.eps, offset=formula.offset, scale=scale)
        return Normed(finish, quantised, autocast_dtype(x) or x.dtype, readers, self.joins)


@dataclass(frozen=True)
class Int8Mlp(Recipe):
    floats: MlpRecipe
    step: str

    SWIGLU, EPILOGUE = "swiglu to int8", "silu inside the gate's product"
    INSIDE = "swiglu, inside the next product for one token"

    def __str__(self) -> str:
        return self.step

    def run(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        children: dict[str, Any] = module._modules
        floats, x = self.floats, args[0] if len(args) == 1 and not kwargs else None
        if not (type(x) is Normed or is_plain(x)) or not floats.fits(children):
            return floats.run(module, *args, **kwargs)
        tail = [children[name] for name in floats.tail]
        projections = [children[name] for name in floats.inputs][:: -1 if floats.up_first else 1]
        if self.step == self.EPILOGUE and is_bare(first := projections[0]):
            if isinstance(x, Normed):
                x.joins = False
                y = x.feed(first, activation="silu") * projections[1](x)
            else:
                y = first.product(x, first.scale_argument, activation="silu") * projections[1](x)
        else:
            parts = floats.project(children, x)
            if self.step == self.SWIGLU and is_bare(tail[0]) and not _needs_gradient(*parts):
                down, dtype = tail.pop(0), parts[0].dtype
                quantised = int8_swiglu(*parts, scale=down.scale_argument)
                del parts
                y = down.product(*quantised, out_dtype=dtype)
            elif self.step == self.INSIDE and is_bare(tail[0]) and _is_one_token(parts[0]):
                gate, up = parts if len(parts) == 2 else parts[0].chunk(2, -1)
                y = tail.pop(0).product(gate, Before("swiglu", up))
            else:
                y = floats.gated(parts)
        for child in tail:
            y = child(y)
        return y


def _rotate(fused: FusedRotary, *args: Any, **kwargs: Any) -> Any:
    """Takes the place of `f(q, k, cos, sin)`."""
    formula = fused.formulas.get(1) if fused.default_axis == 1 and fused.count == 2 else None
    heads = [x for x in args[:2] if type(x) is Static and x.is_pending() and len(x.later) == 2 and x.ndim == 4]
    if kwargs or len(args) != 4 or len(heads) != 2 or formula is None:
        args, kwargs = computed((args, kwargs))
        return fused(*args, **kwargs)
    _, _, cos, sin = formula.arguments([x.ints for x in heads], args[fused.cos], args[fused.sin], 1)
    options = {"interleaved": formula.interleaved, "half_tables": formula.tables != "full"}
    return tuple(
        Static(int8_rope(x.ints, cos, sin, x.scale, x.later[0], **options), x.later[0], x.dtype, x.later[1:])
        for x in heads
    )


@dataclass(frozen=True)
class Int8Attention(Recipe):
    """With a cache of static scales, nothing between the norm and the output projection is written as floats."""

    floats: RotaryAttentionRecipe
    forward: Callable[..., Any]
    output: str
    """The output projection's name."""

    @classmethod
    def around(cls, floats: RotaryAttentionRecipe, module: nn.Module, output: str) -> "Int8Attention":
        functions = {name: partial(_rotate, fused) for name, fused in floats.functions.items()}
        return cls(floats, rebind.rebind(type(module).forward, functions), output)

    def __str__(self) -> str:
        return f"{self.floats}; in int8 with a cache of static scales"

    def run(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        x, cache = args[0] if args else kwargs.get("hidden_states"), kwargs.get("cache", kwargs.get("past_key_values"))
        output: Any = module._modules.get(self.output)
        if not (getattr(cache, "static_scales", False) and type(x) is Normed and is_bare(output)):
            return self.floats.run(module, *args, **kwargs)
        x.attention_scale = output.input_scale
        try:
            return self.forward(module, *args, **kwargs)
        finally:
            x.attention_scale = None
