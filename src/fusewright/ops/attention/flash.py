"""The flash-attn package's backend. It is tested against a stand-in, and untested on a GPU."""

from typing import Any

from flash_attn import flash_attn_func, flash_attn_varlen_func
from torch import Tensor

from fusewright.ops.attention import varlen
from fusewright.ops.attention.dense import AttentionOptions
from fusewright.ops.attention.pattern import Pattern


def _kernel(*args: Any) -> Any:
    *leading, dropout, causal, scale = args
    return flash_attn_varlen_func(*leading, dropout_p=dropout, softmax_scale=scale, causal=causal)


def attention(options: AttentionOptions, pattern: Pattern, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if pattern.is_ragged:
        return varlen.run(_kernel, options, pattern, q, k, v)
    heads = (x.transpose(1, 2) for x in (q, k, v))
    y = flash_attn_func(*heads, dropout_p=options.dropout, softmax_scale=options.scale, causal=pattern.causal)
    return y.transpose(1, 2)  # type: ignore[no-any-return]
