"""The chunk loop of `linear_cross_entropy`, shared by its backends.

For each chunk of tokens: one product makes the logits, the backend's row step turns them in place into their gradient,
and two more products turn that into the input's and the weight's. With a scalar loss all of this happens in the
forward pass, and the backward pass only scales the results. Otherwise the upstream gradient differs between tokens,
so the backward pass makes the logits again.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.ops.common import compute_dtype
from fusewright.ops.cross_entropy.reference import LossOptions
from fusewright.runtime.autograd import Tensors, differentiable, keeps_graph
from fusewright.runtime.device import is_capturing, read_facts
from fusewright.runtime.dispatch import under_transform

_MIB = 2**20
_ALIGNMENT = 16
"""Rows of logits are padded to this many elements, since fast products and wide loads need aligned rows."""


class Chunk(NamedTuple):
    """Some tokens' inputs, and where their results go."""

    x: Tensor
    target: Tensor
    upstream: Sequence[Tensor] | None
    """The gradients of each token's loss and z term, or None if no gradient is wanted."""
    class_weight: Tensor | None
    weight: Tensor
    bias: Tensor | None
    logits: Tensor
    """Scratch, with padded rows."""
    results: Sequence[Tensor]
    dx: Tensor | None
    dweight: Tensor | None
    dbias: Tensor | None
    first: bool
    """Whether `dweight` is still unwritten."""


class Steps(NamedTuple):
    """What a backend supplies."""

    chunk: Callable[[LossOptions, Chunk], None]
    rescale: Callable[[Tensor, Tensor, Tensor], Any]
    """(source, factor, out). `out` may be `source`."""
    scratch: Callable[[LossOptions, torch.dtype], int]
    """The bytes that `chunk` allocates for each logit."""


class _Options(NamedTuple):
    ignore_index: int
    label_smoothing: float
    logit_scale: float
    softcap: float
    z_loss: bool
    accuracy: bool
    budget: int
    dtype: torch.dtype
    traced: bool
    input_grad: bool
    weight_grad: bool
    bias_grad: bool


