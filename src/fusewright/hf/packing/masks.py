"""Hides other documents in the masks that transformers makes. It does so itself only without a cache and a mask.

For a row that is long or split over ranks, it describes the mask and builds none.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.hf.attention.long_mask import LongMask, are_adjacent, cannot_build, plan_of
from fusewright.hf.delta.documents import starts_of
from fusewright.hf.packing import marks
from fusewright.ops.split import Split
from fusewright.runtime.device import may_wait
from fusewright.runtime.errors import PatchError

LONG = 2**13 + 1
"""Tokens in a row."""
MAKERS = ("create_causal_mask", "create_sliding_window_causal_mask", "create_chunked_causal_mask")
_PLAIN = (
    "inputs_embeds", "config", "attention_mask", "position_ids", "cache_position", "layer_idx",
    "allow_is_causal_skip", *marks.CACHES,
)  # fmt: skip
_SOFTMAX_LAYERS = ("full_attention", "sliding_attention", "chunked_attention")


class Packed(NamedTuple):
    document: Tensor
    """`[rows, tokens]`, each token's document."""
    positions: Tensor
    real: Tensor | None = None
    """If the rows are split over ranks and have padding. All three are then of the whole rows."""


class _Local(threading.local):
    def __init__(self) -> None:
        self.packed: Packed | None = None
        """While a stack runs on a packed batch."""
        self.split: Split | None = None
        """While one runs on a share of its rows."""
        self.takes_long_mask = False
        """Whether the stack that is running is known to take a `LongMask`."""


local = _Local()


def takes_sdpa_masks(config: Any) -> bool:
    return getattr(config, "_attn_implementation", None) in ("sdpa", "fusewright")


def _apart_in_blocks(mask: Any, index: Tensor) -> Any:
    from torch.nn.attention.flex_attention import and_masks, create_block_mask

    def together(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return index[row, query] == index[row, key.clamp(max=index.shape[1] - 1)]

    queries, keys = mask.shape[2:]
    return create_block_mask(and_masks(mask.mask_mod, together), len(index), None, queries, keys, index.device)


def apart(mask: Any, index: Tensor, config: Any) -> Any:
    """A mask of any attention implementation, or a dict of them by kind of layer."""
    if isinstance(mask, dict):
        return {kind: apart(one, index, config) if kind in _SOFTMAX_LAYERS else one for kind, one in mask.items()}
    if mask is None and not takes_sdpa_masks(config):  # flash attention reads `cu_seq_lens_q`
        return None
    if mask is not None and not isinstance(mask, Tensor):
        return _apart_in_blocks(mask, index)
    if mask is not None and mask.dim() == 2:  # given one, flash attention ignores documents
        if not may_wait(mask) or (mask[:, 1:] > mask[:, :-1]).any():
            raise PatchError("flash attention keeps packed documents apart only if all padding follows them")
        return None
    together = (index[:, :, None] == index[:, None, :])[:, None]
    if mask is None:
        return together.tril()
    together = together.to(mask.device)
    if mask.shape[3] > index.shape[1]:  # a static cache's empty slots
        together = F.pad(together, (0, mask.shape[3] - index.shape[1]))
    return mask & together if mask.dtype is torch.bool else torch.where(together, mask, torch.finfo(mask.dtype).min)


def _whole(packed: Packed | None, name: str, make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if packed is None:
        return make(*args, **kwargs)
    config: Any = args[0] if args else kwargs.get("config")
    index = packed.document
    if name == MAKERS[2]:  # its chunks would be counted from the row's start, and not from each document's
        from transformers.masking_utils import create_causal_mask

        make = create_causal_mask
        index = index.long() * 2**32 + packed.positions // config.attention_chunk_size
    return apart(make(*args, **{**kwargs, "allow_is_causal_skip": False}), index, config)


def _described(
    split: Split, packed: Packed | None, name: str, given: dict[str, Any], dtype: torch.dtype | None
) -> LongMask | str:
    """What the maker's mask would say, or why that is more than documents, padding and a window.

    `dtype` is that of the mask, should it be needed after all, and None for split rows.
    """
    config, mask, positions = given["config"], given.get("attention_mask"), given.get("position_ids")
    caches = [given[kind] for kind in marks.CACHES if given.get(kind) is not None]
    if any(value is not None for key, value in given.items() if key not in _PLAIN) or name == MAKERS[2]:
        return "its attention is in chunks, or has rules of the model's own"
    if not getattr(config, "is_causal", True) or marks.is_whole_mask(mask):
        return "its attention is not causal"
    if any(type(one).__name__ != "DynamicCache" or marks.holds_tokens(one) for one in caches):
        return "it has a cache"
    device = given["inputs_embeds"].device
    if dtype is None and packed is not None:
        mask, positions = packed.real, None if positions is None else packed.positions
    real = None if mask is None or mask.all() else mask.to(device) != 0
    if real is not None and not are_adjacent(real):
        return "padding lies amid a row's tokens"
    if real is not None and dtype not in (None, torch.bool) and not real[:, 0].all():
        return "in eager attention, padding on the left sees every position"
    starts = torch.zeros((split.rows, split.total), dtype=torch.bool, device=device)
    if packed is not None:
        starts |= starts_of(packed.document)
    if positions is not None and mask is None and not caches:  # transformers takes any jump for a new document
        starts[:, 1:] |= positions.to(device).diff() != 1
    window = config.sliding_window if name == MAKERS[1] else None
    return LongMask(split, plan_of(split, starts, real, window), real, dtype)


def made_apart(name: str, make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Takes the place of one of `MAKERS`."""
    packed, split = local.packed, local.split
    if split is not None:
        found = "the model makes it in an unusual way" if args else _described(split, packed, name, kwargs, None)
        return cannot_build(found) if isinstance(found, str) else found
    if local.takes_long_mask and not args and (x := kwargs["inputs_embeds"]).shape[1] >= LONG:
        dtype = torch.bool if takes_sdpa_masks(kwargs["config"]) else x.dtype
        if not isinstance(found := _described(Split.of(None, x), packed, name, kwargs, dtype), str):
            return None if found.plan._pattern.causal and dtype is torch.bool else found
    return _whole(packed, name, make, *args, **kwargs)


@contextmanager
def describing(split: Split | None) -> Iterator[None]:
    """Every mask of split rows, or without a split those of long rows that allow it."""
    outer = local.split, local.takes_long_mask
    local.split, local.takes_long_mask = split, True
    try:
        yield
    finally:
        local.split, local.takes_long_mask = outer
