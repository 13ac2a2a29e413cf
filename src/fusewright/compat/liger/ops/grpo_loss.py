"""The log-probabilities that GRPO takes from an old policy's or a reference's logits."""

import torch
import torch.nn.functional as F
from torch import Tensor

import fusewright as fw

__all__ = ["fused_selective_log_softmax"]

_IGNORED = -100


@torch.no_grad()
def fused_selective_log_softmax(
    logits: Tensor, input_ids: Tensor, temperature: float = 0.9, mask: Tensor | None = None
) -> Tensor:
    """Scores the last L of `input_ids` by logits of `[B, L + 1, V]`, whose last position is not used.

    The result is `[B, L]` in float32, with 0 where the last L of `mask` are. It has no gradient.
    """
    if logits.dim() != 3 or input_ids.dim() != 2 or not 0 <= logits.shape[1] - 1 <= input_ids.shape[1]:
        raise ValueError(
            f"logits has shape {tuple(logits.shape)} and input_ids {tuple(input_ids.shape)}; "
            "they must be [B, L + 1, V] and [B, at least L]"
        )
    if not temperature > 0:
        raise ValueError(f"temperature is {temperature}; it must be positive")
    length = logits.shape[1] - 1
    target = input_ids[:, input_ids.shape[1] - length :].long()
    if mask is not None:
        target = target.masked_fill(mask[:, mask.shape[1] - length :] == 0, _IGNORED)
    target = F.pad(target, (0, 1), value=_IGNORED)  # to cut off the logits' last position would copy them
    losses = fw.cross_entropy(logits.flatten(0, 1), target.flatten(), reduction="none", logit_scale=1 / temperature)
    return -losses.view(target.shape)[:, :-1].float()
