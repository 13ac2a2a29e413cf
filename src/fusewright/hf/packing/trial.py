"""Finds out whether a stack keeps documents apart, by running a CPU stand-in of the whole of it.

Layers mix tokens in many ways besides attention: convolutions, scans, shifts, pooled keys, hashed n-grams. The stand-in
has every layer at its real width, but no matrix, so it costs little for a model of any size and needs no other rank.
"""

import copy
import math
import warnings
from collections.abc import Callable
from contextvars import Context
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fusewright.hf import experts, probe, rebind, sharded
from fusewright.hf.attention.takeover import INTERFACE, AttentionRecipe
from fusewright.hf.delta.layer import DeltaRecipe
from fusewright.hf.packing.marks import MASK, POSITIONS
from fusewright.hf.packing.masks import takes_sdpa_masks
from fusewright.hf.recipe import patch_of
from fusewright.hf.report import without_numbers
from fusewright.hf.rotary import RotaryAttentionRecipe
from fusewright.runtime.dispatch import use_backend
from fusewright.runtime.errors import PatchError, first_line

_FIRST, _SECOND = 7, 10
"""The documents' lengths."""
UNMARKED = "fusewright_numbers"
"""For `Form.marks`: only the described mask and the delta rules learn of the documents, and the positions run on."""
_WRAPPED = "_fsdp_wrapped_module _checkpoint_wrapped_module _orig_mod base_layer original_module token_adapter".split()
"""The children through which FSDP, checkpointing, the compiler and PEFT reach the model's own modules."""
OTHER_MIXING = ", by another way than attention or a delta rule"
_OWN_REFUSAL = "keep packed sequences apart without"
"""In transformers' error for a layer that needs a kernel library. The real call then has that library, or raises."""


class Form(NamedTuple):
    """What may matter about a call."""

    rows: int
    """1 or 2."""
    width: int
    """Of `inputs_embeds`, or 0 for ids."""
    marks: str
    """`position_ids`, or `seq_idx` for a call that marks its documents without them."""
    mask: str
    """"", "padding" or "whole"."""
    implementation: str
    compiled: bool
    caches: bool


def _random_weight(shape: torch.Size) -> Tensor:
    """Random values. Those of a large tensor share memory along its diagonals."""
    if len(shape) < 2:
        return 1 + torch.randn(shape).float() / 4
    large = math.prod(shape) > 2**16
    values = torch.randn(sum(shape) if large else math.prod(shape)).float() / shape[-1] ** 0.5
    return values.as_strided(shape, [1] * len(shape)) if large else values.view(shape)


