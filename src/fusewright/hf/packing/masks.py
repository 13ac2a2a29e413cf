"""Hides other documents in the masks that transformers makes. It does so itself only without a cache and a mask."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.runtime.device import may_wait
from fusewright.runtime.errors import PatchError

MAKERS = ("create_causal_mask", "create_sliding_window_causal_mask", "create_chunked_causal_mask")
_SOFTMAX_LAYERS = ("full_attention", "sliding_attention", "chunked_attention")


class Packed(NamedTuple):
    document: Tensor
    """`[rows, tokens]`, each token's document."""
    positions: Tensor


class _Local(threading.local):
    def __init__(self) -> None:
        self.packed: Packed | None = None
        """While a stack runs on a packed batch."""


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


def made_apart(name: str, make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Takes the place of one of `MAKERS`."""
    if (packed := local.packed) is None:
        return make(*args, **kwargs)
    config: Any = args[0] if args else kwargs.get("config")
    index = packed.document
    if name == MAKERS[2]:  # its chunks would be counted from the row's start, and not from each document's
        from transformers.masking_utils import create_causal_mask

        make = create_causal_mask
        index = index.long() * 2**32 + packed.positions // config.attention_chunk_size
    return apart(make(*args, **{**kwargs, "allow_is_causal_skip": False}), index, config)
