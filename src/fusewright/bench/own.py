"""One model's everyday fine-tune, stock against patched: LoRA on padded records, with gradient checkpointing."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fusewright.hf.patch import patch
from fusewright.quant.perplexity import Window
from fusewright.train.adapters import Adapters
from fusewright.train.loop import Run, train
from fusewright.train.recipe import Recipe
from fusewright.train.subject import enable_checkpointing
from fusewright.train.targets import find_targets

_RATE = 5e-4
_IN_FLOAT32, _IN_16_BITS = 2e-3, 3e-2
"""How far two losses may differ. Rounding differs, and training makes more of it."""


def padded_batches(records: Sequence[Window], steps: int, rows: int, device: torch.device) -> list[dict[str, Tensor]]:
    """Too few records are gone through again. The last batch is the first once more, to show what was learned."""
    order, batches = torch.randperm(len(records), generator=torch.Generator().manual_seed(0)), []
    for places in order[torch.arange((steps - 1) * rows) % len(records)].split(rows):
        some = [records[place] for place in places.tolist()]
        ids = [one.ids[0] for one in some]
        labels = [one.ids[0] if one.scored is None else one.ids[0].where(one.scored[0], -100) for one in some]
        parts = {
            "input_ids": (ids, 0),
            "labels": (labels, -100),
            "attention_mask": (list(map(torch.ones_like, ids)), 0),
        }
        batches.append({name: pad_sequence(part, True, fill).to(device) for name, (part, fill) in parts.items()})
    return [*batches, batches[0]]


class Race(NamedTuple):
    stock: Run
    patched: Run
    tolerance: float

    @property
    def gap(self) -> float:
        pairs = zip(self.stock.losses, self.patched.losses, strict=True)
        return float(torch.tensor([abs(found - wanted) / max(wanted, 1) for wanted, found in pairs]).max())

    @property
    def agrees(self) -> bool:
        return self.gap <= self.tolerance

    def verdict(self) -> str:
        stock, patched = self.stock, self.patched
        text = f"Patched, a step is {stock.step_seconds / patched.step_seconds:.2f} times as fast"
        if stock.peak_bytes and patched.peak_bytes:
            text += f", in {patched.peak_bytes / stock.peak_bytes:.0%} of the working memory"
        if self.agrees:
            return f"{text}, and the losses agree."
        return f"{text}, but the losses differ by up to {self.gap:.1%}; `fusewright.verify` finds where."


def race(model: Any, batches: Sequence[dict[str, Tensor]], advance: Callable[[str], object]) -> Race:
    """It gives `model` adapters. The two contestants share its frozen weights."""
    for module in model.modules():  # the two would draw other masks
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    torch.manual_seed(0)
    Adapters(model, Recipe(Path(), Path(), model=type(model).__name__, lora=True), find_targets(model, []))
    if model.supports_gradient_checkpointing:
        enable_checkpointing(model)
    frozen = {id(parameter): parameter for parameter in model.parameters() if not parameter.requires_grad}
    patch(twin := copy.deepcopy(model, frozen))
    runs = []
    for name, subject in (("stock", model), ("patched", twin)):
        torch.manual_seed(0)
        runs.append(train(subject, batches, _RATE, partial(advance, name)))
    return Race(runs[0], runs[1], _IN_FLOAT32 if model.dtype is torch.float32 else _IN_16_BITS)
