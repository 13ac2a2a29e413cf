"""Shapes and options at which `linear_log_probs` is tested and timed."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.case import Case, Draw, Use, describe, widen
from fusewright.ops.log_probs.api import LogProbs, linear_log_probs


def plain_logits(
    input: Tensor, weight: Tensor, bias: Tensor | None, logit_scale: float, softcap: float | None, temperature: float
) -> Tensor:
    logits = widen(F.linear(input, weight, bias))
    logits = logits * logit_scale if logit_scale != 1 else logits
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    return logits / temperature if temperature != 1 else logits


def plain_log_probs(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    linear_bias: Tensor | None = None,
    entropy: bool = False,
    logsumexp: bool = False,
    mean_logit: bool = False,
    ids: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    memory_budget: int = 0,
) -> LogProbs:
    logits = plain_logits(input, linear_weight, linear_bias, logit_scale, softcap, temperature)
    log_probs, counted = logits.log_softmax(-1), target != -100
    return LogProbs(
        log_probs.gather(-1, target.clamp(min=0)[..., None])[..., 0] * counted,
        -(log_probs.exp() * log_probs).sum(-1) * counted if entropy else None,
        logits.logsumexp(-1) * counted if logsumexp else None,
        logits.mean(-1) * counted if mean_logit else None,
        None,
        None if ids is None else log_probs.gather(-1, ids.clamp(min=0)) * (counted[..., None] & (ids >= 0)),
    )


def log_probs_case(tokens: int, hidden: int, classes: int, use: Use = "test", **options: Any) -> Case:
    """`ignored`, `bias`, `std` and the number of `ids` shape the inputs."""
    label = describe((tokens, hidden, classes), options)
    ignored, std = options.pop("ignored", 0.25 if use == "test" else 0.0), options.pop("std", 1.0)
    bias, ids = options.pop("bias", False), options.pop("ids", 0)

    def inputs(draw: Draw) -> dict[str, Any]:
        tensors = {
            "input": draw.leaf(tokens, hidden, std=std),
            "linear_weight": draw.leaf(classes, hidden, std=hidden**-0.5),
            "target": draw.labels(tokens, classes, ignored),
        }
        if bias:
            tensors["linear_bias"] = draw.leaf(classes)
        if ids:  # with padding, and with the target among them
            further = draw.labels(tokens * (ids - 1), classes, 0.2).view(tokens, ids - 1)
            tensors["ids"] = torch.cat([further, tensors["target"][:, None]], 1).clamp(min=-1)
        return tensors

    flops = int(8 * tokens * (1 - ignored)) * hidden * classes
    return Case(linear_log_probs, plain_log_probs, label, inputs, options, use, 2 * hidden * (tokens + classes), flops)


EVERYTHING: dict[str, Any] = {
    **dict.fromkeys(("bias", "entropy", "logsumexp", "mean_logit"), True),
    **{"temperature": 0.7, "softcap": 3.0, "logit_scale": -1.3},
}

CASES = [
    log_probs_case(13, 24, 96),
    log_probs_case(5, 8, 1, entropy=True),
    log_probs_case(13, 24, 97, bias=True, entropy=True, ids=3, memory_budget=2048),
    log_probs_case(13, 24, 96, ignored=0.0, entropy=True, memory_budget=1),
    log_probs_case(70, 8, 40, ignored=0.02, logsumexp=True, memory_budget=2048),
    log_probs_case(13, 24, 97, entropy=True, std=30.0),
    log_probs_case(3, 8, 50257, entropy=True, temperature=0.5),
    log_probs_case(13, 24, 5, entropy=True, ids=12),
    log_probs_case(13, 24, 300, ids=4, memory_budget=8192, **EVERYTHING),
    log_probs_case(8192, 4096, 128256, use="gpu", entropy=True),
    log_probs_case(8192, 1024, 151936, use="gpu", entropy=True),
    log_probs_case(8192, 1024, 151936, use="gpu", entropy=True, ignored=0.5),
    log_probs_case(1024, 576, 49152, use="cpu", entropy=True),
]
