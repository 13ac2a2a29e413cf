"""Shapes and options at which `routed_experts` is tested and timed."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.activation.cases import BASELINES
from fusewright.ops.case import Case, Draw, Use, describe
from fusewright.ops.moe.api import routed_experts

_ACTIVATIONS: dict[str, Any] = {
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu2": lambda x: F.relu(x) ** 2,
}


def _activated(
    both: Tensor,
    activation: str = "silu",
    layout: str = "halves",
    alpha: float = 1.0,
    limit: Any = None,
    offset: float = 0,
) -> Tensor:
    function = _ACTIVATIONS.get(activation, F.silu if alpha == 1 else lambda x: x * torch.sigmoid(alpha * x))
    if layout == "ungated":
        return function(both)  # type: ignore[no-any-return]
    gate, up = both.chunk(2, 1) if layout == "halves" else (both[:, ::2], both[:, 1::2])
    if activation == "situ":
        return BASELINES["situ"](gate, up)  # type: ignore[no-any-return]
    if limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return function(gate) * (up + offset if offset else up)  # type: ignore[no-any-return]


def plain_experts(
    x: Tensor, indices: Tensor, weights: Tensor, up_weight: Tensor, down_weight: Tensor,
    up_bias: Tensor | None = None, down_bias: Tensor | None = None, **gating: Any,
) -> Tensor:  # fmt: skip
    """Sorted rows through PyTorch's grouped product in bfloat16 on a GPU, as transformers does, or else a loop."""
    expert, order = indices.flatten().sort()
    counts = torch.bincount(expert, minlength=len(up_weight) + 1)

    def linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if rows.is_cuda and rows.dtype is torch.bfloat16 and len(rows) >= 4096:
            y = torch._grouped_mm(rows, weight.mT, counts[:-1].cumsum(0).int())
        else:
            matrices = [*weight, torch.zeros_like(weight[0])]
            y = torch.cat(
                [F.linear(part, matrix) for part, matrix in zip(rows.split(counts.tolist()), matrices, strict=True)]
            )
        return y if bias is None else y + F.pad(bias, (0, 0, 0, 1))[expert]

    hidden = _activated(linear(x[order // indices.shape[1]], up_weight, up_bias), **gating)
    results = linear(hidden, down_weight, down_bias)[order.argsort()].unflatten(0, indices.shape)
    return (results * weights[..., None]).sum(1).to(results.dtype)


def experts_case(*shape: int, use: Use = "test", **options: Any) -> Case:
    """`shape` is tokens, hidden, inner, experts and choices. Options that the op lacks shape the inputs."""
    tokens, hidden, inner, experts, choices = shape
    label, made = describe(shape, options), {n: options.pop(n, 0) for n in ("bias", "transposed", "used", "dropped")}
    wide = inner * (1 if options.get("layout") == "ungated" else 2)

    def weight(draw: Draw, out: int, width: int) -> Tensor:
        values = draw.normal(experts, *((width, out) if made["transposed"] else (out, width)), std=width**-0.5)
        return (values.mT if made["transposed"] else values).requires_grad_()

    def inputs(draw: Draw) -> dict[str, Any]:
        scores = draw.normal(tokens, made["used"] or experts, dtype=torch.float32).topk(choices)
        indices = scores.indices * (experts // (made["used"] or experts))
        return {
            "x": draw.leaf(tokens, hidden),
            "indices": indices.masked_fill(draw.normal(tokens, choices) > 0.5, experts) if made["dropped"] else indices,
            "weights": scores.values.softmax(1).to(draw.dtype).requires_grad_(),
            "up_weight": weight(draw, wide, hidden),
            "down_weight": weight(draw, hidden, inner),
            **({"up_bias": draw.leaf(experts, wide), "down_bias": draw.leaf(experts, hidden)} if made["bias"] else {}),
        }

    each = hidden * (wide + inner)
    return Case(
        routed_experts, plain_experts, label, inputs, options, use, 3 * experts * each, 6 * tokens * choices * each
    )


GPT_OSS: dict[str, Any] = {"bias": True, "transposed": True, "layout": "interleaved", "alpha": 1.702, "offset": 1.0}

CASES = [
    experts_case(13, 24, 16, 4, 2),
    experts_case(13, 24, 16, 3, 2, limit=1.5, dropped=True, **GPT_OSS),
    experts_case(150, 32, 40, 9, 2, used=3, activation="gelu_tanh"),
    experts_case(7, 19, 300, 5, 1, layout="ungated", activation="relu2", bias=True),
    experts_case(1, 70, 5, 12, 9, activation="gelu", limit=1.25),
    experts_case(40, 24, 20, 4, 2, activation="situ", bias=True),
    experts_case(40, 16, 16, 1, 1, transposed=True),
    experts_case(16384, 2048, 768, 128, 8, use="gpu"),
    experts_case(8192, 2880, 2880, 32, 4, use="gpu", limit=7.0, **GPT_OSS),
    experts_case(512, 512, 256, 16, 4, use="cpu"),
]
