"""Reads a call's marks of documents, and completes them: each kind of layer looks for one kind of mark."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.hf.delta import documents
from fusewright.hf.delta.documents import Documents
from fusewright.runtime.device import may_wait

INPUTS = ("input_ids", "inputs_embeds")
CACHES = ("cache", "past_key_values", "cache_params")
POSITIONS, MASK, SOURCE = "position_ids", "attention_mask", "encoder_hidden_states"


class Marks(NamedTuple):
    documents: Documents
    has_own_mask: bool
    """Whether the caller has made the whole attention mask, which then decides alone, as in tree attention."""
    continues: bool
    """Whether earlier tokens are in a cache. Only delta-rule layers define what packing means then."""


def tokens_of(given: dict[str, Any]) -> Tensor | None:
    """The ids or the embeddings, `[rows, tokens, ...]`."""
    for name in INPUTS:
        if isinstance(x := given.get(name), Tensor) and x.dim() > 1:
            return x
    return None


def is_whole_mask(mask: Any) -> bool:
    return mask is not None and not (isinstance(mask, Tensor) and mask.dim() == 2)


def holds_tokens(cache: Any) -> bool:
    try:
        length = cache.get_seq_length()
    except (AttributeError, ValueError):  # a cache of recurrent states alone counts no tokens
        return not hasattr(cache, "has_previous_state") or bool(cache.has_previous_state())
    return (isinstance(length, Tensor) and not may_wait(length)) or bool(length > 0)


def read(given: dict[str, Any], rows: int, tokens: int) -> Marks | None:
    """None if each row is known to be one document."""
    by_keyword = any([given.get(name) is not None for name in (*documents.BOUNDS_KEYWORDS, documents.INDEX_KEYWORD)])
    if tokens < 2 or not (by_keyword or given.get(POSITIONS) is not None):
        return None
    caches = [given[name] for name in CACHES if given.get(name) is not None]
    has_own_mask = is_whole_mask(given.get(MASK))
    continues = any([holds_tokens(cache) for cache in caches])
    if by_keyword:
        found = documents.from_keywords(given, rows, tokens)
        if found is not None and may_wait(numbers := found.numbers()) and not numbers.any():
            found = None
    elif continues or (caches and has_own_mask):  # as in `generate`, whose whole masks hide which positions are padding
        found = None
    else:
        found = documents.from_positions(given[POSITIONS], given.get(MASK), rows, tokens)
    return None if found is None else Marks(found, has_own_mask, continues)


def holds_several(found: Marks, positions: Any) -> Tensor:
    """Whether a row has two documents that are more than padding, whose made-up positions do not rise."""
    numbers = found.documents.numbers()
    goes_on = numbers[:, 1:] == numbers[:, :-1]
    if isinstance(positions, Tensor) and positions.dim() == 2:
        goes_on = goes_on & (positions[:, 1:] > positions[:, :-1]).to(numbers.device)
    numbers = numbers[:, 1:]
    return (numbers.where(goes_on, -1).amax(1) > numbers.where(goes_on, numbers.shape[1]).amin(1)).any()


def completed(index: Tensor, given: dict[str, Any]) -> dict[str, Any]:
    """The marks that the call lacks, as `DataCollatorWithFlattening` makes them. `index` numbers the documents."""
    begins = F.pad(index[:, 1:] != index[:, :-1], (1, 0), value=True)
    marks: dict[str, Any] = {}
    if given.get(POSITIONS) is None:
        columns = torch.arange(index.shape[1], device=index.device)
        marks[POSITIONS] = columns - (columns * begins).cummax(1).values
    if given.get(documents.INDEX_KEYWORD) is None:
        marks[documents.INDEX_KEYWORD] = index
    # A caller's own boundaries may stop before the padding, which flash attention would then leave unwritten.
    if (given.get("cu_seq_lens_q") is None or given.get(MASK) is not None) and may_wait(index):
        bounds = F.pad(begins.flatten(), (0, 1), value=True).nonzero()[:, 0].int()
        longest = int(bounds.diff().max())
        marks |= {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": longest, "max_length_k": longest}
    return marks