def chunk_tokens(tokens: int, weight: Tensor, bytes_per_logit: int, budget: int) -> int:
    """The size of even chunks that fit `budget` bytes; 0 picks the default budget."""
    classes, hidden = weight.shape
    row = (classes + -classes % _ALIGNMENT) * bytes_per_logit
    if budget:
        most = max(1, budget // row)
    elif weight.device.type == "cpu":
        most = max(128, 16 * _MIB // row)
    else:
        # Each chunk reads and writes the weight's whole gradient, so few tokens would leave the products memory-bound.
        most = max(128, min(1024 * _MIB // row, max(256 * _MIB // row, 2 * hidden)))
    if most >= 256:
        most -= most % 128
    even = -(-tokens // max(1, -(-tokens // most)))
    return max(1, min(most, tokens, even + -even % 128))


def _counted_rows(options: _Options, target: Tensor) -> Tensor | None:
    """The rows worth computing, or None for all. This waits for the device, so a trace or a graph goes without."""
    if options.traced or is_capturing(target):
        return None
    counted = target != options.ignore_index
    return counted.nonzero()[:, 0] if int(counted.sum()) < 0.97 * target.shape[0] else None


def accumulate(total: Tensor, a: Tensor, b: Tensor, first: bool) -> None:
    """`total = a @ b` if `first`, else `total += a @ b`. `total` may be wider than a and b."""
    if total.dtype is a.dtype:
        total.addmm_(a, b, beta=0 if first else 1)
    elif read_facts(total.device).vendor == "nvidia":
        if first:
            torch.mm(a, b, out_dtype=total.dtype, out=total)
        else:
            torch.addmm(total, a, b, out_dtype=total.dtype, out=total)
    else:
        # Each term is rounded by itself, so the sum's relative error does not grow with the number of chunks.
        for part, rows in zip(total.split(4096), a.split(4096), strict=True):
            term = torch.mm(rows, b, out=rows.new_empty(part.shape))
            part.copy_(term) if first else part.add_(term)


def through_logits(rows: Callable[[LossOptions, Chunk], None], options: LossOptions, chunk: Chunk) -> None:
    """The usual chunk. `rows` fills the results from the logits, and overwrites those with their gradient if wanted."""
    logits = chunk.logits
    if chunk.bias is None:
        torch.mm(chunk.x, chunk.weight.t(), out=logits)
    else:
        torch.addmm(chunk.bias, chunk.x, chunk.weight.t(), out=logits)
    rows(options, chunk)
    if chunk.dx is not None:
        torch.mm(logits, chunk.weight, out=chunk.dx)
    if chunk.dweight is not None:
        accumulate(chunk.dweight, logits.t(), chunk.x, chunk.first)
    if chunk.dbias is not None:
        chunk.dbias.add_(logits.sum(0, dtype=chunk.dbias.dtype))


def _sweep(
    steps: Steps,
    options: _Options,
    tensors: Sequence[Any],
    upstream: Sequence[Tensor] | None,
    wants: Sequence[bool],
    dry: bool,
) -> tuple[list[Tensor], list[Tensor | None]]:
    """The three per-token results, and the gradients of input, weight and bias, the last two perhaps still wide."""
    x, target, class_weight, weight, bias = tensors
    loss_options, wide = LossOptions(*options[:6]), compute_dtype(x.dtype)
    dry = dry or x.is_meta
    live = None if dry else _counted_rows(options, target)
    tokens = x.shape[0] if live is None else live.shape[0]
    bytes_per_logit = x.element_size() + steps.scratch(loss_options, x.dtype)
    size = 0 if dry else chunk_tokens(tokens, weight, bytes_per_logit, options.budget)

    results = [x.new_empty(tokens, dtype=wide) for _ in range(3)]
    dx = (x.new_empty if live is None else x.new_zeros)(x.shape) if wants[0] else None
    # One chunk needs no accumulator. A trace always takes one, so that no dtype depends on the token count.
    total_dtype = wide if options.traced or size < tokens else x.dtype
    dweight = (x.new_empty if dry or tokens else x.new_zeros)(weight.shape, dtype=total_dtype) if wants[1] else None
    dbias = x.new_zeros(weight.shape[0], dtype=wide) if wants[2] else None
    if dry:
        return results, [dx, dweight, dbias]

    classes = weight.shape[0]
    buffer = x.new_empty(size, classes + -classes % _ALIGNMENT)
    for start in range(0, tokens, size):
        span = slice(start, start + size)
        rows = span if live is None else live[span]
        inputs = x[rows]
        chunk = Chunk(
            inputs,
            target[rows],
            [grad[rows] for grad in upstream] if upstream is not None and any(wants) else None,
            class_weight,
            weight,
            bias,
            logits=buffer[: inputs.shape[0], :classes],
            results=[part[span] for part in results],
            dx=None if dx is None else dx[span] if live is None else x.new_empty(inputs.shape),
            dweight=dweight,
            dbias=dbias,
            first=start == 0,
        )
        steps.chunk(loss_options, chunk)
        if dx is not None and live is not None:
            dx[rows] = chunk.dx

    if live is not None:
        results = [part.new_zeros(x.shape[0]).index_copy_(0, live, part) for part in results]
    return results, [dx, dweight, dbias]


def chunked_loss(name: str, steps: Steps) -> Callable[..., tuple[Tensor, ...]]:
    """Builds a backend of `linear_cross_entropy` for class indices.

    Given `factors`, which multiply the summed loss and the summed z term, its first result is the scalar loss.
    """

    def forward(options: _Options, *tensors: Any, dry: bool) -> tuple[list[Tensor], list[Tensor]]:
        x, factors = tensors[0], tensors[5]
        if factors is None:
            return _sweep(steps, options, tensors[:5], None, (False, False, False), dry)[0], []
        upstream = [factors[0].expand(x.shape[0]), factors[1].expand(x.shape[0])]
        (loss, z, correct), grads = _sweep(steps, options, tensors[:5], upstream, options[-3:], dry)
        total = loss.sum() * factors[0]
        if options.z_loss:
            total += z.sum() * factors[1]
        return [total, z, correct], [grad for grad in grads if grad is not None]

    def save(inputs: Tensors, outputs: list[Tensor], extras: list[Tensor]) -> Tensors:
        return inputs[:5] if inputs[5] is None else extras

    def backward(
        options: _Options, grads: Sequence[Tensor], saved: Sequence[Any], needs: Sequence[bool], dry: bool
    ) -> Tensors:
        if grads[0].dim() == 1:
            found = _sweep(steps, options, saved, grads[:2], (needs[0], needs[3], needs[4]), dry)[1]
            dx, dweight, dbias = (None if grad is None else grad.to(options.dtype) for grad in found)
            return dx, None, None, dweight, dbias, None

        # Our own buffers may be scaled in place, unless a second backward pass will read them.
        reuse = not options.traced and not keeps_graph()
        stored = iter(saved)

        def scaled(grad: Tensor) -> Tensor:
            out = grad if reuse and grad.dtype is options.dtype else torch.empty_like(grad, dtype=options.dtype)
            if not dry:
                steps.rescale(grad, grads[0], out)
            return out

        dx, dweight, dbias = (scaled(next(stored)) if wanted else None for wanted in options[-3:])
        return dx, None, None, dweight, dbias, None

    op = differentiable(name, inputs=6, options=_Options, forward=forward, save=save, backward=backward)

    def loss(
        options: LossOptions,
        x: Tensor,
        target: Tensor,
        class_weight: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        factors: Tensor | None,
        budget: int,
    ) -> tuple[Tensor, ...]:
        if under_transform():
            raise NotImplementedError(
                "linear_cross_entropy supports neither torch.func, forward mode nor torch.jit.trace; use cross_entropy"
            )
        wants = [torch.is_grad_enabled() and t is not None and t.requires_grad for t in (x, weight, bias)]
        chosen = _Options(*options, budget, x.dtype, torch.compiler.is_compiling(), wants[0], wants[1], wants[2])
        return op(chosen, x, target, class_weight, weight, bias, factors)

    return loss
