"""Decides whether a call goes to the sublayers' kernels, and reads the linear layers that they stand in for."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from fusewright.hf import probe
from fusewright.hf.recipe import UNUSUAL, has_hooks, is_bare_linear, is_plain
from fusewright.ops.activation.api import GEGLU, SWIGLU
from fusewright.ops.norm.api import RMS_NORM
from fusewright.ops.rope.api import ROPE
from fusewright.ops.sublayer.reference import Linear
from fusewright.runtime.device import autocast_dtype
from fusewright.runtime.dispatch import forced_backend
from fusewright.runtime.triton_support import triton_refusal

LEAST_TOKENS = 1024
"""Without gradients, a shorter call costs the host more fused than it saves."""
ONE_BY_ONE = "its linear layers, one by one"
_TOO_SHORT = f"without gradients, fusing more pays only from {LEAST_TOKENS} tokens and without autocast"


def refusal(x: Any) -> str | None:
    """Why the sublayers' kernels do not take this input.

    A dispatch mode, such as selective checkpointing, must see each product, and a guest backend each of its ops.
    """
    if not is_plain(x) or x.dim() < 2 or not x.numel():
        return UNUSUAL
    if not torch.is_grad_enabled() and (x.numel() < LEAST_TOKENS * x.shape[-1] or autocast_dtype(x)):
        return _TOO_SHORT
    if torch._C._len_torch_dispatch_stack():
        return "selective checkpointing, or another dispatch mode, must see each operator"
    if RMS_NORM.guests or ROPE.guests or SWIGLU.guests or GEGLU.guests:
        return "another package has registered a backend for one of its ops"
    if forced_backend() == "torch":
        return "the torch backend is forced"
    reason = triton_refusal(x)
    return reason and f"fusing across modules takes Triton, and {reason}"


def pays(x: Any) -> bool:
    return refusal(x) is None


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
        return isinstance(linear, Linear) and probe.same_function(
            layer(x), linear.of(x), [x, linear.lora_a, linear.lora_b]
        )


def _drops(dropout: Any) -> bool:
    return type(dropout) is not nn.Identity and (type(dropout) is not nn.Dropout or dropout.p > 0)


def _obstacle(module: Any) -> str:
    """For a module that is not a bare linear layer."""
    if type(module) is nn.Linear and is_plain(module.weight):
        return "a hook or a wrapper"
    return weights_of(module)


def _adapted(layer: Any) -> Linear | str:
    """Or what it has that the kernels do not take."""
    children = layer._modules
    base = children["base_layer"]
    if not is_bare_linear(base):
        return _obstacle(base)
    if "forward" in layer.__dict__ or has_hooks(layer):
        return "a hook or a wrapper"
    if layer.merged:
        return "a merged adapter"
    weight, bias = base._parameters["weight"], base._parameters["bias"]
    names = [name for name in layer.active_adapters if name in children["lora_A"]]
    if layer.disable_adapters or not names:
        return Linear(weight, bias)
    down, up, dropout = [children[part][names[0]] for part in ("lora_A", "lora_B", "lora_dropout")]
    if _drops(dropout) and (dropout.training or type(dropout) is not nn.Dropout):
        return "LoRA with dropout"
    if len(names) > 1:
        return "several active adapters"
    if has_hooks(dropout) or not (is_bare_linear(down) and is_bare_linear(up)):
        return "a hook or a wrapper on its adapter"
    scale = layer.scaling[names[0]]
    if (
        names[0] in layer.lora_variant
        or down.bias is not None
        or up.bias is not None
        or not isinstance(scale, (int, float))
    ):
        return "a variant of LoRA, such as DoRA"
    return Linear(weight, bias, down.weight, up.weight, float(scale))


def linears_for(modules: Iterable[Any], dtype: torch.dtype, autocast: torch.dtype | None) -> list[Linear] | str:
    """What the modules compute from an input of this dtype, or why they have to be called.

    A float32 adapter on a bfloat16 layer is multiplied in bfloat16, as autocast would. In float16 it could underflow.
    """
    linears = []
    for module in modules:
        if is_bare_linear(module):
            linear: Any = Linear(module._parameters["weight"], module._parameters["bias"])
        elif isinstance(linear := _adapted(module) if _is_lora(type(module)) else _obstacle(module), str):  # type: ignore[arg-type]
            return f"a linear layer has {linear}, which the fused products do not take"
        same: tuple[Tensor | None, ...] = linear[: 2 if dtype is torch.bfloat16 else 4]
        if autocast is None and any([tensor is not None and tensor.dtype is not dtype for tensor in same]):
            return "its weights and its input have different dtypes, and autocast is off"
        linears.append(linear)
    return linears


def weights_of(layer: Any) -> str:
    """A linear layer's weights and adapters, in users' words."""
    children = getattr(layer, "_modules", {})
    if "base_layer" in children:
        if "lora_dropout" not in children:
            return f"{weights_of(children['base_layer'])} and an adapter"
        drops = any(map(_drops, children["lora_dropout"].values()))
        return f"{weights_of(children['base_layer'])} and LoRA{' with dropout' * drops}"
    if hasattr(layer, "quant_state"):  # bitsandbytes
        return "4-bit weights"
    weight = getattr(layer, "weight", None)
    if type(layer) is nn.Linear and type(weight) in (Tensor, nn.Parameter):
        return f"{str(weight.dtype).removeprefix('torch.')} weights"  # type: ignore[union-attr]
    return f"{type(weight if type(layer) is nn.Linear else layer).__name__} weights"