class _WithoutMatrices(TorchFunctionMode):
    """Linear layers and lookups treat each token alone. So do these, which read a few of the weights."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.embedding:
            return args[1][args[0]] * args[1].shape[1] ** 0.5
        if func is nn.functional.linear and len(args) > 1 and args[1].dim() == 2:
            x, weight = args[:2]
            sources = (torch.arange(len(weight)) * 7 + int(weight[0, 0].abs() * 1e6)) % weight.shape[1]
            return x[..., sources] * weight[:, 0] * weight.shape[1] ** 0.5
        return func(*args, **(kwargs or {}))


class _Builder:
    def __init__(self, implementation: str, is_taken_over: bool) -> None:
        self.implementation, self.is_taken_over = implementation, is_taken_over
        self.configs: dict[int, Any] = {}

    def _setting(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._buffer(value)
        if not hasattr(value, "_attn_implementation") or isinstance(value, nn.Module):
            return value.copy() if type(value) in (dict, list) else value  # code may keep a cache in these
        if id(value) not in self.configs:
            self.configs[id(value)] = config = copy.deepcopy(value)
            config._attn_implementation = self.implementation
        return self.configs[id(value)]

    def _buffer(self, tensor: Tensor) -> Tensor:
        if tensor.is_meta:
            return (
                _random_weight(tensor.shape)
                if tensor.is_floating_point()
                else torch.zeros(tensor.shape, dtype=tensor.dtype)
            )
        return tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=True)

    def __call__(self, module: nn.Module) -> nn.Module:
        for name in _WRAPPED:
            if (inner := module._modules.get(name)) is not None:
                return self(inner)
        is_foreign = not type(module).__module__.startswith(("transformers.models.", "transformers_modules."))
        if is_foreign and (widths := probe.linear_widths(module)):  # quantised or plain
            module = nn.Linear(*widths, bias=getattr(module, "bias", None) is not None, device="meta")
        elif experts.is_stack(module) and hasattr(module, "has_gate"):
            return probe.with_forward(module, lambda x, *routing, **more: x)
        twin = probe.shell(module)
        vars(twin).update({name: self._setting(value) for name, value in probe.settings(twin).items()})
        for name, tensor in module._parameters.items():
            keeps = tensor is not None and not tensor.is_floating_point()
            value: Any = None if tensor is None else self._buffer(tensor) if keeps else _random_weight(tensor.shape)
            twin._parameters[name] = value
        twin._buffers.update({name: None if t is None else self._buffer(t) for name, t in module._buffers.items()})
        twin._modules.update({name: None if m is None else self(m) for name, m in module._modules.items()})
        if fused := patch_of(module):
            fused.recognise_again()
            if isinstance(fused.recipe, DeltaRecipe):
                vars(twin)["forward"] = partial(fused.recipe.run, twin)
            elif self.is_taken_over and isinstance(fused.recipe, (AttentionRecipe, RotaryAttentionRecipe)):
                vars(twin)["forward"] = partial(fused.recipe.forward, twin)
        twin.training = False
        return twin


def _arguments(form: Form, inputs: Tensor, lengths: tuple[int, ...]) -> dict[str, Any]:
    given = {"inputs_embeds" if form.width else "input_ids": inputs[:, -sum(lengths) :], "use_cache": form.caches}
    numbers = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    if form.marks == POSITIONS:
        given[POSITIONS] = torch.cat([torch.arange(length) for length in lengths]).expand(form.rows, -1)
    elif form.marks == UNMARKED:
        given[POSITIONS] = torch.arange(inputs.shape[1])[-len(numbers) :].expand(form.rows, -1)
        given[UNMARKED] = numbers.expand(form.rows, -1)
    elif len(lengths) > 1:
        given[form.marks] = numbers.int().expand(form.rows, -1)
    if form.mask == "padding":
        given[MASK] = torch.ones(form.rows, len(numbers), dtype=torch.long)
    if form.mask == "whole":
        given[MASK] = torch.where((numbers[:, None] == numbers).tril(), 0, -1e30).float().expand(form.rows, 1, -1, -1)
    return given


def _last_document(result: Any) -> Tensor | None:
    x = result[0] if isinstance(result, (tuple, list)) or hasattr(result, "to_tuple") else result
    if not isinstance(x, Tensor) or not x.is_floating_point():
        return None
    axes = [axis for axis, size in enumerate(x.shape) if size in (_SECOND, _FIRST + _SECOND)]
    return x.narrow(axes[0], -_SECOND, _SECOND).clone() if len(axes) == 1 else None


def _first_to_differ(packed: dict[str, Tensor], alone: dict[str, Tensor]) -> str:
    """Both are in the order in which the calls ended."""
    both = (path for path in packed if path in alone and packed[path].shape == alone[path].shape)
    path = next((path for path in both if not probe.close(packed[path], alone[path], 1e-3) and alone[path].any()), "")
    return without_numbers(path) or "its own code"


def _compare(run: Callable[..., Any], module: nn.Module, form: Form) -> str | None:
    with sharded.whole_shapes(module):
        implementation = "sdpa" if takes_sdpa_masks(getattr(module, "config", None)) else "eager"
        twin = _Builder(implementation, form.marks == UNMARKED)(module)
    tokens = _FIRST + _SECOND
    inputs = (
        torch.randn(form.rows, tokens, form.width).float() if form.width else torch.randint(3, 20, (form.rows, tokens))
    )
    results: list[dict[str, Tensor]] = []
    unmarked: list[str] = []

    def watch(path: str, child: nn.Module, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if (x := _last_document(result)) is not None:
            results[-1].setdefault(path, x)
        if (
            len(results) == 1
            and "cu_seq_lens_q" not in kwargs
            and INTERFACE in rebind.globals_used(type(child).forward)
        ):
            unmarked.append(path)

    for path, child in list(twin.named_modules())[1:]:
        child.register_forward_hook(partial(watch, path), with_kwargs=True)
    ends = []
    for lengths in ((_FIRST, _SECOND), (_SECOND,)):
        results.append({})
        with _WithoutMatrices():
            ends.append(_last_document(run(twin, **_arguments(form, inputs, lengths))))
    if ends[1] is None or not ends[1].isfinite().all() or not ends[1].any():
        return "a trial on a small stand-in gave nothing to compare"
    if not probe.close(ends[0], ends[1], 1e-3):
        how = OTHER_MIXING if form.marks == UNMARKED else ""
        return f"in {_first_to_differ(*results)}, a document depends on those before it{how}"
    if unmarked and "flash" in form.implementation:
        return f"{without_numbers(unmarked[0])} is not told of them, which flash attention needs"
    return None


def objection(run: Callable[..., Any], module: nn.Module, form: Form) -> str | None:
    """Why the last of two packed documents would not get what it gets alone. `run(stack, **arguments)` calls one."""
    try:
        with probe.sandbox(), torch.no_grad(), use_backend("torch"), warnings.catch_warnings(action="ignore"):
            return Context().run(_compare, run, module, form)
    except Exception as error:  # the model's own code
        if _OWN_REFUSAL in str(error) and form.marks != UNMARKED:
            return None
        if isinstance(error, PatchError) and form.marks == UNMARKED:
            return str(error)
        return f"to confirm it, a small stand-in was run, which raised {type(error).__name__}: {first_line(error)}"
