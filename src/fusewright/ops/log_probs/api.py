"""`linear_log_probs`: validation, then dispatch."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fusewright.ops.head import targets
from fusewright.ops.head.checks import checked_budget, checked_head, checked_transform
from fusewright.ops.head.sharding import local_head, whole
from fusewright.ops.head.tiles import SplitOptions
from fusewright.runtime.dispatch import Backend, Op
from fusewright.runtime.triton_support import triton_refusal


class LogProbs(NamedTuple):
    """What `linear_log_probs` returns, shaped like its target. A field that was not asked for is None."""

    log_probs: Tensor
    entropy: Tensor | None = None
    logsumexp: Tensor | None = None
    mean_logit: Tensor | None = None
    top1: Tensor | None = None
    """The id of the likeliest class, the lowest among equals; -1 for an ignored token."""
    id_log_probs: Tensor | None = None
    """Shaped like `ids`."""


def _triton_refusal(options: SplitOptions, x: Tensor, weight: Tensor, *others: object) -> str | None:
    return triton_refusal(x, weight)


LINEAR_LOG_PROBS = Op(
    "linear_log_probs",
    Backend("triton", 20, "fusewright.ops.log_probs.kernels:linear_log_probs", _triton_refusal),
    Backend("torch", 0, "fusewright.ops.log_probs.reference:linear_log_probs"),
)


def linear_log_probs(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    entropy: bool = False,
    logsumexp: bool = False,
    mean_logit: bool = False,
    top1: bool = False,
    ids: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    ignore_index: int = -100,
    memory_budget: int | None = None,
) -> LogProbs:
    """The log-probability of each target under `F.linear(input, linear_weight, linear_bias)`, without the logits.

    The results are float32, or float64 for float64 input, and 0 for an ignored token. All but `top1` are
    differentiable, with any upstream gradient for each token.

    `log_probs` keeps its precision where the probability nears 1. Without a cap, a bias of -inf masks a class.

    - The forward pass takes one matrix product, and the backward pass three. A frozen input or weight saves one.
    - Beside the tile, the backward pass of a 16-bit head sums one gradient in float32: the input's or the weight's,
      whichever is smaller.
    - Ignored tokens are left out, which copies the others' hidden states. Counting them waits for the device, so
      compiled and captured calls compute every token.
    - On Hopper, in bfloat16, with a hidden size from 512 and no bias or `ids`, the softmax runs inside the products.
    - A call and its backward pass cost the host about 3 ms, which is the limit below about 1000 tokens.
    - On a GPU, gradients can differ in their last bits between runs if a token lists one class three times or more.

    A DTensor weight has `Shard(0)` on one mesh dimension and `Replicate()` on any other. It is never gathered: the
    ranks exchange a few numbers for each token, and sum the input's gradient. Each rank gets the one-rank result as
    a plain tensor, and must go on to take the same loss. The input and the target are plain tensors that are the
    same on each rank, or DTensors, which are gathered. An FSDP2 weight looks the same outside its module's forward
    pass, but each rank has its own batch, so ranks whose labels or first hidden states differ get an error.

    Args:
        input: `[..., H]`.
        linear_weight: `[C, H]`. It may be a DTensor sharded over the classes.
        target: class indices `[...]`, already shifted.
        entropy, logsumexp, mean_logit, top1: also return that field of `LogProbs`, after scale, cap and temperature.
        ids: `[..., K]`, further classes whose log-probabilities to return. -1 is padding, and gets 0.
        temperature, softcap, logit_scale: the logits become `softcap * tanh(logit_scale * x / softcap) / temperature`.
        memory_budget: bytes for the one tile of logits that exists at a time, and never less than one token's.
            By default it is 272 MiB on a GPU and 16 MiB on a CPU.
    """
    input, linear_weight, linear_bias = checked_head(whole(input), linear_weight, linear_bias)
    target, ids, classes, shape = whole(target), whole(ids), linear_weight.shape[0], input.shape[:-1]
    transform, budget = checked_transform(logit_scale, softcap, temperature), checked_budget(memory_budget)
    picked, counted = targets.checked_labels("target", target, input, classes, ignore_index)
    picked = picked[:, None]
    if ids is not None:
        picked = torch.cat([picked, targets.checked_ids("ids", ids, input, classes, counted)], 1)
    weight, bias, shard = local_head(linear_weight, linear_bias)
    options = SplitOptions(*transform, bool(entropy), bool(mean_logit), bool(top1), budget)
    args = (options, input.reshape(math.prod(shape), input.shape[-1]), weight, bias, picked, counted, None, shard)
    public = (
        input, linear_weight, target, linear_bias, entropy, logsumexp, mean_logit, top1, ids, temperature, softcap,
        logit_scale, ignore_index, memory_budget,
    )  # fmt: skip
    if LINEAR_LOG_PROBS.registered and (result := LINEAR_LOG_PROBS.offer(public, *args)) is not None:
        return result  # type: ignore[no-any-return]
    found = LINEAR_LOG_PROBS(*args)
    return LogProbs(
        found.log_probs[:, 0].reshape(shape),
        found.entropy.reshape(shape) if entropy else None,
        found.logsumexp.reshape(shape) if logsumexp else None,
        found.mean_logit.reshape(shape) if mean_logit else None,
        found.top1.reshape(shape) if top1 else None,
        None if ids is None else found.log_probs[:, 1:].reshape(ids.shape),
    )
