"""Liger's GroupNorm module."""

from torch import Tensor, nn

from fusewright.compat.liger.transformers._parameters import norm_bias, norm_weight
from fusewright.compat.liger.transformers.functional import liger_group_norm

__all__ = ["LigerGroupNorm"]


class LigerGroupNorm(nn.Module):
    """It always has a bias, which `bias=True` starts at random."""

    def __init__(
        self, num_channels: int, num_groups: int, eps: float = 1e-6, bias: bool = False, init_fn: str = "ones"
    ) -> None:
        super().__init__()
        if num_groups < 1 or num_channels % num_groups:
            raise ValueError(f"num_groups is {num_groups}; it must divide num_channels, {num_channels}")
        self.weight, self.bias = norm_weight(num_channels, init_fn), norm_bias(num_channels, bias)
        self.num_channels, self.num_groups, self.eps, self.variance_epsilon = num_channels, num_groups, eps, eps

    def forward(self, hidden_states: Tensor) -> Tensor:
        sizes = self.num_channels, self.num_groups
        return liger_group_norm(hidden_states, self.weight, self.bias, *sizes, self.variance_epsilon)
