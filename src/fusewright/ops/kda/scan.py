"""Carries the state from chunk to chunk: the one step of the torch backend that is not parallel over chunks.

Its backward pass is written out, so that autograd keeps one state a chunk, and the compiler never sees the loop.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.ops.common import without_autocast
from fusewright.runtime.autograd import Tensors, differentiable


class _Options(NamedTuple):
    packed: bool


def _restarts(starts: Tensor, chunks: int) -> tuple[Tensor, Tensor]:
    """For each chunk: its sequence, and whether it is that one's first."""
    chunk = torch.arange(chunks, device=starts.device)
    owner = torch.searchsorted(starts[:-1], chunk, right=True) - 1
    return owner[:, None], starts[owner] == chunk


def _forward(
    options: _Options, w: Tensor, u: Tensor, keys: Tensor, decay: Tensor, initial: Tensor, starts: Any, dry: bool
) -> tuple[list[Tensor], list[Tensor]]:
    """R = U - W S, then S = decay ⊙ S + keysᵀ R, over `[chunks, B, heads, ...]`. Returns S on entry, and R."""
    entries, residuals = u.new_empty((*w.shape[:3], w.shape[-1], u.shape[-1])), u.new_empty(u.shape)
    if dry:
        return [entries, residuals], []
    owner, first = _restarts(starts, len(w)) if options.packed else (starts, starts)
    state = initial[:1] if options.packed else initial
    with without_autocast(w):
        for chunk in range(len(w)):
            if options.packed:
                state = torch.where(first[chunk], initial.index_select(0, owner[chunk]), state)
            entries[chunk] = state
            residuals[chunk] = u[chunk] - w[chunk] @ state
            if chunk + 1 < len(w):
                state = torch.addcmul(keys[chunk].mT @ residuals[chunk], decay[chunk], state)
    return [entries, residuals], []


def _backward(
    options: _Options, grads: Sequence[Tensor], saved: Sequence[Any], needs: Sequence[bool], dry: bool
) -> Tensors:
    w, keys, decay, initial, starts, entries, residuals = saved
    if dry:
        return *(t.new_empty(t.shape) for t in (w, residuals, keys, decay, initial)), None
    dentries, dresiduals = (grad.clone(memory_format=torch.contiguous_format) for grad in grads)
    dkeys, ddecay = keys.new_zeros(keys.shape), decay.new_zeros(decay.shape)
    first = _restarts(starts, len(w))[1] if options.packed else starts
    with without_autocast(w):
        for chunk in reversed(range(len(w))):
            if chunk + 1 < len(w):
                dexit = torch.where(first[chunk + 1], 0, dentries[chunk + 1]) if options.packed else dentries[chunk + 1]
                dresiduals[chunk] += keys[chunk] @ dexit
                dentries[chunk].addcmul_(decay[chunk], dexit)
                dkeys[chunk] = residuals[chunk] @ dexit.mT
                ddecay[chunk] = (dexit * entries[chunk]).sum_to_size(decay.shape[1:])
            dentries[chunk] -= w[chunk].mT @ dresiduals[chunk]
        dw = -(dresiduals @ entries.mT)
    dinitial = dentries[:, 0].index_select(0, starts[:-1]) if options.packed else dentries[0].clone()
    return dw, dresiduals, dkeys, ddecay, dinitial, None


_scan = differentiable(
    "kda_scan",
    inputs=6,
    options=_Options,
    forward=_forward,
    save=lambda inputs, outputs, _: (inputs[0], *inputs[2:], *outputs),
    backward=_backward,
    second_derivative="",
)


def scan(w: Tensor, u: Tensor, keys: Tensor, decay: Tensor, initial: Tensor, starts: Tensor | None) -> Sequence[Tensor]:
    """With `starts`, the batch is 1, and the state restarts from `initial[i]` at chunk `starts[i]`."""
    if torch._C._are_functorch_transforms_active():
        raise NotImplementedError("the chunked delta rule does not support torch.func; use torch.autograd")
    return _scan(_Options(starts is not None), w, u, keys, decay, initial, starts)
