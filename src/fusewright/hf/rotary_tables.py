"""Recognises a module that makes cos and sin from positions. The GPU has nothing to do until its ten launches end."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn

from fusewright.hf import probe, rebind
from fusewright.hf.recipe import OWN_CODE, UNUSUAL, Recipe, is_plain, stock_forward
from fusewright.runtime.decisions import note
from fusewright.runtime.dispatch import forced_backend, is_watched
from fusewright.runtime.triton_support import triton_refusal


@dataclass(frozen=True)
class TablesRecipe(Recipe):
    is_minor = True
    stock: Callable[..., Any]
    forward: Callable[..., Any]
    """The class's decorators around `_run`. One of them may change the frequencies for a long sequence."""

    def __str__(self) -> str:
        return "cos and sin in one kernel, on a GPU"

    def run(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return (self.forward if type(module).forward is self.stock else stock_forward)(module, *args, **kwargs)


def _refusal(x: Any, positions: Any, frequencies: Any, scale: Any) -> str | None:
    if not (is_plain(x) and is_plain(frequencies) and type(positions) is Tensor and type(scale) in (float, int)):
        return UNUSUAL
    if positions.dtype is not torch.int64 or positions.ndim != 2 or frequencies.ndim != 1 or frequencies.requires_grad:
        return UNUSUAL
    if not x.device == positions.device == frequencies.device or is_watched():
        return UNUSUAL
    if forced_backend() == "torch":
        return "the torch backend is forced"
    reason = triton_refusal(x, frequencies)
    return reason and f"not a Triton kernel, since {reason}"


def _run(code: Callable[..., Any], module: Any, x: Any, position_ids: Any) -> Any:
    frequencies, scale = module._buffers.get("inv_freq"), module.attention_scaling
    if reason := _refusal(x, position_ids, frequencies, scale):
        note(OWN_CODE, reason)
        return code(module, x, position_ids)
    note("cos and sin, in a Triton kernel")
    from fusewright.ops.rope.table_kernel import tables

    return tables(position_ids, frequencies, float(scale), x.dtype)


def _agrees(code: Callable[..., Any], kind: type[nn.Module], dtype: torch.dtype, scale: float) -> bool:
    copy = object.__new__(kind)  # with no other setting, so code that reads one raises
    nn.Module.__init__(copy)
    copy.register_buffer("inv_freq", frequencies := torch.rand(5).to(dtype))
    vars(copy)["attention_scaling"] = scale
    x, positions = torch.zeros(3, 7, 4, dtype=dtype), torch.randint(-9, 10**5, (3, 7))
    with probe.Trace() as trace:
        found = code(copy, x, positions)
    trace.require_only("bmm cos sin")
    angles = (positions[..., None].float() * frequencies.float()).repeat(1, 1, 2)
    wanted = [(table * scale).to(dtype) for table in (angles.cos(), angles.sin())]
    return type(found) is tuple and [t.dtype for t in found] == [dtype] * 2 and all(map(probe.close, found, wanted))


def recognise(module: nn.Module) -> TablesRecipe | None:
    """It never declines, since other tables cost little.

    A probe cannot see a branch on the length, which long-context code often has. So only transformers' code is taken.
    """
    kind = type(module)
    if "inv_freq" not in module._buffers or not hasattr(module, "attention_scaling"):
        return None
    code = inspect.unwrap(kind.forward)
    try:
        if not code.__module__.startswith("transformers.") or {"getattr", "hasattr"} & set(code.__code__.co_names):
            return None
        if list(inspect.signature(code).parameters)[1:] != ["x", "position_ids"]:
            return None
        if not (_agrees(code, kind, torch.float32, 1.25) and _agrees(code, kind, torch.bfloat16, 0.7)):
            return None
        forward = rebind.under_decorators(kind.forward, lambda code: wraps(code)(partial(_run, code)))
    except Exception:
        return None
    return TablesRecipe(kind.forward, forward)


def threshold_of(module: Any) -> int | None:
    """The length up to which its tables stay the same. None if they always do."""
    kind = getattr(module, "rope_type", None)
    if not isinstance(kind, str | dict) or not hasattr(module, "config") or any(module.children()):
        return None
    config, found = module.config, []
    for layer, name in kind.items() if isinstance(kind, dict) else [(None, kind)]:
        if name == "longrope":
            settings = config.rope_parameters[layer] if layer else config.rope_parameters
            found.append(settings["original_max_position_embeddings"])
        elif "dynamic" in name:
            found.append(config.max_position_embeddings)
    return min(found, default=None)
