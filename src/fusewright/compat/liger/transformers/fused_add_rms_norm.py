"""Liger's module for a residual sum and its RMSNorm."""

from torch import Tensor, nn

from fusewright.compat.liger.transformers._parameters import norm_weight
from fusewright.compat.liger.transformers.functional import liger_fused_add_rms_norm

__all__ = ["LigerFusedAddRMSNorm"]


class LigerFusedAddRMSNorm(nn.Module):
    """Returns the normalised sum, then the sum. `in_place` has no effect."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        offset: float = 0.0,
        casting_mode: str = "llama",
        init_fn: str = "ones",
        in_place: bool = False,
    ) -> None:
        super().__init__()
        self.weight = norm_weight(hidden_size, init_fn)
        self.variance_epsilon, self.offset, self.casting_mode, self.in_place = eps, offset, casting_mode, in_place

    def forward(self, hidden_states: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        settings = self.variance_epsilon, self.offset, self.casting_mode
        return liger_fused_add_rms_norm(hidden_states, residual, self.weight, *settings)
