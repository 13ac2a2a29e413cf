"""Shapes and options at which `int8_attention` is tested and timed. Its rival is SDPA on a float cache."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.case import Case, Draw, Inference, Use, describe
from fusewright.ops.int8 import oracle
from fusewright.ops.int8.attention.api import int8_attention
from fusewright.ops.int8.cases import Inputs, integers, random_scales


def _sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True)


def _real(values: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    return (values * scale[..., None]).to(dtype)


def _dequantised(q: Tensor, k: Tensor, v: Tensor, k_scale: Tensor, v_scale: Tensor, causal: bool) -> Tensor:
    return _sdpa(q, _real(k, k_scale, q.dtype), _real(v, v_scale, q.dtype))


def _float_cache(inputs: Inputs, draw: Draw) -> Callable[[], Tensor]:
    k, v = (_real(inputs[name], inputs[f"{name}_scale"], draw.dtype) for name in "kv")
    return lambda: _sdpa(inputs["q"], k, v)


def attention_case(*shape: int, v_size: int = 0, has: str = "", use: Use = "test", **options: Any) -> Case:
    """`shape` is batch, heads, key heads, tokens, keys and head size."""
    batch, heads, key_heads, tokens, keys, size = shape

    def inputs(draw: Draw) -> Inputs:
        each = () if "static" in has else (batch, key_heads, keys)
        q = integers(draw, batch, tokens, heads, size) if "static" in has else draw.normal(batch, tokens, heads, size)
        made = {
            "q": q.transpose(1, 2),
            "k": integers(draw, batch, key_heads, keys, size),
            "v": integers(draw, batch, key_heads, keys, v_size or size),
            "k_scale": random_scales(draw, *each, around=1 / 40),
            "v_scale": random_scales(draw, *each, around=1 / 64),
        }
        if "static" in has:
            made |= {name: random_scales(draw, around=1 / 100) for name in ("q_scale", "output_scale")}
        if "mask" in has:
            made["mask"] = draw.normal(batch, 1, tokens, keys) > -0.5
        if "bias" in has:
            made["mask"] = draw.normal(heads, 1, keys)
        if "ragged" in has:  # the last sequence is empty
            made["starts"] = torch.linspace(0, keys // 3, batch, device=draw.device).int()
            made["lengths"] = torch.linspace(keys, keys // 3, batch, device=draw.device).long()
        return made

    label = describe(shape, {**({"v_size": v_size} if v_size else {}), **({"has": has} if has else {}), **options})
    judge = Inference(oracle.attention, _float_cache)
    return Case(int8_attention, _dequantised, label, inputs, options, use, inference=judge)


CASES = [
    attention_case(2, 4, 2, 21, 21, 16, causal=True),
    attention_case(1, 4, 1, 1, 300, 128, causal=True),
    attention_case(3, 6, 2, 9, 70, 24, has="ragged", causal=True),
    attention_case(3, 1, 1, 1, 260, 64, has="ragged+mask"),
    attention_case(2, 2, 2, 18, 33, 40, v_size=8, has="bias", scale=0.3),
    attention_case(1, 4, 2, 10, 10, 32, has="static+mask", causal=True),
    attention_case(1, 2, 1, 2, 200, 32, has="static", causal=True),
    attention_case(2, 8, 2, 70, 230, 32, has="ragged", causal=True),
    attention_case(1, 1, 1, 17, 5, 256, causal=True),
    attention_case(1, 1, 1, 1, 1, 1),
    attention_case(4, 32, 8, 2048, 2048, 128, causal=True, use="gpu"),
    attention_case(1, 32, 8, 1, 8192, 128, causal=True, use="gpu"),
    attention_case(32, 32, 8, 1, 4096, 128, causal=True, use="gpu"),
]
