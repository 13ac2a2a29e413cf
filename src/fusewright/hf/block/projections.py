"""Reads linear layers as `Projection`s: PyTorch's own, bitsandbytes' 4-bit ones, and PEFT's LoRA around either."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from fusewright.hf import probe
from fusewright.hf.recipe import FP8, UNUSUAL, has_global_hooks, is_plain, is_wrapped, linear_parameters
from fusewright.ops.activation.api import GEGLU, SWIGLU
from fusewright.ops.fp8 import choice as fp8
from fusewright.ops.norm.api import LAYER_NORM, RMS_NORM
from fusewright.ops.projection.description import Dense, FourBit, Lora, Projection, Weight
from fusewright.ops.rope.api import ROPE
from fusewright.runtime.decisions import note
from fusewright.runtime.device import autocast_dtype
from fusewright.runtime.dispatch import forced_backend
from fusewright.runtime.triton_support import triton_refusal

LEAST_TOKENS = 256
"""In evaluation without gradients, as in generation, a shorter call is not worth compiling kernels for."""
ONE_BY_ONE = "its linear layers, one by one"
MLP = "the MLP"
_WRAPPED = "a hook or a wrapper"
_FOUR_BIT = ("bitsandbytes.nn.modules", "Linear4bit.forward")
_LORAS = (("peft.tuners.lora.layer", "Linear"), ("peft.tuners.lora.bnb", "Linear4bit"))


def refusal(x: Any, training: bool) -> str | None:
    """Why the block's kernels do not take this input.

    A dispatch mode, such as selective checkpointing, must see each product, and a registered backend each of its ops.
    """
    if not is_plain(x) or x.dim() < 2 or not x.numel():
        return UNUSUAL
    if not (training or torch.is_grad_enabled()) and x.numel() < LEAST_TOKENS * x.shape[-1]:
        return f"in evaluation, fusing more pays only from {LEAST_TOKENS} tokens"
    if torch._C._len_torch_dispatch_stack():
        return "selective checkpointing, or another dispatch mode, must see each operator"
    if RMS_NORM.registered or LAYER_NORM.registered or ROPE.registered or SWIGLU.registered or GEGLU.registered:
        return "another package has registered a backend for one of its ops"
    if forced_backend() == "torch":
        return "the torch backend is forced"
    reason = triton_refusal(x)
    return reason and f"fusing across modules takes Triton, and {reason}"


@cache
def _is_lora(kind: type) -> bool:
    return (kind.__module__, kind.__name__) in _LORAS and _peft_is_as_read()


@cache
def _peft_is_as_read() -> bool:
    """Whether this release of PEFT computes `Projection.of` from the attributes that `_adapter` reads."""
    from peft import LoraConfig, inject_adapter_in_model

    with probe.sandbox():
        config = LoraConfig(r=2, lora_alpha=6, target_modules=["0"], init_lora_weights=False)
        layer = inject_adapter_in_model(config, nn.Sequential(nn.Linear(5, 7))).get_submodule("0")
        x = probe.random_leaf(3, 5)
        try:
            found = _projection(layer, True, torch.float32, False)
        except (AttributeError, KeyError):
            return False
        if isinstance(found, str) or found.lora is None:
            return False
        return probe.same_function(layer(x), found.of(x), [x, *found.lora[:2]])


@cache
def is_four_bit(kind: type[nn.Module]) -> bool:
    return (kind.forward.__module__, getattr(kind.forward, "__qualname__", "")) == _FOUR_BIT


def _four_bit(layer: Any, dtype: torch.dtype, autocast: bool) -> tuple[FourBit, Any] | str:
    weight, bias = layer._parameters.get("weight"), layer._parameters.get("bias")
    state: Any = getattr(weight, "quant_state", None)
    if state is None or getattr(state, "packing_format_for_cpu", False):
        return "4-bit weights that are sharded or packed anew"
    with torch._C.DisableTorchFunctionSubclass():  # which would run Python for each attribute
        packed, shape = weight.data, (layer.out_features, layer.in_features)
    if packed.nbytes * 2 != shape[0] * shape[1] or shape[1] % 8 or packed.data_ptr() % 4:
        return "4-bit weights in rows that are no multiple of 8"
    if not autocast and layer.compute_dtype not in (dtype, None):
        return "4-bit weights that are multiplied in another dtype than its input's"
    outer: Any = (state.state2.code, state.state2.absmax, state.offset, state.state2.blocksize) if state.nested else ()
    if outer and not (isinstance(state.offset, Tensor) and state.offset.device == packed.device):
        return "4-bit weights whose scales lie elsewhere"
    return FourBit(shape, packed, state.code, state.absmax, state.blocksize, *outer), bias


def _base(layer: Any, dtype: torch.dtype, autocast: bool) -> tuple[Weight, Any] | str:
    """The weight and bias, or what it has that the kernels do not take."""
    if found := linear_parameters(layer):
        weight, bias = found
        if not autocast and (weight.dtype is not dtype or (bias is not None and bias.dtype is not dtype)):
            return "weights of another dtype than its input's"
        return Dense(weight), bias
    if is_wrapped(layer.__dict__):
        return _WRAPPED
    return _four_bit(layer, dtype, autocast) if is_four_bit(type(layer)) else weights_of(layer)  # type: ignore[arg-type]


def _adapter(layer: Any, dtype: torch.dtype, autocast: bool) -> Lora | str | None:
    """A float32 adapter on a bfloat16 layer is multiplied in bfloat16, as under autocast. Float16 could underflow."""
    if is_wrapped(state := layer.__dict__):
        return _WRAPPED
    children = state["_modules"]
    downs = children["lora_A"]._modules
    if layer.merged:
        return "a merged adapter that is switched off" if layer.disable_adapters else None
    if layer.disable_adapters or not (names := [name for name in layer.active_adapters if name in downs]):
        return None
    if len(names) > 1:
        return "several active adapters"
    name = names[0]
    first, second = linear_parameters(downs[name]), linear_parameters(children["lora_B"]._modules[name])
    dropout, scale = children["lora_dropout"]._modules[name], state["scaling"][name]
    if not (first and second) or is_wrapped(dropout.__dict__):
        return f"{_WRAPPED} on its adapter"
    rate = 0.0 if type(dropout) is nn.Identity else dropout.p * dropout.training if type(dropout) is nn.Dropout else 1
    (down, down_bias), (up, up_bias) = first, second
    if name in state["lora_variant"] or not (down_bias is up_bias is None) or isinstance(scale, Tensor) or rate == 1:
        return "a variant of LoRA, such as DoRA"
    if not (autocast or dtype is torch.bfloat16 or down.dtype is dtype) or up.dtype is not down.dtype:
        return "an adapter of another dtype than its input's"
    return Lora(down.contiguous(), up.contiguous(), float(scale), rate)  # PiSSA leaves them transposed


def _projection(layer: Any, is_lora: bool, dtype: torch.dtype, autocast: bool) -> Projection | str:
    if isinstance(base := _base(inner := layer._modules["base_layer"] if is_lora else layer, dtype, autocast), str):
        return base
    lora = _adapter(layer, dtype, autocast) if is_lora else None
    return lora if isinstance(lora, str) else Projection(*base, lora, FP8 in inner.__dict__)


def projections_of(layers: Iterable[Any], x: Tensor) -> list[Projection] | str:
    """What the layers compute from inputs of x's dtype and device, or why they have to be called.

    Those that are marked for FP8 have yet to be `settled`.
    """
    found, dtype, autocast, device = [], x.dtype, autocast_dtype(x) is not None, x.device
    if has_global_hooks():
        return "a hook watches every module"
    for layer in layers:
        if layer is None:
            return "one of its linear layers has been removed"
        if isinstance(one := _projection(layer, _is_lora(type(layer)), dtype, autocast), str):  # type: ignore[arg-type]
            return f"a linear layer has {one}, which the fused products do not take"
        weight, _, lora, _ = one
        stored: Any = weight.packed if isinstance(weight, FourBit) else weight.matrix
        if stored.device != device or (lora and not lora.down.device == lora.up.device == device):
            return "a linear layer's weights are on another device"
        found.append(one)
    return found


def settled(group: list[Projection], name: str, x: Tensor, tokens: int, is_mlp: bool = False) -> list[Projection]:
    """All in FP8 or none: projections that read one input, or an MLP's. `tokens` is 0 in evaluation."""
    if not any([projection.in_fp8 for projection in group]):
        return group
    shapes = [projection.weight.shape for projection in group]
    outputs, inputs = shapes[-1] if is_mlp else (sum([rows for rows, _ in shapes]), shapes[0][1])
    reason = next(filter(None, [fp8.lacks(1, *shape) for shape in shapes]), None) if tokens else fp8.EVALUATING
    reason = reason or fp8.refusal(x, tokens, outputs, inputs)
    note(f"{name}: {fp8.NOT_IN_FP8 if reason else fp8.IN_FP8}", reason)
    return [projection._replace(in_fp8=not reason) for projection in group]


def mlp_of(layers: Iterable[Any], x: Tensor, training: bool) -> list[Projection] | str:
    """For an MLP that runs by itself."""
    found = refusal(x, training) or projections_of(layers, x)
    tokens = x.shape[:-1].numel() if training or torch.is_grad_enabled() else 0
    return found if isinstance(found, str) else settled(found, MLP, x, tokens, is_mlp=True)


def _drops(dropout: Any) -> bool:
    return type(dropout) is not nn.Identity and (type(dropout) is not nn.Dropout or dropout.p > 0)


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
