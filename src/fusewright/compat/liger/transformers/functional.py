"""Liger's functions. `in_place`, `accum_dtype` and `chunk_mem_const` only tune Liger, and have no effect."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import fusewright as fw
from fusewright.ops.common import check_choice, compute_dtype
from fusewright.ops.head.targets import Reduction, reduced

__all__ = [
    "CrossEntropyOutput",
    "liger_attn_res",
    "liger_cross_entropy",
    "liger_fused_add_rms_norm",
    "liger_fused_linear_cross_entropy",
    "liger_fused_linear_jsd",
    "liger_geglu",
    "liger_group_norm",
    "liger_jsd",
    "liger_kl_div",
    "liger_layer_norm",
    "liger_qwen2vl_mrope",
    "liger_rms_norm",
    "liger_rope",
    "liger_swiglu",
]

_NEGLIGIBLE_EPS = 1e-8
"""Liger's floor under a KL target moves each term by less than eps, and moves no gradient."""


def _norm_options(x: Tensor, weight: Tensor | None, eps: float, offset: float, casting_mode: str) -> dict[str, Any]:
    check_choice("casting_mode", casting_mode, ("llama", "gemma", "none"))
    cast = "before_weight" if casting_mode == "llama" else "last"
    return {"eps": eps, "offset": 0.0 if weight is None else offset, "cast": cast, "out_dtype": x.dtype}


def liger_rms_norm(
    X: Tensor, W: Tensor | None, eps: float, offset: float = 0.0, casting_mode: str = "llama", in_place: bool = True
) -> Tensor:
    """`fusewright.rms_norm`, in X's dtype. `casting_mode="none"` computes in float32, as "gemma" does."""
    return fw.rms_norm(X, W, **_norm_options(X, W, eps, offset, casting_mode))


def liger_fused_add_rms_norm(
    X: Tensor, R: Tensor, W: Tensor, eps: float, offset: float = 0.0, casting_mode: str = "llama", in_place: bool = True
) -> tuple[Tensor, Tensor]:
    """Returns `(liger_rms_norm(X + R, ...), X + R)`."""
    return fw.add_rms_norm(X, R, W, **_norm_options(X, W, eps, offset, casting_mode))


def liger_layer_norm(X: Tensor, W: Tensor, B: Tensor, eps: float) -> Tensor:
    return fw.layer_norm(X, W, B, eps=eps)


def liger_group_norm(
    X: Tensor,
    affine_scaling_weight: Tensor,
    affine_shifting_bias: Tensor,
    num_channels: int,
    num_groups: int,
    eps: float,
) -> Tensor:
    if X.shape[1:2] != (num_channels,):
        raise ValueError(f"X has shape {tuple(X.shape)}; it must be [batch, {num_channels}, ...]")
    return fw.group_norm(X, num_groups, affine_scaling_weight, affine_shifting_bias, eps=eps)


def liger_attn_res(V: Tensor | Sequence[Tensor], w_query: Tensor, w_norm: Tensor, eps: float = 1e-6) -> Tensor:
    """`fusewright.attention_residual` of stacked or listed sources, whose norm has the weight `w_norm`."""
    sources = V if isinstance(V, Tensor) else torch.stack(list(V))
    return fw.attention_residual(sources, w_query.to(compute_dtype(w_query.dtype)) * w_norm, eps=eps)


def liger_swiglu(a: Tensor, b: Tensor) -> Tensor:
    return fw.swiglu(a, b)


def liger_geglu(a: Tensor, b: Tensor) -> Tensor:
    return fw.geglu(a, b, approximate="tanh")


def _check_heads_first(unsqueeze_dim: int) -> None:
    if unsqueeze_dim != 1:
        raise ValueError(f"unsqueeze_dim is {unsqueeze_dim}; leave it 1, and pass [batch, heads, tokens, head size]")


def liger_rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    unsqueeze_dim: int = 1,
    rotary_dim: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Rotates the first `rotary_dim` features, by default as many as the tables have.

    As in Liger, the tables' first `rotary_dim / 2` entries serve both halves, and `position_ids` is not read.
    """
    _check_heads_first(unsqueeze_dim)
    if cos.dim() == 4:
        cos, sin = cos.squeeze(1), sin.squeeze(1)
    width = min(cos.shape[-1], q.shape[-1]) if rotary_dim is None else rotary_dim
    if width % 2 or not 0 < width <= min(2 * cos.shape[-1], q.shape[-1]):
        raise ValueError(
            f"rotary_dim is {width}; it must be even and positive, and at most both the head size, {q.shape[-1]}, "
            f"and twice the tables' width, {cos.shape[-1]}"
        )
    return fw.rope(q, k, cos[..., : width // 2].detach(), sin[..., : width // 2].detach(), half_tables=True)


def liger_qwen2vl_mrope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, mrope_section: Sequence[int], unsqueeze_dim: int = 1
) -> tuple[Tensor, Any]:
    _check_heads_first(unsqueeze_dim)
    return fw.mrope(q, k, cos.detach(), sin.detach(), mrope_section)


@dataclass
class CrossEntropyOutput:
    """What the cross entropies return if any `return_` option is set. A field that was not asked for is None."""

    loss: Tensor
    z_loss: Tensor | None = None
    token_accuracy: Tensor | None = None
    predicted_tokens: Tensor | None = None
    """-1 for an ignored token."""


def _cross_entropy_result(
    loss: Tensor, metrics: Any, z_dtype: torch.dtype | None, accuracy: bool, predicted: Tensor | None
) -> Tensor | CrossEntropyOutput:
    """`z_dtype` is None if the z term is not wanted."""
    if z_dtype is None and not accuracy and predicted is None:
        return loss
    z_loss = None if z_dtype is None else metrics.z_loss.to(z_dtype)
    return CrossEntropyOutput(loss, z_loss, metrics.accuracy if accuracy else None, predicted)


def liger_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    lse_square_scale: float = 0.0,
    softcap: float | None = None,
    return_z_loss: bool = False,
    return_token_accuracy: bool = False,
    return_predicted_tokens: bool = False,
    loss_dtype: torch.dtype | None = None,
    in_place: bool = False,
) -> Tensor | CrossEntropyOutput:
    """`fusewright.cross_entropy`, rounded to `loss_dtype` or the input's. `size_average` and `reduce` are not read."""
    check_choice("loss_dtype", loss_dtype, (None, torch.float32))
    dtype, metrics = loss_dtype or input.dtype, return_z_loss or return_token_accuracy
    result = fw.cross_entropy(
        input, target, weight=weight, reduction=reduction, ignore_index=ignore_index, label_smoothing=label_smoothing,
        z_loss=lse_square_scale, softcap=softcap, return_metrics=metrics,
    )  # fmt: skip
    predicted = input.argmax(1).masked_fill(target == ignore_index, -1) if return_predicted_tokens else None
    loss = (result.loss if metrics else result).to(dtype)
    return _cross_entropy_result(loss, result, dtype if return_z_loss else None, return_token_accuracy, predicted)


