"""Recognises the stacked experts of transformers' experts interface, by what they compute."""

import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fusewright.hf import probe
from fusewright.hf.recipe import (
    UNUSUAL,
    Declined,
    Recipe,
    asks_for_fp8,
    is_exporting,
    is_plain,
    must_be_called,
    stock_forward,
    unfused,
)
from fusewright.ops.clamped.gating import Gating, gated
from fusewright.ops.moe.api import ACTIVATIONS, routed_experts
from fusewright.runtime.device import autocast_dtype
from fusewright.runtime.dispatch import under_transform, use_backend

_INNER = 3
"""Of the stand-in."""


def is_stack(module: nn.Module) -> bool:
    return sum(p is not None and p.dim() == 3 for p in module._parameters.values()) >= 2


def eager_forward(module: nn.Module) -> Callable[..., Any]:
    """The class's own loop over its experts, under the decorator that chooses a grouped product instead."""
    return inspect.unwrap(type(module).forward)


@dataclass(frozen=True)
class ExpertsRecipe(Recipe):
    gating: Gating
    parameters: tuple[str, ...]
    """The names of both weights, then of both biases if it has them."""
    transposed: bool
    arguments: list[str]

    def __str__(self) -> str:
        notes = [
            self.gating.activation,
            "clamped" * bool(self.gating.limit),
            "ungated" * (self.gating.layout == "ungated"),
        ]
        return ", ".join(["routed_experts", *filter(None, notes)])

    def apply(
        self, x: Tensor, indices: Tensor, weights: Tensor, parameters: list[Tensor], in_fp8: bool = False
    ) -> Tensor:
        up, down = [weight.mT if self.transposed else weight for weight in parameters[:2]]
        biases: Any = parameters[2:] or (None, None)
        gating: Any = self.gating
        return routed_experts(
            x, indices, weights, up, down, up_bias=biases[0], down_bias=biases[1], activation=gating.activation,
            layout=gating.layout, alpha=gating.alpha, limit=gating.limit or None, offset=gating.offset,
            precision="fp8" if in_fp8 else None,
        ).to(x.dtype)  # fmt: skip

    def run(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        given: list[Any] = [*args, *[kwargs.get(name) for name in self.arguments[len(args) :]]]
        parameters = [getattr(module, name) for name in self.parameters]
        if (
            len(args) + len(kwargs) != 3
            or not all(map(is_plain, [given[0], given[2], *parameters]))
            or under_transform()
        ):
            return unfused(UNUSUAL, module, *args, **kwargs)
        x, indices, weights = given
        if any([must_be_called(child) for child in module.children()]):
            return unfused("its activation has a hook", module, *args, **kwargs)
        one_dtype = autocast_dtype(x) or all(parameter.dtype is x.dtype for parameter in parameters)
        if not one_dtype or type(indices) is not Tensor or x.dim() != 2 or indices.shape != weights.shape:
            return unfused(UNUSUAL, module, *args, **kwargs)
        return self.apply(x, indices, weights, parameters, asks_for_fp8(module))

    def trace(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """The compiler cannot fuse into a grouped product, and the model's own loop breaks its graph."""
        if is_exporting():
            return stock_forward(module, *args, **kwargs)
        return self.run(module, *args, **kwargs)


def _gating(copy: Any) -> Gating:
    function, trace = copy._apply_gate if copy.has_gate else copy.act_fn, probe.Trace()
    inputs = [probe.random_leaf(40, 6, scale=scale) for scale in (*probe.SCALES, 10.0)]
    with trace:
        results = [function(x) for x in inputs]
    settings = [value for value in vars(copy).values() if type(value) in (int, float)]
    numbers = sorted({abs(float(value)) for value in (*trace.floats, *settings) if 0 < abs(value) < 1e4})
    layouts = ("halves", "interleaved") if copy.has_gate else ("ungated",)
    limits = [0.0, *numbers] if {"clamp", "clamp_max"} & set(trace.ops) else [0.0]
    for activation, layout, limit, offset in itertools.product(ACTIVATIONS, layouts, limits, (0.0, 1.0)):
        for alpha in [1.0, *trace.floats] if activation == "silu" else [1.0]:
            gating = Gating(activation, layout, alpha, limit, offset)
            if all(probe.same_function(y, gated(gating, x), [x]) for x, y in zip(inputs, results, strict=True)):
                trace.require_only("silu sigmoid gelu tanh erf relu clamp clamp_max clamp_min")
                return gating
    raise Declined("its experts' activation is none that routed_experts has")


def _narrow(module: Any, names: tuple[str, ...]) -> Any:
    """A stand-in with as many experts and as wide an input, but a tiny inner width."""
    experts, *sizes = getattr(module, names[0]).shape
    experts = min(experts, getattr(module, "num_experts", experts))  # under expert parallelism, this rank's
    hidden, wide = sizes[not module.is_transposed], _INNER * (1 + module.has_gate)
    shapes = [(wide, hidden), (hidden, _INNER), (wide,), (hidden,)]
    copy = probe.shell(module)
    copy._modules.update({name: probe.stand_in(child) for name, child in module.named_children()})
    for name, shape in zip(names, shapes, strict=False):
        values = torch.randn(experts, *shape[:: -1 if module.is_transposed else 1], dtype=torch.float32)
        copy._parameters[name] = values / shape[-1] ** 0.5
    return copy


def recognise(module: nn.Module) -> ExpertsRecipe | None:
    if not is_stack(module):
        return None
    if not all(hasattr(module, flag) for flag in ("has_gate", "has_bias", "is_transposed")):
        stacked = [p.shape[0] for p in module._parameters.values() if p is not None and p.dim() == 3]
        if len(set(stacked)) == 1 and stacked[0] > 1 and len(stacked) * 2 >= len(module._parameters):
            raise Declined("it holds stacked experts, but does not follow transformers' experts interface")
        return None
    names = ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
    names += tuple(f"{name}_bias" for name in names if module.has_bias)  # type: ignore[assignment]
    if others := sorted({name for name, _ in (*module.named_parameters(), *module.named_buffers())} - set(names)):
        raise Declined(f"its experts also have {others[0]}")
    copy, arguments = _narrow(module, names), probe.parameter_names(eager_forward(module))[0][1:4]
    recipe = ExpertsRecipe(_gating(copy), names, bool(module.is_transposed), arguments)
    parameters = [*copy._parameters.values()]
    experts, hidden = len(parameters[0]), parameters[0].shape[1 if recipe.transposed else 2]
    indices, weights = torch.rand(5, experts).argsort(1)[:, :2], torch.rand(5, 2, dtype=torch.float32)[:, :experts]
    with torch.no_grad(), use_backend("torch"):
        for training, scale in ((True, 1.0), (False, 1e-3), (True, 100.0)):
            x = probe.random_leaf(5, hidden, scale=scale)
            stock = eager_forward(module)(copy.train(training), x, indices, weights)
            if not probe.close(stock, recipe.apply(x, indices, weights, parameters), 1e-4):
                raise Declined("its experts compute more than a weighted sum of gated MLPs")
    return recipe
