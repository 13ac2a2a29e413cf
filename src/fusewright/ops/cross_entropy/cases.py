"""Shapes and options at which the losses are tested and timed."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.case import Case, Draw, Use, describe, widen
from fusewright.ops.cross_entropy.api import cross_entropy, linear_cross_entropy


def _cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
) -> Tensor:
    logits = widen(input)
    logits = logits * logit_scale if logit_scale != 1 else logits
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    weight = None if weight is None else weight.to(logits.dtype)
    loss = F.cross_entropy(logits, target, weight, reduction=reduction, label_smoothing=label_smoothing)
    if not z_loss:
        return loss
    counted = target != -100
    z = z_loss * logits.logsumexp(-1) ** 2 * counted
    return loss + {"none": z, "sum": z.sum(), "mean": z.sum() / counted.sum()}[reduction]


def _linear_cross_entropy(
    input: Tensor, linear_weight: Tensor, linear_bias: Tensor | None = None, memory_budget: int = 0, **rest: Any
) -> Tensor:
    return _cross_entropy(F.linear(input, linear_weight, linear_bias), **rest)


def _case(tokens: int, *shape: int, use: Use = "test", **options: Any) -> Case:
    """`shape` is (classes,) or (hidden, classes). `ignored`, `weighted`, `bias` and `std` shape the inputs."""
    label = describe((tokens, *shape), options)
    ignored, std = options.pop("ignored", 0.25 if use == "test" else 0.0), options.pop("std", 1.0)
    weighted, bias, classes = options.pop("weighted", False), options.pop("bias", False), shape[-1]

    def inputs(draw: Draw) -> dict[str, Any]:
        tensors = {"input": draw.leaf(tokens, shape[0], std=std), "target": draw.labels(tokens, classes, ignored)}
        if len(shape) == 2:
            tensors["linear_weight"] = draw.leaf(classes, shape[0], std=shape[0] ** -0.5)
        if bias:
            tensors["linear_bias"] = draw.leaf(classes)
        if weighted:
            tensors["weight"] = draw.normal(classes).abs() + 0.1
        return tensors

    if len(shape) == 1:  # forward reads the logits; backward reads them again and writes their gradient
        return Case(cross_entropy, _cross_entropy, label, inputs, options, use, 3 * tokens * classes)
    products = 4 if options.get("reduction") == "none" else 3
    flops = int(2 * products * tokens * (1 - ignored)) * shape[0] * classes
    elements = 2 * shape[0] * (tokens + classes)
    return Case(linear_cross_entropy, _linear_cross_entropy, label, inputs, options, use, elements, flops)


_EVERYTHING = {"weighted": True, "label_smoothing": 0.1, "z_loss": 0.01, "softcap": 3.0, "logit_scale": 0.7}

CASES = [
    _case(13, 96),
    _case(5, 1),
    _case(4, 50257, reduction="sum"),
    _case(13, 97, reduction="none", std=30.0),
    _case(13, 96, weighted=True),
    _case(13, 97, label_smoothing=0.2),
    _case(13, 96, z_loss=0.01, reduction="none"),
    _case(13, 96, softcap=30.0),
    _case(13, 96, logit_scale=-0.3),
    _case(13, 300, use="test", **_EVERYTHING),
    _case(13, 24, 96),
    _case(13, 24, 97, bias=True, reduction="sum", memory_budget=2048),
    _case(13, 24, 97, bias=True, reduction="none", memory_budget=2048),
    _case(13, 24, 96, ignored=0.0, memory_budget=1),
    _case(13, 24, 96, ignored=0.0, reduction="none", z_loss=0.01),
    _case(3, 8, 50257, label_smoothing=0.1, logit_scale=2.0),
    _case(13, 24, 300, use="test", bias=True, memory_budget=8192, **_EVERYTHING),
    _case(13, 24, 300, use="test", reduction="none", **_EVERYTHING),
    _case(8192, 128256, use="gpu"),
    _case(8192, 4096, 128256, use="gpu"),
    _case(8192, 1024, 151936, use="gpu"),
    _case(8192, 4096, 128256, use="gpu", ignored=0.5),
    _case(8192, 1024, 151936, use="gpu", ignored=0.5),
    _case(512, 32000, use="cpu"),
    _case(1024, 576, 49152, use="cpu"),
]
