"""The public rotary embedding: validation, then dispatch."""

from typing import overload

import torch
from torch import Tensor

from fusewright.ops.common import FLOATS, check_choice, check_companion, check_device, check_float
from fusewright.ops.rope.reference import NormRopeOptions, RopeOptions
from fusewright.runtime.dispatch import Backend, Op
from fusewright.runtime.triton_support import triton_refusal

_MAX_HEAD_SIZE = 8192


def _triton_refusal(
    options: RopeOptions | NormRopeOptions, q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor
) -> str | None:
    if (cos.requires_grad or sin.requires_grad) and torch.is_grad_enabled():
        return "it has no gradient for cos and sin"
    if options[-1] is torch.float64:
        return "it has no float64 output"
    if q.shape[-1] > _MAX_HEAD_SIZE:
        return f"it takes head sizes up to {_MAX_HEAD_SIZE}"
    return triton_refusal(q, k, cos, sin)


ROPE = Op(
    "rope",
    Backend("triton", 20, "fusewright.ops.rope.kernels:rope", _triton_refusal),
    Backend("torch", 0, "fusewright.ops.rope.reference:rope"),
)


def _norm_triton_refusal(options: NormRopeOptions, *tensors: Tensor) -> str | None:
    q, k, q_weight, k_weight, cos, sin = tensors
    if q.dtype is not k.dtype or q_weight.dtype is not k_weight.dtype:
        return "it needs q and k in one dtype, and their weights in one"
    if q.shape[-1] > 1024 or not (q.shape[2] and k.shape[2]):
        return "it takes one head or more, of up to 1024 features"
    return _triton_refusal(options, q, k, cos, sin) or triton_refusal(q_weight, k_weight)


NORM_ROPE = Op(
    "norm_rope",
    Backend("triton", 20, "fusewright.ops.rope.norm_kernels:norm_rope", _norm_triton_refusal),
    Backend("torch", 0, "fusewright.ops.rope.reference:norm_rope"),
)


def shape_problem(q: Tensor, k: Tensor | None, cos: Tensor, half_tables: bool, name: str = "q") -> str | None:
    """What is wrong with these shapes, if anything. `name` is what the caller calls q."""
    if q.dim() != 4:
        return f"{name} has shape {tuple(q.shape)}; it must be [batch, heads, tokens, head size]"
    batch, _, tokens, size = q.shape
    if k is not None and (k.dim() != 4 or k.shape[0] != batch or k.shape[2] != tokens or k.shape[3] != size):
        return f"k has shape {tuple(k.shape)}; it may differ from q's {tuple(q.shape)} only in the number of heads"
    table = cos.shape
    if not (len(table) == 2 or (len(table) == 3 and (table[0] == 1 or table[0] == batch))) or table[-2] != tokens:
        return (
            f"cos has shape {tuple(table)}; for {name} of shape {tuple(q.shape)} it must be "
            f"[{tokens}, width], [1, {tokens}, width] or [{batch}, {tokens}, width]"
        )
    rotated = table[-1] * 2 if half_tables else table[-1]
    if rotated > size or rotated % 2 or rotated == 0:
        return (
            f"cos of shape {tuple(table)} with half_tables={half_tables} rotates {rotated} features; "
            f"that must be a positive even number, at most the head size {size}"
        )
    return None


def checked_options(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    half_tables: bool,
    out_dtype: torch.dtype | None,
) -> RopeOptions:
    check_float("q", q)
    check_float("cos", cos)
    check_float("sin", sin)
    if k is not None:
        check_float("k", k)
        check_device("k", k, "q", q)
    check_device("cos", cos, "q", q)
    check_companion("sin", sin, cos.shape, "cos", cos)
    if problem := shape_problem(q, k, cos, half_tables):
        raise ValueError(problem)
    if out_dtype is not None:
        check_choice("out_dtype", out_dtype, FLOATS)
    k_dtype = q.dtype if k is None else k.dtype
    return RopeOptions(bool(interleaved), bool(half_tables), out_dtype or q.dtype, out_dtype or k_dtype)


@overload
def rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = ...,
    half_tables: bool = ...,
    out_dtype: torch.dtype | None = ...,
) -> tuple[Tensor, Tensor]: ...
@overload
def rope(
    q: Tensor,
    k: None,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = ...,
    half_tables: bool = ...,
    out_dtype: torch.dtype | None = ...,
) -> tuple[Tensor, None]: ...
def rope(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    half_tables: bool = False,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Rotates q and k: `x * cos + turn(x) * sin`, where `turn` maps each pair of features `(a, b)` to `(-b, a)`.

    Args:
        q, k: `[batch, heads, tokens, head size]`. Their head counts may differ, and k may be None.
        cos, sin: `[tokens, width]`, `[1, tokens, width]` or `[batch, tokens, width]`, one entry for each feature, as
            transformers passes them. Features past the tables' width are copied unchanged (partial rotary).
        interleaved: pairs are neighbours `(2i, 2i + 1)` instead of halves `(i, i + width / 2)`.
        half_tables: the tables hold one entry for each pair, so they rotate twice their width.
        out_dtype: the results' dtype. By default each keeps its own.
    """
    options = checked_options(q, k, cos, sin, interleaved, half_tables, out_dtype)
    public = (q, k, cos, sin, interleaved, half_tables, out_dtype)
    if ROPE.registered and (result := ROPE.offer(public, options, q, k, cos, sin)) is not None:
        return result
    results = ROPE(options, q, k, cos, sin)
    return results[0], None if k is None else results[1]


def norm_rope(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    eps: float = 1e-6,
    offset: float = 0.0,
    cast_before_weight: bool = False,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """`rope` of each head's `rms_norm`, half-split and over the whole head. It serves `patch`, and is not public."""
    problem = shape_problem(q, k, cos, False)
    if (
        problem
        or cos.dim() != 3
        or cos.shape != sin.shape
        or not q.shape[3:] == cos.shape[2:] == q_weight.shape == k_weight.shape
    ):
        raise ValueError(problem or "the tables must be [batch or 1, tokens, head size], and the weights [head size]")
    options = NormRopeOptions(eps, offset, cast_before_weight, out_dtype or q.dtype)
    # The backends take [batch, tokens, heads, head size], which is how a projection lays its result out.
    q, k = NORM_ROPE(options, q.transpose(1, 2), k.transpose(1, 2), q_weight, k_weight, cos, sin)
    return q.transpose(1, 2), k.transpose(1, 2)
