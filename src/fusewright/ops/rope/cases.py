"""Shapes and options at which rotary embedding is tested and timed."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.case import Case, Draw, Use, describe, widen
from fusewright.ops.rope.api import norm_rope, rope
from fusewright.ops.rope.multimodal import mrope


def _rope(
    q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, interleaved: bool = False, half_tables: bool = False
) -> tuple[Tensor, Tensor | None]:
    pairs = cos.shape[-1] if half_tables else cos.shape[-1] // 2
    one, two = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    cos, sin = cos[..., None, :, :], sin[..., None, :, :]
    (cos1, cos2), (sin1, sin2) = ((t, t) if half_tables else (t[..., one], t[..., two]) for t in (cos, sin))

    def rotate(x: Tensor) -> Tensor:
        halves = [x[..., one] * cos1 - x[..., two] * sin1, x[..., two] * cos2 + x[..., one] * sin2]
        parts = [torch.stack(halves, -1).flatten(-2)] if interleaved else halves
        return torch.cat(parts if 2 * pairs == x.shape[-1] else [*parts, x[..., 2 * pairs :]], -1).to(x.dtype)

    return rotate(q), None if k is None else rotate(k)


def _case(batch: int, tokens: int, heads: tuple[int, int], size: int, use: Use = "test", **options: Any) -> Case:
    """Options that shape the inputs: `rotary` features, `table` rows, `head_major` memory and `fp32_tables`."""
    label = describe((batch, tokens), {"heads": f"{heads[0]}+{heads[1]}", "size": size, **options})
    rotary, rows = options.pop("rotary", size), options.pop("table", 1)
    head_major, fp32_tables = options.pop("head_major", False), options.pop("fp32_tables", False)

    def inputs(draw: Draw) -> dict[str, Any]:
        def projection(count: int) -> Tensor | None:
            x = draw.normal(batch, tokens, count, size).transpose(1, 2)
            return (x.contiguous() if head_major else x).requires_grad_() if count else None

        width = rotary // 2 if options.get("half_tables") else rotary
        angles = draw.normal(*([rows] if rows else []), tokens, width, std=3.0, dtype=torch.float32)
        if use != "test" and width == rotary and not options.get("interleaved"):
            angles[..., width // 2 :] = angles[..., : width // 2]  # as in real tables; peers read one half only
        dtype = torch.float32 if fp32_tables else draw.dtype
        cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
        return {"q": projection(heads[0]), "k": projection(heads[1]), "cos": cos, "sin": sin}

    return Case(rope, _rope, label, inputs, options, use, 4 * batch * tokens * sum(heads) * size)


def _norm_rope(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor, **options: Any
) -> tuple[Tensor, Tensor | None]:
    def norm(x: Tensor, weight: Tensor) -> Tensor:
        y = F.rms_norm(widen(x), x.shape[-1:], eps=options.get("eps", 1e-6))
        if options.get("cast_before_weight"):
            return weight * y.to(x.dtype)
        return (y * (widen(weight) + options.get("offset", 0.0))).to(x.dtype)

    return _rope(norm(q, q_weight), norm(k, k_weight), cos, sin)


def _with_norms(case: Case, **options: Any) -> Case:
    def inputs(draw: Draw) -> dict[str, Any]:
        tensors = case.inputs(draw)
        return tensors | {name: draw.leaf(tensors["q"].shape[-1]) for name in ("q_weight", "k_weight")}

    label = describe((), options)
    elements = case.elements * 5 // 4  # the backward pass reads the input too
    return replace(
        case,
        function=norm_rope,
        baseline=_norm_rope,
        label=case.label + label,
        inputs=inputs,
        options=options,
        elements=elements,
    )


def _mrope(q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, sections: tuple[int, ...]) -> Any:
    axes = [axis for axis, count in enumerate(sections) for _ in range(count)] * 2
    index = torch.tensor(axes).to(q.device, non_blocking=True).expand(1, *cos.shape[1:])
    return _rope(q, k, cos.gather(0, index)[0], sin.gather(0, index)[0])


def _multimodal(case: Case, *sections: int) -> Case:
    def inputs(draw: Draw) -> dict[str, Any]:
        each = [case.inputs(draw) for _ in sections]
        return each[0] | {name: torch.stack([tensors[name] for tensors in each]) for name in ("cos", "sin")}

    return replace(case, function=mrope, baseline=_mrope, inputs=inputs, options={"sections": sections})


CASES = [
    _case(2, 9, (4, 2), 16),
    _case(2, 9, (4, 4), 16, table=2),
    _case(2, 9, (3, 1), 64, table=0, head_major=True),
    _case(3, 1, (9, 3), 6, table=3),
    _case(2, 9, (4, 0), 16),
    _case(2, 9, (4, 2), 80, rotary=20, fp32_tables=True),
    _case(2, 9, (4, 2), 16, interleaved=True, table=2),
    _case(2, 9, (4, 2), 24, interleaved=True, rotary=12, half_tables=True),
    _case(1, 5, (32, 16), 256, half_tables=True),
    _with_norms(_case(2, 9, (4, 2), 16, table=2), cast_before_weight=True),
    _with_norms(_case(3, 37, (16, 8), 128), offset=1.0),
    _with_norms(_case(2, 5, (3, 1), 20, head_major=True, fp32_tables=True), eps=0.0),
    _case(8, 4096, (32, 8), 128, use="gpu"),
    _with_norms(_case(8, 4096, (32, 8), 128, use="gpu"), cast_before_weight=True),
    _case(8, 4096, (32, 8), 128, use="gpu", interleaved=True),
    _case(2, 512, (32, 8), 64, use="cpu"),
]
MULTIMODAL = [
    _multimodal(_case(2, 9, (4, 2), 16, table=2), 2, 3, 3),
    _multimodal(_case(2, 5, (3, 0), 24, rotary=12), 0, 6),
    _multimodal(_case(8, 4096, (28, 4), 128, use="gpu", table=8), 16, 24, 24),
]
