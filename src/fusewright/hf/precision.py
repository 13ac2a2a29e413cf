"""`patch(precision=...)`: which modules multiply in FP8. Each has a mark, which copies and pickles keep."""

from typing import Any, cast

import torch.nn.functional as F
from torch import nn

from fusewright.hf import probe
from fusewright.hf.block.projections import is_four_bit
from fusewright.hf.heads import find_heads
from fusewright.hf.recipe import (
    FP8,
    UNUSUAL,
    Recipe,
    asks_for_fp8,
    is_exporting,
    is_linear,
    is_plain,
    patch_of,
    stock_forward,
    unfused,
)
from fusewright.ops.common import check_choice
from fusewright.ops.fp8.api import fp8_linear
from fusewright.ops.fp8.choice import (
    EMULATED,
    EVALUATING,
    IN_FP8,
    NOT_IN_FP8,
    PRECISIONS,
    device_lacks,
    why_unrounded,
)
from fusewright.runtime.decisions import note
from fusewright.runtime.device import autocast_dtype
from fusewright.runtime.errors import PatchError

_NARROWEST, _WIDEST = 1 / 8, 16
"""Outputs over inputs. Beyond them a layer is a router, or half of a low-rank pair: cheap, and sensitive."""
_ROUTERS = ("gate", "router")
_AFTER_MIXERS, _AFTER_ACTIVATIONS = ("o_proj", "out_proj"), ("down_proj", "fc2", "dense_4h_to_h")
_ALONE = "alone"
"""The mark of a layer whose input nothing else keeps for the backward pass."""


class Fp8Recipe(Recipe):
    """For a linear layer that is called by itself. A block or an MLP reads only the mark."""

    def __str__(self) -> str:
        return "fp8_linear"

    def run(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not asks_for_fp8(module):
            note(NOT_IN_FP8, EVALUATING)
            return stock_forward(module, *args, **kwargs)
        weight: Any = module.weight
        bias: Any = module.bias
        if kwargs or len(args) != 1 or not (is_plain(x := args[0]) and is_plain(weight) and x.dim()):
            return unfused(UNUSUAL, module, *args, **kwargs)
        if reason := why_unrounded(x, *weight.shape):
            note(NOT_IN_FP8, reason)
            return F.linear(x, weight, bias)
        if (dtype := autocast_dtype(x)) is None and x.dtype is not weight.dtype:
            return unfused(UNUSUAL, module, x)
        # Floats that its siblings or attention keep cost nothing more. Autocast would copy them for each.
        is_shared = module.__dict__[FP8] != _ALONE and dtype in (None, x.dtype)
        return fp8_linear(x, weight, bias, keep_input=is_shared)

    def trace(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return (stock_forward if is_exporting() else self.run)(module, *args, **kwargs)


def _takes_fp8(layer: nn.Module) -> bool:
    """A linear layer. A 4-bit one does inside a block or an MLP."""
    (inputs, outputs), kind = probe.linear_widths(layer) or (0, 0), cast(Any, type(layer))
    return (is_linear(layer) or is_four_bit(kind)) and _NARROWEST * inputs <= outputs <= _WIDEST * inputs


def _children(module: nn.Module) -> dict[str, nn.Module]:
    children = dict(module.named_children())
    return {"base_layer": children["base_layer"]} if "base_layer" in children else children  # the rest are adapters


def _is_matrix(module: nn.Module) -> bool:
    return bool(probe.linear_widths(module)) and "base_layer" not in module._modules


def _to_mark(module: nn.Module, path: str, is_inside: bool, heads: list[nn.Module]) -> dict[str, nn.Module]:
    found, is_list = {path: module} if is_inside else {}, isinstance(module, nn.ModuleList)
    for name, child in _children(module).items():
        # Linear layers that are themselves a list's members are heads, as MusicGen's are.
        is_head = child in heads or (is_list and not is_inside and probe.linear_widths(child))
        if not (is_head or name in _ROUTERS or (_is_matrix(child) and not _takes_fp8(child))):
            found |= _to_mark(child, f"{path}.{name}".lstrip("."), is_inside or is_list, heads)
    return found


def _reads_alone(parent: nn.Module, name: str) -> bool:
    """The last layer of a recurrent mixer, or of an MLP. Attention and a ReLU keep their own results."""
    if name in _AFTER_MIXERS:
        return any(isinstance(child, nn.Conv1d) for child in parent.children())
    return name in _AFTER_ACTIVATIONS and not any(isinstance(child, nn.ReLU) for child in parent.children())


def mark(modules: dict[str, nn.Module]) -> None:
    """Those from `to_mark`."""
    for path, module in modules.items():
        parent, _, name = path.rpartition(".")
        module.__dict__[FP8] = _ALONE if parent in modules and _reads_alone(modules[parent], name) else True


def left_out(model: nn.Module) -> list[str]:
    """The linear layers without a mark, whose parents have one."""
    marked = [(path, module) for path, module in model.named_modules() if FP8 in module.__dict__]
    children = [(f"{path}.{name}", child) for path, module in marked for name, child in _children(module).items()]
    return [path for path, child in children if probe.linear_widths(child) and FP8 not in child.__dict__]


def has_rounded(model: nn.Module) -> bool:
    """Whether the last call of any module multiplied in FP8."""
    records = [fused.record or {} for module in model.modules() if (fused := patch_of(module))]
    return any(ran.endswith((IN_FP8, EMULATED)) for record in records for ran in record)


def to_mark(model: nn.Module, precision: str | None) -> dict[str, nn.Module]:
    """By path: what is inside the model's repeated layers. It raises if FP8 cannot serve the model."""
    check_choice("precision", precision, PRECISIONS)
    if precision != "fp8":
        return {}
    for device in {parameter.device for parameter in model.parameters() if not parameter.is_meta}:
        if reason := device_lacks(device):
            raise PatchError(f"{reason}. Nothing was changed; leave precision out, to train in 16 bits")
    found = _to_mark(model, "", False, find_heads(model))
    if not any(map(_is_matrix, found.values())):
        raise PatchError(
            f"this {type(model).__name__} has no plain nn.Linear inside an nn.ModuleList of layers, so FP8 has nothing "
            "to multiply. Nothing was changed; train it without FP8, or call fusewright.fp8_linear in its code"
        )
    return found
