"""The public causal depthwise convolution: validation, then dispatch."""

from typing import Any, Literal

import torch
from torch import Tensor

from fusewright.ops import packing
from fusewright.ops.common import check_choice, check_companion, check_device, check_float
from fusewright.ops.convolution.reference import ConvolutionOptions
from fusewright.ops.split import Group, Pieces, pieces_for
from fusewright.runtime.dispatch import Backend, Op
from fusewright.runtime.triton_support import opaque_refusal, triton_refusal

_MAX_TAPS = 16


def _triton_refusal(
    options: ConvolutionOptions,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    initial: Tensor | None,
    cu_seqlens: Tensor | None,
) -> str | None:
    if weight.shape[1] > _MAX_TAPS:
        return f"it keeps the taps in registers, and takes up to {_MAX_TAPS}"
    return triton_refusal(x, weight, bias, initial) or (None if cu_seqlens is None else opaque_refusal(cu_seqlens))


CONVOLUTION = Op(
    "causal_conv1d",
    Backend("triton", 20, "fusewright.ops.convolution.launchers:causal_conv1d", _triton_refusal),
    Backend("torch", 0, "fusewright.ops.convolution.reference:causal_conv1d"),
)


def _earlier_tokens(pieces: Pieces, x: Tensor, taps: int) -> Tensor:
    """The pieces' initial states, from the last tokens of each rank. Every rank reads some, so that all take part in
    the backward pass."""
    split = pieces.split
    tails = split.gathered(torch.nn.functional.pad(x[:, -taps:], (0, 0, max(taps - split.own, 0), 0)))
    places = [(rank, -back) for rank in range(split.rank) for back in range(min(taps, split.lengths[rank]), 0, -1)]
    past = torch.stack([tails[rank, :, column] for rank, column in ([(0, 0)] * taps + places)[-taps:]], 2)
    is_own = torch.arange(taps, 0, -1, device=x.device) <= pieces.before[:, None, None]
    return pieces.initial(torch.where(is_own, past, 0))


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: Literal["silu", "swish"] | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    group: Group = None,
) -> tuple[Tensor, Any]:
    """Convolves each channel with its own last few tokens. Returns `(y, final_state)`, both in x's dtype.

    The triton backend takes up to 16 taps, and any batch or token stride without a copy. Decoding a token gives the
    bits of one long pass.

    Args:
        x: `[B, T, D]`.
        weight: `[D, W]` or `[D, 1, W]`. The last tap multiplies the current token.
        initial_state: `[N, D, W]`, the last W inputs of each of N sequences. The final state is None unless asked for.
        cu_seqlens: `[N + 1]` boundaries of the sequences packed into a batch of 1. None of them sees another.
        group: the process group over which the sequences are split, as in `chunk_kda`.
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
    check_choice("activation", activation, (None, "silu", "swish"))
    options = ConvolutionOptions(activation is not None, bool(output_final_state))
    if group is not None:
        pieces = pieces_for(group, x, cu_seqlens, initial_state is not None or options.final_state)
        rest = weight.reshape(width, taps), bias, _earlier_tokens(pieces, x, taps), pieces.cu_seqlens
        return CONVOLUTION(options, packing.end_to_end(x), *rest)[0].view(x.shape), None
    # The built-in backends check the boundaries' values themselves. A registered one is handed checked arguments.
    sequences = packing.count_sequences(cu_seqlens, "x", x, check_values=bool(CONVOLUTION.registered))
    check_companion("initial_state", initial_state, (sequences, width, taps), "x", x)
    public = (x, weight, bias, activation, initial_state, output_final_state, cu_seqlens, group)
    args = (options, x, weight.reshape(width, taps), bias, initial_state, cu_seqlens)
    if CONVOLUTION.registered and (result := CONVOLUTION.offer(public, *args)) is not None:
        return result
    return CONVOLUTION(*args)
