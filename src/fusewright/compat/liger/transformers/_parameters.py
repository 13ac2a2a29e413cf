"""How Liger's norms start their parameters."""

import torch
from torch import nn

from fusewright.ops.common import check_choice


def norm_weight(size: int, init_fn: str) -> nn.Parameter:
    check_choice("init_fn", init_fn, ("ones", "zeros"))
    return nn.Parameter(torch.full((size,), float(init_fn == "ones")))


def norm_bias(size: int, random: bool) -> nn.Parameter:
    """Liger's `bias=False` does not remove the bias, but starts it at zero. Checkpoints hold it either way."""
    return nn.Parameter(torch.randn(size) if random else torch.zeros(size))
