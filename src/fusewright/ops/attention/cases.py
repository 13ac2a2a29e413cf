"""Shapes and options at which `attention` is tested and timed. Its rival is SDPA, given a mask where it needs one."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.attention.api import attention
from fusewright.ops.case import Case, Draw, Use, describe, widen

_PASSED_ON = ("causal", "scale", "window", "softcap")


def _seen(queries: int, keys: int, causal: bool, window: int | None, device: torch.device) -> Tensor:
    seen, own = torch.ones(queries, keys, dtype=torch.bool, device=device), keys - queries
    seen = seen if window is None else seen.triu(own - window + 1).tril(own + window - 1)
    return seen.tril(own) if causal else seen


def _eager(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float | None, sinks: Any, softcap: Any) -> Tensor:
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    logits = q @ k.mT * (scale or q.shape[3] ** -0.5)
    logits = logits if softcap is None else torch.tanh(logits / softcap) * softcap
    logits = widen(logits.where(mask, -torch.inf) if mask.dtype is torch.bool else logits + mask)
    total = logits.logsumexp(3, keepdim=True)
    total = total if sinks is None else total.logaddexp(sinks[:, None, None].to(total.dtype))
    return (logits - total).exp().to(v.dtype) @ v


def masked_sdpa(
    q: Tensor, k: Tensor, v: Tensor, causal: bool = False, scale: float | None = None, **masks: Any
) -> Tensor:
    queries, keys, grouped, window = q.shape[2], k.shape[2], k.shape[1] != q.shape[1], masks.get("window")
    if not masks and (queries == keys or not causal):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale, enable_gqa=grouped)
    seen, live = _seen(queries, keys, causal, window, q.device)[None, None], masks.get("query_padding_mask")
    if (bounds := masks.get("cu_seqlens")) is not None:
        seen, rows, columns = torch.zeros_like(seen), bounds.tolist(), masks.get("key_cu_seqlens", bounds).tolist()
        for top, bottom, left, right in zip(rows, rows[1:], columns, columns[1:], strict=False):
            seen[..., top:bottom, left:right] = _seen(bottom - top, right - left, causal, window, q.device)
    if (real := masks.get("padding_mask")) is not None:
        seen = seen & real[:, None, None, :]
        live = F.pad(real, (queries - keys, 0)) if causal and live is None else live
    mask = masks.get("mask")
    if mask is not None:
        seen = seen & (mask if mask.dtype is torch.bool else mask > torch.finfo(mask.dtype).min)
    blind = ~seen.any(3, keepdim=True)
    given = (
        seen | blind
        if mask is None or mask.dtype is torch.bool
        else mask.masked_fill(~seen, -torch.inf).masked_fill(blind, 0)
    )
    if given.requires_grad and grouped:  # or else no fused kernel takes it
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    if "sinks" in masks or "softcap" in masks:
        y = _eager(q, k, v, given, scale, masks.get("sinks"), masks.get("softcap"))
    else:
        y = F.scaled_dot_product_attention(q, k, v, given, scale=scale, enable_gqa=k.shape[1] != q.shape[1])
    return torch.where(blind if live is None else blind | ~live[:, None, :, None], 0, y)


def _padding(kind: str, batch: int, tokens: int, share: float, draw: Draw) -> Tensor:
    """Lengths are spread evenly about `share` of the tokens."""
    if kind == "holes":
        return draw.normal(batch, tokens) > 0
    spread = min(share, 1 - share)
    lengths = (torch.linspace(share + spread, share - spread, batch, device=draw.device) * tokens).round()
    real = torch.arange(tokens, device=draw.device) < lengths[:, None]
    return real.flip(1) if kind == "left" else real


def attention_case(*shape: int, use: Use = "test", **options: Any) -> Case:
    """`shape` is batch, heads, key heads, queries, keys and head size. Most options shape the inputs."""
    batch, heads, key_heads, queries, keys, size = shape
    label, made = describe(shape, options), {n: options.pop(n) for n in list(options) if n not in _PASSED_ON}

    def inputs(draw: Draw) -> dict[str, Any]:
        sizes = {"q": (queries, heads, size), "k": (keys, key_heads, size), "v": (keys, key_heads, made.get("v", size))}
        tensors = {name: draw.normal(batch, *sizes[name]).transpose(1, 2).requires_grad_() for name in sizes}
        if "sinks" in made:
            tensors["sinks"] = draw.leaf(heads, mean=1.0)
        if "padding" in made:
            tensors["padding_mask"] = _padding(made["padding"], batch, keys, made.get("real", 0.5), draw)
        if "queries" in made:
            tensors["query_padding_mask"] = _padding(made["queries"], batch, queries, made.get("real", 0.5), draw)
        if made.get("mask") == "bool":
            tensors["mask"] = (draw.normal(batch, 1, queries, keys) > 0) & (draw.normal(queries, 1) > -1)
        if made.get("mask") == "float":
            bias = draw.normal(heads, queries, keys)
            tensors["mask"] = bias.masked_fill((bias > 1) | (bias[..., :1] > 1), -torch.inf).requires_grad_()
        for name in ("cu_seqlens", "key_cu_seqlens"):
            if name in made:
                tensors[name] = torch.tensor(made[name], device=draw.device)
        if "documents" in made:
            tensors["cu_seqlens"] = torch.linspace(0, keys, made["documents"] + 1, device=draw.device).int()
        return tensors

    share = made.get("real", 0.5) if "padding" in made else 1.0
    work = (share**2 + min(share, 1 - share) ** 2 / 3 if options.get("causal") else share) / made.get("documents", 1)
    flops = int(14 * batch * heads * queries * keys * size * work / (1 + options.get("causal", False)))
    elements = int(batch * size * (6 * heads * queries + 6 * key_heads * keys) * share)
    return Case(attention, masked_sdpa, label, inputs, options, use, elements, flops)


CASES = [
    attention_case(2, 4, 4, 9, 9, 16),
    attention_case(2, 4, 2, 9, 9, 16, causal=True),
    attention_case(2, 4, 1, 2, 5, 8, causal=True, scale=0.3),
    attention_case(1, 2, 2, 5, 2, 8, causal=True),
    attention_case(2, 4, 2, 1, 7, 8, causal=True, padding="left"),
    attention_case(2, 3, 3, 5, 7, 12, v=20, scale=-0.2),
    attention_case(3, 4, 2, 9, 9, 16, causal=True, padding="right"),
    attention_case(3, 4, 2, 9, 9, 16, causal=True, padding="left"),
    attention_case(3, 4, 2, 4, 9, 16, causal=True, padding="holes"),
    attention_case(3, 2, 2, 9, 4, 16, causal=True, padding="right"),
    attention_case(3, 2, 2, 9, 9, 16, causal=True, padding="right", queries="left"),
    attention_case(3, 4, 2, 6, 9, 16, padding="right"),
    attention_case(3, 2, 2, 6, 9, 16, padding="left", queries="holes"),
    attention_case(3, 2, 2, 6, 9, 16, queries="right"),
    attention_case(2, 2, 2, 6, 6, 16, padding="right", real=1.0),
    attention_case(3, 4, 2, 200, 200, 64, causal=True, padding="left"),
    attention_case(2, 4, 2, 7, 9, 16, mask="bool"),
    attention_case(2, 4, 2, 7, 9, 16, mask="float", causal=True, padding="left", real=0.8),
    attention_case(1, 4, 2, 12, 12, 16, causal=True, cu_seqlens=(0, 0, 4, 5, 12)),
    attention_case(1, 2, 2, 12, 12, 16, cu_seqlens=(2, 6, 9)),
    attention_case(1, 2, 2, 150, 150, 192, v=128, causal=True, cu_seqlens=(0, 70, 150)),
    attention_case(1, 2, 1, 8, 12, 16, causal=True, cu_seqlens=(0, 2, 5, 7), key_cu_seqlens=(1, 6, 6, 7)),
    attention_case(2, 2, 1, 9, 9, 16, causal=True, window=1),
    attention_case(2, 2, 1, 9, 9, 16, causal=True, window=10, softcap=2.0),
    attention_case(1, 2, 1, 150, 150, 16, window=70, sinks=True),
    attention_case(3, 4, 2, 4, 9, 16, causal=True, window=3, padding="holes", sinks=True, softcap=0.5),
    attention_case(2, 12, 2, 1, 9, 16, causal=True, window=4, sinks=True),
    attention_case(1, 2, 1, 12, 12, 16, causal=True, window=3, cu_seqlens=(1, 1, 2, 11), sinks=True),
    attention_case(2, 2, 1, 7, 9, 16, mask="float", window=5, sinks=True, softcap=1.0),
    attention_case(8, 32, 8, 2048, 2048, 128, use="gpu", causal=True),
    attention_case(8, 32, 8, 2048, 2048, 128, use="gpu", causal=True, padding="right"),
    attention_case(8, 32, 8, 2048, 2048, 128, use="gpu", causal=True, padding="left"),
    attention_case(8, 32, 8, 2048, 2048, 128, use="gpu", causal=True, padding="right", real=0.9),
    attention_case(1, 32, 8, 8192, 8192, 128, use="gpu", causal=True, documents=8),
    attention_case(2, 8, 2, 512, 512, 64, use="cpu", causal=True, padding="right"),
]
