"""What every backend of `attention` is given, besides its tensors."""

from typing import NamedTuple

LARGEST_HEAD = 256
"""That the kernels take."""


class AttentionOptions(NamedTuple):
    scale: float
    """Positive."""
    dropout: float = 0.0
    softcap: float = 0.0
    """0 for none."""
