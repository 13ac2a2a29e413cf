"""The gated MLP by itself, and when its native products run. It serves `patch` and the hybrid, and is not public."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.extensions.backends import extension_refusal
from fusewright.ops.block import extensions
from fusewright.ops.projection.description import Projection
from fusewright.runtime.device import autocast_dtype, is_hopper
from fusewright.runtime.dispatch import Backend, Op, forced_backend
from fusewright.runtime.triton_support import triton_refusal

LEAST_NATIVE_ROWS = 1024
"""With fewer, cuBLAS's smaller tiles fill the GPU better."""
_extension_refusal = extension_refusal(extensions.CUDA, "native")


def _triton_refusal(x: Tensor, projections: Sequence[Projection], *options: Any) -> str | None:
    if torch.compiler.is_compiling():
        return "the compiler fuses this itself"
    return triton_refusal(x) if x.numel() else "it takes one token or more"


def has_native(x: Tensor, projections: Sequence[Projection], dtype: torch.dtype, activation: str) -> bool:
    is_known = dtype is torch.bfloat16 and activation in extensions.ACTIVATIONS
    return is_known and x.is_cuda and is_hopper(x.device)


def _fp8_refusal(projections: Sequence[Projection]) -> str | None:
    if any([projection.lora is not None or projection.bias is not None for projection in projections]):
        return "in FP8 it takes no adapter and no bias"
    return "in FP8 it takes an inner width in multiples of 128" if projections[-1].weight.shape[1] % 128 else None


def gradients_refusal(x: Tensor) -> str | None:
    """Why other FP8 weights' gradients are not in the native product."""
    if not (x.is_cuda and is_hopper(x.device)):
        return "it needs a Hopper GPU (sm_90)"
    return "the triton backend is forced" if forced_backend() == "triton" else _extension_refusal(x)


def native_refusal(
    x: Tensor, projections: Sequence[Projection], dtype: torch.dtype, activation: str, tokens: int | None = None
) -> str | None:
    """Why the activation does not run inside the products, for the `tokens` of x that count."""
    if not has_native(x, projections, dtype, activation):
        return "it multiplies in bfloat16 on a Hopper GPU (sm_90), with SiLU or GELU's tanh form"
    if torch.compiler.is_compiling():
        return _triton_refusal(x, projections)
    if all([projection.lora is not None for projection in projections[-2:]]):
        return "it takes no adapter"
    if projections[-1].in_fp8 and (reason := _fp8_refusal(projections)):
        return reason
    if (x.shape[:-1].numel() if tokens is None else tokens) < LEAST_NATIVE_ROWS and forced_backend() != "native":
        return f"it pays from {LEAST_NATIVE_ROWS} tokens"
    return _extension_refusal(x) or _triton_refusal(x, projections)


GATED_MLP = Op(
    "gated_mlp",
    Backend("native", 30, "fusewright.ops.block.mlp:in_native", native_refusal, has_native),
    Backend("triton", 20, "fusewright.ops.block.mlp:in_triton", _triton_refusal),
    Backend("torch", 0, "fusewright.ops.block.reference:gated_mlp"),
)


def gated_mlp(x: Tensor, projections: Sequence[Projection], activation: str = "silu") -> Tensor:
    """`down(activation(gate(x)) * up(x))`. `projections` are gate and up, or one that gives both, and then down."""
    *first, (_, inner) = shapes = [tuple(projection.weight.shape) for projection in projections]
    if any([shape != (2 * inner // len(first), x.shape[-1]) for shape in first]):
        raise ValueError(f"an MLP with weights of {shapes} cannot take an input of {tuple(x.shape)}")
    dtype = x.dtype if x.dtype is torch.float64 else autocast_dtype(x) or x.dtype
    return GATED_MLP(x, projections, dtype, activation)  # type: ignore[no-any-return]
