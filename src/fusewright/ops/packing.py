"""Packed sequences: checks on `cu_seqlens`, and where each token goes. Nothing here waits for the device.

Tokens before the first boundary or after the last belong to no sequence. They are padding, and their outputs are zero.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fusewright.ops.common import check_device


def end_to_end(x: Tensor) -> Tensor:
    """`[B, T, ...]` as `[1, B * T, ...]`."""
    return x if x.shape[0] == 1 else x.flatten(0, 1)[None]


def count_sequences(
    cu_seqlens: Tensor | None, name: str, x: Tensor, check_values: bool = True, label: str = "cu_seqlens"
) -> int:
    """For x of shape `[B, T, ...]`. A caller that turns `check_values` off owes the check of `check_bounds`."""
    if cu_seqlens is None:
        return x.shape[0]
    if not isinstance(cu_seqlens, Tensor) or cu_seqlens.dtype not in (torch.int32, torch.int64):
        kind = cu_seqlens.dtype if isinstance(cu_seqlens, Tensor) else type(cu_seqlens).__name__
        raise TypeError(f"{label} is {kind}; pass an int32 or int64 tensor")
    if cu_seqlens.dim() != 1 or cu_seqlens.shape[0] < 2:
        raise ValueError(f"{label} has shape {tuple(cu_seqlens.shape)}; it must be [sequences + 1]")
    if x.shape[0] != 1:
        raise ValueError(f"{name} has shape {tuple(x.shape)}; with cu_seqlens, pack the sequences into a batch of 1")
    check_device(label, cu_seqlens, name, x)
    if check_values:
        check_bounds(cu_seqlens, x.shape[1], label)
    return cu_seqlens.shape[0] - 1


def check_bounds(cu_seqlens: Tensor, tokens: int, label: str = "cu_seqlens") -> Tensor:
    """Bad boundaries raise; on a GPU or in a trace they assert. It returns them `tamed`."""
    right = (cu_seqlens == (safe := tamed(cu_seqlens, tokens))).all()
    if cu_seqlens.is_cuda or torch.compiler.is_compiling():
        assert_valid(right)
    elif not cu_seqlens.is_meta and not right:
        raise ValueError(f"{label} is {cu_seqlens.tolist()}; it must not decrease, and must lie in [0, {tokens}]")
    return safe


def assert_valid(verdict: Tensor) -> None:
    torch._assert_async(verdict, "fusewright: cu_seqlens must not decrease, and must lie within the tokens")


def tamed(cu_seqlens: Tensor, tokens: int) -> Tensor:
    """Boundaries that are safe to index with, whatever was passed."""
    return cu_seqlens.long().clamp(0, tokens).cummax(0).values


class Tokens(NamedTuple):
    bounds: Tensor
    """`[N + 1]`."""
    real: Tensor
    """`[T]`: whether each token is in a sequence."""
    sequence: Tensor
    """`[T]`: which one. Padding names the nearest."""

    def only_real(self, x: Tensor) -> Tensor:
        """Zeros the padding of `[1, T, ...]`, which may hold anything, NaN included."""
        return torch.where(self.real.reshape(1, x.shape[1], *[1] * (x.dim() - 2)), x, 0)


def locate(cu_seqlens: Tensor, tokens: int) -> Tokens:
    bounds = tamed(cu_seqlens, tokens)
    passed = torch.searchsorted(bounds, torch.arange(tokens, device=bounds.device), right=True)
    return Tokens(bounds, (passed > 0) & (passed < bounds.shape[0]), (passed - 1).clamp(0, bounds.shape[0] - 2))


class Chunks(NamedTuple):
    """Each sequence starts a new chunk, and has at least one. Their count is a bound that the host knows."""

    total: int
    starts: Tensor
    """`[N + 1]`: each sequence's first chunk, then the first spare one."""
    slots: Tensor
    """`[T]`: each token's place among the chunks' rows. Padding goes past their end."""


def into_chunks(tokens: Tokens, size: int) -> Chunks:
    bounds, length = tokens.bounds, tokens.real.shape[0]
    count = length // size + bounds.shape[0] - 1
    each = ((bounds.diff() + size - 1) // size).clamp(min=1)
    starts = torch.cat([each.new_zeros(1), each.cumsum(0)])
    position = torch.arange(length, device=bounds.device)
    slots = position + (starts * size - bounds)[tokens.sequence]
    return Chunks(count, starts, torch.where(tokens.real, slots, count * size))
