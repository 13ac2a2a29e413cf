"""Finds out whether an attention module's code lets an `FusedAttention`'s placeholders through."""

from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any, NoReturn

from torch import Tensor, nn

from fusewright.hf import probe, rebind
from fusewright.hf.attention.seam import INTERFACE
from fusewright.hf.deferred_norm import DeferredNorm
from fusewright.hf.recipe import Declined
from fusewright.hf.sublayers.attention import TABLES, FusedAttention
from fusewright.hf.sublayers.branch import Branch
from fusewright.hf.sublayers.projected import Projected

_BATCH, _TOKENS = 2, 3


def _used() -> NoReturn:
    raise Declined("it reads a result that the plan would put off")


def _attend(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    return q.new_ones((*q.shape[:3], v.shape[3])).transpose(1, 2).contiguous(), None


def _try(module: nn.Module, rotary: str, linears: dict[str, tuple[int, int]], value: str) -> FusedAttention | None:
    """With the child called `value` taken for v's projection."""
    x = probe.random_leaf(_BATCH, _TOKENS, linears[value][0])
    normed, size = DeferredNorm(x, x, (), _used), getattr(module, "head_dim", 0)
    tables = probe.random_leaf(_BATCH, _TOKENS, size), probe.random_leaf(_BATCH, _TOKENS, size)
    called: list[str] = []
    rotated: list[Projected] = []

    def child(name: str, given: Any) -> Any:
        if name not in linears:
            return given.normed_by(copy.get_submodule(name)) if type(given) is Projected else given * 1
        called.append(name)
        sizes = _BATCH, _TOKENS, linears[name][1]
        if given is not normed:
            return Branch(_used, given * 1, _used)
        return probe.random_leaf(*sizes) * 1 if name == value else Projected(_used, sizes, name)

    def rotate(q: Projected, k: Projected, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        if cos is not tables[0] or sin is not tables[1] or {q.route[:2], k.route[:2]} != {(size, True)}:
            _used()
        rotated.extend((q, k))
        return tuple(probe.random_leaf(_BATCH, one.sizes[2] // size, _TOKENS, size) * 1 for one in (q, k))

    copy = probe.stand_in(module, lambda name, stock: probe.with_forward(stock, partial(child, name)))
    names, required = probe.parameter_names(type(module).forward)
    forward = rebind.rebind(
        type(module).forward, {rotary: rotate, INTERFACE: SimpleNamespace(get_interface=lambda *_: _attend)}
    )
    result = forward(copy, normed, **dict.fromkeys(names[2:required]) | {TABLES: tables})
    if type(result) is not tuple or len(result) != 2 or type(result[0]) is not Branch or len(rotated) != 2:
        return None
    norms = tuple(name for one in rotated for name, stub in copy._modules.items() if one.route.norm is stub)
    projections: tuple[Any, ...] = (rotated[0].rotated, rotated[1].rotated, value, called[-1])
    each_once = sorted(called) == sorted(set(projections)) and len(called) == 4
    return FusedAttention(projections, norms, size) if each_once and len(norms) != 1 else None


def find(module: nn.Module, rotary: str) -> FusedAttention | None:
    """`rotary` names a half-split rotary function of q, k, cos and sin."""
    linears = {name: widths for name, child in module.named_children() if (widths := probe.linear_widths(child))}
    if len(linears) != 4 or TABLES not in probe.parameter_names(type(module).forward)[0]:
        return None
    for value in sorted(linears, key=lambda name: not name.startswith("v")):
        with suppress(Exception):  # the model's own code, on the wrong guess
            if plan := _try(module, rotary, linears, value):
                return plan
    return None
