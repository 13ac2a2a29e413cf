"""Logits that are not computed until something needs their values.

A patched head returns `LazyLogits`. Casts, views, slices, scalar scaling and tanh give new lazy logits, and
`cross_entropy` on them runs `linear_cross_entropy`. Any other use computes the values, once. So label shifting,
`num_items_in_batch` and auxiliary losses all stay in the model's own code.

Each lazy tensor has a real autograd node. The fused loss's gradient goes around those nodes, unless a hook or a custom
`autograd.Function` is waiting for it there.

A hook on the logits, or a checkpoint that takes them as its input, makes them be computed. Two things differ from real
logits. A hook on their `grad_fn` does not see the fused loss's gradient, so put it on the tensor. A hook on a view may
run once for each part of the gradient, if the view was used before the hook was added or also feeds a custom
`autograd.Function`; put one that clips on a `clone()`.
"""

import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fusewright.hf import early_labels, logits_steps, sharded
from fusewright.hf.logits_source import LogitsSource
from fusewright.hf.logits_steps import Folded, Step
from fusewright.ops.cross_entropy.api import cross_entropy, linear_cross_entropy
from fusewright.ops.head import sharding
from fusewright.ops.head.chunks import expecting
from fusewright.runtime.autograd import forbid_second_derivative, keeps_graph
from fusewright.runtime.decisions import recorded
from fusewright.runtime.device import autocast_dtype

_GPU_BUDGET = 2**30
"""The op's largest default. Beside a model's activations it is small, and fewer chunks are faster."""

# What can be asked of lazy logits without their values: of the tensor, and of its place in the graph.
_LAYOUT = frozenset(
    "__len__ device dim dtype element_size get_device is_complex is_contiguous is_cpu is_cuda is_floating_point "
    "is_inference is_meta is_mps is_nested is_quantized is_sparse is_xpu itemsize layout nbytes ndim ndimension "
    "nelement numel requires_grad shape size stride".split()
)
_GRAPH = frozenset(
    "_backward_hooks _base _version grad grad_fn is_leaf output_nr register_hook retain_grad retains_grad".split()
)
_share_memory = torch._C._is_alias_of  # type: ignore[attr-defined]
_ZERO3 = object()
_DIFFERENTIATE = (torch.autograd.grad, torch.autograd.backward)


def _name(func: Any) -> str:
    """A method's name, or a property's. Setting a property has none, except as `register_hook` does it."""
    name: str = getattr(func, "__name__", "")
    if name not in ("__get__", "__set__"):
        return name
    attribute: str = getattr(func.__self__, "__name__", "")
    return attribute if name == "__get__" or attribute == "_backward_hooks" else ""


def _is_zero3_marking() -> bool:
    """ZeRO-3 marks a module's result for the backward pass with an `autograd.Function` whose forward is `detach`."""
    frame: Any = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("fusewright.", "torch.")):
        frame = frame.f_back
    return frame.f_code.co_name == "forward" and frame.f_globals.get("__name__", "").startswith(
        "deepspeed.runtime.zero."
    )


def _run_hooks(hooks: dict[int, Any], grad: Tensor) -> Tensor:
    for hook in list(hooks.values()):
        grad = changed if (changed := hook(grad)) is not None else grad
    return grad


