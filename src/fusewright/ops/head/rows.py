"""The loop over chunks of whole rows of logits, for `linear_cross_entropy` and `linear_jsd` on every backend.

For each chunk of tokens: one product makes the logits, the backend's row step turns them in place into their gradient,
and two more products turn that into the input's and the weight's. With a scalar loss all of this happens in the
forward pass, and the backward pass only scales the results. Otherwise the upstream gradient differs between tokens,
so the backward pass makes the logits again.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast, get_type_hints

import torch
from torch import Tensor

from fusewright.ops.common import compute_dtype
from fusewright.ops.head.checks import SECOND_DERIVATIVE, refuse_transforms
from fusewright.ops.head.chunks import accumulate, chunk_tokens, padded, project, rows_worth_gathering
from fusewright.runtime.autograd import Tensors, differentiable, keeps_graph


class Chunk(NamedTuple):
    """Some tokens' inputs, and where their results go."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    counted: Tensor
    target: Tensor
    """What each token is compared with: a label, or a teacher's hidden state."""
    shared: Sequence[Any]
    """The loss's other tensors."""
    upstream: Sequence[Tensor] | None
    """The gradient of each differentiable result, or None if no gradient is wanted."""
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

    chunk: Callable[[Any, Chunk], None]
    rescale: Callable[[Tensor, Tensor, Tensor], Any]
    """(source, factor, out). `out` may be `source`."""
    scratch: Callable[[Any, torch.dtype], int]
    """The bytes that `chunk` allocates for each logit, at most."""
    lean: bool = False
    """Whether a large chunk needs far fewer. By default it may then take the room of the weight's float32 sum."""


class _Settings(NamedTuple):
    budget: int
    dtype: torch.dtype
    traced: bool
    input_grad: bool
    weight_grad: bool
    bias_grad: bool


def through_logits(rows: Callable[[Any, Chunk], None], options: Any, chunk: Chunk) -> None:
    """The usual chunk. `rows` fills the results from the logits, and overwrites those with their gradient if wanted."""
    logits = chunk.logits
    project(chunk.x, chunk.weight, chunk.bias, logits)
    rows(options, chunk)
    if chunk.dx is not None:
        torch.mm(logits, chunk.weight, out=chunk.dx)
    if chunk.dweight is not None:
        accumulate(chunk.dweight, logits.t(), chunk.x, chunk.first)
    if chunk.dbias is not None:
        chunk.dbias.add_(logits.sum(0, dtype=chunk.dbias.dtype))


def rescale_in_torch(source: Tensor, factor: Tensor, out: Tensor) -> None:
    if out is source and source.is_cpu and factor == 1:
        return
    # In slices, and with a one-element factor so that it is not rounded to the source's dtype first.
    for part, out_part in zip(source.split(4096), out.split(4096), strict=True):
        torch.mul(part, factor.reshape(1), out=out_part)


