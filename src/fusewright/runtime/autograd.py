"""Makes an `autograd.Function` and a custom op from one definition.

The custom op costs the host twice as much, so it is used only while `torch.compile` traces.
"""

from collections.abc import Callable, Sequence
from typing import Any, get_type_hints

import torch
from torch import Tensor

Tensors = Sequence[Tensor | None]

_SCHEMA_TYPES: dict[Any, str] = {
    bool: "bool",
    int: "SymInt",
    float: "float",
    str: "str",
    torch.dtype: "ScalarType",
    str | None: "str?",
    int | None: "SymInt?",
    Sequence[float]: "float[]",
}


def schema_of(inputs: int, options: Any) -> str:
    """A custom op's parameters: optional tensors, then the fields of a NamedTuple type."""
    fields = [f"{_SCHEMA_TYPES[kind]} {field}" for field, kind in get_type_hints(options).items()]
    return ", ".join([*(f"Tensor? tensor{i}" for i in range(inputs)), *fields])


def keeps_graph() -> bool:
    """Inside a backward pass: whether it was called with `retain_graph`."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def saved_tensor_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """The innermost hooks that are in force, such as activation checkpointing's, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def is_inside_a_checkpoint() -> bool:
    """Of the kind that is not reentrant. Its second run has other callers, and must save what the first did."""
    hooks = saved_tensor_hooks()
    return hooks is not None and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"


def saves_memory() -> bool:
    """Whether the caller gives time for memory: it takes no gradient, or is in either run of a checkpoint."""
    if torch._C._len_torch_dispatch_stack():  # selective checkpointing must see each operator
        return False
    return not torch.is_grad_enabled() or is_inside_a_checkpoint() or torch._C._current_graph_task_id() >= 0


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """The C entry point. The Python one around it only serves torch.func, so the caller must keep that away."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc, no-any-return]


_USE_TORCH = " Run under fusewright.use_backend('torch'), and patch with loss=False and experts=False."


def forbid_second_derivative(name: str, remedy: str = _USE_TORCH) -> None:
    """For a backward pass that autograd cannot see into, whose result would silently count as a constant."""
    if torch.is_grad_enabled():
        raise NotImplementedError(
            f"{name} has no second derivative, so backward cannot take create_graph=True.{remedy}"
        )


def differentiable(
    name: str,
    *,
    inputs: int,
    options: Any,
    forward: Callable[..., tuple[Any, ...]],
    save: Callable[[Any, list[Tensor], list[Tensor]], Tensors],
    backward: Callable[..., Tensors],
    second_derivative: str = _USE_TORCH,
    late: bool = False,
    compiles: bool = True,
) -> Callable[..., tuple[Tensor, ...]]:
    """Returns `op(options, *tensors) -> outputs`, for `inputs` optional tensors and a NamedTuple type of `options`.

    forward(options, *tensors, dry) -> (outputs, extras)
        Extras are new tensors that only the backward pass reads.
    save(tensors, outputs, extras) -> saved
    backward(options, grads, saved, needs, dry) -> a gradient, or None, for each tensor
        It gives a gradient wherever `needs` is true.

    With `dry=True` both allocate their results and compute nothing, which gives the compiler its shapes and strides.
    `second_derivative` is the advice in the error that `create_graph=True` gets. Unless it `compiles`, the op has no
    custom op, and must refuse to be traced.

    With `late`, `forward` also returns a function that fills the outputs, through `.data`. It runs once the tensors are
    saved, so that an activation checkpoint's second run, which stops there, leaves it out.
    """

    def whole(*args: Any, dry: bool) -> Any:
        outputs, extras, finish = forward(*args, dry=dry)
        finish()
        return outputs, extras

    complete = whole if late else forward

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, chosen: Any, *tensors: Tensor | None) -> tuple[Tensor, ...]:
            outputs, extras, *ctx.finish = forward(chosen, *tensors, dry=False)
            ctx.options = chosen
            ctx.save_for_backward(*save(tensors, outputs, extras))
            return tuple(outputs)

        @staticmethod
        def backward(ctx: Any, *grads: Tensor) -> Tensors:
            forbid_second_derivative(name, second_derivative)
            return None, *backward(ctx.options, grads, ctx.saved_tensors, ctx.needs_input_grad[1:], dry=False)

    # `grad_fn` prints its class's name.
    Function.__name__ = Function._backward_cls.__name__ = name
    apply = direct_apply(Function)
    custom_op: Any = _register(name, inputs, options, complete, save, backward) if compiles else None

    def apply_and_finish(*args: Any) -> Any:
        outputs = apply(*args)
        with torch.no_grad():
            outputs[0].grad_fn.finish.pop()()
        return outputs

    record = apply_and_finish if late else apply

    def op(chosen: Any, *tensors: Tensor | None) -> tuple[Tensor, ...]:
        if torch.compiler.is_compiling():
            return tuple(custom_op(*tensors, *chosen)[0])
        if torch.is_grad_enabled():
            for tensor in tensors:
                if tensor is not None and tensor.requires_grad:
                    return record(chosen, *tensors)  # type: ignore[no-any-return]
        return tuple(complete(chosen, *tensors, dry=False)[0])

    return op


def _register(
    name: str,
    inputs: int,
    options: Any,
    forward: Callable[..., Any],
    save: Callable[..., Tensors],
    backward: Callable[..., Tensors],
) -> Any:
    def run_forward(args: Sequence[Any], dry: bool) -> Any:
        return forward(options(*args[inputs:]), *args[:inputs], dry=dry)

    def run_backward(args: Sequence[Any], dry: bool) -> list[Tensor]:
        grads, saved, needs, *chosen = args
        results: list[Tensor] = []
        for grad, needed in zip(backward(options(*chosen), grads, saved, needs, dry=dry), needs, strict=True):
            if needed and grad is not None:  # a custom op's results may not alias each other
                shared = any(torch._C._is_alias_of(grad, other) for other in results)  # type: ignore[attr-defined]
                results.append(grad.clone() if shared else grad)
        return results

    def define(op_name: str, schema: str, run: Callable[[Sequence[Any], bool], Any]) -> Any:
        op = torch.library.custom_op(
            f"fusewright::{op_name}", lambda *args: run(args, False), mutates_args=(), schema=schema
        )
        op.register_fake(lambda *args: run(args, True))
        return op

    forward_op = define(name, f"({schema_of(inputs, options)}) -> (Tensor[], Tensor[])", run_forward)
    backward_op = define(
        f"{name}_backward",
        f"(Tensor[] grads, Tensor?[] saved, bool[] needs, {schema_of(0, options)}) -> Tensor[]",
        run_backward,
    )

    count = inputs

    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.options = inputs[count:]
        ctx.mark_non_differentiable(*output[1])
        ctx.save_for_backward(*save(inputs[:count], *output))

    def differentiate(ctx: Any, grads: list[Tensor], extra_grads: list[Tensor]) -> tuple[Tensor | None, ...]:
        needs = list(ctx.needs_input_grad[:count])
        results = iter(backward_op(grads, list(ctx.saved_tensors), needs, *ctx.options))
        return *(next(results) if needed else None for needed in needs), *(None for _ in ctx.options)

    forward_op.register_autograd(differentiate, setup_context=setup_context)
    return getattr(torch.ops.fusewright, name).default
