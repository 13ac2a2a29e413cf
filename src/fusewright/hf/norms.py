"""Recognises RMSNorm and LayerNorm, in all their forms, by what a module computes.

An RMSNorm may have either cast order, `1 + weight` or no weight, and a SiLU or sigmoid gate before or after. On a GPU,
a small norm goes to PyTorch's own kernel where one exists: `nn.LayerNorm`, and any RMSNorm without offset or gate. That
kernel rounds once, whatever the model's cast order. On a CPU, `nn.LayerNorm` and `nn.RMSNorm` stay as they are.
`use_backend` overrides both rules.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fusewright.hf import deferred_norm, probe
from fusewright.hf.recipe import UNUSUAL, Declined, DtypeMemo, Recipe, is_plain, stock_forward, unfused
from fusewright.ops.norm import reference
from fusewright.ops.norm.api import layer_norm, rms_norm
from fusewright.runtime import decisions
from fusewright.runtime.device import autocast_dtype
from fusewright.runtime.dispatch import forced_backend

_STATISTICS_OPS = frozenset("mean sum var var_mean std linalg_vector_norm native_layer_norm _fused_rms_norm".split())
_ALLOWED_OPS = "mean sum var var_mean rsqrt sqrt silu sigmoid native_layer_norm _fused_rms_norm"
_SMALL = 2**23
"""Under this many elements a norm waits on the host, not the GPU, and PyTorch's one-kernel norms need no Python."""
_INSIDE = "inside the kernels of the module that reads it"
_LEADING_SHAPES = {2: (5,), 3: (2, 3), 4: (2, 3, 2)}


@dataclass(frozen=True)
class _Formula:
    center: bool
    weight: str | None
    bias: str | None
    offset: float
    eps: float
    gate_activation: Any = "silu"
    gate_position: Any = "after"
    cast: Any = "last"

    def reference(self, module: nn.Module, x: Tensor, gate: Tensor | None = None) -> Tensor:
        weight, bias = (getattr(module, name) if name else None for name in (self.weight, self.bias))
        if self.center and weight is not None:
            weight = weight + self.offset
        early, before = self.cast == "before_weight", self.gate_position == "before"
        options = reference.NormOptions(
            self.eps, x.dtype, self.center, self.offset, early, self.gate_activation, before
        )
        return reference.norm(options, x, None, gate, weight, bias)[0]


