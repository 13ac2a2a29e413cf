"""A differentiable function as two CUDA graphs, one for each pass.

Inputs are copied in and results copied out, so no caller holds a graph's memory; `late_products` spares the large
gradients that copy. Parameters are read where they lie. What the forward graph saves stays in its pool, so a recording
serves one pass at a time.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.runtime import carried, graphs, late_products
from fusewright.runtime.autograd import direct_apply, forbid_second_derivative, keeps_graph
from fusewright.runtime.copies import Copies

Function = Callable[[Sequence[Tensor], Sequence[Tensor]], Tensor]
"""Of its inputs and its parameters."""


class Pools:
    """The memory that a device's recordings share.

    A forward graph's temporaries may lie where a later recording keeps what it saved, but never an earlier one. So it
    may run only while no recording from itself onwards awaits its backward pass. Backward graphs keep nothing.
    """

    def __init__(self) -> None:
        self.forward, self.backward = graphs.new_pool(), graphs.new_pool()
        self.count = 0
        self._leases: list[tuple[int, weakref.ref[_Lease]]] = []
        """By rising index, since only a free recording runs."""

    def is_free(self, index: int) -> bool:
        leases = self._leases
        while leases and leases[-1][1]() is None:
            leases.pop()
        return not leases or leases[-1][0] < index

    def is_leased(self, index: int) -> bool:
        return any(leased == index and lease() is not None for leased, lease in self._leases)

    def lease(self, index: int) -> "_Lease":
        lease = _Lease()
        self._leases.append((index, weakref.ref(lease)))
        return lease


class _Lease:
    """Lives as long as autograd may ask for the backward pass."""


def places(tensors: Sequence[Tensor]) -> list[Any]:
    return [(t.data_ptr(), t.dtype, t.shape, t.stride(), t.requires_grad) for t in tensors]


def _unmoved(now: list[Any], before: list[Any]) -> bool:
    """A weight that was frozen between the passes, as by PEFT's `set_adapter`, is still where the graph reads it."""
    return now == before or all(one[:-1] == other[:-1] for one, other in zip(now, before, strict=True))


def _forward(function: Function, inputs: Sequence[Tensor], parameters: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """The result and its leaves. They are new ones, so the caller's hooks and gradients are left alone."""
    inputs = [t.detach().requires_grad_(t.requires_grad) for t in inputs]
    parameters = [graphs.unowned(t).requires_grad_(t.requires_grad) for t in parameters]
    caches = torch.is_autocast_cache_enabled()
    try:
        torch.set_autocast_cache_enabled(False)  # a cached cast would be missing from the graph
        with torch.enable_grad():
            return function(inputs, parameters), [t for t in (*inputs, *parameters) if t.requires_grad]
    finally:
        torch.set_autocast_cache_enabled(caches)


def _backward(y: Tensor, leaves: Sequence[Tensor], dy: Tensor) -> Sequence[Any]:
    with torch.autograd.set_multithreading_enabled(False), torch.autocast(y.device.type, enabled=False):
        return torch.autograd.grad(y, leaves, dy, retain_graph=True, allow_unused=True)


def can_record(function: Function, inputs: Sequence[Tensor], parameters: Sequence[Tensor]) -> bool:
    """Also compiles and loads whatever the two passes need."""

    def rehearse() -> bool:
        y, leaves = _forward(function, inputs, parameters)
        return isinstance(y, Tensor) and all(grad is not None for grad in _backward(y, leaves, torch.zeros_like(y)))

    return graphs.can_record(rehearse, inputs[0].device)


class Recording:
    def __init__(
        self, function: Function, inputs: Sequence[Tensor], parameters: Sequence[Tensor], pools: Pools
    ) -> None:
        device = inputs[0].device

        def forward() -> tuple[Any, ...]:
            copies = [torch.empty_like(t).requires_grad_(t.requires_grad) for t in inputs]
            return copies, *_forward(function, copies, parameters)

        def backward() -> tuple[Any, ...]:
            dy = torch.empty_like(y)
            with late_products.collected(leaves) as products:
                return dy, _backward(y, leaves, dy), products

        with carried.between_graphs() as self.carried:
            self.forward, (self.inputs, y, leaves) = graphs.record(forward, pools.forward, device)
            self.backward, (dy, grads, products) = graphs.record(backward, pools.backward, device)
        self.y, self.dy, *self.grads = [graphs.unowned(t) for t in (y, dy, *grads) if t is not None]
        self.to_inputs, self.from_grads = Copies(self.inputs, inward=True), Copies(self.grads, inward=False)
        self.in_graph = [grad is not None for grad in grads]
        self.products = [p._replace(left=graphs.unowned(p.left), right=graphs.unowned(p.right)) for p in products]
        self.saved = y.view_as(y).grad_fn
        """Holds the memory that the backward graph reads.

        In PyTorch 2.11, the `grad_fn` of an `autograd.Function` does not keep the nodes before it. A view's does.
        """
        self.pools, self.index, self.places = pools, pools.count, places(parameters)
        kind = device.type
        self.autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        pools.count += 1

    def is_free(self) -> bool:
        return self.pools.is_free(self.index)

    def awaits_backward(self) -> bool:
        return self.pools.is_leased(self.index)

    def gradients(self, dy: Tensor) -> list[Tensor | None]:
        self.dy.copy_(dy)
        self.backward.replay()
        copies = iter(self.from_grads.clones())
        grads = [next(copies) if found else None for found in self.in_graph]
        for product in self.products:
            product.add_to(grads)
        return grads

    def run(self, function: Function, inputs: Sequence[Tensor], parameters: Sequence[Tensor]) -> Tensor:
        """It must be free, and its arguments like those that were recorded, with the parameters in the same places."""
        return _apply(self, function, *inputs, *parameters)  # type: ignore[no-any-return]


class Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recording: Recording, function: Function, *tensors: Tensor) -> Tensor:
        recording.to_inputs.copy(tensors)
        recording.forward.replay()
        ctx.lease = recording.pools.lease(recording.index)
        ctx.recording, ctx.function = recording, function
        ctx.save_for_backward(*tensors[len(recording.inputs) :])
        return recording.y.clone()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        forbid_second_derivative("a replayed layer")
        parameters, recording = ctx.saved_tensors, ctx.recording
        if _unmoved(places(parameters), recording.places):
            grads = iter(recording.gradients(dy))
        else:  # such as by FSDP, which frees them between the passes
            moved = [t.detach().requires_grad_(was[-1]) for t, was in zip(parameters, recording.places, strict=True)]
            with torch.autocast(*recording.autocast):
                y, leaves = _forward(ctx.function, recording.inputs, moved)
            grads = iter(_backward(y, leaves, dy))
        if not keeps_graph():
            ctx.lease = ctx.recording = ctx.function = None
        return tuple([next(grads) if needed else None for needed in ctx.needs_input_grad])


_apply = direct_apply(Replayed)
