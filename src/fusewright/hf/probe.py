"""Tools for running a small CPU stand-in of a module, and for comparing what it does with a formula."""

import dis
import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from fusewright.hf.parallel import AROUND
from fusewright.hf.recipe import FP8, HANDLE, OFFLOAD, REDUCE, SLOTS, Declined, is_replaced
from fusewright.runtime.autograd import saved_tensor_hooks

SCALES = (1.0, 1e-3, 1e-6, 100.0, 1e4)
"""A wrong epsilon shows only at small inputs, and a clamp only at large ones."""

_BASE_STATE = frozenset(nn.Module().__dict__)
_WRAPPERS = frozenset(
    {*SLOTS, AROUND, HANDLE, REDUCE, FP8, OFFLOAD, "_hf_hook", "_compiled_call_impl", "_kernel_repo"}
) | frozenset(
    "ds_id ds_recompute_parameters ds_grads_remaining applied_pre_backward_ref_cnt pre_bwd_fn post_bwd_fn "
    "_original_parameters _external_params ds_external_parameters".split()
)
"""What Accelerate, the compiler, the hub's kernels and DeepSpeed keep on a module. Its own code reads none of it."""
_LAYOUT_OPS = frozenset(
    "_to_copy _unsafe_view alias cat clone copy detach empty empty_like expand lift_fresh permute reshape "
    "scalar_tensor select slice split split_with_sizes squeeze stack t transpose unbind unsqueeze view".split()
)
_ARITHMETIC_OPS = frozenset("add div mul neg pow reciprocal rsub square sub".split())


@contextmanager
def sandbox() -> Iterator[None]:
    """Seeded, on the CPU, with gradients and without autocast, whatever the caller has set. The RNG is put back.

    An unpickled module is probed in its first call, where a checkpoint must see neither the tensors nor the operators.
    """
    with (
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x) if saved_tensor_hooks() else nullcontext(),
        _disable_current_modes(),
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.device("cpu"),
    ):
        torch.default_generator.manual_seed(0)
        yield


def random_leaf(*shape: int, scale: float = 1.0, mean: float = 0.0) -> Tensor:
    return ((torch.randn(shape, dtype=torch.float32) + mean) * scale).requires_grad_()


def settings(module: nn.Module) -> dict[str, Any]:
    return {k: v for k, v in module.__dict__.items() if k not in _BASE_STATE and k not in _WRAPPERS}


def shell(module: nn.Module) -> nn.Module:
    """A copy with the same settings, and no parameters, buffers, children or hooks."""
    copy = object.__new__(type(module))
    nn.Module.__init__(copy)
    copy.__dict__.update(settings(module))
    if copy.__dict__.get("gradient_checkpointing") is True:  # a probe would see each call twice
        copy.__dict__["gradient_checkpointing"] = False
    if functions := copy.__dict__.get("_kernel_funcs"):  # new ones run the PyTorch code, and not a GPU's hub kernel
        copy.__dict__["_kernel_funcs"] = {name: type(function)() for name, function in functions.items()}
    return copy


def with_forward(module: nn.Module, forward: Callable[..., Any]) -> nn.Module:
    """A shell whose call runs `forward`."""
    copy = shell(module)
    copy.__dict__["forward"] = forward
    return copy


def stand_in(module: nn.Module, replace: Callable[[str, nn.Module], nn.Module] | None = None) -> nn.Module:
    """A copy with the same settings, random parameters and buffers, and no hooks. `replace` makes its children."""
    copy = shell(module)
    for name, parameter in module._parameters.items():
        copy._parameters[name] = None if parameter is None else nn.Parameter(random_leaf(*parameter.shape))
    for name, buffer in module._buffers.items():
        copy._buffers[name] = None if buffer is None else random_leaf(*buffer.shape).detach().to(buffer.dtype)
    for name, child in module._modules.items():
        copy._modules[name] = None if child is None else replace(name, child) if replace else stand_in(child)
    return copy


def linear_widths(module: nn.Module) -> tuple[int, int] | None:
    """The input and output width of a linear layer, or of a wrapper such as LoRA's."""
    sizes = getattr(module, "in_features", None), getattr(module, "out_features", None)
    return (sizes[0], sizes[1]) if isinstance(sizes[0], int) and isinstance(sizes[1], int) else None


