"""Recognises the rotary functions that an attention module calls, and rebinds them for that instance alone."""

import inspect
import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from fusewright.hf import deferred_norm, probe, rebind
from fusewright.hf.attention import takeover
from fusewright.hf.deferred_norm import DeferredNorm
from fusewright.hf.norms import NormRecipe
from fusewright.hf.placeholder import Placeholder, computed
from fusewright.hf.recipe import UNUSUAL, Declined, DtypeMemo, Recipe, is_plain, recipe_of, stock_forward
from fusewright.ops.rope import reference
from fusewright.ops.rope.api import norm_rope, rope
from fusewright.runtime.decisions import note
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


class FusedRotary:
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
        self.unbatched = self.default_axis == 2 and 2 in matches and self._takes_unbatched()

    def _takes_unbatched(self) -> bool:
        """Whether `[tokens, heads, size]`, as vision towers pass, counts as a batch of one."""
        xs = [probe.random_leaf(1, 5, heads, 8) for heads in (6, 3)[: self.count]]
        cos, sin = (probe.random_leaf(1, 5, 4 if self.formulas[2].tables == "half" else 8) for _ in range(2))
        try:
            found = self._call_stock([x[0] for x in xs], cos[0], sin[0], 2)
        except Exception:
            return False
        return all(map(probe.close, found, [y[0] for y in self._call_stock(xs, cos, sin, 2)]))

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

    def _result_dtype(self, dtype: torch.dtype, cos: Tensor, sin: Tensor, axis: int) -> torch.dtype:
        def run_stock() -> Tensor:
            x = cos.new_ones((1, 1, 1, cos.shape[-1] * (1 + (self.formulas[axis].tables == "half"))), dtype=dtype)
            return self._call_stock([x] * self.count, cos[:1, :1].detach(), sin[:1, :1].detach(), axis)[0]

        key = (dtype, cos.dtype, sin.dtype, autocast_dtype(cos))
        return self.dtypes.get(key) or self.dtypes.learn(key, run_stock)

    def _with_norms(self, q: object, k: object, *tables: Any) -> tuple[Tensor, Tensor] | None:
        if type(q) is not DeferredNorm or type(k) is not DeferredNorm or q.settings != k.settings:
            return None
        if not (q.is_pending() and k.is_pending()) or self.default_axis != 1 or self.formulas.get(1) != _FORMULAS[0]:
            return None
        cos, sin = tables if self.cos < self.sin else tables[::-1]
        if not (is_plain(cos) and is_plain(sin) and cos.dim() == 3):
            return None
        eps, offset, early, normed_dtype = q.settings
        dtype = self._result_dtype(normed_dtype, cos, sin, 1)
        try:
            return norm_rope(
                q.x,
                k.x,
                q.weight,
                k.weight,
                cos,
                sin,
                eps=eps,
                offset=offset,
                cast_before_weight=early,
                out_dtype=dtype,
            )
        except ValueError:  # partial rotation, or tables that broadcast
            return None

    def _unfused(self, *args: Any, **kwargs: Any) -> Any:
        note("the rotation, in the model's own code", UNUSUAL)
        return self.stock(*args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if any([isinstance(value, Placeholder) for value in (*args, *kwargs.values())]):
            usual = not kwargs and len(args) == len(self.names) == 4
            if usual and (results := self._with_norms(*args)):
                return results
            args, kwargs = computed((args, kwargs))
        tensors, axis = args, self.default_axis
        if kwargs or len(args) != len(self.names):
            given = self.signature.bind(*args, **kwargs).arguments
            tensors, axis = tuple(given.pop(name, None) for name in self.names), given.pop(_HEAD_AXIS, axis)
            if any(value is not None for value in given.values()):
                return self._unfused(*args, **kwargs)
        formula = self.formulas.get(axis)
        if formula is None or not all(map(is_plain, tensors)):
            return self._unfused(*args, **kwargs)
        xs, cos, sin = list(tensors[: self.count]), tensors[self.cos], tensors[self.sin]
        if self.unbatched and axis == self.default_axis and (xs[0].dim(), xs[-1].dim(), cos.dim()) == (3, 3, 2):
            batched = self(*[tensor[None] for tensor in tensors])
            return batched.squeeze(0) if self.count == 1 else tuple([y.squeeze(0) for y in batched])
        if xs[0].dim() != 4 or xs[-1].dim() != 4 or cos.dim() != 3 or cos.shape != sin.shape:
            return self._unfused(*args, **kwargs)
        q, k, cos_used, sin_used = formula.arguments(xs, cos, sin, axis)
        half = formula.tables != "full"
        whole = cos_used.shape[-1] * (1 + half) == q.shape[-1]
        if not (whole or self.partial) or q.dtype is not xs[-1].dtype:
            return self._unfused(*args, **kwargs)

        dtype = self._result_dtype(q.dtype, cos, sin, axis)
        try:
            rotated = rope(q, k, cos_used, sin_used, interleaved=formula.interleaved, half_tables=half, out_dtype=dtype)
        except ValueError:  # shapes that the stock function broadcasts
            return self._unfused(*args, **kwargs)
        if axis == 2:
            rotated = tuple(None if y is None else y.transpose(1, 2) for y in rotated)
        return rotated[0] if self.count == 1 else rotated


@dataclass(frozen=True)
class RotaryAttentionRecipe(Recipe):
    forward: Callable[..., Any]
    """The class's own forward code, seeing fused rotary functions among its globals."""
    functions: dict[str, FusedRotary]
    norms: tuple[str, ...] = ()
    """The children that normalise q and k just before the rotation."""
    attention: takeover.Takeover | str = ""
    """What runs the attention itself, or why that is left alone."""

    def __str__(self) -> str:
        parts = [" and ".join(dict.fromkeys(map(str, self.functions.values())))]
        parts += [f"with {', '.join(self.norms)} where it fits"] if self.norms else []
        return "; ".join([*parts, str(self.attention)] if self.attention else parts)

    def run(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if self.attention and isinstance(self.attention, str):
            note("attention, in the model's own code", self.attention)
        children, local = module._modules, deferred_norm.local
        outer = local.norms
        norms: tuple[Any, ...] = tuple([children.get(name) for name in self.norms])
        local.norms = norms if all([isinstance(recipe_of(norm), NormRecipe) for norm in norms]) else ()
        try:
            return self.forward(module, *args, **kwargs)
        finally:
            local.norms = outer

    def trace(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return (stock_forward if isinstance(self.attention, str) else self.attention.traceable)(module, *args, **kwargs)


def _takes_tables(value: Any) -> bool:
    function = value.forward if isinstance(value, nn.Module) else value
    is_python = inspect.isfunction(function) or inspect.ismethod(function)
    return is_python and {"cos", "sin"} <= set(inspect.signature(function).parameters)


def recognise(module: nn.Module) -> RotaryAttentionRecipe | None:
    """The answer depends on the module's class alone."""
    forward = type(module).forward
    used = rebind.globals_used(forward)
    fused = {name: FusedRotary(value) for name, value in used.items() if _takes_tables(value)}
    if fused:
        return RotaryAttentionRecipe(rebind.rebind(forward, fused), fused)
    if any(_NAMED_SO.search(name) for name in used):
        raise Declined("its rotary function does not take cos and sin tables")
    return None


def for_instance(recipe: RotaryAttentionRecipe, kinds: frozenset[str], module: nn.Module) -> RotaryAttentionRecipe:
    """The class's recipe, completed for one instance."""
    norms = deferred_norm.find(module, tuple(recipe.functions)) if "norms" in kinds else ()
    recipe = replace(recipe, norms=norms)
    try:
        found = takeover.takeover_of(module) if "attention" in kinds else None
    except Declined as reason:
        return replace(recipe, attention=str(reason))
    if found is None:
        return recipe
    return replace(recipe, forward=rebind.rebind(type(module).forward, recipe.functions | found.names), attention=found)
