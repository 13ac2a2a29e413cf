"""Logits that are not computed until something needs their values.

A patched head returns `LazyLogits`. Casts, views, slices, scalar scaling and tanh give new lazy logits, and
`F.cross_entropy` on them runs `linear_cross_entropy`. Any other use computes the values, once. So label shifting,
`num_items_in_batch` and auxiliary losses all stay in the model's own code.

Each lazy tensor has a real autograd node. The fused loss goes around those nodes, so it is taken only when nothing has
been attached to them; a custom `autograd.Function` or a hook gets its gradient through them.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fusewright.hf import logits_steps
from fusewright.hf.logits_source import LogitsSource
from fusewright.hf.logits_steps import Folded, Step
from fusewright.ops.cross_entropy.api import linear_cross_entropy
from fusewright.runtime.device import autocast_dtype

_METADATA_METHODS = frozenset(
    "__hash__ __len__ dim element_size get_device is_complex is_contiguous is_floating_point is_inference ndimension "
    "nelement numel register_hook retain_grad size stride".split()
)
_METADATA_PROPERTIES = frozenset(
    "_backward_hooks _base _version device dtype grad grad_fn is_cpu is_cuda is_leaf is_meta is_mps is_nested "
    "is_quantized is_sparse is_xpu itemsize layout nbytes ndim output_nr requires_grad retains_grad shape".split()
)


def _is_metadata(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        attribute = getattr(func.__self__, "__name__", "")
        return attribute in _METADATA_PROPERTIES if name == "__get__" else attribute == "_backward_hooks"
    return name in _METADATA_METHODS


class LazyLogits(Tensor):
    """A tensor without storage: a head's output, or a recorded step applied to other lazy logits."""

    _source: LogitsSource
    _parent: "LazyLogits | None"
    _step: Step
    _node: Any
    """The `grad_fn` it was born with."""
    _dense: Tensor | None

    @staticmethod
    def of(source: LogitsSource) -> "LazyLogits":
        shape = (*source.hidden.shape[:-1], source.weight.shape[0])
        step = Step(lambda x: x, lambda f: f, torch.empty(shape, dtype=source.hidden.dtype, device="meta"))
        return _born(_Head.apply(source, step, *source.tensors()))

    @classmethod
    @torch._disable_dynamo
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if _is_metadata(func):
                return func(*args, **kwargs)
            first = args[0] if args and isinstance(args[0], LazyLogits) else None
            if first is not None and not first._computed():
                if func is F.cross_entropy:
                    if (loss := first._fused_loss(*args[1:], **kwargs)) is not None:
                        return loss
                elif step := logits_steps.record(func, first._step.layout, first.device, args[1:], kwargs):
                    return first if step.layout is first._step.layout else _born(_Next.apply(step, first))
            args, kwargs = tree_map_only(LazyLogits, LazyLogits._materialise, (args, kwargs))
            before = 0 if first is None or args[0].is_inference() else args[0]._version
        result = func(*args, **kwargs)
        if first is not None and args[0].requires_grad and torch.is_grad_enabled() and args[0]._version != before:
            with torch._C.DisableTorchFunctionSubclass():
                _Rebase.apply(first, args[0])
        return result

    @classmethod
    @torch._disable_dynamo
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Reached from C++, under autograd, which has already linked the result to this tensor's node."""
        with torch._C.DisableTorchFunctionSubclass():
            args, kwargs = tree_map_only(LazyLogits, LazyLogits._read, (args, kwargs or {}))
        return func(*args, **kwargs)

    # Torch functions are off in the methods below, so that reading metadata costs nothing.

    def _aliases_parent(self) -> bool:
        return self._parent is not None and self._step.layout._is_view()

    def _computed(self) -> bool:
        """Whether its memory exists, and so may have been written to."""
        return self._dense is not None or (
            self._parent is not None and self._aliases_parent() and self._parent._computed()
        )

    def _hooks(self) -> list[Any]:
        return list((self._backward_hooks or {}).values())

    def _is_watched(self) -> bool:
        """Whether someone else's code expects the gradient to pass through this tensor."""
        return self.grad_fn is not self._node or self.retains_grad or bool(self._hooks())

    def _values(self) -> Tensor:
        """The values it was born with, without a graph."""
        if self._parent is None:
            return self._source.logits()
        with torch.no_grad():
            return self._step.apply(self._parent._values())

    def _read(self) -> Tensor:
        return self._materialise().detach() if self._computed() else self._values()

    def _materialise(self) -> Tensor:
        if self._dense is None:
            # The result is kept, so it needs its graph even if this first reader does not.
            with torch.inference_mode(self.is_inference()), torch.set_grad_enabled(self.requires_grad):
                if self._parent is not None and self._aliases_parent() and not self._is_watched():
                    self._dense = self._step.apply(self._parent._materialise())
                else:
                    self._dense = self._compute()
        return self._dense

    def _compute(self) -> Tensor:
        """A new tensor with a graph. The steps before this one are not kept."""
        parent = self._parent
        if parent is None or self._is_watched() or parent._computed():
            return _Attach.apply(self)  # type: ignore[no-any-return]
        with torch.autocast(self.device.type, enabled=False):
            return self._step.apply(parent._compute())

    def _fused_loss(self, target: Tensor, weight: Tensor | None = None, **options: Any) -> Tensor | None:
        """`F.cross_entropy` without the logits, or None if it must see them."""
        legacy = options.pop("size_average", None), options.pop("reduce", None)
        if legacy != (None, None) or self.dim() != 2 or type(target) is not Tensor or target.dtype is not torch.int64:
            return None
        chain = [self]
        while chain[0]._parent is not None:
            chain.insert(0, chain[0]._parent)
        # A sharding wrapper's hook gathers parameters before the backward pass. It must run, but needs no gradient.
        hooked = [link for link in chain if link._hooks()]
        if any(not getattr(h, "__module__", "").startswith("torch.distributed") for x in hooked for h in x._hooks()):
            return None
        if any(link.grad_fn is not link._node or link.retains_grad for link in chain) or not self._source.is_current():
            return None

        dtype = torch.float32 if autocast_dtype(self) else self.dtype
        with (
            torch.set_grad_enabled(self.requires_grad and torch.is_grad_enabled()),
            torch.autocast(self.device.type, enabled=False),
        ):
            folded = Folded(*self._source.tensors())
            for link in chain:
                if (following := link._step.fold(folded)) is None:
                    return None
                folded = following
            loss = linear_cross_entropy(
                folded.hidden,
                folded.weight,
                target,
                linear_bias=folded.bias,
                weight=weight,
                softcap=abs(folded.outer) if folded.capped else None,
                logit_scale=folded.outer * folded.inner,
                **options,
            ).to(dtype)
            return _Anchor.apply(loss, *hooked) if hooked else loss  # type: ignore[no-any-return]


