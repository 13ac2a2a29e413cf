"""Shapes and options at which the divergences are tested and timed."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.case import Case, Draw, Use, describe, widen
from fusewright.ops.distill.api import jsd, kl_div
from fusewright.ops.distill.linear import linear_jsd
from fusewright.ops.log_probs.cases import plain_logits


def _kl_div(input: Tensor, target: Tensor, reduction: str = "mean", log_target: bool = False) -> Tensor:
    losses = F.kl_div(widen(input), widen(target), reduction="none", log_target=log_target)
    if reduction == "none":
        return losses
    return losses.mean() if reduction == "mean" else losses.sum() / (len(input) if reduction == "batchmean" else 1)


def plain_jsd(
    input: Tensor, target: Tensor, labels: Tensor | None = None, beta: float = 0.5, reduction: str = "mean"
) -> Tensor:
    def kl(log_p: Tensor, log_q: Tensor) -> Tensor:
        return F.kl_div(log_q, log_p, reduction="none", log_target=True).sum(-1)

    log_q, log_p = widen(input), widen(target)
    if 0 < beta < 1:
        log_m = torch.logaddexp(log_p + math.log(beta), log_q + math.log(1 - beta))
        losses = beta * kl(log_p, log_m) + (1 - beta) * kl(log_q, log_m)
    else:
        losses = kl(log_q, log_p) if beta else kl(log_p, log_q)
    counted = torch.ones_like(losses) if labels is None else labels != -100
    losses = losses * counted
    return losses if reduction == "none" else losses.sum() / (counted.sum() if reduction == "mean" else 1)


def _linear_jsd(
    student_input: Tensor, student_weight: Tensor, target: Tensor, temperature: float = 1.0, **options: Any
) -> Tensor:
    def log_probs(side: str, hidden: Tensor, weight: Tensor) -> Tensor:
        head = options.get(f"{side}_bias"), options.get(f"{side}_logit_scale", 1.0), options.get(f"{side}_softcap")
        return plain_logits(hidden, weight, *head, temperature).log_softmax(-1)

    log_q = log_probs("student", student_input, student_weight)
    if (ids := options.get("teacher_ids")) is None:
        log_p = log_probs("teacher", options["teacher_input"], options["teacher_weight"])
    else:
        log_p = widen(options["teacher_log_probs"])
        log_p = torch.cat([log_p, (-log_p.exp().sum(-1, keepdim=True)).log1p()], -1)
        log_q = torch.cat([log_q.gather(-1, ids), log_q.scatter(-1, ids, -torch.inf).logsumexp(-1, keepdim=True)], -1)
    return plain_jsd(log_q, log_p, target, options.get("beta", 0.5), options.get("reduction", "mean"))


def _case(function: Any, tokens: int, classes: int, use: Use = "test", **options: Any) -> Case:
    label, ignored = describe((tokens, classes), options), options.pop("ignored", 0.0)
    logarithms = function is jsd or options.get("log_target")

    def inputs(draw: Draw) -> dict[str, Any]:
        input, target = (draw.normal(tokens, classes, std=2.0, dtype=torch.float32).log_softmax(1) for _ in "st")
        tensors = {"input": input.to(draw.dtype).requires_grad_(), "target": (target if logarithms else target.exp())}
        tensors["target"] = tensors["target"].to(draw.dtype)
        return tensors | ({"labels": draw.labels(tokens, classes, ignored)} if ignored else {})

    trips = 5 if function is jsd else 4  # KL's gradient does not read the input
    return Case(
        function, plain_jsd if function is jsd else _kl_div, label, inputs, options, use, trips * tokens * classes
    )


def distill_case(tokens: int, hidden: int, classes: int, use: Use = "test", **options: Any) -> Case:
    """`ignored`, `bias`, `std`, the `teacher`'s width and `top`, for a stored teacher, shape the inputs."""
    label = describe((tokens, hidden, classes), options)
    ignored, std = options.pop("ignored", 0.25 if use == "test" else 0.0), options.pop("std", 1.0)
    bias, width, top = options.pop("bias", False), options.pop("teacher", hidden), options.pop("top", 0)

    def inputs(draw: Draw) -> dict[str, Any]:
        tensors = {
            "student_input": draw.leaf(tokens, hidden, std=std),
            "student_weight": draw.leaf(classes, hidden, std=hidden**-0.5),
            "target": draw.labels(tokens, classes, ignored),
            **({"student_bias": draw.leaf(classes)} if bias else {}),
        }
        if top:
            kept = draw.normal(tokens, classes, std=2.0, dtype=torch.float32).log_softmax(1).topk(top)
            return tensors | {"teacher_log_probs": kept.values, "teacher_ids": kept.indices}
        return tensors | {
            "teacher_input": draw.normal(tokens, width, std=std),
            "teacher_weight": draw.normal(classes, width, std=width**-0.5),
            **({"teacher_bias": draw.normal(classes)} if bias else {}),
        }

    flops = int(2 * tokens * (1 - ignored)) * (3 * hidden + (hidden if top else width)) * classes
    return Case(linear_jsd, _linear_jsd, label, inputs, options, use, 3 * hidden * (tokens + classes), flops)


_TRANSFORMS = {"student_softcap": 3.0, "student_logit_scale": -0.7, "teacher_softcap": 5.0, "teacher_logit_scale": 2.0}

CASES = [
    _case(kl_div, 13, 96),
    _case(kl_div, 13, 97, reduction="none"),
    _case(kl_div, 3, 9000, reduction="batchmean", log_target=True),
    _case(kl_div, 5, 1, reduction="sum"),
    _case(jsd, 13, 96),
    _case(jsd, 13, 97, beta=0.1, reduction="none", ignored=0.25),
    _case(jsd, 3, 9000, beta=0.0, ignored=0.4),
    _case(jsd, 13, 96, beta=1.0, reduction="sum"),
    distill_case(13, 24, 96),
    distill_case(13, 24, 97, teacher=40, bias=True, beta=0.9, reduction="none", memory_budget=8192),
    distill_case(13, 24, 97, teacher=8, bias=True, beta=0.0, temperature=2.0, memory_budget=8192),
    distill_case(13, 24, 96, ignored=0.0, beta=1.0, reduction="sum", memory_budget=1),
    distill_case(40, 24, 97, ignored=0.03, std=10.0),
    distill_case(3, 8, 20001, beta=0.3),
    distill_case(13, 24, 300, use="test", bias=True, temperature=0.8, **_TRANSFORMS),
    distill_case(13, 24, 97, top=5, bias=True, memory_budget=2048),
    distill_case(13, 24, 97, top=5, beta=0.0, temperature=2.0, reduction="none"),
    distill_case(13, 24, 97, top=1, beta=1.0, student_softcap=3.0),
    _case(kl_div, 8192, 128256, use="gpu", reduction="batchmean"),
    _case(jsd, 8192, 128256, use="gpu"),
    distill_case(8192, 4096, 128256, use="gpu"),
    distill_case(8192, 1024, 151936, use="gpu"),
    distill_case(8192, 1024, 151936, use="gpu", beta=0.0),
    distill_case(8192, 1024, 151936, use="gpu", beta=0.0, top=64),
    _case(jsd, 512, 32000, use="cpu"),
    distill_case(1024, 576, 49152, use="cpu"),
]
