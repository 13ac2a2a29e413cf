"""Calibration batches, and running a model on them."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

Batch = Tensor | Mapping[str, Any]


def _real_tokens(ids: Tensor, config: Any) -> Tensor:
    """Without a mask, padding is a run of the pad token at either end. The last of a leading run may be the BOS."""
    pad = getattr(config, "pad_token_id", None)
    other = torch.ones_like(ids, dtype=torch.bool) if pad is None else ids != pad
    started = other.cummax(1).values
    if pad == getattr(config, "bos_token_id", None):
        started = torch.cat([started[:, 1:], started[:, -1:]], 1)
    return started & other.flip(1).cummax(1).values.flip(1)


def _checked(name: str, batch: Any, config: Any, vocabulary: int) -> tuple[Tensor, Tensor]:
    ids, mask = (batch.get("input_ids"), batch.get("attention_mask")) if isinstance(batch, Mapping) else (batch, None)
    if not isinstance(ids, Tensor) or ids.dtype not in (torch.int64, torch.int32):
        found = ids.dtype if isinstance(ids, Tensor) else type(batch if ids is None else ids).__name__
        raise TypeError(f"{name} holds {found}; pass a tensor of token ids, or tokenizer(..., return_tensors='pt')")
    if ids.dim() != 2:
        raise ValueError(f"{name} has shape {tuple(ids.shape)}; it must be [sequences, tokens]")
    if mask is not None and (not isinstance(mask, Tensor) or mask.shape != ids.shape):
        raise ValueError(f"{name}'s attention_mask must be a tensor of its ids' shape, {tuple(ids.shape)}")
    ids = ids.cpu().long()
    real = _real_tokens(ids, config) if mask is None else mask.cpu() != 0
    if len(wrong := ids[real & ((ids < 0) | (ids >= vocabulary))]):
        raise ValueError(f"{name} holds token {int(wrong[0])}, but the model has {vocabulary}; use its own tokenizer")
    return ids, real


def without_padding(model: Any, batches: Iterable[Batch] | Batch) -> list[Tensor]:
    """The sequences with their padding cut off, so that no statistic sees it. Those of one length stay a batch."""
    config, vocabulary = model.config.get_text_config(), model.get_input_embeddings().weight.shape[0]
    found = []
    for index, batch in enumerate([batches] if isinstance(batches, Tensor | Mapping) else batches):
        ids, real = _checked(f"batch {index}", batch, config, vocabulary)
        lengths = real.sum(1)
        for length in lengths[lengths > 0].unique().tolist():
            check_length(model, f"a sequence in batch {index}", length)
            found.append(ids[real & (lengths == length)[:, None]].view(-1, length))
    if not found:
        raise ValueError("batches holds no tokens; pass at least one [sequences, tokens] tensor of real text")
    return found


def longest_input(model: Any) -> int | None:
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return limit if isinstance(limit, int) and limit > 0 else None


def check_length(model: Any, what: str, length: int) -> None:
    if length > (limit := longest_input(model) or length):
        raise ValueError(f"{what} has {length} tokens, but the model has {limit} positions; shorten it")


def accepted(model: nn.Module, **options: Any) -> dict[str, Any]:
    """The options that the model's forward names."""
    names = inspect.signature(type(model).forward).parameters
    return {name: value for name, value in options.items() if name in names}


def run(model: Any, ids: Tensor, every_position: bool = True) -> Tensor:
    """The logits, or whatever else the model returns first."""
    options = accepted(model, use_cache=False, **({} if every_position else {"logits_to_keep": 1}))
    return model(input_ids=ids.to(model.get_input_embeddings().weight.device), **options)[0]
