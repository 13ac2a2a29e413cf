"""The two passes of FLA's l2 norm. Our delta rules fuse it, with `use_qk_l2norm_in_kernel`."""

import torch
from torch import Tensor

__all__ = ["l2norm_bwd", "l2norm_fwd"]


def l2norm_fwd(x: Tensor, eps: float = 1e-6, output_dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor]:
    """The unit vectors, and the reciprocal of each norm."""
    rstd = (x.float().square().sum(-1) + eps).rsqrt()
    return (x * rstd[..., None]).to(output_dtype or x.dtype).contiguous(), rstd.contiguous()


def l2norm_bwd(y: Tensor, rstd: Tensor, dy: Tensor, eps: float = 1e-6) -> Tensor:
    along = (dy.float() * y).sum(-1, keepdim=True)
    return ((dy - along * y) * rstd[..., None]).to(y.dtype).contiguous()
