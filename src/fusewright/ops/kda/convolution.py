"""The causal depthwise convolution: validation, dispatch, and its definition in plain PyTorch."""

from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.common import check_choice, check_companion, check_device, check_float, compute_dtype
from fusewright.ops.kda import packing
from fusewright.runtime.dispatch import Backend, Op


class ConvolutionOptions(NamedTuple):
    silu: bool
    final_state: bool


def reference(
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


CONVOLUTION = Op("causal_conv1d", Backend("torch", 0, "fusewright.ops.kda.convolution:reference"))


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: Literal["silu"] | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Any]:
    """Convolves each channel with its own last few tokens. Returns `(y, final_state)`, both in x's dtype.

    Args:
        x: `[B, T, D]`.
        weight: `[D, W]` or `[D, 1, W]`. The last tap multiplies the current token.
        initial_state: `[N, D, W]`, the last W inputs of each of N sequences. The final state is None unless asked for.
        cu_seqlens: `[N + 1]` boundaries of the sequences packed into a batch of 1. None of them sees another.
    """
    check_float("x", x)
    check_float("weight", weight, 2)
    if x.dim() != 3:
        raise ValueError(f"x has shape {tuple(x.shape)}; it must be [batch, tokens, channels]")
    width, taps = x.shape[2], weight.shape[-1]
    if taps == 0 or weight.shape not in ((width, taps), (width, 1, taps)):
        raise ValueError(
            f"weight has shape {tuple(weight.shape)}; for x of shape {tuple(x.shape)} it must be [{width}, taps]"
        )
    check_device("weight", weight, "x", x)
    check_companion("bias", bias, (width,), "x", x)
    check_choice("activation", activation, (None, "silu"))
    sequences = packing.count_sequences(cu_seqlens, "x", x)
    check_companion("initial_state", initial_state, (sequences, width, taps), "x", x)
    options = ConvolutionOptions(activation == "silu", bool(output_final_state))
    public = (x, weight, bias, activation, initial_state, output_final_state, cu_seqlens)
    args = (options, x, weight.reshape(width, taps), bias, initial_state, cu_seqlens)
    if CONVOLUTION.guests and (result := CONVOLUTION.offer(public, *args)) is not None:
        return result
    return CONVOLUTION(*args)
