"""The two passes of attention over flat tokens, for a caller that keeps what lies between them."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.ops.attention import cudnn_faults, extensions
from fusewright.ops.attention import interval_kernels as kernels
from fusewright.ops.attention.options import AttentionOptions
from fusewright.runtime import settings
from fusewright.runtime.device import read_facts
from fusewright.runtime.launch import Launch, ceil_div, next_power_of_2


class Tile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


HOPPER = {
    64: (Tile(64, 32, 4, 3), Tile(64, 32, 4, 3), Tile(32, 64, 4, 3)),
    128: (Tile(64, 32, 4, 3), Tile(64, 32, 4, 3), Tile(32, 64, 4, 3)),
    256: (Tile(128, 64, 8, 2), Tile(128, 32, 8, 3), Tile(32, 128, 8, 3)),
}
"""By head size: for the forward pass, the gradient of q, and those of k and v. Measured on an H200."""
_MOST_SUMS = 64 * 256
"""The elements of a tile's two gradients that four warps can hold."""


def _tiles(block: int, itemsize: int, device: torch.device) -> tuple[Tile, ...]:
    if read_facts(device).capability == (9, 0) and itemsize == 2:
        return HOPPER[max(block, 64)]
    side = max(16, min(64, 2**13 // (block * itemsize)))  # within 64 KB of shared memory
    return (Tile(side, side, 4, 2 if itemsize == 2 else 1),) * 3


class _Plan(NamedTuple):
    launches: list[tuple[Launch, Tile]]
    sums_apart: bool


@cache
def _plan(
    heads: tuple[int, int], sizes: tuple[int, int], strides: tuple[int, ...], caps: bool, itemsize: int,
    device: torch.device,
) -> _Plan:  # fmt: skip
    blocks = [max(16, next_power_of_2(size)) for size in sizes]
    if blocks[0] != blocks[1]:  # Triton miscompiles products whose tiles are swizzled in different widths
        blocks = [max(64, block) for block in blocks]
    is_rough = itemsize == 2 and read_facts(device).capability is not None and not settings.current.interpret
    shape = {"HEADS": heads[0], "GROUP": heads[0] // heads[1], "SIZE": sizes[0], "BLOCK": blocks[0]}
    shape |= dict(
        zip(("V_SIZE", "V_BLOCK", "Q_STRIDE", "K_STRIDE", "V_STRIDE"), (sizes[1], blocks[1], *strides), strict=True)
    )
    shape["CAP"] = caps * (1 + is_rough)
    passes = kernels.interval_attention, kernels.interval_attention_queries, kernels.interval_attention_keys
    launches = [
        (
            kernel.configure(tile.warps, **shape, ROWS=tile.queries, COLS=tile.keys, NUM_STAGES=tile.stages),
            tile,
        )
        for kernel, tile in zip(passes, _tiles(max(blocks), itemsize, device), strict=True)
    ]
    last = launches[2][1]
    return _Plan(launches, last.keys * sum(blocks) * 4 > _MOST_SUMS * last.warps)


class CausalRows(NamedTuple):
    """Takes the place of the kernels' bounds, where cuDNN runs. That has no sinks, soft cap or dropout."""

    rows: int
    length: int

    def suit_cudnn(self, size: int, dtype: torch.dtype, device: torch.device) -> bool:
        if not cudnn_faults.is_round(self.length) or size not in (64, 128) or dtype.itemsize != 2:
            return False
        if device.type != "cuda" or not torch.backends.cuda.cudnn_sdp_enabled():
            return False
        return read_facts(device).capability == (9, 0)

    def of(self, x: Tensor) -> Tensor:
        return x.view(self.rows, self.length, *x.shape[1:]).transpose(1, 2)


def _flat(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(0, 1).contiguous()


class Call(NamedTuple):
    """q, k and v are `[tokens, heads, size]`, with each token's heads adjacent."""

    options: AttentionOptions
    seen: Tensor | CausalRows
    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None = None
    seeds: Tensor | None = None
    """Two integers, for dropout."""
    is_native: bool = False
    """Then each token of each tensor starts on 16 bytes."""

    def _planned(self) -> tuple[_Plan, tuple[Any, ...]]:
        """With the arguments that all kernels end in."""
        (scale, dropout, softcap), _, q, k, v, _, seeds, _ = self
        heads, strides = (q.shape[1], k.shape[1]), (q.stride(0), k.stride(0), v.stride(0))
        plan = _plan(heads, (q.shape[2], v.shape[2]), strides, bool(softcap), q.itemsize, q.device)
        return plan, (seeds, q.shape[0], k.shape[0], int(dropout * 2**32), scale, softcap or 1.0, 1 - dropout)

    def _for_native(self) -> tuple[Any, ...]:
        return self.q, self.k, self.v, self.seen, None if self.sinks is None else self.sinks.float(), self.options.scale

    def forward(self) -> tuple[Tensor, Tensor]:
        """The result, and each query's log-sum-exp."""
        options, seen, q, k, v, sinks, _, is_native = self
        if isinstance(seen, CausalRows):
            out, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention.default(
                *map(seen.of, (q, k, v)), None, True, cudnn_faults.with_own_plans(0.0), True, scale=options.scale
            )
            return _flat(out), lse
        tokens, heads, _ = q.shape
        out, lse = q.new_empty((tokens, heads, v.shape[2])), q.new_empty((heads, tokens), dtype=torch.float32)
        if is_native:
            extensions.CUDA.load().forward.default(*self._for_native(), out, lse)
            return out, lse
        plan, rest = self._planned()
        launch, tile = plan.launches[0]
        launch(ceil_div(tokens, tile.queries) * heads, out, lse, q, k, v, seen, sinks, *rest)
        return out, lse

    def backward(self, out: Tensor, lse: Tensor, grad: Tensor) -> list[Any]:
        """The gradients of q, k, v and the sinks. They are contiguous, and `grad` must be."""
        options, seen, q, k, v, sinks, _, _ = self
        if isinstance(seen, CausalRows):
            unused: Any = q.new_empty((), dtype=torch.int64)
            grads = torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default(
                *map(seen.of, (grad, q, k, v, out)), lse, unused, unused, None, None, None,
                seen.length, seen.length, cudnn_faults.with_own_plans(0.0), True, scale=options.scale,
            )  # fmt: skip
            return [*map(_flat, grads), None]
        found = q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)
        shares = (self._backward_natively if self.is_native else self._backward_in_triton)(out, lse, grad, *found)
        return [*found, None if sinks is None else shares.sum(0).to(sinks.dtype)]

    def _backward_natively(self, out: Tensor, lse: Tensor, *grads: Tensor) -> Any:
        """It gives shares of the sinks' gradient, as rows to add up."""
        shares = None if self.sinks is None else torch.empty_like(lse)
        extensions.CUDA.load().backward.default(*self._for_native(), out, lse, *grads, shares)
        return None if shares is None else shares.t()

    def _backward_in_triton(self, out: Tensor, lse: Tensor, grad: Tensor, dq: Tensor, dk: Tensor, dv: Tensor) -> Any:
        (_, seen, q, k, v, sinks, _, _), (plan, rest) = self, self._planned()
        _, (of_queries, query_tile), (of_keys, key_tile) = plan.launches
        tiles, delta = ceil_div(q.shape[0], query_tile.queries), torch.empty_like(lse)
        shares = None if sinks is None else lse.new_empty((tiles, q.shape[1]))
        of_queries(tiles * q.shape[1], dq, delta, shares, grad, out, lse, q, k, v, seen, sinks, *rest)
        for sums in ((dk, None), (None, dv)) if plan.sums_apart else ((dk, dv),):
            of_keys(ceil_div(k.shape[0], key_tile.keys) * k.shape[1], delta, *sums, grad, lse, q, k, v, seen, *rest)
        return shares
