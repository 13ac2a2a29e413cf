"""The causal depthwise convolution in plain PyTorch: its definition, and the backend of last resort."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops import packing
from fusewright.ops.common import compute_dtype


class ConvolutionOptions(NamedTuple):
    silu: bool
    final_state: bool


def causal_conv1d(
    options: ConvolutionOptions,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    initial: Tensor | None,
    cu_seqlens: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """Each sequence gets its state put in front of it, and then one plain convolution serves them all."""
    wide, (batch, length, width), taps = compute_dtype(x.dtype), x.shape, weight.shape[1]
    sequences = batch if cu_seqlens is None else cu_seqlens.shape[0] - 1
    past = x.new_zeros((sequences, taps, width), dtype=wide) if initial is None else initial.mT.to(wide)
    if cu_seqlens is None:
        rows = torch.cat([past, x.to(wide)], 1)
        final = rows[:, length:]
    else:
        packing.check_bounds(cu_seqlens, length)
        tokens = packing.locate(cu_seqlens, length)
        position = torch.arange(length, device=x.device)
        places = position + taps * torch.searchsorted(tokens.bounds[:-1], position, right=True)
        windows = torch.arange(sequences * taps, device=x.device).reshape(sequences, taps)
        targets = torch.cat([(tokens.bounds[:-1, None] + windows).flatten(), places])
        sources = torch.cat([past.reshape(1, sequences * taps, width), tokens.only_real(x).to(wide)], 1)
        rows = torch.zeros_like(sources).index_copy(1, targets, sources)
        final = rows[0].index_select(0, (tokens.bounds[1:, None] + windows).flatten()).reshape(past.shape)

    count, weight = rows.shape[1] - taps, weight.to(wide)
    y = rows[:, taps:] * weight[:, -1]
    for tap in range(taps - 1):
        y = torch.addcmul(y, rows[:, tap + 1 : tap + 1 + count], weight[:, tap])
    y = y if bias is None else y + bias.to(wide)
    y = F.silu(y) if options.silu else y
    if cu_seqlens is not None:
        y = tokens.only_real(y.index_select(1, (places - taps).clamp(min=0)))
    if not options.final_state:
        return y.to(x.dtype), None
    return y.to(x.dtype), final.mT.to(x.dtype, memory_format=torch.contiguous_format, copy=True)
