"""`linear_jsd` and `linear_kl_div`: validation, dispatch, then the reduction."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.ops.common import check_device, compute_dtype, without_autocast
from fusewright.ops.distill import stored
from fusewright.ops.distill.api import check_beta
from fusewright.ops.distill.teacher import DistillOptions
from fusewright.ops.head import targets
from fusewright.ops.head.checks import checked_budget, checked_head, checked_transform
from fusewright.ops.head.sharding import is_distributed, local_head, whole
from fusewright.ops.head.targets import Reduction
from fusewright.ops.head.tiles import SplitOptions
from fusewright.ops.log_probs.api import LINEAR_LOG_PROBS
from fusewright.runtime.dispatch import Backend, Op
from fusewright.runtime.triton_support import triton_refusal


def _triton_refusal(options: DistillOptions, budget: int, factors: Tensor | None, *tensors: Any) -> str | None:
    x, weight, _, _, *teacher = tensors
    return triton_refusal(x, weight, *teacher)


LINEAR_JSD = Op(
    "linear_jsd",
    Backend("triton", 20, "fusewright.ops.distill.row_kernel:linear_jsd", _triton_refusal),
    Backend("torch", 0, "fusewright.ops.distill.chunked_torch:linear_jsd"),
)


def _is_stored(teacher: Sequence[Any], transform: tuple[Any, ...]) -> bool:
    hidden, weight, bias, log_probs, ids = teacher
    if log_probs is None and ids is None and hidden is not None and weight is not None:
        return False
    if log_probs is None or ids is None or hidden is not None or weight is not None:
        raise ValueError(
            "give one teacher: either teacher_input with teacher_weight, or teacher_log_probs with teacher_ids"
        )
    if bias is not None or transform != (1, None):
        raise ValueError(
            "teacher_bias, teacher_softcap and teacher_logit_scale do not apply to teacher_log_probs; leave them out"
        )
    return True


def _checked_teacher(student: Tensor, student_weight: Tensor, hidden: Any, weight: Any, bias: Any) -> list[Any]:
    for name, tensor in (("student_weight", student_weight), ("teacher_weight", weight)):
        if is_distributed(tensor):
            raise TypeError(f"{name} is a DTensor, which only a stored teacher takes; pass {name}.full_tensor()")
    names = ("teacher_input", "teacher_weight", "teacher_bias")
    hidden, weight, bias = checked_head(whole(hidden), weight, whole(bias), names)
    check_device("teacher_input", hidden, "student_input", student)
    if hidden.shape[:-1] != student.shape[:-1]:
        raise ValueError(
            f"teacher_input has shape {tuple(hidden.shape)}; for student_input of shape {tuple(student.shape)} it must "
            "have the same tokens, and only its last dimension may differ"
        )
    if weight.shape[0] != student_weight.shape[0]:
        raise ValueError(
            f"teacher_weight has {weight.shape[0]} classes but student_weight has {student_weight.shape[0]}; they must "
            "share a vocabulary. If one is only padded further, pass its first rows"
        )
    rows = hidden.reshape(math.prod(hidden.shape[:-1]), hidden.shape[-1])
    return [None if tensor is None else tensor.detach() for tensor in (rows, weight, bias)]


def linear_jsd(
    student_input: Tensor,
    student_weight: Tensor,
    teacher_input: Tensor | None = None,
    teacher_weight: Tensor | None = None,
    target: Tensor | None = None,
    *,
    beta: float = 0.5,
    temperature: float = 1.0,
    student_bias: Tensor | None = None,
    student_softcap: float | None = None,
    student_logit_scale: float = 1.0,
    teacher_bias: Tensor | None = None,
    teacher_softcap: float | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_log_probs: Tensor | None = None,
    teacher_ids: Tensor | None = None,
    reduction: Reduction = "mean",
    ignore_index: int = -100,
    denominator: Tensor | float | None = None,
    memory_budget: int | None = None,
) -> Tensor:
    """`jsd` between two heads' distributions, a chunk of tokens at a time. The teacher gets no gradient.

    It has `linear_cross_entropy`'s chunks and costs, and one more product for the teacher. On a GPU with no budget
    given, a 16-bit batch of at most twice as many tokens as the student is wide is one chunk, since that is no
    larger than the float32 sum of the weight's gradient that it avoids.

    A stored teacher runs on `linear_log_probs`, with its budget and costs, and `temperature` then divides the
    student's logits only. The unlisted classes count as one, with the leftover probability on each side, so the loss
    is at most the full one. To give the teacher no leftover, pass `teacher_log_probs.log_softmax(-1)`.

    KL(student‖teacher) depends on the logarithm of the teacher's leftover, which is taken as at least 1e-7. So for
    `beta=1`, or `linear_kl_div(reverse=True)`, store float32 and do not renormalise. Even then, a teacher that
    leaves less than about 1e-6 is too coarse.

    Args:
        student_input, student_weight: `[..., H]` and `[C, H]`.
        teacher_input, teacher_weight: the same, of any width and dtype.
        target: `[...]`, booleans for the tokens that count, or labels in which `ignore_index` marks the others.
            Convert a mask of 0 and 1 with `.bool()`, or its zeros count as labels.
        temperature: divides both models' logits. The loss is not multiplied by its square.
        student_softcap, student_logit_scale, and the teacher's: `softcap * tanh(logit_scale * x / softcap)`.
        teacher_log_probs, teacher_ids: `[..., K]`, in place of the teacher's input and weight: its likeliest classes,
            taken at this temperature. All other classes count as one. Pad with an id of -1, or with -inf.
        memory_budget: bytes for the one chunk of both models' logits that exists at a time.

    The other arguments and the result are `jsd`'s.
    """
    names = ("student_input", "student_weight", "student_bias")
    student_input, student_weight, student_bias = checked_head(
        whole(student_input), student_weight, student_bias, names
    )
    shape, classes, wide = student_input.shape[:-1], student_weight.shape[0], compute_dtype(student_input.dtype)
    x, budget = student_input.reshape(math.prod(shape), student_input.shape[-1]), checked_budget(memory_budget)
    transform = checked_transform(student_logit_scale, student_softcap, temperature, "student_")
    check_beta(beta)
    targets.check_reduction(reduction, denominator)
    if target is None:
        counted = x.new_ones(x.shape[0], dtype=torch.bool)
    else:
        counted = targets.checked_counted("target", whole(target), student_input, classes, ignore_index)

    teacher: Any = teacher_input, teacher_weight, teacher_bias, teacher_log_probs, teacher_ids
    if _is_stored(teacher, (teacher_logit_scale, teacher_softcap)):
        log_probs, ids = stored.checked_teacher(
            whole(teacher[3]), whole(teacher[4]), student_input, classes, counted, wide
        )
        weight, bias, shard = local_head(student_weight, student_bias, "student_weight")
        chosen = SplitOptions(*transform, False, False, False, budget)
        student = LINEAR_LOG_PROBS(chosen, x, weight, bias, ids, counted, None, shard)
        with without_autocast(x):
            losses = stored.token_losses(student, log_probs, ids, counted, beta)
        return targets.reduced(losses.reshape(shape), reduction, denominator, counted)

    teacher = _checked_teacher(student_input, student_weight, *teacher[:3])
    teacher_transform = checked_transform(teacher_logit_scale, teacher_softcap, temperature, "teacher_")
    options = DistillOptions(float(beta), *transform, *teacher_transform, teacher[0].element_size())
    factors = None
    if reduction != "none" and x.dtype is not torch.float16:  # as in `linear_cross_entropy`
        factors = targets.reduction_factors(counted, counted, None, reduction, denominator, wide)[0].reshape(1)
    args = (options, budget, factors, x, student_weight, whole(student_bias), counted, *teacher)
    public = (
        student_input, student_weight, teacher_input, teacher_weight, target, beta, temperature, student_bias,
        student_softcap, student_logit_scale, teacher_bias, teacher_softcap, teacher_logit_scale, teacher_log_probs,
        teacher_ids, reduction, ignore_index, denominator, memory_budget,
    )  # fmt: skip
    if LINEAR_JSD.registered and (result := LINEAR_JSD.offer(public, *args)) is not None:
        return result  # type: ignore[no-any-return]
    (loss,) = LINEAR_JSD(*args)
    return loss if factors is not None else targets.reduced(loss.reshape(shape), reduction, denominator, counted)


def linear_kl_div(
    student_input: Tensor,
    student_weight: Tensor,
    teacher_input: Tensor | None = None,
    teacher_weight: Tensor | None = None,
    target: Tensor | None = None,
    *,
    reverse: bool = False,
    **options: Any,
) -> Tensor:
    """KL(teacher‖student) for each token, or with `reverse` KL(student‖teacher). It takes `linear_jsd`'s options."""
    if "beta" in options:
        raise TypeError("linear_kl_div takes no beta; pass reverse=True, or call linear_jsd")
    beta = 1.0 if reverse else 0.0
    return linear_jsd(student_input, student_weight, teacher_input, teacher_weight, target, beta=beta, **options)
