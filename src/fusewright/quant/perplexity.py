"""How well a model predicts text."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusewright.quant import batches


class Window(NamedTuple):
    ids: Tensor
    """`[rows, tokens]`."""
    scored: Tensor | None = None
    """Which of them are, if not all."""


def perplexity(model: nn.Module, windows: Sequence[Window], advance: Callable[[], object] = lambda: None) -> float:
    """The exponential of the mean loss over the tokens that are scored. A row's first never is."""
    total, count = 0.0, 0
    with torch.no_grad():
        for ids, scored in windows:
            labels = (ids if scored is None else ids.where(scored, -100))[:, 1:]
            for logits, row in zip(batches.run(model, ids), labels, strict=True):
                total += float(F.cross_entropy(logits[:-1].float(), row.to(logits.device), reduction="sum"))
            count += int((labels != -100).sum())
            advance()
    try:
        return math.exp(total / count)
    except OverflowError:
        return math.inf
