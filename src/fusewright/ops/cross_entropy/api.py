"""The public losses: validation, dispatch, then the reduction."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from fusewright.ops.common import check_companion, check_float, compute_dtype
from fusewright.ops.cross_entropy.reference import LossOptions
from fusewright.ops.head import targets
from fusewright.ops.head.checks import checked_budget, checked_head, checked_transform
from fusewright.ops.head.sharding import local_head, whole
from fusewright.ops.head.targets import Reduction
from fusewright.runtime.dispatch import Backend, Op
from fusewright.runtime.triton_support import triton_refusal


class CrossEntropyOutput(NamedTuple):
    """What the losses return with `return_metrics=True`. Only `loss` is differentiable."""

    loss: Tensor
    z_loss: Tensor
    """The part of `loss` that the z term contributes, reduced in the same way."""
    accuracy: Tensor
    """The share of counted tokens whose target has the highest logit; 0 or 1 for each token with reduction="none"."""


def _triton_refusal(options: LossOptions, x: Tensor, target: Tensor, *others: object) -> str | None:
    if target.is_floating_point():
        return "it takes class indices, not probabilities"
    return triton_refusal(x)


def _linear_triton_refusal(
    options: LossOptions, x: Tensor, target: Tensor, class_weight: Tensor | None, weight: Tensor, *others: object
) -> str | None:
    return _triton_refusal(options, x, target) or triton_refusal(weight)


CROSS_ENTROPY = Op(
    "cross_entropy",
    Backend("triton", 20, "fusewright.ops.cross_entropy.kernels:cross_entropy", _triton_refusal),
    Backend("torch", 0, "fusewright.ops.cross_entropy.reference:cross_entropy"),
)
LINEAR_CROSS_ENTROPY = Op(
    "linear_cross_entropy",
    Backend("triton", 20, "fusewright.ops.cross_entropy.kernels:linear_cross_entropy", _linear_triton_refusal),
    Backend("torch", 0, "fusewright.ops.cross_entropy.chunked_torch:linear_cross_entropy"),
)


class _Labels(NamedTuple):
    """Labels, flattened, with everything the reduction needs. Their values are left for `check_values`."""

    target: Tensor
    counted: Tensor
    class_weight: Tensor | None
    loss_factor: Tensor
    z_factor: Tensor
    shape: Sequence[int]

    def check_values(self, classes: int, ignore_index: int) -> None:
        if not self.target.is_floating_point():
            targets.check_range(self.target, self.counted, classes, ignore_index)


def _options(
    ignore_index: int | None, smoothing: float, z_loss: float, softcap: float | None, scale: float, metrics: bool
) -> LossOptions:
    if not 0 <= smoothing <= 1:
        raise ValueError(f"label_smoothing is {smoothing}; it must be between 0 and 1")
    if not 0 <= z_loss < math.inf:
        raise ValueError(f"z_loss is {z_loss}; it must be finite, and zero or positive")
    ignored = -100 if ignore_index is None else int(ignore_index)
    return LossOptions(ignored, float(smoothing), *checked_transform(scale, softcap), bool(z_loss), bool(metrics))


def _labels(
    input: Tensor,
    target: Tensor,
    logits_shape: tuple[int, ...],
    class_dim: int,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    z_loss: float,
    denominator: Tensor | float | None,
) -> _Labels:
    classes = logits_shape[class_dim]
    shape = logits_shape[:class_dim] + logits_shape[class_dim + 1 :]
    if classes == 0:
        raise ValueError(f"the logits would have shape {logits_shape}; there must be at least one class")
    targets.check_reduction(reduction, denominator)
    check_companion("weight", weight, (classes,), "input", input)
    if weight is not None and weight.requires_grad and torch.is_grad_enabled():
        raise ValueError("weight (the class weights) requires a gradient, and the loss has none for it; detach it")

    targets.check_target(target, input)
    expected = logits_shape if target.is_floating_point() else shape
    if target.shape != expected and not (expected == () and target.shape == (1,)):
        raise ValueError(
            f"target has shape {tuple(target.shape)} and dtype {target.dtype}; logits of shape {logits_shape} with the "
            f"classes in dimension {class_dim} need indices of shape {shape}, or probabilities shaped like the logits"
        )
    if target.is_floating_point():
        if ignore_index >= 0:
            raise ValueError(f"ignore_index is {ignore_index} but target holds probabilities; leave it unset")
        target = target.movedim(class_dim, -1).reshape(-1, classes)
        counted = torch.ones(target.shape[0], dtype=torch.bool, device=target.device)
    else:
        target = target.reshape(-1).long()
        counted = target != ignore_index

    dtype = compute_dtype(input.dtype)
    weight = None if weight is None else weight.detach().to(dtype)
    loss_factor, z_factor = targets.reduction_factors(target, counted, weight, reduction, denominator, dtype)
    return _Labels(target, counted, weight, loss_factor, z_factor * z_loss, shape)


def _reduce(options: LossOptions, labels: _Labels, reduction: str, rows: Sequence[Tensor], total: bool = False) -> Any:
    """`total` says that `rows[0]` is already the whole reduced loss."""
    loss, z, correct = rows
    if reduction == "none":
        loss, z, correct = loss.reshape(labels.shape), z.reshape(labels.shape), correct.reshape(labels.shape)
    elif not total:
        loss = loss.sum() * labels.loss_factor
    if options.z_loss or options.accuracy:
        z = (z if reduction == "none" else z.sum()) * labels.z_factor
    if options.z_loss and not total:
        loss = loss + z
    if not options.accuracy:
        return loss
    accuracy = correct if reduction == "none" else correct.sum() / labels.counted.sum().clamp(min=1)
    return CrossEntropyOutput(loss, z.detach(), accuracy.detach())


def cross_entropy(
    input: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    reduction: Reduction = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    denominator: Tensor | float | None = None,
    return_metrics: bool = False,
) -> Any:
    """PyTorch's `cross_entropy`, with more options. The loss is float32, or float64 for float64 logits.

    Labels are not shifted here. Probability targets run on the torch backend.

    Args:
        input: logits `[C]`, `[N, C]` or `[N, C, d1, ...]`. The classes are dimension 1, so flatten `[B, T, C]` first.
        target: class indices shaped like `input` without its classes, or probabilities shaped like `input`.
        weight: `[C]`, a weight for each class.
        reduction: "mean" divides by the counted tokens, or by their class weights' sum. Over none it gives 0.
        z_loss: adds `z_loss * logsumexp(logits)²` for each counted token. Class weights do not apply to it.
        softcap, logit_scale: the logits become `softcap * tanh(logit_scale * input / softcap)`.
        denominator: what "mean" divides by instead, such as the token count over all accumulation steps.
        return_metrics: return a `CrossEntropyOutput`, with the z term and the token accuracy, instead of the loss.
    """
    if type(input) is not Tensor and has_torch_function_unary(input):  # a patched model's lazy logits fuse the head in
        options: dict[str, Any] = {
            "weight": weight,
            "reduction": reduction,
            "ignore_index": ignore_index,
            "label_smoothing": label_smoothing,
        }
        options |= {"z_loss": z_loss, "softcap": softcap, "logit_scale": logit_scale, "denominator": denominator}
        return handle_torch_function(cross_entropy, (input,), input, target, return_metrics=return_metrics, **options)
    check_float("input", input)
    chosen = _options(ignore_index, label_smoothing, z_loss, softcap, logit_scale, return_metrics)
    class_dim = 0 if input.dim() == 1 else 1
    labels = _labels(
        input, target, tuple(input.shape), class_dim, weight, chosen.ignore_index, reduction, z_loss, denominator
    )
    labels.check_values(input.shape[class_dim], chosen.ignore_index)
    logits = input if input.dim() == 2 else input.movedim(class_dim, -1).reshape(-1, input.shape[class_dim])
    args = (chosen, logits, labels.target, labels.class_weight)
    public = (
        input, target, weight, reduction, ignore_index, label_smoothing, z_loss, softcap, logit_scale,
        denominator, return_metrics,
    )  # fmt: skip
    if CROSS_ENTROPY.registered and (result := CROSS_ENTROPY.offer(public, *args)) is not None:
        return result
    return _reduce(chosen, labels, reduction, CROSS_ENTROPY(*args))


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: Reduction = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    denominator: Tensor | float | None = None,
    return_metrics: bool = False,
    memory_budget: int | None = None,
    options: Any = None,
) -> Any:
    """`cross_entropy(F.linear(input, linear_weight, linear_bias), target, ...)`, a chunk of tokens at a time.

    It takes every call that PyTorch 2.13's function of this name takes.

    Beside its logits, a chunk needs a few copies of its own input. With several chunks, a 16-bit weight's gradient
    is summed in a float32 buffer and rounded once. The costs are:

    - A scalar loss takes three matrix products, all in the forward pass, or one under `no_grad`. A frozen input or
      weight saves its product.
    - The backward pass only scales the gradients. That rounds a 16-bit input gradient, and a one-chunk weight
      gradient, a second time unless the upstream gradient is a power of two. So pass `denominator` instead of
      dividing the loss.
    - `reduction="none"` and a sharded weight take four products. So does float16, whose gradients would underflow
      before the loss scale arrives. These run on `linear_log_probs`' tiles, with their default budget.
    - On Hopper, bfloat16 chunks without bias, soft cap, smoothing or metrics need no softmax pass. That takes 1024
      tokens, 16384 classes, a hidden size from 512 to 4096, and either several chunks or a frozen weight. A chunk in
      which some token's loss is over about 50 repeats its first product.
    - Ignored tokens are left out of the products when they are over 3% of the batch. Counting them waits for the
      device, so compiled and captured calls compute every token.

    Args:
        input: `[..., H]`.
        linear_weight: `[C, H]`, or `[C, d1, ..., H]` for PyTorch's K-dimensional loss on `[N, H]` input. A matrix may
            be a DTensor sharded over the classes, as in `linear_log_probs`.
        target: class indices `[...]`, already shifted, or probabilities `[..., C]`.
        ignore_index: None means -100.
        memory_budget: bytes for the one chunk of logits that exists at a time. It always holds at least one token.
            The default holds at least 128 tokens. It is 16 MiB on a CPU. On a GPU it is twice the weight's size, kept
            between 256 MiB and 1 GiB, and `patch` passes 1 GiB.
        options: PyTorch's `LinearCrossEntropyOptions`. Its `batch_chunk_size` sets the chunk; the other fields tune
            PyTorch's own implementation and change nothing here.

    The other arguments and the result are `cross_entropy`'s.
    """
    input, linear_weight, linear_bias = checked_head(whole(input), linear_weight, linear_bias, positions=True)
    target, (classes, hidden) = whole(target), (linear_weight.shape[0], input.shape[-1])
    if options is not None and not hasattr(options, "batch_chunk_size"):
        raise TypeError(f"options is {options!r}; pass a torch.nn.LinearCrossEntropyOptions, or None")
    chosen = _options(ignore_index, label_smoothing, z_loss, softcap, logit_scale, return_metrics)
    if memory_budget is None and options is not None and options.batch_chunk_size:
        memory_budget = options.batch_chunk_size * classes * input.element_size()
    budget = checked_budget(memory_budget)

    shape = (*input.shape[:-1], *linear_weight.shape[:-1])
    labels = _labels(input, target, shape, input.dim() - 1, weight, chosen.ignore_index, reduction, z_loss, denominator)
    x = input.reshape(math.prod(input.shape[:-1]), hidden)
    head, bias, shard = local_head(linear_weight, linear_bias)
    if shard is not None and target.is_floating_point():
        raise ValueError("target holds probabilities, but a sharded linear_weight takes class indices only")
    # A scalar loss lets the gradients be taken while each chunk of logits exists, which saves one product in four.
    # Not in float16: they would underflow before the loss scale arrives.
    total = reduction != "none" and x.dtype is not torch.float16 and not (shard or target.is_floating_point())
    # That path reads no bad label out of bounds, so a GPU gets its products first and the check's small kernels after.
    check_after = total and x.is_cuda and linear_weight.dim() == 2 and not LINEAR_CROSS_ENTROPY.registered
    if not check_after:
        labels.check_values(classes, chosen.ignore_index)
    args = (chosen, x, labels.target, labels.class_weight, head, bias)
    public = (
        input, linear_weight, target, linear_bias, weight, reduction, ignore_index, label_smoothing, z_loss,
        softcap, logit_scale, denominator, return_metrics, memory_budget, options,
    )  # fmt: skip
    if LINEAR_CROSS_ENTROPY.registered and (result := LINEAR_CROSS_ENTROPY.offer(public, *args)) is not None:
        return result
    if linear_weight.dim() > 2:
        return _reduce(chosen, labels, reduction, _each_position(chosen, x, labels, head, bias, budget))

    factors = torch.stack([labels.loss_factor, labels.z_factor]) if total else None
    rows = LINEAR_CROSS_ENTROPY(*args, factors, budget, shard)
    if check_after:
        labels.check_values(classes, chosen.ignore_index)
    return _reduce(chosen, labels, reduction, rows, total)


def _each_position(
    options: LossOptions, x: Tensor, labels: _Labels, weight: Tensor, bias: Tensor | None, budget: int
) -> list[Tensor]:
    """The K-dimensional loss: each position has its own `[C, H]` head."""
    heads = weight.flatten(1, -2).unbind(1)
    biases = [None] * len(heads) if bias is None else bias.flatten(1).unbind(1)
    columns = labels.target.unflatten(0, (x.shape[0], len(heads))).unbind(1)
    results = [
        LINEAR_CROSS_ENTROPY(options, x, column, labels.class_weight, head, head_bias, None, budget, None)
        for column, head, head_bias in zip(columns, heads, biases, strict=True)
    ]
    return [torch.stack([result[part] for result in results], 1) for part in range(3)]
