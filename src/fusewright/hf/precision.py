"""`patch(precision=...)`: which modules multiply in FP8. Each has a mark, which copies and pickles keep."""

from typing import Any

from torch import nn

from fusewright.hf import probe
from fusewright.hf.heads import find_heads
from fusewright.hf.recipe import UNUSUAL, Recipe, asks_for_fp8, is_exporting, is_plain, stock_forward, unfused
from fusewright.ops.common import check_choice
from fusewright.ops.fp8.api import fp8_linear
from fusewright.ops.fp8.choice import EVALUATING, NOT_IN_FP8, PRECISIONS, device_lacks
from fusewright.runtime.decisions import note
from fusewright.runtime.device import autocast_dtype
from fusewright.runtime.errors import PatchError

_NARROWEST, _WIDEST = 1 / 8, 16
"""Outputs over inputs. Beyond them a layer is a router, or half of a low-rank pair: cheap, and sensitive."""


class Fp8Recipe(Recipe):
    """For a linear layer that is called by itself. A block or an MLP reads only the mark."""

    def __str__(self) -> str:
        return "fp8_linear"

    def run(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        weight: Any = module.weight
        bias: Any = module.bias
        if kwargs or len(args) != 1 or not all([is_plain(t) for t in (args[0], weight, bias) if t is not None]):
            return unfused(UNUSUAL, module, *args, **kwargs)
        if not asks_for_fp8(module):
            note(NOT_IN_FP8, EVALUATING)
            return stock_forward(module, *args)
        if (dtype := autocast_dtype(x := args[0])) is None and x.dtype is not weight.dtype:
            return unfused(UNUSUAL, module, x)
        # Its siblings keep the same input, or the attention before it does. Autocast would copy it for each.
        return fp8_linear(x, weight, bias, keep_input=dtype in (None, x.dtype))

    def trace(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return (stock_forward if is_exporting() else self.run)(module, *args, **kwargs)


def is_linear(module: nn.Module) -> bool:
    return type(module).forward is nn.Linear.forward


def _to_mark(module: nn.Module, path: str, is_inside: bool, heads: list[nn.Module]) -> dict[str, nn.Module]:
    children = dict(module.named_children())
    if "base_layer" in children:  # the others are adapters
        children = {"base_layer": children["base_layer"]}
    elif (widths := probe.linear_widths(module)) and not _NARROWEST * widths[0] <= widths[1] <= _WIDEST * widths[0]:
        return {}
    found = {path: module} if is_inside and module not in heads else {}
    for name, child in children.items():
        found |= _to_mark(child, f"{path}.{name}".lstrip("."), is_inside or isinstance(module, nn.ModuleList), heads)
    return found


def to_mark(model: nn.Module, precision: str | None) -> dict[str, nn.Module]:
    """By path: what is inside the model's repeated layers. It raises if FP8 cannot serve the model."""
    check_choice("precision", precision, PRECISIONS)
    if precision != "fp8":
        return {}
    for device in {parameter.device for parameter in model.parameters() if not parameter.is_meta}:
        if reason := device_lacks(device):
            raise PatchError(f"{reason}. Nothing was changed; leave precision out, to train in 16 bits")
    found = _to_mark(model, "", False, find_heads(model))
    if not any(map(probe.linear_widths, found.values())):
        raise PatchError(
            f"this {type(model).__name__} has no nn.Linear inside an nn.ModuleList of layers, so FP8 has nothing to "
            "multiply. Nothing was changed; leave precision out, or call fusewright.fp8_linear in the model's code"
        )
    return found
