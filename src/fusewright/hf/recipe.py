"""What a recogniser returns."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from types import MethodType
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.nn.modules import module as shared
from torch.utils._python_dispatch import _disable_current_modes

from fusewright.hf import hub, parallel, sharded
from fusewright.runtime.decisions import Record, note
from fusewright.runtime.dispatch import trace_constant

HANDLE = "_replicate_for_data_parallel"
"""The attribute through which a patched module's `FusedForward` is found."""
REDUCE = "__reduce_ex__"
"""The attribute through which `copy.copy` reaches it."""
FP8 = "_fusewright_fp8"
"""The attribute that marks a module whose products are to run in FP8. Stored pickles hold it."""
OFFLOAD = "_fusewright_offload"
"""The same, for a stack whose layers' saved inputs go to host memory."""
SLOTS = ("forward", "_old_forward", parallel.INSIDE)
"""Accelerate's device hooks take `forward`, and call what was there through `_old_forward`."""
HOOK_STORES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
OWN_CODE = "the model's own code"
UNUSUAL = "its arguments or weights are not plain 16-bit or 32-bit tensors of the usual shapes"
PATCHED: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()
"""By `id`, which compiled code can hand to a `trace_constant` function where it cannot hand the module."""


class Declined(Exception):
    """The module looks like something fusewright fuses, but fusing it could change its behaviour."""


