"""The one autograd node that runs a block's passes, between the padded rows and the flat tokens."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.ops.block import passes
from fusewright.ops.block.batch import Batch
from fusewright.ops.block.passes import Part, Tensors
from fusewright.ops.block.row_kernels import take
from fusewright.ops.common import without_autocast
from fusewright.runtime.autograd import direct_apply, forbid_second_derivative
from fusewright.runtime.replay import Replays


class _Call(NamedTuple):
    parts: Sequence[Part]
    batch: Batch | None
    given: Tensors
    """What attention reads of the batch."""
    replays: Replays | None

    def run(self, function: Callable[..., Tensors], option: Any, inputs: Tensors) -> Tensors:
        if self.replays is None:
            return function(self.parts, option, inputs | self.given)
        return self.replays.run(function, (self.parts, option), inputs | self.given)

    def flat(self, x: Tensor) -> Tensor:
        x = x.contiguous()
        return x.view(-1, x.shape[-1]) if self.batch is None or self.batch.order is None else take(x, self.batch.order)

    def padded(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        """Detached, since autograd lets no caller write to a view that a function returns."""
        x = x if self.batch is None or self.batch.order is None else take(x, self.batch.places)
        return x.view(*shape[:-1], x.shape[1]).detach()

    def results(self, found: Tensors, shape: Sequence[int]) -> tuple[Tensor, ...]:
        """It takes them out of `found`."""
        y, *cached = [found.pop(name) for name in passes.RESULTS if name in found]
        return self.padded(y, shape), *cached


class FusedBlock(torch.autograd.Function):
    """It keeps each part's activations or, if it `recomputes`, only its flat input and the tape's small entries."""

    @staticmethod
    def forward(ctx: Any, call: _Call, recomputes: bool, x: Tensor, *parameters: Tensor) -> tuple[Tensor, ...]:
        inputs: Tensors = {"x": call.flat(x)}
        kept = call.run(passes.forward, "little" if recomputes else "all", inputs)
        results = call.results(kept, x.shape)
        kept |= inputs if recomputes else {}
        ctx.set_materialize_grads(False)
        ctx.call = call, list(kept), x.shape, results[0].dtype
        # The parameters are read from the parts. Saving them lets autograd refuse one that has been written to.
        ctx.save_for_backward(*kept.values(), *parameters)
        return results

    @staticmethod
    def backward(ctx: Any, dy: Any, *dcached: Any) -> tuple[Tensor | None, ...]:
        forbid_second_derivative("a fused layer")
        (call, names, shape, dtype), saved, wanted = ctx.call, ctx.saved_tensors, ctx.needs_input_grad[3:]
        inputs = dict(zip(names, saved, strict=False))
        inputs["dy"] = call.flat(saved[0].new_zeros(shape, dtype=dtype) if dy is None else dy)
        inputs |= {name: grad for name, grad in zip(("dkeys", "dvalues"), dcached, strict=False) if grad is not None}
        with without_autocast(saved[0]):
            found = call.run(passes.backward, wanted, inputs)
        return None, None, call.padded(found["dx"], shape), *map(found.get, range(len(wanted)))


_apply = direct_apply(FusedBlock)


def run(
    parts: Sequence[Part], x: Tensor, batch: Batch | None = None, given: Tensors | None = None,
    recomputes: bool = False, replays: Replays | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The result in the shape of x. If attention `caches`, its flat keys and values follow."""
    call = _Call(parts, batch, given or {}, replays)
    with without_autocast(x):
        if torch.is_grad_enabled():
            parameters = passes.parameters_of(parts)
            if x.requires_grad or any([tensor.requires_grad for tensor in parameters]):
                return _apply(call, recomputes, x, *parameters)  # type: ignore[no-any-return]
        return call.results(call.run(passes.forward, "nothing", {"x": call.flat(x)}), x.shape)
