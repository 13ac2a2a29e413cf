"""Decides whether a call goes to the sublayers' kernels, and reads the linear layers that they stand in for."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from fusewright.hf import probe
from fusewright.hf.recipe import has_hooks, is_bare_linear, is_plain
from fusewright.ops.activation.api import GEGLU, SWIGLU
from fusewright.ops.norm.api import RMS_NORM
from fusewright.ops.rope.api import ROPE
from fusewright.ops.sublayer.reference import Linear
from fusewright.runtime.device import autocast_dtype
from fusewright.runtime.dispatch import forced_backend
from fusewright.runtime.triton_support import triton_refusal

LEAST_TOKENS = 1024
"""Without gradients, a shorter call costs the host more fused than it saves."""


def pays(x: Any) -> bool:
    """A dispatch mode, such as selective checkpointing, must see each product, and a guest backend each of its ops."""
    if not is_plain(x) or x.dim() < 2 or not x.numel():
        return False
    if not torch.is_grad_enabled() and (x.numel() < LEAST_TOKENS * x.shape[-1] or autocast_dtype(x)):
        return False
    if torch._C._len_torch_dispatch_stack() or RMS_NORM.guests or ROPE.guests or SWIGLU.guests or GEGLU.guests:
        return False
    return forced_backend() != "torch" and triton_refusal(x) is None


@cache
def _is_lora(kind: type) -> bool:
    """Whether this release of PEFT's layer computes `Linear.of` from the attributes that `_adapted` reads."""
    if (kind.__module__, kind.__name__) != ("peft.tuners.lora.layer", "Linear"):
        return False
    from peft import LoraConfig, inject_adapter_in_model

    with probe.sandbox():
        config = LoraConfig(r=2, lora_alpha=6, target_modules=["0"], init_lora_weights=False)
        layer = inject_adapter_in_model(config, nn.Sequential(nn.Linear(5, 7))).get_submodule("0")
        x = probe.random_leaf(3, 5)
        try:
            linear = _adapted(layer)
        except (AttributeError, KeyError):
            return False
        return linear is not None and probe.same_function(layer(x), linear.of(x), [x, linear.lora_a, linear.lora_b])


def _adapted(layer: Any) -> Linear | None:
    """None for DoRA and other variants, for dropout, and for several adapters at once."""
    children = layer._modules
    base = children["base_layer"]
    if "forward" in layer.__dict__ or has_hooks(layer) or not is_bare_linear(base) or layer.merged:
        return None
    weight, bias = base._parameters["weight"], base._parameters["bias"]
    names = [name for name in layer.active_adapters if name in children["lora_A"]]
    if layer.disable_adapters or not names:
        return Linear(weight, bias)
    down, up, dropout = [children[part][names[0]] for part in ("lora_A", "lora_B", "lora_dropout")]
    drops = type(dropout) is not nn.Identity and (type(dropout) is not nn.Dropout or (dropout.training and dropout.p))
    if len(names) > 1 or drops or has_hooks(dropout) or names[0] in layer.lora_variant:
        return None
    if not (is_bare_linear(down) and is_bare_linear(up)) or down.bias is not None or up.bias is not None:
        return None
    scale = layer.scaling[names[0]]
    return Linear(weight, bias, down.weight, up.weight, float(scale)) if isinstance(scale, (int, float)) else None


def linears_for(modules: Iterable[Any], dtype: torch.dtype, autocast: torch.dtype | None) -> list[Linear] | None:
    """What the modules compute from an input of this dtype, or None if one of them has to be called.

    A float32 adapter on a bfloat16 layer is multiplied in bfloat16, as autocast would. In float16 it could underflow.
    """
    linears = []
    for module in modules:
        if is_bare_linear(module):
            linear: Any = Linear(module._parameters["weight"], module._parameters["bias"])
        elif not _is_lora(type(module)) or (linear := _adapted(module)) is None:  # type: ignore[arg-type]
            return None
        same: tuple[Tensor | None, ...] = linear[: 2 if dtype is torch.bfloat16 else 4]
        if autocast is None and any([tensor is not None and tensor.dtype is not dtype for tensor in same]):
            return None
        linears.append(linear)
    return linears
