"""What a cache returns in place of its keys or values. `scaled_dot_product_attention` of them runs the int8 kernel."""

import warnings
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.hf.placeholder import computed
from fusewright.hf.recipe import is_plain
from fusewright.ops.int8.attention.api import attend
from fusewright.ops.int8.attention.reference import AttentionOptions
from fusewright.quant.fusion.results import Described, Static, real
from fusewright.runtime.device import autocast_dtype
from fusewright.runtime.inference import NoGradient

_ALL = slice(None)


class Stored(NamedTuple):
    values: Tensor
    """`[batch, heads, slots, head size]`."""
    scale: Tensor | None
    """`[batch, heads, slots]`, or None for floats."""
    dtype: torch.dtype
    length: Tensor | None = None
    """The slots in use, if not all are. The model's mask hides the others too."""
    sources: tuple[Tensor, ...] = ()
    """The new tokens, if they wanted a gradient."""

    def floats(self) -> Tensor:
        values = self.values if self.scale is None else real(self.values, self.scale[..., None], self.dtype)
        return NoGradient.apply(values, *self.sources) if self.sources else values


def _floats(stored: Stored, shape: torch.Size) -> Tensor:
    if stored.scale is not None:
        warnings.warn(
            "this model's attention cannot read the int8 cache directly, so each step expands it to floats; "
            "load the model with attn_implementation='sdpa' if it has that",
            stacklevel=1,
        )
    batch, heads, *rest = stored.values.shape
    group = shape[2] if len(shape) == 5 else shape[1] // heads
    return stored.floats()[:, :, None].expand(batch, heads, group, *rest).reshape(shape)


class Cached(Described):
    """It records the steps by which transformers repeats grouped heads, which the kernel has no need of."""

    __slots__ = ("stored",)

    def __init__(self, stored: Stored, shape: Any = None) -> None:
        shape = stored.values.shape if shape is None else torch.Size(shape)
        super().__init__(partial(_floats, stored, shape), shape, stored.dtype, stored.values.device)
        self.stored = stored

    def __getitem__(self, index: Any) -> Any:
        if type(index) is tuple and [type(part) for part in index] == [slice, slice, type(None), slice, slice]:
            if self.is_pending() and self.ndim == 4 and index.count(_ALL) == 4:
                return Cached(self.stored, (*self.shape[:2], 1, *self.shape[2:]))
        return self.compute()[index]

    def expand(self, *shape: Any) -> Any:
        if self.is_pending() and len(shape) == self.ndim == 5 and self.shape == (*shape[:2], 1, *shape[3:]):
            return Cached(self.stored, shape)
        return self.compute().expand(*shape)

    def reshape(self, *shape: Any) -> Any:
        batch, heads, group, *rest = self.shape
        if self.is_pending() and self.ndim == 5 and shape == (batch, heads * group, *rest):
            return Cached(self.stored, shape)
        return self.compute().reshape(*shape)

    def contiguous(self) -> Any:
        return self if self.is_pending() else self.compute().contiguous()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention and (result := _attention(*args, **(kwargs or {}))) is not None:
            return result
        args, kwargs = computed((args, kwargs or {}))
        return func(*args, **kwargs)


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """None for a call that the kernel does not take."""
    if dropout_p or not all(type(x) is Cached and x.is_pending() and x.ndim == 4 for x in (key, value)):
        return None
    static = type(query) is Static and query.is_pending() and bool(query.later)
    q = query.ints if static else computed(query)
    if (
        not (static or is_plain(q))
        or q.dim() != 4
        or key.shape[:3] != value.shape[:3]
        or q.shape[::3] != key.shape[::3]
    ):
        return None
    (batch, heads, tokens, size), (_, key_heads, keys, _), k, v = q.shape, key.shape, key.stored, value.stored
    grouped = key_heads in (1, heads) or (enable_gqa and heads % key_heads == 0)
    if not grouped or (is_causal and tokens != keys):  # PyTorch aligns a causal mask with the first keys
        return None
    if attn_mask is not None:
        attn_mask = attn_mask.expand(batch, heads, tokens, keys)
    dtype = torch.int8 if static else autocast_dtype(q) or q.dtype
    options = AttentionOptions(size**-0.5 if scale is None else float(scale), bool(is_causal), dtype)
    q_scale, out_scale = (query.scale, query.later[-1]) if static else (None, None)
    (y,) = attend(options, q, k.values, v.values, q_scale, k.scale, v.scale, out_scale, attn_mask, None, k.length)
    if static:
        return Static(y, query.later[-1], query.dtype)
    return NoGradient.apply(y, *k.sources) if k.sources else y
