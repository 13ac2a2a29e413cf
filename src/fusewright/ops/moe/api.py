"""`routed_experts`: validation, then dispatch."""

import math
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from fusewright.ops.block.api import gradients_refusal
from fusewright.ops.clamped.gating import Gating, checked_constants
from fusewright.ops.common import (
    autocast_operands,
    check_choice,
    check_companion,
    check_device,
    check_float,
    without_autocast,
)
from fusewright.ops.fp8 import choice as fp8
from fusewright.ops.indices import check_integers, check_values
from fusewright.ops.tiles import InTiles, tiles_of
from fusewright.runtime.autograd import saves_memory
from fusewright.runtime.decisions import note
from fusewright.runtime.dispatch import Backend, Op, forced_backend
from fusewright.runtime.triton_support import opaque_refusal, triton_refusal

ACTIVATIONS, LAYOUTS = ("silu", "gelu", "gelu_tanh", "relu2", "situ"), ("halves", "interleaved", "ungated")


def _triton_refusal(gating: Gating, x: Tensor, indices: Tensor, weights: Tensor, *parameters: Any) -> str | None:
    return opaque_refusal(indices, weights) or triton_refusal(x, *parameters)


ROUTED_EXPERTS = Op(
    "routed_experts",
    Backend("triton", 20, "fusewright.ops.moe.kernels:routed_experts", _triton_refusal),
    Backend("torch", 0, "fusewright.ops.moe.reference:routed_experts"),
)


def _fp8_refusal(gating: Gating, x: Tensor, indices: Tensor, weights: Tensor, up: Tensor, down: Tensor, *_: Any) -> Any:
    return fp8.experts_refusal(x, indices.numel(), *down.shape) or _triton_refusal(
        gating, x, indices, weights, up, down
    )


def _native_fp8_refusal(gating: Gating, x: Tensor, *others: Any) -> str | None:
    return _fp8_refusal(gating, x, *others) or gradients_refusal(x)


def _is_on_a_gpu(gating: Gating, x: Tensor, *others: Any) -> bool:
    return x.is_cuda


FP8_EXPERTS = Op(
    "fp8_experts",
    Backend("native", 30, "fusewright.ops.moe.fp8_pipeline:in_native", _native_fp8_refusal, _is_on_a_gpu),
    Backend("triton", 20, "fusewright.ops.moe.fp8_pipeline:in_triton", _fp8_refusal),
    Backend("torch", 0, "fusewright.ops.moe.reference:emulated"),
)


def _op_for_fp8(*args: Any) -> Op:
    _, x, indices, _, _, down, *_ = args
    reason = _fp8_refusal(*args)
    fits = indices.numel() and fp8.emulates(x, down.shape[2], x.shape[1]) and fp8.emulates(x, *down.shape[1:])
    if not reason or (fits and forced_backend() != "triton"):
        note(fp8.EMULATED if reason else fp8.IN_FP8)
        return FP8_EXPERTS
    note(fp8.NOT_IN_FP8, reason)
    return ROUTED_EXPERTS


def _checked_gating(activation: str, layout: str, alpha: float, limit: float | None, offset: float) -> Gating:
    check_choice("activation", activation, ACTIVATIONS)
    check_choice("layout", layout, LAYOUTS)
    if alpha != 1 and activation != "silu":
        raise ValueError(f"alpha is {alpha}, but activation {activation!r} has none; leave it 1")
    if not -math.inf < offset < math.inf or (offset and layout == "ungated"):
        raise ValueError(f"offset is {offset}; it must be finite, and 0 where there is no gate")
    if activation == "situ" and (layout == "ungated" or limit is not None or offset):
        raise ValueError("activation 'situ' caps both g and u itself; pass a gated layout, and no limit or offset")
    return Gating(activation, layout, *checked_constants(alpha, limit), float(offset))


def _check_experts(x: Tensor, up: Tensor, down: Tensor, up_bias: Any, down_bias: Any, parts: int) -> None:
    for name, weight in (("up_weight", up), ("down_weight", down)):
        check_float(name, weight)
        check_device(name, weight, "x", x)
        if weight.dim() != 3 or not weight.numel():
            raise ValueError(f"{name} has shape {tuple(weight.shape)}; it must be [experts, out, in], and not empty")
    wanted = (down.shape[0], parts * down.shape[2], x.shape[-1])
    if up.shape != wanted:
        raise ValueError(
            f"up_weight has shape {tuple(up.shape)}; for x of shape {tuple(x.shape)} and down_weight of shape "
            f"{tuple(down.shape)} it must be {wanted}. Pass weights that are stored [experts, in, out] as `.mT`"
        )
    check_companion("up_bias", up_bias, up.shape[:2], "up_weight", up)
    check_companion("down_bias", down_bias, down.shape[:2], "down_weight", down)


