"""What the delta rule's backends are told beside its tensors."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class DeltaOptions(NamedTuple):
    scale: float
    l2norm: bool
    raw_gate: bool
    lower_bound: float
    """Of the bounded gate; 0 for the softplus one."""
    beta_scale: float
    """What multiplies beta's sigmoid; 0 for a beta that is given as it is."""
    v_first: bool
    final_state: bool
    entry_states: bool
    chunk_size: int
    recurrent: bool
    """A token at a time, where no gradient is needed."""
    recompute: bool
    """Keep nothing for the backward pass but the inputs."""


def needs_gradient(tensors: Sequence[Tensor | None]) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)