class LazyLogits(Tensor):
    """A tensor without storage: a head's output, or a recorded step applied to other lazy logits."""

    _source: LogitsSource
    _parent: "LazyLogits | None"
    _step: Step
    _node: Any
    """The `grad_fn` it was made with, or `_ZERO3` if it gets that from ZeRO-3 afterwards."""
    _dense: Tensor | None

    @staticmethod
    def of(source: LogitsSource) -> "LazyLogits":
        shape = (*source.hidden.shape[:-1], source.classes)
        step = Step(lambda x: x, lambda f: f, torch.empty(shape, dtype=source.hidden.dtype, device="meta"))
        return _registered(_Head.apply(source, step, *source.tensors()))

    @classmethod
    @torch._disable_dynamo
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, _name(func)
        first = args[0] if args and isinstance(args[0], LazyLogits) else None
        with torch._C.DisableTorchFunctionSubclass():
            if first is not None and name in _LAYOUT:
                return func(first if first._dense is None else first._dense, *args[1:], **kwargs)
            if first is not None and name in _GRAPH:
                return first._ask_graph(name, func, args[1:], kwargs)
            if name == "__hash__":
                return id(first)
            if func in _DIFFERENTIATE or func is Tensor.backward:
                args, kwargs = tree_map_only(LazyLogits, LazyLogits._as_endpoint, (args, kwargs))
                return func(*args, **kwargs)
            if first is not None and first._may_stay_lazy():
                if name == "detach" and not torch.is_grad_enabled() and _is_zero3_marking():
                    marked = _wrap(first._source, first, logits_steps.copied(first._step.layout))
                    return _registered(marked, _ZERO3)
                if func is F.cross_entropy or func is cross_entropy:
                    if (loss := first._fused_loss(func, *args[1:], **kwargs)) is not None:
                        return loss
                elif step := logits_steps.record(func, first._step.layout, first.device, args[1:], kwargs):
                    return first if step.layout is first._step.layout else _registered(_Next.apply(step, first))
            if first is not None:
                hooked = first._source.watched
                first._source.note_reader(
                    "they have a hook" if hooked else f"{name or 'other code'} needs their values"
                )
            args, kwargs = tree_map_only(LazyLogits, LazyLogits._materialise, (args, kwargs))
            before = 0 if first is None or args[0].is_inference() else args[0]._version
        result = func(*args, **kwargs)
        if first is not None and args[0].requires_grad and torch.is_grad_enabled() and args[0]._version != before:
            with torch._C.DisableTorchFunctionSubclass():
                for alias in first._aliases():
                    _Rebase.apply(alias, alias._materialise())
        return result

    @classmethod
    @torch._disable_dynamo
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached from C++, under autograd, which has already linked the result to this tensor's node."""
        with torch._C.DisableTorchFunctionSubclass():
            args, kwargs = tree_map_only(LazyLogits, LazyLogits._read, (args, kwargs or {}))
        return func(*args, **kwargs)

    # Torch functions are off in the methods below, so that reading metadata costs nothing.

    def _aliases_parent(self) -> bool:
        return self._parent is not None and _share_memory(self._step.layout, self._parent._step.layout)

    def _aliases(self) -> list["LazyLogits"]:
        """The living lazy tensors that share this one's memory, itself included."""
        family = [lazy for reference in self._source.family if (lazy := reference()) is not None]
        return [lazy for lazy in family if _share_memory(lazy._step.layout, self._step.layout)]

    def _ask_graph(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        if self._dense is not None and not self.requires_grad:  # the caller may have made the values a leaf
            return func(self._dense, *args, **kwargs)
        # The hooks of FSDP and DeepSpeed prepare the backward pass. They must run, but they need no gradient.
        if name == "retain_grad" or (name == "register_hook" and not sharded.engine_of(*args, *kwargs.values())):
            self._source.watched = True
        result = func(self, *args, **kwargs)
        if self._dense is None or not self._dense._is_view():
            return result
        self._share_watchers(self._dense)
        if name == "grad" and self._dense.retains_grad and self._dense.grad is not None:
            return self._dense.grad if result is None else result + self._dense.grad
        return result

    def _share_watchers(self, view: Tensor) -> None:
        """A view's values hang from its parent's node, so the gradient of their uses does not pass through its own."""
        if self.retains_grad:
            view.retain_grad()
        if self._backward_hooks is not None and not view._backward_hooks:
            view.register_hook(partial(_run_hooks, self._backward_hooks))

    def _as_endpoint(self) -> Tensor:
        """What stands for it among the outputs or inputs of `autograd.grad` and `backward`."""
        self._source.watched = True
        return self._dense if self._dense is not None and (self._dense._is_view() or not self.requires_grad) else self

    def _chain(self) -> list["LazyLogits"]:
        """From the head's output to this one."""
        return [self] if self._parent is None else [*self._parent._chain(), self]

    def _may_stay_lazy(self) -> bool:
        return not self._computed() and not self._source.watched and self._source.is_in_its_region()

    def _computed(self) -> bool:
        """Whether its memory exists, and so may have been written to."""
        return self._dense is not None or (
            self._parent is not None and self._aliases_parent() and self._parent._computed()
        )

    def _values(self) -> Tensor:
        """The values it was made with, without a graph."""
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
                if self._parent is not None and self._aliases_parent() and self.grad_fn is self._node:
                    self._dense = self._step.apply(self._parent._materialise())
                    self._share_watchers(self._dense)
                else:
                    self._dense = _Attach.apply(self)
        return self._dense

    def _fused_loss(self, func: Any, target: Tensor, weight: Tensor | None = None, **options: Any) -> Any:
        """PyTorch's `cross_entropy` or ours, without the logits; or None if it must see them."""
        legacy = options.pop("size_average", None), options.pop("reduce", None)
        if legacy != (None, None) or self.dim() != 2 or type(target) is not Tensor or target.is_floating_point():
            return None
        chain, source = self._chain(), self._source
        for link in chain:
            if link._node is _ZERO3:
                link._node = link.grad_fn
                if link._node is not None:  # or it would turn the absent gradient into zeros of the logits' size
                    link._node.set_materialize_grads(False)
        if any(link.grad_fn is not link._node for link in chain) or not source.is_current():
            return None

        unfused = partial(
            func, target=target, weight=weight, **options | ({"return_metrics": False} if func is cross_entropy else {})
        )
        dtype = torch.float32 if func is cross_entropy or autocast_dtype(self) else self.dtype
        with (
            torch.set_grad_enabled(self.requires_grad and torch.is_grad_enabled()),
            torch.autocast(self.device.type, enabled=False),
            expecting(early_labels.counted_share(source.caller, options.get("ignore_index", -100))),
        ):
            folded = logits_steps.fold_all(Folded(*source.tensors()), (link._step for link in chain))
            if folded is None or (source.mesh is not None and folded.weight is not source.weight):
                return None
            outer = folded.outer * options.pop("logit_scale", 1.0)
            if folded.capped and (options.get("softcap") is not None or outer == 0):
                return None
            source.note_fused_loss()
            result = recorded(
                source.record,
                linear_cross_entropy,
                folded.hidden,
                source.spread(folded.weight),
                target,
                linear_bias=source.spread(folded.bias),
                weight=weight,
                logit_scale=outer * folded.inner,
                memory_budget=_GPU_BUDGET if self.is_cuda else None,
                **options | ({"softcap": abs(outer)} if folded.capped else {}),
            )
            loss = (result if isinstance(result, Tensor) else result.loss).to(dtype)
            loss = _Route.apply(loss, self, unfused) if loss.requires_grad else loss
            return loss if isinstance(result, Tensor) else result._replace(loss=loss)


def _wrap(source: LogitsSource, parent: LazyLogits | None, step: Step) -> LazyLogits:
    layout = step.layout
    lazy: LazyLogits = Tensor._make_wrapper_subclass(
        LazyLogits, layout.shape, layout.stride(), dtype=layout.dtype, device=source.hidden.device
    )
    lazy._source, lazy._parent, lazy._step, lazy._dense = source, parent, step, None
    return lazy


def _registered(lazy: LazyLogits, node: Any = None) -> LazyLogits:
    with torch._C.DisableTorchFunctionSubclass():
        lazy._node = node or lazy.grad_fn
    lazy._source.family.append(weakref.ref(lazy))
    return lazy


def _release(ctx: Any, grad: Tensor | None) -> Any:
    """What a node holds, which it drops as autograd drops saved tensors. Saving lazy logits would let an activation
    offloader compute them."""
    held = ctx.held
    if held is None and grad is not None:
        raise RuntimeError("Trying to backward through the graph a second time; pass retain_graph=True the first time")
    if not keeps_graph():
        ctx.held = None
    return held


class _Head(torch.autograd.Function):
    """The node of a head's output: the backward pass of a linear layer."""

    @staticmethod
    def forward(ctx: Any, source: LogitsSource, step: Step, *tensors: Tensor | None) -> LazyLogits:
        ctx.set_materialize_grads(False)
        ctx.held = source
        return _wrap(source, None, step)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        source, needs = _release(ctx, grad), ctx.needs_input_grad[2:]
        if grad is None:
            return (None,) * 5
        weight = source.weight if source.is_current() else source.parameters()[0]
        rows = grad.reshape(-1, grad.shape[-1])
        if source.mesh is not None:
            rows = rows[:, (first := sharding.first_class(source.mesh, source.classes)) : first + len(weight)]
        dhidden = (rows @ weight).view(source.hidden.shape) if needs[0] else None
        if source.mesh is not None and dhidden is not None:
            dhidden = sharding.all_reduce(dhidden, source.mesh.get_group())
        dweight = rows.t() @ source.hidden.reshape(rows.shape[0], -1) if needs[1] else None
        return None, None, dhidden, dweight, rows.sum(0) if needs[2] else None


class _Next(torch.autograd.Function):
    """The node of a recorded step."""

    @staticmethod
    def forward(ctx: Any, step: Step, parent: LazyLogits) -> LazyLogits:
        ctx.set_materialize_grads(False)
        ctx.step, ctx.held = step, parent
        return _wrap(parent._source, parent, step)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, Tensor | None]:  # type: ignore[override]
        parent = _release(ctx, grad)
        return None, None if grad is None else ctx.step.pull(grad, lambda: _Attach.apply(parent))


class _Route(torch.autograd.Function):
    """Joins the fused loss to the logits' nodes. They run with no gradient, which is all that FSDP's hooks need; but if
    the caller has put a hook on the logits since the loss was taken, the real gradient goes that way instead."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, lazy: LazyLogits, unfused: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.held, ctx.unfused = lazy, unfused
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:  # type: ignore[override]
        lazy = _release(ctx, grad)
        if not lazy._source.watched:
            with torch._C.DisableTorchFunctionSubclass():
                hooks = [hook for link in lazy._chain() for hook in (link._backward_hooks or {}).values()]
            # DeepSpeed's hook may also divide by the steps of accumulation, which it can as well do here.
            scaling = {place: hook for place, hook in enumerate(hooks) if sharded.engine_of(hook) == "deepspeed"}
            return _run_hooks(scaling, grad), None, None
        lazy._source.note_reader("they have a hook")
        forbid_second_derivative("linear_cross_entropy")
        with torch._C.DisableTorchFunctionSubclass(), torch.enable_grad():
            values = lazy._values().detach().requires_grad_()
            return None, torch.autograd.grad(ctx.unfused(values.float()), values, grad.float())[0], None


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