@dataclass(frozen=True)
class NormRecipe(Recipe):
    plain: _Formula | None
    gated: _Formula | None
    names: list[str]
    """The names of x and, if there is one, of the gate."""
    ranks: frozenset[int]
    width: int | None
    native: bool
    dtypes: DtypeMemo = field(default_factory=DtypeMemo)

    def __str__(self) -> str:
        formula = self.gated or self.plain
        assert formula is not None
        notes = [
            "no weight" if not formula.weight else "1 + weight" if formula.offset else "",
            "cast before weight" if formula.cast == "before_weight" else "",
            f"{formula.gate_activation} gate {formula.gate_position}" if self.gated else "",
            "for large GPU inputs" if self.native else "",
        ]
        return ", ".join(["layer_norm" if formula.center else "rms_norm", *filter(None, notes)])

    @property
    def probed(self) -> tuple[str, ...]:
        return ("",)

    def run(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if kwargs and list(kwargs) == self.names[len(args) : len(args) + len(kwargs)]:
            args, kwargs = (*args, *kwargs.values()), {}
        if kwargs or not 0 < len(args) <= len(self.names):
            return unfused(UNUSUAL, module, *args, **kwargs)
        x, gate = args[0], args[1] if len(args) > 1 else None
        formula = self.plain if gate is None else self.gated
        if formula is None or not is_plain(x) or x.dim() not in self.ranks:
            return unfused(UNUSUAL, module, *args)
        weight = getattr(module, formula.weight) if formula.weight else None
        bias = getattr(module, formula.bias) if formula.bias else None
        width = x.shape[-1]
        fits = width == (self.width or width) and (gate is None or (is_plain(gate) and gate.shape == x.shape))
        if not fits or (formula.weight and not (is_plain(weight) and weight.shape == (width,))):  # type: ignore[union-attr]
            return unfused(UNUSUAL, module, *args)
        small = x.numel() < _SMALL and forced_backend() is None
        if self.native and (small or (not x.is_cuda and forced_backend() is None)):
            return unfused("PyTorch's own norm is as fast, except for large inputs on a GPU", module, *args)

        autocast = autocast_dtype(x)
        key = (x.dtype, x.is_cpu, autocast, *[t.dtype for t in (gate, weight, bias) if t is not None])
        dtype = self.dtypes.get(key) or self.dtypes.learn(key, lambda: stock_forward(module, *map(_one_row, args)))
        waits = module in deferred_norm.local.norms
        if waits and weight is not None and gate is None and not formula.center and weight.device == x.device:
            settings = (formula.eps, formula.offset, formula.cast == "before_weight", dtype)
            finish = partial(
                rms_norm, x, weight, eps=formula.eps, offset=formula.offset, cast=formula.cast, out_dtype=dtype
            )
            decisions.note(_INSIDE)
            finish = partial(_on_its_own, decisions.current(), finish)
            return deferred_norm.DeferredNorm(x, weight, settings, finish)
        if small and x.is_cuda and gate is None and not formula.center and not formula.offset:
            one_dtype = dtype is x.dtype and (weight is None or weight.dtype is dtype)
            if one_dtype and (autocast is None or dtype is torch.float32):
                decisions.note("rms_norm, in PyTorch's own kernel", "ours is faster only for larger inputs")
                return torch.rms_norm(x, (width,), weight, formula.eps)
        if formula.center:
            weight = weight + formula.offset if weight is not None and formula.offset else weight
            return layer_norm(x, weight, bias, eps=formula.eps, out_dtype=dtype)
        return rms_norm(
            x,
            weight,
            eps=formula.eps,
            offset=formula.offset,
            cast=formula.cast,
            gate=gate,
            gate_activation=formula.gate_activation,
            gate_position=formula.gate_position,
            out_dtype=dtype,
        )


def _on_its_own(record: decisions.Record | None, norm: Callable[[], Tensor]) -> Tensor:
    if record is not None:
        record.pop(_INSIDE, None)
    return decisions.recorded(record, norm)


def _one_row(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.new_ones((1,) * (x.dim() - 1) + x.shape[-1:])


def _formulas(vectors: list[str], epsilons: list[float], gated: bool) -> Iterator[_Formula]:
    gates = list(itertools.product(("silu", "sigmoid"), ("after", "before"))) if gated else [("silu", "after")]
    for weight, bias in [(None, None), *((name, None) for name in vectors), *itertools.permutations(vectors, 2)]:
        centers = [True] * (not gated) + [False] * (bias is None)
        for center, offset, eps, gate in itertools.product(centers, (0.0, 1.0) if weight else (0.0,), epsilons, gates):
            yield _Formula(center, weight, bias, offset, eps, *gate)


def _inputs(rank: int, width: int, gated: bool, scale: float) -> list[Tensor]:
    shape = (*_LEADING_SHAPES[rank], width)
    return [probe.random_leaf(*shape, scale=scale, mean=0.5), *([probe.random_leaf(*shape, scale=3.0)] * gated)]


def _match(copy: nn.Module, ranks: list[int], widths: list[int], gated: bool, trace: probe.Trace) -> _Formula | None:
    """The formula that agrees with the stand-in at every scale, rank and width, training or not."""
    vectors = [name for name, t in (copy._parameters | copy._buffers).items() if t is not None and t.dim() == 1]
    epsilons = [*sorted(value for value in trace.floats if 0 < value < 0.5), 0.0]
    candidates = list(_formulas(vectors, epsilons, gated))
    for turn, (training, scale) in enumerate(itertools.product((True, False), probe.SCALES)):
        inputs = _inputs(ranks[turn % len(ranks)], widths[turn % len(widths)], gated, scale)
        with trace:  # the inputs are leaves, so code that writes to them raises
            found = copy.train(training).forward(*inputs)
        leaves = [*inputs, *copy.parameters()]
        candidates = [f for f in candidates if probe.same_function(found, f.reference(copy, *inputs), leaves)]
        if not candidates:
            return None
    trace.require_only(_ALLOWED_OPS)
    return candidates[0]


def _set_dtype(copy: nn.Module, dtype: torch.dtype) -> None:
    """Not `Module.to`, which FSDP's classes override."""
    for tensor in (*copy.parameters(), *copy.buffers()):
        if tensor.is_floating_point():
            tensor.data = tensor.data.to(dtype)


def _with_cast_order(copy: nn.Module, formula: _Formula, rank: int, width: int, gated: bool) -> _Formula:
    """Only bfloat16 shows where the result is rounded, or an epsilon that depends on the dtype."""
    _set_dtype(copy, torch.bfloat16)
    try:
        for scale in (1e-3, 1.0):
            inputs = [x.detach().bfloat16() for x in _inputs(rank, width, gated, scale)]
            found = copy.forward(*inputs)
            if not probe.close(found, formula.reference(copy, *inputs), 0.03):
                raise Declined("it computes something else in bfloat16 than in float32")
        orders = [formula] if formula.center else [formula, replace(formula, cast="before_weight")]
        return min(orders, key=lambda order: int((order.reference(copy, *inputs) != found.bfloat16()).sum()))
    finally:
        _set_dtype(copy, torch.float32)


def _runs(copy: nn.Module, rank: int, width: int, gated: bool, trace: probe.Trace) -> bool:
    inputs = _inputs(rank, width, gated, 1.0)
    try:
        with trace:
            copy.forward(*inputs)
    except Exception:
        return False
    return True


def recognise(module: nn.Module) -> NormRecipe | None:
    named_so = "norm" in type(module).__name__.lower()
    tensors = [t for t in (module._parameters | module._buffers).values() if t is not None]
    if any(next(child.parameters(), None) is not None for child in module.children()):
        return None
    if len(tensors) > 3 or any(t.dim() > 1 for t in tensors):
        if named_so:
            raise Declined("its parameters are not one weight and one bias over the last dimension")
        return None

    copy = probe.stand_in(module)
    names, required = probe.parameter_names(copy.forward)
    sizes = [t.shape[0] for t in tensors if t.dim()] or list(getattr(module, "normalized_shape", ()))[-1:]
    widths = sizes[:1] or [24, 40]
    trace = probe.Trace()
    formulas: dict[bool, _Formula | None] = {}
    ranks = list(_LEADING_SHAPES)
    for gated in (False, True):
        if not required <= 1 + gated <= len(names):
            continue
        running = [rank for rank in ranks if _runs(copy, rank, widths[0], gated, trace)]
        if running and _STATISTICS_OPS.intersection(trace.ops):
            formula = _match(copy, running, widths, gated, trace)
            if formula:
                formulas[gated], ranks = _with_cast_order(copy, formula, running[0], widths[0], gated), running
    if formulas:
        native = type(module).forward in (nn.LayerNorm.forward, nn.RMSNorm.forward)
        width = sizes[0] if sizes else None
        return NormRecipe(formulas.get(False), formulas.get(True), names[:2], frozenset(ranks), width, native)
    if named_so:
        raise Declined("it is not an RMSNorm or a LayerNorm over the last dimension")
    return None
