"""Recognises the rotary functions that an attention module calls, and rebinds them for that instance alone."""

import inspect
import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from fusewright.hf import probe, projections, rebind
from fusewright.hf.recipe import Declined, DtypeMemo, Recipe, is_plain
from fusewright.ops.rope import reference
from fusewright.ops.rope.api import rope
from fusewright.runtime.device import autocast_dtype

_NAMED_SO = re.compile(r"apply.*(rotary|rope)")
_HEAD_AXIS = "unsqueeze_dim"


@dataclass(frozen=True)
class _Formula:
    interleaved: bool
    tables: str
    """"full": an entry for each feature. "half": one for each pair. "first half": full width, but read as "half"."""

    def arguments(self, xs: list[Tensor], cos: Tensor, sin: Tensor, head_axis: int) -> tuple[Any, ...]:
        """q, k, cos and sin as `fusewright.rope` takes them."""
        if head_axis == 2:
            xs = [x.transpose(1, 2) for x in xs]
        if self.tables == "first half":
            cos, sin = cos[..., : cos.shape[-1] // 2], sin[..., : sin.shape[-1] // 2]
        return xs[0], xs[1] if len(xs) == 2 else None, cos, sin


_FORMULAS = [_Formula(*pair) for pair in itertools.product((False, True), ("full", "half", "first half"))]


class _FusedRotary:
    """Takes the place of a rotary function `f(q, [k,] cos, sin, ...)`."""

    def __init__(self, stock: Callable[..., Any]) -> None:
        self.stock = stock
        self.signature = inspect.signature(stock.forward if isinstance(stock, nn.Module) else stock)
        names = list(self.signature.parameters)
        self.count = min(names.index("cos"), names.index("sin"))
        self.names = names[: self.count + 2]
        if self.count not in (1, 2) or set(self.names[self.count :]) != {"cos", "sin"}:
            raise Declined("its rotary function does not take (q, k, cos, sin) or (x, cos, sin)")
        self.cos, self.sin = names.index("cos"), names.index("sin")
        self.dtypes = DtypeMemo()

        # Head axis 1 is [B, heads, T, D] and 2 is [B, T, heads, D]. Without an argument for it, it is fixed.
        self.chooses_axis = _HEAD_AXIS in names
        matches = {axis: formula for axis in (1, 2) if (formula := self._match(axis, _FORMULAS, spare=0))}
        if not matches:
            raise Declined("its rotary function is neither the half-split nor the interleaved rotation")
        self.formulas = matches
        self.default_axis = self.signature.parameters[_HEAD_AXIS].default if self.chooses_axis else next(iter(matches))
        self.partial = all(self._match(axis, [formula], spare=6) for axis, formula in matches.items())

    def _call_stock(self, xs: list[Tensor], cos: Tensor, sin: Tensor, axis: int) -> list[Tensor]:
        tables = (cos, sin) if self.cos < self.sin else (sin, cos)
        result = self.stock(*xs, *tables, **({_HEAD_AXIS: axis} if self.chooses_axis else {}))
        return [result] if self.count == 1 else list(result)

    def _match(self, axis: int, formulas: list[_Formula], spare: int) -> _Formula | None:
        """The first formula that always agrees, on heads with `spare` features beyond the rotated ones."""
        return next((formula for formula in formulas if self._agrees(formula, axis, spare)), None)

    def _agrees(self, formula: _Formula, axis: int, spare: int) -> bool:
        trace = probe.Trace()
        for rotated, rows, scale in ((8, 2, 1.0), (20, 1, 1e4), (16, 2, 1e-3)):
            shapes = [(2, heads, 5) if axis == 1 else (2, 5, heads) for heads in (6, 3)[: self.count]]
            xs = [probe.random_leaf(*shape, rotated + spare, scale=scale) for shape in shapes]
            width = rotated // 2 if formula.tables == "half" else rotated
            cos, sin = (probe.random_leaf(rows, 5, width) for _ in range(2))
            try:
                with trace:
                    found = self._call_stock(xs, cos, sin, axis)
            except Exception:
                return False
            options = reference.RopeOptions(formula.interleaved, formula.tables != "full", torch.float32, torch.float32)
            wanted = [y.transpose(1, axis) for y in reference.rope(options, *formula.arguments(xs, cos, sin, axis))]
            leaves = [*xs, cos, sin]
            if len(found) != len(wanted) or not all(map(probe.same_function, found, wanted, [leaves] * len(found))):
                return False
        trace.require_only("repeat repeat_interleave")
        return True

    def __str__(self) -> str:
        return "rope, interleaved" if next(iter(self.formulas.values())).interleaved else "rope, half-split"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tensors, axis = args, self.default_axis
        if kwargs or len(args) != len(self.names):
            given = self.signature.bind(*args, **kwargs).arguments
            tensors, axis = tuple(given.pop(name, None) for name in self.names), given.pop(_HEAD_AXIS, axis)
            if any(value is not None for value in given.values()):
                return self.stock(*args, **kwargs)
        formula = self.formulas.get(axis)
        if formula is None or not all(map(is_plain, tensors)):
            return self.stock(*args, **kwargs)
        xs, cos, sin = list(tensors[: self.count]), tensors[self.cos], tensors[self.sin]
        if xs[0].dim() != 4 or xs[-1].dim() != 4 or cos.dim() != 3 or cos.shape != sin.shape:
            return self.stock(*args, **kwargs)
        q, k, cos_used, sin_used = formula.arguments(xs, cos, sin, axis)
        half = formula.tables != "full"
        whole = cos_used.shape[-1] * (1 + half) == q.shape[-1]
        if not (whole or self.partial) or q.dtype is not xs[-1].dtype:
            return self.stock(*args, **kwargs)

        key = (q.dtype, cos.dtype, sin.dtype, autocast_dtype(q))
        dtype = self.dtypes.get(key) or self.dtypes.learn(
            key, lambda: self._call_stock([x[:1, :1, :1] for x in xs], cos[:1, :1], sin[:1, :1], axis)[0]
        )
        try:
            results = rope(q, k, cos_used, sin_used, interleaved=formula.interleaved, half_tables=half, out_dtype=dtype)
        except ValueError:  # shapes that the stock function broadcasts
            return self.stock(*args, **kwargs)
        if axis == 2:
            results = tuple(None if y is None else y.transpose(1, 2) for y in results)
        return results[0] if self.count == 1 else results


@dataclass(frozen=True)
class RotaryRecipe(Recipe):
    forward: Callable[..., Any]
    """The class's own forward code, seeing fused rotary functions among its globals."""
    description: str
    joined: tuple[str, tuple[str, ...]] | None = None
    """The module's first argument, and the linear children that read it."""

    def __str__(self) -> str:
        return self.description + (f"; one backward for {', '.join(self.joined[1])}" if self.joined else "")

    def run(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if self.joined is None:
            return self.forward(module, *args, **kwargs)
        x = args[0] if args else kwargs.get(self.joined[0])
        children = [module._modules.get(name) for name in self.joined[1]]
        return projections.run_joined(children, x, lambda: self.forward(module, *args, **kwargs))


def _takes_tables(value: Any) -> bool:
    function = value.forward if isinstance(value, nn.Module) else value
    is_python = inspect.isfunction(function) or inspect.ismethod(function)
    return is_python and {"cos", "sin"} <= set(inspect.signature(function).parameters)


def recognise(module: nn.Module) -> RotaryRecipe | None:
    """The answer depends on the module's class alone."""
    forward = type(module).forward
    used = rebind.globals_used(forward)
    fused = {name: _FusedRotary(value) for name, value in used.items() if _takes_tables(value)}
    if fused:
        return RotaryRecipe(rebind.rebind(forward, fused), " and ".join(dict.fromkeys(map(str, fused.values()))))
    if any(_NAMED_SO.search(name) for name in used):
        raise Declined("its rotary function does not take cos and sin tables")
    return None


def with_projections(recipe: RotaryRecipe, module: nn.Module) -> RotaryRecipe:
    """The class's recipe, completed for one instance."""
    return replace(recipe, joined=projections.find(module))