def _wrap(source: LogitsSource, parent: LazyLogits | None, step: Step) -> LazyLogits:
    layout = step.layout
    lazy: LazyLogits = Tensor._make_wrapper_subclass(
        LazyLogits, layout.shape, layout.stride(), dtype=layout.dtype, device=source.hidden.device
    )
    lazy._source, lazy._parent, lazy._step, lazy._dense = source, parent, step, None
    return lazy


def _born(lazy: LazyLogits) -> LazyLogits:
    with torch._C.DisableTorchFunctionSubclass():
        lazy._node = lazy.grad_fn
    return lazy


class _Head(torch.autograd.Function):
    """The node of a head's output: the backward pass of a linear layer."""

    @staticmethod
    def forward(ctx: Any, source: LogitsSource, step: Step, *tensors: Tensor | None) -> LazyLogits:
        ctx.set_materialize_grads(False)
        ctx.source = source
        return _wrap(source, None, step)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        if grad is None:
            return (None,) * 5
        source, needs = ctx.source, ctx.needs_input_grad[2:]
        weight = source.weight if source.is_current() else source.parameters()[0]
        rows = grad.reshape(-1, grad.shape[-1])
        dhidden = (rows @ weight).view(source.hidden.shape) if needs[0] else None
        dweight = rows.t() @ source.hidden.reshape(rows.shape[0], -1) if needs[1] else None
        return None, None, dhidden, dweight, rows.sum(0) if needs[2] else None


class _Next(torch.autograd.Function):
    """The node of a recorded step. It computes the step's input again, a cost that only watched logits pay."""

    @staticmethod
    def forward(ctx: Any, step: Step, parent: LazyLogits) -> LazyLogits:
        ctx.set_materialize_grads(False)
        ctx.step, ctx.parent = step, parent
        return _wrap(parent._source, parent, step)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, Tensor | None]:
        if grad is None:
            return None, None
        with torch._C.DisableTorchFunctionSubclass(), torch.enable_grad():
            before = ctx.parent._values().detach().requires_grad_()
            return None, torch.autograd.grad(ctx.step.apply(before), before, grad)[0]


class _Attach(torch.autograd.Function):
    """Real values whose gradient goes to the lazy tensor's node."""

    @staticmethod
    def forward(ctx: Any, lazy: LazyLogits) -> Tensor:
        return lazy._values().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:  # type: ignore[override]
        return grad


class _Rebase(torch.autograd.Function):
    """After a write to the real values, sends the lazy tensor's gradient through that write."""

    @staticmethod
    def forward(ctx: Any, lazy: LazyLogits, dense: Tensor) -> LazyLogits:
        ctx.mark_dirty(lazy)
        return lazy

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:  # type: ignore[override]
        return None, grad


class _Anchor(torch.autograd.Function):
    """Puts lazy logits into the loss's graph with no gradient, so that their hooks run."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, *hooked: LazyLogits) -> Tensor:
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return grad, *[None] * (len(ctx.needs_input_grad) - 1)
