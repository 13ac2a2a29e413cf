"""The two passes of attention over flat tokens, for a caller that keeps what lies between them."""

from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.ops.attention import cudnn_faults
from fusewright.ops.attention import interval_kernels as kernels
from fusewright.runtime.device import is_capturing, read_facts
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
    64: (Tile(128, 64, 8, 3), Tile(128, 64, 8, 3), Tile(64, 64, 4, 3)),
    128: (Tile(128, 64, 8, 3), Tile(128, 64, 8, 3), Tile(64, 64, 4, 2)),
    256: (Tile(64, 64, 4, 2), Tile(64, 32, 4, 2), Tile(32, 64, 8, 2)),
}
"""By head size: for the forward pass, the gradient of q, and those of k and v. Measured on an H100."""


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


def _causal(rows: int, length: int, device: torch.device) -> Tensor:
    token = torch.arange(rows * length, dtype=torch.int32, device=device)
    start = token - token % length
    return torch.stack([start, token + 1, token, start + length], 1)


_lasting_causal = lru_cache(maxsize=2)(_causal)


class Intervals(NamedTuple):
    """Which keys each query sees."""

    bounds: Tensor | None
    """As the kernels take them, or None for causal rows."""
    rows: int
    length: int

    def bounds_for(self, q: Tensor) -> Tensor:
        if self.bounds is not None:
            return self.bounds
        return (_causal if is_capturing(q) else _lasting_causal)(self.rows, self.length, q.device)

    def suit_cudnn(self, q: Tensor) -> bool:
        if self.bounds is not None or self.length < _CUDNN_LEAST or self.length % _CUDNN_STEP:
            return False
        if not (q.is_cuda and q.itemsize == 2 and q.shape[2] in (64, 128) and torch.backends.cuda.cudnn_sdp_enabled()):
            return False
        return read_facts(q.device).capability == (9, 0) and not torch.are_deterministic_algorithms_enabled()

    def as_rows(self, x: Tensor) -> Tensor:
        return x.view(self.rows, self.length, *x.shape[1:]).transpose(1, 2)


def _flat(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(0, 1).contiguous()


def forward(seen: Intervals, q: Tensor, k: Tensor, v: Tensor, scale: float, cudnn: bool) -> tuple[Tensor, Tensor]:
    """The result and each query's log-sum-exp. q, k and v are `[tokens, heads, size]`, each token's heads adjacent."""
    if cudnn:
        out, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention.default(
            *map(seen.as_rows, (q, k, v)), None, True, cudnn_faults.with_own_plans(0.0), True, scale=scale
        )
        return _flat(out), lse
    (tokens, heads, _), (launch, tile) = q.shape, _plans_for(q, k, v)[0]
    out, lse = q.new_empty(q.shape), q.new_empty((heads, tokens), dtype=torch.float32)
    launch(ceil_div(tokens, tile.queries) * heads, out, lse, q, k, v, seen.bounds_for(q), tokens, scale)
    return out, lse


def backward(
    seen: Intervals, q: Tensor, k: Tensor, v: Tensor, scale: float, cudnn: bool, out: Tensor, lse: Tensor, grad: Tensor
) -> list[Tensor]:
    """The gradients of q, k and v. They are contiguous, and `grad` must be."""
    if cudnn:
        unused: Any = q.new_empty((), dtype=torch.int64)
        grads = torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default(
            *map(seen.as_rows, (grad, q, k, v, out)), lse, unused, unused, None, None, None,
            seen.length, seen.length, cudnn_faults.with_own_plans(0.0), True, scale=scale,
        )  # fmt: skip
        return list(map(_flat, grads))
    tokens, bounds, (_, (queries, query_tile), (keys, key_tile)) = q.shape[0], seen.bounds_for(q), _plans_for(q, k, v)
    dq, dk, dv, delta = q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape), torch.empty_like(lse)
    queries(
        ceil_div(tokens, query_tile.queries) * q.shape[1], dq, delta, grad, out, lse, q, k, v, bounds, tokens, scale
    )
    keys(ceil_div(tokens, key_tile.keys) * k.shape[1], dk, dv, delta, grad, lse, q, k, v, bounds, tokens, scale)
    return [dq, dk, dv]
