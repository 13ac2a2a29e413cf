"""The two passes of attention over flat tokens, for a caller that keeps what lies between them."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.ops.attention import cudnn_faults
from fusewright.ops.attention import interval_kernels as kernels
from fusewright.runtime.device import read_facts
from fusewright.runtime.launch import Launch, ceil_div, next_power_of_2

LARGEST_HEAD = 256
_CUDNN_STEP, _CUDNN_LEAST = 512, 1024
"""cuDNN is faster on long, full rows, but plans each new shape for a tenth of a second. So it gets only round ones."""


class Tile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


HOPPER = {
    64: (Tile(64, 64, 4, 3), Tile(64, 64, 4, 3), Tile(64, 64, 4, 3)),
    128: (Tile(64, 64, 4, 3), Tile(64, 32, 4, 3), Tile(32, 64, 4, 3)),
    256: (Tile(64, 64, 4, 2), Tile(64, 32, 4, 2), Tile(32, 32, 4, 2)),
}
"""By head size: for the forward pass, the gradient of q, and those of k and v. Measured on an H200."""


def _tiles(block: int, itemsize: int, device: torch.device) -> tuple[Tile, ...]:
    if read_facts(device).capability == (9, 0) and itemsize == 2:
        return HOPPER[max(block, 64)]
    side = max(16, min(64, 2**13 // (block * itemsize)))  # within 64 KB of shared memory
    return (Tile(side, side, 4, 2 if itemsize == 2 else 1),) * 3


@cache
def _plans(
    heads: int, shared: int, size: int, strides: tuple[int, int, int], itemsize: int, device: torch.device
) -> list[tuple[Launch, Tile]]:
    block = max(16, next_power_of_2(size))
    shape = {"HEADS": heads, "GROUP": heads // shared, "SIZE": size, "BLOCK": block}
    shape |= dict(zip(("Q_STRIDE", "K_STRIDE", "V_STRIDE"), strides, strict=True))
    passes = kernels.interval_attention, kernels.interval_attention_queries, kernels.interval_attention_keys
    return [
        (kernel.configure(tile.warps, **shape, ROWS=tile.queries, COLS=tile.keys, NUM_STAGES=tile.stages), tile)
        for kernel, tile in zip(passes, _tiles(block, itemsize, device), strict=True)
    ]


def _plans_for(q: Tensor, k: Tensor, v: Tensor) -> list[tuple[Launch, Tile]]:
    return _plans(q.shape[1], *k.shape[1:], (q.stride(0), k.stride(0), v.stride(0)), q.itemsize, q.device)


class CausalRows(NamedTuple):
    """Takes the place of the kernels' bounds, where cuDNN runs."""

    rows: int
    length: int

    def suit_cudnn(self, size: int, dtype: torch.dtype, device: torch.device) -> bool:
        if self.length < _CUDNN_LEAST or self.length % _CUDNN_STEP or size not in (64, 128) or dtype.itemsize != 2:
            return False
        if device.type != "cuda" or not torch.backends.cuda.cudnn_sdp_enabled():
            return False
        return read_facts(device).capability == (9, 0) and not torch.are_deterministic_algorithms_enabled()

    def of(self, x: Tensor) -> Tensor:
        return x.view(self.rows, self.length, *x.shape[1:]).transpose(1, 2)


def _flat(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(0, 1).contiguous()


def forward(seen: Tensor | CausalRows, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """The result and each query's log-sum-exp. q, k and v are `[tokens, heads, size]`, each token's heads adjacent."""
    if isinstance(seen, CausalRows):
        out, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention.default(
            *map(seen.of, (q, k, v)), None, True, cudnn_faults.with_own_plans(0.0), True, scale=scale
        )
        return _flat(out), lse
    (tokens, heads, _), (launch, tile) = q.shape, _plans_for(q, k, v)[0]
    out, lse = q.new_empty(q.shape), q.new_empty((heads, tokens), dtype=torch.float32)
    launch(ceil_div(tokens, tile.queries) * heads, out, lse, q, k, v, seen, tokens, scale)
    return out, lse


def backward(
    seen: Tensor | CausalRows, q: Tensor, k: Tensor, v: Tensor, scale: float, out: Tensor, lse: Tensor, grad: Tensor
) -> list[Tensor]:
    """The gradients of q, k and v. They are contiguous, and `grad` must be."""
    if isinstance(seen, CausalRows):
        unused: Any = q.new_empty((), dtype=torch.int64)
        grads = torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default(
            *map(seen.of, (grad, q, k, v, out)), lse, unused, unused, None, None, None,
            seen.length, seen.length, cudnn_faults.with_own_plans(0.0), True, scale=scale,
        )  # fmt: skip
        return list(map(_flat, grads))
    tokens, (_, (queries, query_tile), (keys, key_tile)) = q.shape[0], _plans_for(q, k, v)
    dq, dk, dv, delta = q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape), torch.empty_like(lse)
    queries(ceil_div(tokens, query_tile.queries) * q.shape[1], dq, delta, grad, out, lse, q, k, v, seen, tokens, scale)
    keys(ceil_div(tokens, key_tile.keys) * k.shape[1], dk, dv, delta, grad, lse, q, k, v, seen, tokens, scale)
    return [dq, dk, dv]
