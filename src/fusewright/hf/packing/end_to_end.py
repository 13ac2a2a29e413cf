"""Leaves out the padding of a stack with delta-rule layers: its rows become the packed documents of one row.

Blocks do that for themselves. A delta rule needs to know where each row begins, and packing tells it.

That takes a call without a cache, up to 16,384 real tokens, a tenth of padding or more, and attention without an
indexer. No padding may be scored: on the left, that needs a first token without a label.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusewright.hf import probe
from fusewright.hf.attention.takeover import AttentionRecipe
from fusewright.hf.block.description import PADDED, UNPADDED
from fusewright.hf.block.stack import Call
from fusewright.hf.delta.documents import Documents
from fusewright.hf.packing import marks, masks
from fusewright.hf.packing.marks import MASK, POSITIONS, Marks
from fusewright.hf.packing.stack import Forward, Packing
from fusewright.hf.packing.trial import Form
from fusewright.hf.recipe import patch_of
from fusewright.hf.rotary import RotaryAttentionRecipe
from fusewright.ops.block.batch import Batch
from fusewright.runtime.decisions import note
from fusewright.runtime.device import may_wait

_MOST_TOKENS, _MOST_REAL = 2**14, 0.9
"""The row's mask is square, and packing costs the host some time."""
_KNOWN = frozenset({*marks.INPUTS, MASK, POSITIONS, "labels", "shift_labels", "cache_position"})


def _has_plain_attention(stack: nn.Module) -> bool:
    """False if attention has a network of its own, such as an indexer, whose choice of keys follows the row."""
    for module in stack.modules():
        if isinstance(getattr(patch_of(module), "recipe", None), (RotaryAttentionRecipe, AttentionRecipe)):
            for child in module.children():
                if not probe.linear_widths(child) and any(map(probe.linear_widths, child.modules())):
                    return False
    return True


def _obstacle(packing: Packing, call: Call, stack: nn.Module, given: dict[str, Any]) -> str | None:
    config: Any = getattr(stack, "config", None)
    wants_cache = getattr(config, "use_cache", False) if given.get("use_cache") is None else given["use_cache"]
    if any(given.get(name) is not None for name in marks.CACHES) or (
        wants_cache and not (stack.training and getattr(stack, "gradient_checkpointing", False))
    ):
        return "the call returns a cache; pass use_cache=False"
    if any(isinstance(value, Tensor) and value.dim() and name not in _KNOWN for name, value in given.items()):
        return "the call has other arguments that may follow the rows"
    if isinstance(call.scored, str):
        return call.scored
    if call.table_is_watched:
        return "a hook may read it"
    if not (masks.takes_sdpa_masks(config) and _has_plain_attention(stack)):
        return "its attention is not plain SDPA"
    # Two rows are the stricter trial.
    return packing.objection(stack, Form(2, 0, POSITIONS, "", config._attn_implementation, False, False))


def _documents(mask: Tensor, read: Tensor) -> tuple[Batch, Documents] | str:
    real, is_read = torch.stack([mask != 0, read.to(mask.device)]).cpu()
    count, begins = int(real.sum()), real & ~F.pad(real[:, :-1], (1, 0))
    if (is_read & ~real).any() or (begins.sum(1) > 1).any():
        return "padding is scored, or lies amid a row's tokens"
    if not 1 < count <= min(_MOST_TOKENS, _MOST_REAL * real.numel()):
        return f"laying rows end to end pays for up to {_MOST_TOKENS} tokens, with a tenth of padding or more"
    batch = Batch(*real.shape, mask.device)  # type: ignore[call-arg, arg-type]
    batch.order = real.flatten().nonzero()[:, 0].to(mask.device)
    bounds = F.pad(begins[real], (0, 1), value=True).nonzero()[:, 0]
    return batch, Documents(1, count, bounds.int().to(mask.device))


def run(packing: Packing, call: Call, plain: Forward, stack: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """For a batch whose rows are one document each."""
    given = {**dict(zip(packing.names, args, strict=False)), **kwargs}
    x, mask = marks.tokens_of(given), given.get(MASK)
    if x is None or type(mask) is not Tensor or mask.shape != x.shape[:2] or len(x) < 2 or not may_wait(mask):
        return plain(stack, *args, **kwargs)
    found = _obstacle(packing, call, stack, given) or _documents(mask.to(x.device), call.scored)  # type: ignore[arg-type]
    if isinstance(found, str):
        note(PADDED, found)
        return plain(stack, *args, **kwargs)
    batch, documents = found
    positions = given.get(POSITIONS)
    if positions is None:
        positions = torch.arange(batch.length, device=x.device)[None]
    flat = {name: batch.flat(given[name]) for name in marks.INPUTS if given.get(name) is not None}
    flat[POSITIONS] = (  # a model of images has several axes of positions
        batch.flat(positions) if positions.dim() == 2 else batch.flat(positions.movedim(0, 2)).movedim(2, 0)
    )
    others = {name: value for name, value in given.items() if name not in _KNOWN}
    outputs = packing.apart(
        plain, stack, Marks(documents, False, False), x.device, others | flat | {"use_cache": False}
    )
    note(UNPADDED)
    call.note_left_out()
    if isinstance(outputs, tuple):
        return batch.padded(outputs[0]), *outputs[1:]
    outputs.last_hidden_state = batch.padded(outputs.last_hidden_state)
    return outputs
