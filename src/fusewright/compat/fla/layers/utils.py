"""Between a padded batch and its real tokens, laid end to end."""

import torch
import torch.nn.functional as F
from torch import Tensor

__all__ = ["get_unpad_data", "index_first_axis", "pad_input"]


def get_unpad_data(attention_mask: Tensor) -> tuple[Tensor, Tensor, int]:
    """The tokens' flat places, the rows' boundaries, and the longest row's length."""
    lengths = attention_mask.sum(-1, dtype=torch.int32)
    bounds = F.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    return attention_mask.flatten().nonzero()[:, 0], bounds, int(lengths.max())


def index_first_axis(x: Tensor, indices: Tensor) -> Tensor:
    return x.index_select(0, indices)


def pad_input(hidden_states: Tensor, indices: Tensor, batch_size: int, seq_len: int) -> Tensor:
    zeros = hidden_states.new_zeros((batch_size * seq_len, *hidden_states.shape[1:]))
    return zeros.index_copy(0, indices, hidden_states).unflatten(0, (batch_size, seq_len))
