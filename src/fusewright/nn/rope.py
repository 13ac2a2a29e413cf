"""Rotary embedding as a module."""

import torch
from torch import Tensor, nn

from fusewright.ops.common import check_float, compute_dtype
from fusewright.ops.rope.api import rope


class RotaryEmbedding(nn.Module):
    """Rotates the first `width` features of q and k, pair i by the angle `position * base ** (-2i / width)`.

    It holds no buffer, and makes its tables in float32 even under autocast, so bfloat16 cannot round the frequencies.
    """

    def __init__(self, width: int, *, base: float = 10000.0, interleaved: bool = False) -> None:
        super().__init__()
        if width <= 0 or width % 2:
            raise ValueError(f"width is {width}; it must be a positive even number")
        self.width, self.base, self.interleaved = width, base, interleaved

    def forward(self, q: Tensor, k: Tensor, positions: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """q, k: `[batch, heads, tokens, head size]`. positions: `[tokens]` or `[batch, tokens]`; by default from 0."""
        check_float("q", q, 4)
        if positions is None:
            positions = torch.arange(q.shape[2], device=q.device)
        # An elementwise product, which autocast leaves alone: in bfloat16, positions 256 and 257 would coincide.
        dtype = compute_dtype(q.dtype)
        exponents = torch.arange(0, self.width, 2, device=q.device, dtype=dtype) / self.width
        angles = positions.to(dtype)[..., None] * (1 / self.base**exponents)
        return rope(q, k, angles.cos(), angles.sin(), interleaved=self.interleaved, half_tables=True)

    def extra_repr(self) -> str:
        return f"{self.width}, base={self.base}, interleaved={self.interleaved}"