def linear_children(module: nn.Module) -> dict[str, tuple[int, int]]:
    """The `linear_widths` of each child that has them, by its name."""
    return {name: widths for name, child in module.named_children() if (widths := linear_widths(child))}


class Call(NamedTuple):
    name: str
    given: Tensor
    returned: Tensor


class Stub(nn.Module):
    """Stands for a child. It notes its input, and returns its entry in `pool`, or that input if it has none."""

    def __init__(self, name: str, pool: dict[str, Tensor], calls: list[Call]) -> None:
        super().__init__()
        self.name, self.pool, self.calls = name, pool, calls

    def forward(self, x: Tensor) -> Tensor:
        self.calls.append(Call(self.name, x, self.pool[self.name] if self.name in self.pool else x.view_as(x)))
        return self.calls[-1].returned


def fingerprint(module: nn.Module) -> Hashable:
    """Equal for modules whose stand-ins behave alike, so that one probe serves them all."""

    def setting(value: Any) -> Hashable:
        return repr(value) if isinstance(value, (int, float, str, tuple, type(None))) else id(value)

    values = [(k, setting(v)) for k, v in settings(module).items()]
    tensors = [(k, None if t is None else t.shape) for k, t in (module._parameters | module._buffers).items()]
    children = [(k, None if child is None else fingerprint(child)) for k, child in module._modules.items()]
    return type(module), is_replaced(module), *values, *tensors, *children


def parameter_names(function: Callable[..., Any]) -> tuple[list[str], int]:
    """The names that can be passed by position, and how many of them are required."""
    kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    named = [p for p in inspect.signature(function).parameters.values() if p.kind in kinds]
    return [p.name for p in named], sum(p.default is p.empty for p in named)


def takes_keywords(function: Callable[..., Any]) -> bool:
    return any(p.kind is p.VAR_KEYWORD for p in inspect.signature(function).parameters.values())


def reads_keywords(function: Callable[..., Any]) -> bool:
    """Whether the code under any decorators has a `**kwargs`, and does something with it."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None:
        return takes_keywords(function)
    name = inspect.getargs(code).varkw
    # From Python 3.13 on, one instruction may load two variables.
    loaded = [step.argval for step in dis.get_instructions(code) if "LOAD_FAST" in step.opname]
    return name is not None and (name in code.co_cellvars or any(name in _as_tuple(value) for value in loaded))


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


class Trace(TorchDispatchMode):
    """Records the operators that run. Numbers can agree at every probed input while the operators tell otherwise."""

    def __init__(self) -> None:
        super().__init__()
        self.ops: list[str] = []
        self.floats: set[float] = set()
        self.tensor_products = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        self.ops.append(name.removesuffix("_"))
        self.floats.update(value for value in args if type(value) is float)
        self.tensor_products += self.ops[-1] == "mul" and all(isinstance(a, Tensor) and a.dim() for a in args[:2])
        return func(*args, **(kwargs or {}))

    def require_only(self, allowed: str) -> None:
        """Declines unless every operator is layout, arithmetic or named in `allowed`."""
        if others := sorted(set(self.ops) - _LAYOUT_OPS - _ARITHMETIC_OPS - set(allowed.split())):
            raise Declined(f"it also runs {', '.join(others)}, which the fused op would drop")


def close(found: Any, wanted: Tensor, tolerance: float = 2e-5) -> bool:
    """Empty or infinite results would agree with any formula, so they agree with none."""
    if not isinstance(found, Tensor) or found.shape != wanted.shape or not wanted.numel():
        return False
    found, wanted = found.detach().double(), wanted.detach().double()
    return bool((found - wanted).norm() <= tolerance * wanted.norm() < torch.inf)


def same_function(found: Any, wanted: Tensor, leaves: Sequence[Tensor]) -> bool:
    """Whether two results agree, and their gradients too."""
    if not close(found, wanted) or not found.requires_grad or not wanted.any():
        return False
    upstream = torch.randn_like(wanted)
    theirs, ours = (
        torch.autograd.grad(result, leaves, upstream.to(result.dtype), retain_graph=True, materialize_grads=True)
        for result in (found, wanted)
    )
    return all(close(a, b, 1e-4) for a, b in zip(theirs, ours, strict=True))
