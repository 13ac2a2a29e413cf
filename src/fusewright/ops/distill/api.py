"""`kl_div` and `jsd` of log-probabilities: validation, dispatch, then the reduction."""

import math
from typing import Literal

import torch
from torch import Tensor

from fusewright.ops.common import check_choice, check_companion, check_float
from fusewright.ops.distill.reference import DivergenceOptions
from fusewright.ops.head import targets
from fusewright.ops.head.targets import Reduction
from fusewright.runtime.dispatch import Backend, Op
from fusewright.runtime.triton_support import triton_refusal


def _triton_refusal(options: DivergenceOptions, input: Tensor, target: Tensor, *others: object) -> str | None:
    if target.requires_grad and torch.is_grad_enabled():
        return "it has no gradient for target; detach it"
    return triton_refusal(input, target)


def _op(name: str) -> Op:
    return Op(
        name,
        Backend("triton", 20, "fusewright.ops.distill.kernels:divergence", _triton_refusal),
        Backend("torch", 0, "fusewright.ops.distill.reference:divergence"),
    )


KL_DIV, JSD = _op("kl_div"), _op("jsd")


def check_beta(beta: float) -> None:
    if not 0 <= beta <= 1:
        raise ValueError(f"beta is {beta}; it must be between 0, for KL(teacher‖student), and 1, for the reverse")


def _rows(input: Tensor, target: Tensor) -> list[Tensor]:
    check_float("input", input)
    check_float("target", target)
    check_companion("target", target, input.shape, "input", input)
    return [side.reshape(math.prod(input.shape[:-1]), input.shape[-1]) for side in (input, target)]


def kl_div(
    input: Tensor,
    target: Tensor,
    *,
    reduction: Literal["mean", "batchmean", "sum", "none"] = "mean",
    log_target: bool = False,
) -> Tensor:
    """PyTorch's `kl_div`, `target * (log(target) - input)`. The loss is float32, or float64 for float64 input.

    A target that requires a gradient gets it, on the torch backend.

    Args:
        input: log-probabilities, `[..., C]`.
        target: probabilities of the same shape, or with `log_target` their logarithms. Where it is 0, so is the loss.
        reduction: "mean" divides by the number of elements, and "batchmean" by the size of the first dimension.
    """
    rows = _rows(input, target)
    check_choice("reduction", reduction, ("mean", "batchmean", "sum", "none"))
    args = (DivergenceOptions(0.0, bool(log_target), reduction == "none"), *rows, None)
    if KL_DIV.registered and (result := KL_DIV.offer((input, target, reduction, log_target), *args)) is not None:
        return result  # type: ignore[no-any-return]
    losses: Tensor = KL_DIV(*args)[0]
    if reduction == "none":
        return losses.reshape(input.shape)
    return losses.sum() / max(1, {"sum": 1, "batchmean": input.shape[0], "mean": input.numel()}[reduction])


def jsd(
    input: Tensor,
    target: Tensor,
    labels: Tensor | None = None,
    *,
    beta: float = 0.5,
    reduction: Reduction = "mean",
    ignore_index: int = -100,
    denominator: Tensor | float | None = None,
) -> Tensor:
    """The generalised Jensen-Shannon divergence `β·KL(p‖m) + (1 - β)·KL(q‖m)`, where `m = β·p + (1 - β)·q`.

    A target that requires a gradient gets it, on the torch backend.

    Args:
        input, target: `[..., C]`, the student's log q and the teacher's log p.
        labels: `[...]`, booleans for the tokens that count, or labels in which `ignore_index` marks the others.
            Convert a mask of 0 and 1 with `.bool()`, or its zeros count as labels.
        beta: 0 gives KL(p‖q), and 1 gives KL(q‖p).
        reduction: "mean" is over the counted tokens, and is 0 if there are none. "none" gives each token's loss.
        denominator: what "mean" divides by instead, such as the token count over all accumulation steps.
    """
    rows = _rows(input, target)
    check_beta(beta)
    targets.check_reduction(reduction, denominator)
    counted = (
        None if labels is None else targets.checked_counted("labels", labels, input, input.shape[-1], ignore_index)
    )
    args = (DivergenceOptions(float(beta), True, False), *rows, counted)
    public = (input, target, labels, beta, reduction, ignore_index, denominator)
    if JSD.registered and (result := JSD.offer(public, *args)) is not None:
        return result  # type: ignore[no-any-return]
    return targets.reduced(JSD(*args)[0].reshape(input.shape[:-1]), reduction, denominator, counted)
