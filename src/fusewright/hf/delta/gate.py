"""Recognises a module that turns projections into KDA's log-decay, and leaves that step to the delta rule's kernel.

The decay is as large as q, and float32. The stock code passes over it up to seven times, and saves most of them.
"""

import itertools
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusewright.hf import probe
from fusewright.hf.placeholder import Placeholder
from fusewright.hf.recipe import UNUSUAL, Declined, Recipe, has_hooks, is_plain, unfused
from fusewright.runtime.decisions import note

_ALLOWED_OPS = "exp log log1p softplus sigmoid gt where"


class _Local(threading.local):
    layer: nn.Module | None = None
    """The layer whose children may return a `DeferredGate` now."""


local = _Local()


class DeferredGate(Placeholder):
    """The log-decay that the delta rule makes of `raw` under `options`."""

    __slots__ = ("options", "raw")

    def __init__(
        self, raw: Tensor, options: dict[str, Any], finish: Callable[[], Tensor], parent: Placeholder | None = None
    ) -> None:
        super().__init__(finish, parent)
        self.raw, self.options = raw, options

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.tensor_split or len(args) != 2 or kwargs != {"dim": 1}:
            return super().__torch_function__(func, types, args, kwargs)
        whole, places = args

        def part(index: int) -> Tensor:
            return torch.tensor_split(whole.compute(), places, dim=1)[index]

        # A part that is everything needs no slice, whose backward pass would copy the gradient.
        raws = [whole.raw if x.shape == whole.raw.shape else x for x in torch.tensor_split(whole.raw, places, dim=1)]
        return tuple(cls(raw, whole.options, partial(part, index), whole) for index, raw in enumerate(raws))


def _log_decay(raw: Tensor, a_log: Tensor, dt_bias: Tensor, lower_bound: float | None, dtype: torch.dtype) -> Tensor:
    z, rate = raw.float() + dt_bias.float().reshape(raw.shape[2:]), a_log.float().exp().reshape(-1, 1)
    return (-rate * F.softplus(z) if lower_bound is None else lower_bound * torch.sigmoid(rate * z)).to(dtype)


@dataclass(frozen=True)
class GateRecipe(Recipe):
    chain: tuple[str, ...]
    """The linear children, in order. They are called, so LoRA and hooks survive."""
    a_log: str
    dt_bias: str
    lower_bound: float | None
    rounds: bool = False
    """Whether the result has the input's dtype instead of float32."""

    def __str__(self) -> str:
        return f"{'softplus' if self.lower_bound is None else 'bounded'} gate, inside its layer's chunk_kda"

    def _may_defer(self, module: nn.Module) -> bool:
        """Whether the result goes straight to a patched layer: no hook or wrapper would see a placeholder."""
        fused = getattr(module.__dict__.get("forward"), "__self__", None)
        is_child = local.layer is not None and module in local.layer._modules.values()
        return is_child and getattr(fused, "recipe", None) is self and not has_hooks(module)

    def run(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        a_log, dt_bias = getattr(module, self.a_log), getattr(module, self.dt_bias)
        if kwargs or len(args) != 1 or not all(map(is_plain, (args[0], a_log, dt_bias))):
            return unfused(UNUSUAL, module, *args, **kwargs)
        if args[0].dim() != 3 or not self._may_defer(module):
            return unfused("a hook or a wrapper must see its result", module, *args)
        note("inside its layer's delta rule")
        raw = args[0]
        for name in self.chain:
            raw = getattr(module, name)(raw)
        raw = raw.unflatten(-1, (a_log.numel(), -1))
        options = {"use_gate_in_kernel": True, "A_log": a_log.flatten(), "dt_bias": dt_bias.flatten()}
        dtype = args[0].dtype if self.rounds else torch.float32
        finish = partial(_log_decay, raw, a_log, dt_bias, self.lower_bound, dtype)
        return DeferredGate(raw, options | {"lower_bound": self.lower_bound}, finish)


def _match(module: nn.Module, a_log: str, dt_bias: str, linears: dict[str, tuple[int, int]]) -> GateRecipe | None:
    pool: dict[str, Tensor] = {}
    calls: list[probe.Call] = []
    copy = probe.stand_in(module, lambda name, _: probe.Stub(name, pool, calls))
    rate, bias = copy.get_parameter(a_log), copy.get_parameter(dt_bias)

    def call(scale: float, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
        x = probe.random_leaf(2, 3, next(iter(linears.values()))[0]).to(dtype)
        pool.update({name: probe.random_leaf(2, 3, size[1], scale=scale).to(dtype) for name, size in linears.items()})
        calls.clear()
        found = copy.forward(x)
        sources = [x, *(call.returned for call in calls)]
        if any(call.given is not source for call, source in zip(calls, sources, strict=False)):
            raise Declined("its projections are not a chain")
        return found, sources[-1]

    floor = float(call(1e6)[0].detach().min())
    recipe = GateRecipe(tuple(call.name for call in calls), a_log, dt_bias, floor if -1e3 < floor < 0 else None)
    for training, scale in itertools.product((True, False), (1e-3, 1.0, 10.0, 1e4)):
        copy.train(training)
        found, raw = call(scale)
        wanted = _log_decay(raw.unflatten(-1, (rate.numel(), -1)), rate, bias, recipe.lower_bound, torch.float32)
        # A softplus written with `where` has NaN gradients once its unused branch overflows.
        if not (probe.close(found, wanted) if scale > 10 else probe.same_function(found, wanted, [raw, rate, bias])):
            return None
    with probe.Trace() as trace:
        copy.train().forward(calls[0].given)
    trace.require_only(_ALLOWED_OPS)
    return replace(recipe, rounds=call(1.0, torch.bfloat16)[0].dtype is torch.bfloat16)


def recognise(module: nn.Module) -> GateRecipe | None:
    """Nothing is declined: any other gate is computed by its own code, and its layer is still fused."""
    sizes = {name: p.numel() for name, p in module._parameters.items() if p is not None}
    linears = probe.linear_children(module)
    if len(sizes) != 2 or not 0 < len(linears) == len(module._modules):
        return None
    a_log, dt_bias = sorted(sizes, key=sizes.__getitem__)
    if sizes[dt_bias] not in [widths[1] for widths in linears.values()]:
        return None
    try:
        return _match(module, a_log, dt_bias, linears)
    except Exception:
        return None
