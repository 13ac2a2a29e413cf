"""Liger's LayerNorm module."""

from torch import Tensor, nn

from fusewright.compat.liger.transformers._parameters import norm_bias, norm_weight
from fusewright.compat.liger.transformers.functional import liger_layer_norm

__all__ = ["LigerLayerNorm"]


class LigerLayerNorm(nn.Module):
    """It always has a bias, which `bias=True` starts at random. `impl`, `mode` and `backend` have no effect."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        bias: bool = False,
        init_fn: str = "ones",
        impl: str | None = None,
        mode: str | None = None,
        backend: str | None = None,
    ) -> None:
        super().__init__()
        self.weight, self.bias = norm_weight(hidden_size, init_fn), norm_bias(hidden_size, bias)
        self.hidden_size, self.eps, self.variance_epsilon = hidden_size, eps, eps

    def forward(self, hidden_states: Tensor) -> Tensor:
        return liger_layer_norm(hidden_states, self.weight, self.bias, self.variance_epsilon)
