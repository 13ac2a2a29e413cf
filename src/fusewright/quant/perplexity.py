"""How well a model predicts text."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusewright.quant import batches


def perplexity(model: nn.Module, windows: Sequence[Tensor], advance: Callable[[], object] = lambda: None) -> float:
    """The exponential of the mean loss over every token but each window's first."""
    total = 0.0
    with torch.no_grad():
        for ids in windows:
            for logits, row in zip(batches.run(model, ids), ids, strict=True):
                total += float(F.cross_entropy(logits[:-1].float(), row[1:].to(logits.device), reduction="sum"))
            advance()
    try:
        return math.exp(total / sum(ids[:, 1:].numel() for ids in windows))
    except OverflowError:
        return math.inf
