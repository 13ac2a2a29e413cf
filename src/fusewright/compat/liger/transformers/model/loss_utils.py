"""The loss that Liger's patched models take."""

import inspect
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fusewright.compat.liger.transformers import functional
from fusewright.compat.liger.transformers.functional import CrossEntropyOutput

__all__ = ["LigerForCausalLMLoss"]

_OPTIONS = inspect.signature(functional.liger_fused_linear_cross_entropy).parameters


def LigerForCausalLMLoss(
    hidden_states: Tensor,
    lm_head_weight: Tensor,
    labels: Any,
    hidden_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    final_logit_softcapping: float | None = None,
    return_token_accuracy: bool = False,
    return_predicted_tokens: bool = False,
    **kwargs: Any,
) -> Tensor | CrossEntropyOutput:
    """A model passes on all its keywords, so those that the cross entropy does not have are dropped."""
    targets = F.pad(labels[..., 1:], (0, 1), value=ignore_index) if shift_labels is None else shift_labels
    options = {name: value for name, value in kwargs.items() if name in _OPTIONS and name != "return_z_loss"}
    found = functional.liger_fused_linear_cross_entropy(  # looked up now, since Axolotl replaces it
        hidden_states.reshape(-1, hidden_size), lm_head_weight, targets.flatten().to(hidden_states.device),
        ignore_index=ignore_index, reduction="mean" if num_items_in_batch is None else "sum",
        softcap=final_logit_softcapping, return_token_accuracy=return_token_accuracy,
        return_predicted_tokens=return_predicted_tokens, **options,
    )  # fmt: skip
    if num_items_in_batch is None:
        return found
    if isinstance(found, Tensor):
        return found / num_items_in_batch
    found.loss = found.loss / num_items_in_batch
    return found
