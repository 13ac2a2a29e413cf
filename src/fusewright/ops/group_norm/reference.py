"""GroupNorm in plain PyTorch: its definition, and the backend of last resort."""

from typing import NamedTuple

import torch
from torch import Tensor

from fusewright.ops.common import compute_dtype, without_autocast


class GroupOptions(NamedTuple):
    groups: int
    eps: float


def group_norm(options: GroupOptions, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> tuple[Tensor]:
    """x is `[batch, channels, positions]`. It is centred first, since PyTorch's own kernel cancels at a large mean."""
    wide, group = compute_dtype(x.dtype), x.shape[1] // options.groups * x.shape[2]
    with without_autocast(x):
        rows = x.to(wide).reshape(x.shape[0], options.groups, group)
        y = torch.layer_norm(rows - rows.detach().mean(2, keepdim=True), (group,), eps=options.eps).view(x.shape)
        y = y if weight is None else y * weight[:, None]
        return ((y if bias is None else y + bias[:, None]).to(x.dtype),)