def routed_experts(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    *,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: Literal["silu", "gelu", "gelu_tanh", "relu2", "situ"] = "silu",
    layout: Literal["halves", "interleaved", "ungated"] = "halves",
    alpha: float = 1.0,
    limit: float | None = None,
    offset: float = 0.0,
    precision: Literal["bf16", "fp8"] | None = None,
) -> Tensor:
    """Each token's weighted sum of its experts' MLPs, `down(activation(min(g, limit)) * (clamp(u, ±limit) + offset))`.

    It sorts the choices by expert, and takes two grouped products with the activation between them. There are
    gradients for x, the weights, both matrices and both biases, which are `[experts, out]`. An expert with no tokens
    gets zero gradients. Between the passes it keeps only the first product's result, or in FP8 the rounded inputs and
    the activation's slopes. There is no second derivative.

    The triton backend never waits for the device. It takes PyTorch's grouped products on Hopper in bfloat16, where
    they measured faster, and its own elsewhere. The torch backend loops over the experts, and waits to learn their
    sizes, so a CUDA graph cannot capture it.

    Args:
        x: `[..., H]`.
        indices: `[..., K]`, each token's experts. An index equal to the number of experts drops that choice, as
            expert parallelism needs.
        weights: `[..., K]`, in any float dtype.
        up_weight: `[experts, 2 * inner, H]`, which makes g and u. A transposed view costs no copy.
        down_weight: `[experts, out, inner]`.
        activation: "situ" is `situ_glu(g, u)`.
        layout: "halves" has g first, and "interleaved" has it in the even rows. "ungated" has `inner` rows, and no u.
        alpha: SiLU becomes `g * sigmoid(alpha * g)`.
        precision: "fp8" multiplies as `fp8_linear` does, where that pays.
    """
    check_float("x", x)
    check_choice("precision", precision, fp8.PRECISIONS)
    gating = _checked_gating(activation, layout, alpha, limit, offset)
    _check_experts(x, up_weight, down_weight, up_bias, down_bias, 1 if layout == "ungated" else 2)
    check_integers("indices", indices, x, 1)
    check_float("weights", weights)
    check_companion("weights", weights, indices.shape, "indices", indices)
    x, *parameters = autocast_operands(x, up_weight, down_weight, up_bias, down_bias)
    for name, parameter in zip(("up_weight", "down_weight", "up_bias", "down_bias"), parameters, strict=True):
        if parameter is not None and parameter.dtype is not x.dtype:
            raise TypeError(f"{name} is {parameter.dtype} but x is {x.dtype}; cast one of them, or use autocast")
    tokens, experts = math.prod(x.shape[:-1]), up_weight.shape[0]
    chosen = indices.reshape(tokens, indices.shape[-1]).long()
    rule = "" if torch.compiler.is_compiling() else f"it must be an expert in [0, {experts}), or {experts} for none"
    check_values(chosen.clamp(0, experts) != chosen, chosen, "indices", rule, "fusewright: an index is not an expert")
    args = (gating, x.reshape(tokens, x.shape[-1]), chosen, weights.reshape(chosen.shape), *parameters)
    public = (
        x, indices, weights, up_weight, down_weight, up_bias, down_bias, activation, layout, alpha, limit, offset,
        precision,
    )  # fmt: skip
    if ROUTED_EXPERTS.registered and (result := ROUTED_EXPERTS.offer(public, *args)) is not None:
        return result  # type: ignore[no-any-return]
    op = _op_for_fp8(*args) if precision == "fp8" else ROUTED_EXPERTS
    width = chosen.shape[1] * (up_weight.shape[1] + x.shape[-1])  # each choice has a copy of its token too
    with without_autocast(x):
        if not torch.compiler.is_compiling() and (tiles := tiles_of(tokens, width)) and saves_memory():
            y = InTiles.apply(partial(op, gating), tiles, 3, *args[1:])
        else:
            y = op(*args)
    return y.reshape(*x.shape[:-1], down_weight.shape[1])  # type: ignore[no-any-return]
