"""Recognises gated MLPs by how data flows between their children, and by what happens to it on the way."""

import itertools
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from fusewright.hf import probe
from fusewright.hf.block.projections import ONE_BY_ONE, mlp_of
from fusewright.hf.recipe import UNUSUAL, Declined, Recipe, is_plain, is_replaced, must_be_called, unfused
from fusewright.ops.activation import reference
from fusewright.ops.activation.api import geglu, swiglu
from fusewright.ops.block.api import gated_mlp
from fusewright.runtime import decisions

_ALLOWED_OPS = "silu gelu sigmoid tanh erf"
_DESCRIPTIONS = {"silu": "swiglu", "gelu_tanh": "geglu, tanh", "gelu": "geglu, exact"}
_LEADING_SHAPES = ((2, 3), (5,))


@dataclass(frozen=True)
class MlpRecipe(Recipe):
    """`tail(act(gate(x)) * up(x))`. Children that the fused products do not take are called as usual."""

    inputs: tuple[str, ...]
    """The children fed by x, in the order of their calls: gate and up, or one that gives both."""
    up_first: bool
    activation: str
    tail: tuple[str, ...]
    bypassed: tuple[tuple[str, type[nn.Module]], ...]
    """The activation modules. While one is replaced, wrapped or hooked, the stock code runs."""

    def __str__(self) -> str:
        return _DESCRIPTIONS[self.activation] + (", one gate-up projection" if len(self.inputs) == 1 else "")

    @property
    def projections(self) -> tuple[str, ...]:
        """Gate, up and down, or none if the fused products cannot stand in for them."""
        if len(self.tail) > 1 or (self.up_first and len(self.inputs) == 1):
            return ()
        return *self.inputs[:: -1 if self.up_first else 1], *self.tail

    @property
    def probed(self) -> tuple[str, ...]:
        return "", *(name for name, _ in self.bypassed)

    def run(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        children: dict[str, Any] = module._modules
        if kwargs or len(args) != 1 or not is_plain(x := args[0]) or x.dim() < 2:
            return unfused(UNUSUAL, module, *args, **kwargs)
        if not self.fits(children):
            return unfused("its activation has a hook, or has been replaced", module, x)
        found = mlp_of(map(children.get, self.projections), x, module.training)
        if found and not isinstance(found, str):
            y = gated_mlp(x, found, self.activation)
            return y if found[-1].weight.matrix is not None else y.to(x.dtype)  # as bitsandbytes does under autocast
        decisions.note(ONE_BY_ONE, found if isinstance(found, str) else "the fused products take no MLP of this form")
        x = self.gated(self.project(children, x))
        for name in self.tail:
            x = children[name](x)
        return x

    def fits(self, children: dict[str, Any]) -> bool:
        """Whether the children are still those that were probed."""
        for name, kind in self.bypassed:
            child: Any = children.get(name)
            if type(child) is not kind or is_replaced(child) or must_be_called(child):
                return False
        return all(name in children for name in (*self.inputs, *self.tail))

    def project(self, children: dict[str, Any], x: Any) -> list[Tensor]:
        """Gate and up, or one tensor with both in that order."""
        parts = [children[name](x) for name in self.inputs]
        return (parts if len(parts) == 2 else list(parts[0].chunk(2, -1)))[::-1] if self.up_first else parts

    def gated(self, parts: list[Tensor]) -> Tensor:
        if self.activation == "silu":
            return swiglu(*parts)
        return geglu(*parts, approximate="tanh" if self.activation == "gelu_tanh" else "none")


def _is_kept(child: nn.Module) -> bool:
    # Dropout stays a call even at p=0, since its p can be raised later.
    return (
        isinstance(child, nn.Dropout)
        or probe.linear_widths(child) is not None
        or next(child.parameters(), None) is not None
    )


def _split(calls: list[probe.Call], x: Tensor, result: Any) -> tuple[list[probe.Call], list[probe.Call]]:
    """The projections of x, and the chain of calls from the gated value to the result."""
    projections = list(itertools.takewhile(lambda call: call.given is x, calls))
    tail = calls[len(projections) :]
    chained = all(second.given is first.returned for first, second in itertools.pairwise(tail))
    if len(projections) not in (1, 2) or not tail or not chained or result is not tail[-1].returned:
        raise Declined("it does more than down(activation(gate(x)) * up(x)), such as scaling or adding a residual")
    return projections, tail


def _formula(activation: str, up_first: bool, parts: list[Tensor]) -> Tensor:
    gate, up = (parts if len(parts) == 2 else list(parts[0].chunk(2, -1)))[:: -1 if up_first else 1]
    return reference.glu(reference.GluOptions(activation), gate, up)


def recognise(module: nn.Module) -> MlpRecipe | None:
    children = {name: child for name, child in module._modules.items() if child is not None}
    linears = {name: widths for name, child in children.items() if (widths := probe.linear_widths(child))}
    if not 2 <= len(linears) <= 3 or any(t is not None and t.dim() > 1 for t in module._parameters.values()):
        return None
    if probe.parameter_names(type(module).forward)[1] != 2:  # self and x
        return None
    pool: dict[str, Tensor] = {}
    calls: list[probe.Call] = []
    copy = probe.stand_in(module, lambda n, c: probe.Stub(n, pool, calls) if _is_kept(c) else probe.stand_in(c))

    # The model's width is what the layer with the widest output takes, or the two layers that agree.
    inputs = [widths[0] for widths in linears.values()]
    width = max(linears.values(), key=lambda widths: (inputs.count(widths[0]), widths[1]))[0]
    trace, flows = probe.Trace(), set()
    candidates = list(itertools.product(_DESCRIPTIONS, (False, True)))
    for turn, (training, scale) in enumerate(itertools.product((True, False), probe.SCALES)):
        leading = _LEADING_SHAPES[turn % 2]
        x = probe.random_leaf(*leading, width, scale=scale)
        leaves = {name: probe.random_leaf(*leading, widths[1], scale=2 * scale) for name, widths in linears.items()}
        pool.update({name: leaf.clone() for name, leaf in leaves.items()})
        calls.clear()
        try:
            with trace:
                result = copy.train(training).forward(x)
        except Exception:
            if turn == 0:
                return None  # an attention block or the like, which needs more than x
            raise
        if turn == 0 and not _is_gated(calls, linears, trace):
            return None
        trace.require_only(_ALLOWED_OPS)
        projections, tail = _split(calls, x, result)
        flows.add((tuple(call.name for call in projections), tuple(call.name for call in tail)))
        parts = [leaves[call.name] for call in projections]
        candidates = [c for c in candidates if probe.same_function(tail[0].given, _formula(*c, parts), parts)]
        if not candidates:
            raise Declined(f"its gating is neither SwiGLU nor GeGLU (at inputs of scale {scale:g})")

    if len(flows) > 1:
        raise Declined("it calls different children in training and in evaluation")
    (projection_names, tail_names), (activation, up_first) = flows.pop(), candidates[0]
    bypassed = tuple((name, type(child)) for name, child in children.items() if not _is_kept(child))
    if any(is_replaced(children[name]) for name, _ in bypassed):
        raise Declined("other code has replaced its activation's forward")
    return MlpRecipe(projection_names, up_first, activation, tail_names, bypassed)


def _is_gated(calls: list[probe.Call], linears: dict[str, tuple[int, int]], trace: probe.Trace) -> bool:
    """Whether the last linear child takes a product of two projections, or of the halves of one."""
    names = [call.name for call in calls if call.name in linears]
    if len(names) not in (2, 3) or not trace.tensor_products or {"bmm", "_softmax"}.intersection(trace.ops):
        return False
    inner = linears[names[-1]][0]
    return [linears[name][1] for name in names[:-1]] in ([inner, inner], [2 * inner])
