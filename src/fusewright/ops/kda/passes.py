"""The forward and backward passes of the GPU backends, from their steps."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusewright.ops.kda.kernels.launchers import Gradients, Steps, Work
from fusewright.ops.kda.options import DeltaOptions, needs_gradient
from fusewright.runtime.autograd import Tensors, differentiable
from fusewright.runtime.launch import dense_like

_INPUTS = 9


def _forward(kind: type[Steps], options: DeltaOptions, *tensors: Any, dry: bool) -> tuple[list[Tensor], list[Tensor]]:
    steps, kept = kind(options, tensors), not options.recompute
    o, final = dense_like(steps.v), steps.new_state() if options.final_state else None
    work = None if options.recurrent else steps.new_work(kept or options.entry_states, kept)
    if not dry:
        if work is None:
            steps.decode(o, final)
        else:
            steps.prepare(work)
            steps.scan(work, o, final)
        steps.clear_padding(o)
    outputs = [x for x in (o, final, work.states if work and options.entry_states else None) if x is not None]
    if not (work and kept):
        return outputs, []
    return outputs, [*work, o.new_empty(0)] if steps.reads_output() else list(work)  # the mark is for `_save`


def _save(inputs: Sequence[Any], outputs: list[Tensor], kept: list[Tensor]) -> Tensors:
    buffers = len(Work._fields)
    return *inputs, outputs[0] if len(kept) > buffers else None, *kept[:buffers]


def _backward(
    kind: type[Steps], options: DeltaOptions, grads: Sequence[Tensor], saved: Sequence[Any], needs: Sequence[bool],
    dry: bool,
) -> Tensors:  # fmt: skip
    q, k, v, g, beta, a_log, dt_bias, initial, bounds = inputs = saved[:_INPUTS]
    if dry:
        return [dense_like(x) if needed else None for x, needed in zip(inputs, needs, strict=True)]
    steps = kind(options, inputs)
    if options.recompute:
        o, work = dense_like(v), steps.new_work(True, True)
        steps.prepare(work)
        steps.scan(work, o, None)
    else:
        o, work = saved[_INPUTS], Work(*saved[_INPUTS + 1 :])

    dstates, dupdates = torch.empty_like(work.states), torch.empty_like(work.errors)
    dinitial = steps.new_state() if needs[7] else None
    steps.scan_backward(work, grads[0], grads[1] if options.final_state else None, dinitial, dstates, dupdates)
    partials = steps.buffer(2, g.shape[3], dtype=torch.float32) if needs[5] or needs[6] else None
    if partials is not None and bounds is not None:
        partials.zero_()  # for the idle slots
    dq, dk = (x.new_empty((*v.shape[:3], steps.key)) for x in (q, k))
    found = Gradients(dq, dk, dense_like(v), dense_like(g), dense_like(beta), partials)
    steps.gradients(work, o, grads[0], dstates, dupdates, found)
    steps.clear_padding(*found[:5])

    if steps.heads != q.shape[2]:
        dq, dk = (x.unflatten(2, (q.shape[2], steps.heads // q.shape[2])).sum(3) for x in (dq, dk))
    da_log = ddt_bias = None
    if partials is not None:
        by_bias, by_rate = partials.sum(0).unbind(1)
        da_log = by_rate.sum(1).to(a_log.dtype).reshape(a_log.shape) if needs[5] else None
        ddt_bias = by_bias.contiguous().to(dt_bias.dtype).reshape(dt_bias.shape) if needs[6] else None
    return dq, dk, *found[2:5], da_log, ddt_bias, None if dinitial is None else dinitial.to(initial.dtype), None


def _entry_states(steps: Steps, states: Tensor) -> Tensor:
    """From the slots to the caller's chunks, which may be longer. Packed ones wait for the device to count them."""
    size, chunk = steps.options.chunk_size, steps.chunk
    if steps.bounds is None:
        states = states.unflatten(0, (steps.batch, (steps.tokens + chunk - 1) // chunk))[:, :: size // chunk]
    else:
        bounds = steps.bounds.long()
        counts = (bounds.diff() + size - 1) // size
        owner = torch.repeat_interleave(counts)
        within = torch.arange(len(owner), device=owner.device) - (counts.cumsum(0) - counts)[owner]
        states = states[bounds[owner] // chunk + owner + within * (size // chunk)][None]
    states = states[..., : steps.key, : steps.value]
    return (states.mT if steps.options.v_first else states).to(steps.k.dtype).contiguous()


def backend_of(name: str, kind: type[Steps]) -> Callable[..., tuple[Tensor | None, ...]]:
    """A function like `reference.delta_rule`."""
    op = differentiable(
        name,
        inputs=_INPUTS,
        options=DeltaOptions,
        forward=partial(_forward, kind),
        save=_save,
        backward=partial(_backward, kind),
        second_derivative="",
    )

    def run(options: DeltaOptions, *tensors: Any) -> tuple[Tensor | None, ...]:
        options = options._replace(recurrent=False) if needs_gradient(tensors) else options._replace(recompute=True)
        o, *states = op(options, *tensors)
        entries = _entry_states(kind(options, tensors), states[-1]) if options.entry_states else None
        return o, states[0] if options.final_state else None, entries

    return run


delta_rule = backend_of("delta_rule", Steps)