def liger_fused_linear_cross_entropy(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ce_weight: Tensor | None = None,
    ignore_index: int = -100,
    lse_square_scale: float = 0.0,
    label_smoothing: float = 0.0,
    reduction: Reduction = "mean",
    softcap: float | None = None,
    return_z_loss: bool = False,
    accum_dtype: torch.dtype | None = None,
    use_token_scaling: bool = False,
    return_token_accuracy: bool = False,
    return_predicted_tokens: bool = False,
    chunk_mem_const: int = 1,
) -> Tensor | CrossEntropyOutput:
    """`fusewright.linear_cross_entropy`.

    `use_token_scaling` multiplies each token's loss by its target's probability, which gets no gradient. It and
    `return_predicted_tokens` share one more matrix product.
    """
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    if use_token_scaling and ce_weight is not None:
        raise NotImplementedError("use_token_scaling and ce_weight are both given; pass only one of them")
    head: dict[str, Any] = {"linear_bias": bias, "softcap": softcap, "ignore_index": ignore_index}
    metrics = return_z_loss or return_token_accuracy or use_token_scaling
    result = fw.linear_cross_entropy(
        input, weight, target, weight=ce_weight, reduction="none" if use_token_scaling else reduction,
        label_smoothing=label_smoothing, z_loss=lse_square_scale, return_metrics=metrics, **head,
    )  # fmt: skip
    predicted = None
    if use_token_scaling or return_predicted_tokens:
        with torch.no_grad():
            scores = fw.linear_log_probs(input, weight, target, top1=return_predicted_tokens, **head)
        predicted = scores.top1
        if use_token_scaling:
            result = _scaled(result, scores.log_probs.exp(), target != ignore_index, reduction)
    loss = result.loss if metrics else result
    return _cross_entropy_result(loss, result, input.dtype if return_z_loss else None, return_token_accuracy, predicted)


def _scaled(each: fw.CrossEntropyOutput, scale: Tensor, counted: Tensor, reduction: Reduction) -> fw.CrossEntropyOutput:
    loss, z_loss = (reduced(part * scale, reduction, None, counted) for part in (each.loss, each.z_loss))
    accuracy = each.accuracy if reduction == "none" else reduced(each.accuracy, "mean", None, counted)
    return fw.CrossEntropyOutput(loss, z_loss, accuracy)


def liger_kl_div(
    input: Tensor,
    target: Tensor,
    size_average: bool = True,
    reduce: bool = True,
    reduction: Any = "mean",
    log_target: bool = False,
    eps: float = 1e-10,
) -> Tensor:
    """`fusewright.kl_div`. The target gets no gradient, and `size_average` and `reduce` are not read."""
    if eps > _NEGLIGIBLE_EPS and not log_target:
        raise NotImplementedError(f"eps is {eps}, but the target has no floor here, and a zero is safe; leave eps out")
    return fw.kl_div(input, target.detach(), reduction=reduction, log_target=log_target)


def _counted(shift_labels: Tensor | None, ignore_index: int) -> Tensor | None:
    """Liger takes any other value as a token that counts, even one that is no class."""
    return None if shift_labels is None else shift_labels != ignore_index


def liger_jsd(
    input: Tensor, target: Tensor, shift_labels: Tensor | None = None, beta: float = 0.5, ignore_index: int = -100
) -> Tensor:
    """`fusewright.jsd`, rounded to the input's dtype. The target gets no gradient."""
    return fw.jsd(input, target.detach(), _counted(shift_labels, ignore_index), beta=beta).to(input.dtype)


def liger_fused_linear_jsd(
    student_input: Tensor,
    student_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    shift_labels: Tensor | None = None,
    jsd_beta: float = 0.5,
    ignore_index: int = -100,
    temperature: float = 1.0,
    accum_dtype: torch.dtype | None = None,
) -> Tensor:
    heads = student_input, student_weight, teacher_input, teacher_weight
    return fw.linear_jsd(*heads, _counted(shift_labels, ignore_index), beta=jsd_beta, temperature=temperature)