def _sweep(
    steps: Steps,
    result_count: int,
    options: Any,
    tensors: Sequence[Any],
    upstream: Sequence[Tensor] | None,
    wants: Sequence[bool],
    dry: bool,
) -> tuple[list[Tensor], list[Tensor | None]]:
    """The per-token results, and the gradients of input, weight and bias, the last two perhaps still wide."""
    x, weight, bias, counted, target, *shared = tensors
    wide, dry = compute_dtype(x.dtype), dry or x.is_meta
    live = None if dry or options.traced else rows_worth_gathering(counted)
    tokens = x.shape[0] if live is None else live.shape[0]
    bytes_per_logit = x.element_size() + steps.scratch(options, x.dtype)
    size = 0 if dry else chunk_tokens(tokens, weight, bytes_per_logit, options.budget)
    if steps.lean and not (dry or options.budget) and wants[1] and x.dtype is not wide and tokens <= 2 * x.shape[1]:
        size = max(tokens, 1)

    results = [x.new_empty(tokens, dtype=wide) for _ in range(result_count)]
    dx = (x.new_empty if live is None else x.new_zeros)(x.shape) if wants[0] else None
    # One chunk needs no accumulator. A trace always takes one, so that no dtype depends on the token count.
    total_dtype = wide if options.traced or size < tokens else x.dtype
    dweight = (x.new_empty if dry or tokens else x.new_zeros)(weight.shape, dtype=total_dtype) if wants[1] else None
    dbias = x.new_zeros(weight.shape[0], dtype=wide) if wants[2] else None
    if dry:
        return results, [dx, dweight, dbias]

    classes = weight.shape[0]
    buffer = x.new_empty(size, padded(classes))
    for start in range(0, tokens, size):
        span = slice(start, start + size)
        rows = span if live is None else live[span]
        inputs = x[rows]
        chunk = Chunk(
            inputs,
            weight,
            bias,
            counted[rows],
            target[rows],
            shared,
            [grad[rows] for grad in upstream] if upstream is not None and any(wants) else None,
            logits=buffer[: inputs.shape[0], :classes],
            results=[part[span] for part in results],
            dx=None if dx is None else dx[span] if live is None else x.new_empty(inputs.shape),
            dweight=dweight,
            dbias=dbias,
            first=start == 0,
        )
        steps.chunk(options, chunk)
        if dx is not None and live is not None:
            dx[rows] = chunk.dx

    if live is not None:
        results = [part.new_zeros(x.shape[0]).index_copy_(0, live, part) for part in results]
    return results, [dx, dweight, dbias]


def chunked_loss(
    name: str, options_type: Any, steps: Steps, *, shared: int, results: int
) -> Callable[..., tuple[Tensor, ...]]:
    """Builds `loss(options, budget, factors, x, weight, bias, counted, target, *shared)`, with per-token results.

    Given `factors`, the first result is instead a scalar: the sum of each leading result, times its factor.
    """
    fields = get_type_hints(options_type) | get_type_hints(_Settings)
    all_options = cast(Any, NamedTuple)(options_type.__name__, list(fields.items()))
    no_gradients = (None,) * (2 + shared)

    def forward(options: Any, factors: Tensor | None, *tensors: Any, dry: bool) -> tuple[list[Tensor], list[Tensor]]:
        if factors is None:
            return _sweep(steps, results, options, tensors, None, (False, False, False), dry)[0], []
        upstream = [factor.expand(tensors[0].shape[0]) for factor in factors]
        found, grads = _sweep(steps, results, options, tensors, upstream, options[-3:], dry)
        terms = [part.sum() * factor for part, factor in zip(found, factors, strict=False)]
        return [sum(terms[1:], terms[0]), *found[1:]], [grad for grad in grads if grad is not None]

    def save(inputs: Tensors, outputs: list[Tensor], extras: list[Tensor]) -> Tensors:
        return inputs[1:] if inputs[0] is None else extras

    def backward(
        options: Any, grads: Sequence[Tensor], saved: Sequence[Any], needs: Sequence[bool], dry: bool
    ) -> Tensors:
        if grads[0].dim() == 1:
            found = _sweep(steps, results, options, saved, grads, needs[1:4], dry)[1]
            return None, *(None if grad is None else grad.to(options.dtype) for grad in found), *no_gradients

        # Our own buffers may be scaled in place, unless a second backward pass will read them.
        reuse = not options.traced and not keeps_graph()
        stored = iter(saved)

        def scaled(grad: Tensor) -> Tensor:
            out = grad if reuse and grad.dtype is options.dtype else torch.empty_like(grad, dtype=options.dtype)
            if not dry:
                steps.rescale(grad, grads[0], out)
            return out

        return None, *(scaled(next(stored)) if wanted else None for wanted in options[-3:]), *no_gradients

    op = differentiable(
        name,
        inputs=6 + shared,
        options=all_options,
        forward=forward,
        save=save,
        backward=backward,
        second_derivative=SECOND_DERIVATIVE,
    )

    def loss(options: Any, budget: int, factors: Tensor | None, *tensors: Any) -> tuple[Tensor, ...]:
        refuse_transforms(name)
        wants = [torch.is_grad_enabled() and t is not None and t.requires_grad for t in tensors[:3]]
        chosen = all_options(*options, budget, tensors[0].dtype, torch.compiler.is_compiling(), *wants)
        return op(chosen, factors, *tensors)

    return loss
