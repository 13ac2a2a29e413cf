"""A transformer's sublayers, with their norms and residual adds. They serve `patch`, and are not public."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.extensions.backends import extension_refusal
from fusewright.ops.common import autocast_operands
from fusewright.ops.sublayer import extensions
from fusewright.ops.sublayer.reference import SLOTS, Linear, MlpOptions, QkvOptions, Scaling
from fusewright.runtime.device import autocast_dtype, is_hopper
from fusewright.runtime.dispatch import Backend, Op
from fusewright.runtime.triton_support import triton_refusal

MAX_HEAD_SIZE = 1024
_extension_refusal = extension_refusal(extensions.CUDA, "native")


def _triton_refusal(options: Any, *tensors: Any) -> str | None:
    return triton_refusal(*tensors)


def _has_native(options: MlpOptions, x: Tensor, norm_weight: Tensor | None, weight: Tensor, *others: Any) -> bool:
    fits = weight.dtype is torch.bfloat16 and options.activation in extensions.ACTIVATIONS
    return fits and x.is_cuda and is_hopper(x.device)


def _native_refusal(options: MlpOptions, x: Tensor, *tensors: Any) -> str | None:
    if not _has_native(options, x, *tensors):
        return "it takes bfloat16 weights on a Hopper GPU (sm_90), with SiLU or GELU's tanh form"
    return _extension_refusal(x) or triton_refusal(x, *tensors)


def _qkv_refusal(options: QkvOptions, x: Tensor, norm_weight: Tensor, cos: Tensor, sin: Tensor, *others: Any) -> Any:
    if torch.compiler.is_compiling():
        return "its results share memory, which a compiled graph cannot express"
    if cos.requires_grad or sin.requires_grad:
        return "it has no gradient for cos and sin"
    if cos.shape[2] > MAX_HEAD_SIZE or not x.numel():
        return f"it takes one token or more, and head sizes up to {MAX_HEAD_SIZE}"
    if others[2 + SLOTS].shape != others[2 + 2 * SLOTS].shape:
        return "it takes k and v of one width"
    return triton_refusal(x, norm_weight, cos, sin, *others)


GATED_MLP = Op(
    "gated_mlp",
    Backend("native", 30, "fusewright.ops.sublayer.mlp:in_native", _native_refusal, _has_native),
    Backend("triton", 20, "fusewright.ops.sublayer.mlp:in_triton", _triton_refusal),
    Backend("torch", 0, "fusewright.ops.sublayer.reference:gated_mlp"),
)
ROTATED_QKV = Op(
    "rotated_qkv",
    Backend("triton", 20, "fusewright.ops.sublayer.qkv:rotated_qkv", _qkv_refusal),
    Backend("torch", 0, "fusewright.ops.sublayer.reference:rotated_qkv"),
)


def _operands(x: Tensor, linears: Sequence[Linear | None]) -> tuple[list[Any], tuple[float, ...]]:
    """The layers' tensors in a row, in the dtype of the products, and the adapters' scales."""
    tensors: list[Any] = []
    for linear in linears:
        tensors += (None,) * SLOTS if linear is None else linear[:SLOTS]
    dtype = tensors[0].dtype
    if dtype is not torch.float64:
        dtype = autocast_dtype(x) or dtype
    tensors = [t if t is None or t.dtype is dtype else t.to(dtype) for t in tensors]
    return tensors, tuple([1.0 if linear is None else linear.scale for linear in linears])


def gated_mlp(
    x: Tensor,
    gate: Linear,
    up: Linear | None,
    down: Linear,
    *,
    activation: str = "silu",
    norm_weight: Tensor | None = None,
    scaling: Scaling = Scaling(),  # noqa: B008
    adds: bool = False,
) -> Tensor:
    """`down(activation(gate(n)) * up(n))`, where n is x or its RMSNorm. Without `up`, `gate` gives both.

    With a norm, `adds` adds x to the result.
    """
    width, inner = down.weight.shape
    wanted = (inner if up else 2 * inner, x.shape[-1])
    if gate.weight.shape != wanted or (up and up.weight.shape != wanted) or (adds and width != x.shape[-1]):
        shapes = [tuple(linear.weight.shape) for linear in (gate, up, down) if linear]
        raise ValueError(f"an MLP with weights of {shapes} cannot take an input of {tuple(x.shape)}")
    tensors, scales = _operands(x, (gate, up, down))
    options = MlpOptions(*scaling, adds, scales, activation, torch.is_grad_enabled())
    return GATED_MLP(options, autocast_operands(x)[0] if norm_weight is None else x, norm_weight, *tensors)[0]  # type: ignore[no-any-return]


def rotated_qkv(
    x: Tensor,
    norm_weight: Tensor,
    projections: Sequence[Linear],
    cos: Tensor,
    sin: Tensor,
    *,
    scaling: Scaling = Scaling(),  # noqa: B008
    head_weights: Sequence[Tensor | None] = (None, None),
    head_scaling: Scaling = Scaling(),  # noqa: B008
    adds: bool = False,
) -> tuple[Tensor, ...]:
    """Attention's inputs from the RMSNorm of `[B, T, width]` x, and `[B or 1, T, D]` tables of the half-split rotation.

    q and k are `[B, heads, T, D]`, normalised by head if there are `head_weights`, and rotated. v is `[B, T, -1]`.
    With `adds`, a fourth result is a copy of x's rows for `add_projection`. Its gradient is summed inside the norm's.
    """
    tensors, scales = _operands(x, projections)
    options = QkvOptions(*scaling, adds, scales, head_scaling)
    return ROTATED_QKV(options, x, norm_weight, cos, sin, *head_weights, *tensors)  # type: ignore[no-any-return]


def add_projection(rows: Tensor, x: Tensor, linear: Linear) -> Tensor:
    """`rows += linear(x)`, inside the product where the dtypes allow."""
    (weight, bias, lora_a, lora_b), (scale,) = _operands(x, [linear])
    x = x.reshape(rows.shape[0], x.shape[-1]).to(weight.dtype)
    if rows.dtype is not weight.dtype:
        return rows.add_(Linear(weight, bias, lora_a, lora_b, scale).of(x))
    if lora_a is not None:
        rows.addmm_(torch.mm(x, lora_a.t()), lora_b.t(), alpha=scale)
    return (rows if bias is None else rows.add_(bias)).addmm_(x, weight.t())