class Recipe(ABC):
    """How to run a recognised module. It holds no module, so equal modules and copies share one."""

    is_minor: ClassVar[bool] = False
    """Whether it saves so little that a module which cannot get it is not reported."""

    @property
    def probed(self) -> tuple[str, ...]:
        """The children whose settings it stands for, with "" for the module. After a change there it is made anew."""
        return ()

    def absorbed(self, record: Record) -> list[str]:
        """The children that were not called in a call with this record, since its kernels did their work."""
        return []

    @abstractmethod
    def __str__(self) -> str:
        """What the report says."""

    @abstractmethod
    def run(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """Replaces `module.forward`. A call unlike those that were probed goes to `stock_forward`."""

    def trace(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """Replaces `module.forward` under `torch.compile`, which fuses across modules if it sees their own code."""
        return stock_forward(module, *args, **kwargs)


Verdict = Recipe | str | None
"""A recipe, the reason for declining, or None for a module that is nothing fusewright fuses."""


def stock_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


def unfused(why: str, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    note(OWN_CODE, why)
    return stock_forward(module, *args, **kwargs)


class Waiting(Recipe):
    """For a module that is still to be probed: it was unpickled, or its weights are not there to give their shapes."""

    def __str__(self) -> str:
        return "to be recognised in its first call, when its weights are whole"

    def run(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return unfused("some of its weights are sharded away, so it cannot be probed", module, *args, **kwargs)


def patch_of(module: nn.Module) -> Any:
    """Its `FusedForward` or None, for the code which that class imports."""
    return getattr(module.__dict__.get(HANDLE), "__self__", None)


@trace_constant
def is_exporting() -> bool:
    """An exported program must run without fusewright. Inside a trace, some releases of Dynamo always say True."""
    return torch.compiler.is_exporting()


@trace_constant
def may_break_graph() -> bool:
    """False under `fullgraph=True` and `torch.export`, or if this PyTorch does not say."""
    try:
        from torch._dynamo.symbolic_convert import InstructionTranslator

        tracer = InstructionTranslator.current_tx()
        return not (tracer.one_graph or tracer.error_on_graph_break or tracer.export)
    except (ImportError, AttributeError):
        return False


@torch._disable_dynamo
def run_eagerly(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return patch_of(module).run_recipe(module, args, kwargs)


_FUSED_DTYPES = (torch.bfloat16, torch.float32, torch.float16)


def is_plain(value: Any) -> bool:
    """An ordinary tensor of a dtype that the kernels take: no DTensor, quantised tensor or tracing proxy."""
    return (type(value) is Tensor or type(value) is nn.Parameter) and value.dtype in _FUSED_DTYPES


def has_global_hooks() -> bool:
    forward = shared._global_forward_hooks or shared._global_forward_pre_hooks
    return bool(forward or shared._global_backward_hooks or shared._global_backward_pre_hooks)


def runs_hooks(module: nn.Module) -> bool:
    """Its own or global ones."""
    own = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(own) or has_global_hooks()


def has_hooks(module: nn.Module) -> bool:
    """Whether calling the module runs any hook or the compiler."""
    return module._compiled_call_impl is not None or runs_hooks(module)


def hooks_of(module: nn.Module | None) -> list[Any]:
    """Its own, or for None the global ones."""
    owner, prefix = (shared, "_global") if module is None else (module, "")
    return [hook for name in HOOK_STORES for hook in getattr(owner, prefix + name).values()]


def must_be_called(activation: nn.Module) -> bool:
    """Whether a module without weights has hooks. Those that ZeRO-3 puts on every module have nothing to fetch here."""
    if not has_hooks(activation):
        return False
    owners = set(map(sharded.engine_of, hooks_of(activation) + hooks_of(None)))
    return owners != {"deepspeed"} or activation._compiled_call_impl is not None


def recipe_of(module: Any) -> Recipe | None:
    """The recipe that a call of the module runs, unless a hook or a wrapper would see its input or its result."""
    fused: Any = getattr(getattr(module, "forward", None), "__self__", None)
    if fused is module or not hasattr(fused, "recognise_again") or has_hooks(module):
        return None
    fused.recognise_again()  # now, or a checkpoint's second run would choose differently
    return fused.recipe


def free_slot(module: nn.Module) -> str | None:
    """The attribute through which the class's forward or a hub kernel is reached, or None if other code is there."""
    state = module.__dict__
    if "forward" not in state:
        return "forward"
    stock = MethodType(type(module).forward, module)
    return next((slot for slot in SLOTS if state.get(slot) == stock or hub.kernel_in(module, state.get(slot))), None)


def is_replaced(module: nn.Module) -> bool:
    return free_slot(module) is None


def is_wrapped(state: dict[str, Any]) -> Any:
    """Whether a module's `__dict__` has hooks, the compiler or another forward. A step asks this a thousand times."""
    hooks = state["_forward_hooks"] or state["_forward_pre_hooks"] or state["_backward_hooks"]
    is_other = "forward" in state and not (FP8 in state and _has_our_forward(state))
    return hooks or state["_backward_pre_hooks"] or is_other or state.get("_compiled_call_impl")


def _has_our_forward(state: dict[str, Any]) -> bool:
    return HANDLE in state and getattr(state["forward"], "__self__", None) is state[HANDLE].__self__


def asks_for_fp8(module: nn.Module) -> bool:
    """Training mode counts too: a reentrant checkpoint's first run, and DPO's reference, must round as the rest do."""
    return FP8 in module.__dict__ and (module.training or torch.is_grad_enabled())


def is_linear(module: nn.Module) -> bool:
    return type(module).forward is nn.Linear.forward


def linear_parameters(module: Any) -> tuple[Any, Any] | None:
    """The plain weight and bias, if calling the module is `F.linear` on them, global hooks and FP8 aside."""
    if type(module) is not nn.Linear or is_wrapped(state := module.__dict__):
        return None
    weight, bias = state["_parameters"].get("weight"), state["_parameters"].get("bias", 0)
    return (weight, bias) if is_plain(weight) and (bias is None or is_plain(bias)) else None


class DtypeMemo(dict[tuple[Any, ...], torch.dtype]):
    """The stock code's result dtype for each mix of dtypes and autocast, learnt by running it once on one row."""

    def learn(self, key: tuple[Any, ...], run_stock: Callable[[], Tensor]) -> torch.dtype:
        # Unseen by dispatch modes, since selective checkpointing matches a pass's operators with its second run's.
        with torch.no_grad(), _disable_current_modes():
            self[key] = run_stock().dtype
        return self[key]
