"""Finds the `Block` that a layer computes.

Its norms, MLP and rotary function are recognised in their own right. Here they are simple stand-ins, so the layer's and
the attention's own code show only how those are joined. A guess counts if it gives the same values and gradients.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import permutations, product
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from fusewright.hf import experts, probe, rebind
from fusewright.hf.attention.eager import Definition
from fusewright.hf.attention.takeover import INTERFACE
from fusewright.hf.block.description import CACHES, MASK, TABLES, AttentionForm, Block, Half, Rotary
from fusewright.hf.mlps import MlpRecipe
from fusewright.hf.norms import NormRecipe
from fusewright.hf.recipe import Declined, Verdict
from fusewright.hf.rotary import FusedRotary, RotaryAttentionRecipe
from fusewright.ops.attention.options import AttentionOptions
from fusewright.ops.rope import reference

_ROWS, _TOKENS = 3, 2
_TRIALS = ((True, 1.0), (False, 1e4))
"""Training or not, and the inputs' scale."""
_PASSED_ON = {MASK: object(), "position_ids": object()}
"""Code that does anything else with these raises."""
_MASK_HAS_THEM = ("dropout", "scaling", "sliding_window", "position_ids", "is_causal")
"""The arguments of the attention function that are read here, or that the mask stands for."""


def _mix(name: str, x: Tensor) -> Tensor:
    """Another function for each child, which tells the features apart. It is linear, so that it loses no digits."""
    return x * (torch.arange(x.shape[-1]) + sum(map(ord, name))).sin()


def _arguments(function: Callable[..., Any], **given: Any) -> dict[str, Any]:
    names = probe.parameter_names(function)[0]
    cache = given.pop("cache")
    return given | {name: cache for name in CACHES if name in names}


class _Config:
    def __init__(self, config: Any) -> None:
        self._config, self._read = config, dict[str, Any]()

    def __getattr__(self, name: str) -> Any:
        return self._read.setdefault(name, getattr(self._config, name))


class _AttentionRun:
    """One call of the attention's code. It stands in for the cache and the attention function too."""

    def __init__(
        self, module: nn.Module, definition: Definition | None, width: int, size: int, half_tables: bool,
        training: bool, scale: float,
    ) -> None:  # fmt: skip
        self.definition = definition
        self.widths = probe.linear_children(module)
        self.results = {name: probe.random_leaf(_ROWS, _TOKENS, w[1], scale=scale) for name, w in self.widths.items()}
        self.inputs: dict[str, Tensor] = {}
        self.x, self.trace = probe.random_leaf(_ROWS, _TOKENS, width), probe.Trace()
        self.tables = tuple(probe.random_leaf(_ROWS, _TOKENS, size // (1 + half_tables)) for _ in range(2))
        copy = probe.stand_in(module, lambda name, child: probe.with_forward(child, partial(self._child, name)))
        self.config = vars(copy)["config"] = _Config(module.config)
        forward = rebind.rebind(
            type(module).forward, {INTERFACE: SimpleNamespace(get_interface=lambda *_: self._attend)}
        )
        given = _arguments(type(module).forward, cache=self, **_PASSED_ON, **{TABLES: self.tables})
        with self.trace:
            self.result = forward(copy.train(training), self.x, **given)[0]

    def _child(self, name: str, x: Tensor) -> Tensor:
        if name in self.inputs:
            raise Declined(f"its attention calls {name} twice")
        self.inputs[name] = x
        return self.results[name].clone() if name in self.results else _mix(name, x)

    def update(self, k: Tensor, v: Tensor, index: int, *more: Any, **options: Any) -> tuple[Tensor, Tensor]:
        self.cached, self.cache_index = (k, v), index
        return k, v

    def _attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> tuple[Tensor, None]:
        found = self.definition
        softcap, sinks = found.options(module, options) if found else (None, None)
        known = {*_MASK_HAS_THEM, *("softcap", "s_aux") * bool(found)} - (found.others if found else set())
        if others := [name for name, value in options.items() if value is not None and name not in known]:
            raise Declined(f"its attention has {others[0]}")
        self.sinks = next((name for name, one in module._parameters.items() if one is sinks is not None), None)
        if (sinks is not None and self.sinks is None) or isinstance(softcap, Tensor):
            raise Declined("its attention computes its sinks or its soft cap")
        if options.get("dropout") or mask is not _PASSED_ON[MASK] or k is not self.cached[0] or v is not self.cached[1]:
            raise Declined("its attention has dropout, or a mask or a cache of its own")
        self.heads, scale = (q, k, v), options.get("scaling") or q.shape[3] ** -0.5
        self.options = AttentionOptions(float(scale), 0.0, float(softcap or 0))
        self.is_causal = options.get("is_causal") or (options.get("is_causal") is None and module.is_causal)
        self.attended = _mix("", q).transpose(1, 2).contiguous()
        return self.attended, None

    def computes(self, form: AttentionForm) -> bool:
        *inputs, output = form.projections
        joined = torch.cat([self.results[name] for name in inputs], 2)
        heads = list(joined.split([count * form.size for count in (form.heads, *[form.shared_heads] * 2)], 2))
        for index, name in enumerate(form.norms):
            x = heads[index]
            heads[index] = _mix(name, x.unflatten(2, (-1, form.size)) if form.norms_by_head else x).flatten(2)
        heads = [x.unflatten(2, (-1, form.size)).transpose(1, 2) for x in heads]
        if rotary := form.rotary:
            cos, sin = (x[..., : form.size // 2] if rotary.tables == "first half" else x for x in self.tables)
            options = reference.RopeOptions(rotary.interleaved, rotary.tables != "full", cos.dtype, cos.dtype)
            heads[:2] = reference.rope(options, heads[0], heads[1], cos, sin)
        leaves = [*self.results.values(), *self.tables]
        found = (*self.heads, self.inputs[output], self.result)
        wanted = (*heads, self.attended.flatten(2), self.results[output])
        return all(map(probe.same_function, found, wanted, [leaves] * 5))


def _forms(run: _AttentionRun, module: nn.Module, rotary: Rotary) -> Iterator[AttentionForm]:
    inputs = [name for name in run.widths if run.inputs.get(name) is run.x]
    outputs = [name for name in run.inputs if name in run.widths and name not in inputs]
    norms = [name for name in run.inputs if name not in run.widths]
    (_, heads, _, size), shared = run.heads[0].shape, run.heads[1].shape[1]
    if len(inputs) not in (1, 3) or len(outputs) != 1 or len(norms) not in (0, 2):
        return
    if sum(run.widths[name][1] for name in inputs) != (heads + 2 * shared) * size or heads % shared:
        return
    by_head, read = all(run.inputs[name].dim() == 4 for name in norms), tuple(run.config._read.items())
    for order, pair, turns in product(permutations(inputs), permutations(norms), (rotary, None)):
        yield AttentionForm(
            (*order, *outputs), heads, shared, size, run.options, run.sinks, run.definition is not None,
            bool(run.is_causal), pair, by_head, turns, run.cache_index, type(module).forward, read,
        )  # fmt: skip


def _attention_form(module: nn.Module, recipe: Any, width: int) -> AttentionForm:
    function: FusedRotary = next(iter(recipe.functions.values()))
    formula = function.formulas.get(1) or function.formulas[2]
    rotary, size = Rotary(formula.interleaved, formula.tables, function.partial), getattr(module, "head_dim", 0)
    runs = [
        _AttentionRun(module, recipe.attention.definition, width, size, rotary.tables == "half", *trial)
        for trial in _TRIALS
    ]
    for run in runs:
        run.trace.require_only("arange sin repeat repeat_interleave")
    if runs[0].options == runs[1].options and runs[0].options.scale > 0:
        for form in _forms(runs[0], module, rotary):
            if all(run.computes(form) for run in runs):
                read = runs[0].config._read | runs[1].config._read
                return replace(form, config=tuple(read.items()))
    raise Declined("its attention does more than project, normalise and rotate q and k, attend, and project")


class _LayerRun:
    def __init__(self, module: nn.Module, pairs: list[str], width: int, training: bool, scale: float) -> None:
        """`pairs` are the children that return a second value, and the first is the attention."""
        self.attention, self.pairs = pairs[0], pairs
        self.x, self.trace = probe.random_leaf(_ROWS, _TOKENS, width, scale=scale), probe.Trace()
        self.calls: list[probe.Call] = []
        self.dropouts = {name for name, child in module.named_children() if type(child) is nn.Dropout}
        copy = probe.stand_in(module, lambda name, child: probe.with_forward(child, partial(self._child, name)))
        self.given = _arguments(copy.forward, cache=object(), **_PASSED_ON, **{TABLES: object()})
        with self.trace:
            self.result = copy.train(training).forward(self.x, **self.given)

    def _child(self, name: str, *args: Any, **kwargs: Any) -> Any:
        (x,) = args or [kwargs.pop("hidden_states")]
        if name == self.attention:
            needed = {key: value for key, value in self.given.items() if key != "position_ids"}
            set_here = [key for key, value in kwargs.items() if value and key not in self.given]
            if set_here or any(kwargs.get(key) is not value for key, value in needed.items()):
                raise Declined("it does not pass its mask, its tables and its cache straight to its attention")
        elif kwargs:
            raise Declined(f"it passes {name} more than its input")
        if name in self.dropouts:
            return x
        self.calls.append(probe.Call(name, x, _mix(name, x)))
        return (self.calls[-1].returned, None) if name in self.pairs else self.calls[-1].returned

    def half(self, inner: str, scale: float) -> Half:
        (call,) = (call for call in self.calls if call.name == inner)
        before = next((other.name for other in self.calls if other.returned is call.given), None)
        after = next((other.name for other in self.calls if other.given is call.returned), None)
        return Half(inner, before, after, scale)

    def computes(self, halves: Sequence[Half]) -> bool:
        x = self.x
        for half in halves:
            y = x
            for name in filter(None, (half.before, half.inner, half.after)):
                y = _mix(name, y)
            x = x + half.scale * y
        return probe.same_function(self.result, x, [self.x])


def _treats_tokens_alone(module: nn.Module, recipe: Verdict) -> bool:
    return isinstance(recipe, MlpRecipe) or any(map(experts.is_stack, module.children()))


def _confirmed(module: nn.Module, recipes: dict[str, Any], attention: str, feed_forward: str) -> Block:
    width = next(iter(probe.linear_children(module.get_submodule(attention)).values()))[0]
    form = _attention_form(module.get_submodule(attention), recipes[attention], width)
    try:
        runs = [_LayerRun(module, [attention], width, *trial) for trial in _TRIALS]
    except ValueError:  # it unpacks a router's scores too
        runs = [_LayerRun(module, [attention, feed_forward], width, *trial) for trial in _TRIALS]
    for run in runs:
        run.trace.require_only("arange sin")
    for scales in product((1.0, *runs[0].trace.floats), repeat=2):
        halves = [runs[0].half(*pair) for pair in zip((attention, feed_forward), scales, strict=True)]
        norms = [name for half in halves for name in (half.before, half.after) if name]
        if all(isinstance(recipes[name], NormRecipe) for name in norms) and all(run.computes(halves) for run in runs):
            names = tuple(probe.parameter_names(type(module).forward)[0][1:])
            return Block(halves[0], form, halves[1], tuple(runs[0].dropouts), names)
    raise Declined("it is not attention and then a feed-forward part, each between norms and added to its input")


def recognise(recipe_for: Callable[[nn.Module], Any], module: nn.Module) -> Block | str | None:
    """A reason for a decoder layer that is no block, and None for any other module."""
    if TABLES not in probe.parameter_names(type(module).forward)[0] or probe.linear_children(module):
        return None
    children = dict(module.named_children())
    recipes = {name: recipe_for(child) for name, child in children.items()}
    attentions = [name for name, recipe in recipes.items() if isinstance(recipe, RotaryAttentionRecipe)]
    others = [name for name, child in children.items() if _treats_tokens_alone(child, recipes[name])]
    if len(attentions) != 1 or len(others) != 1:
        return None
    if isinstance(recipes[attentions[0]].attention, str):
        return recipes[attentions[0]].attention or "its attention is left out"
    try:
        rebind.under_decorators(type(module).forward, lambda code: code)
        return _confirmed(module, recipes, attentions[0], others[0])
    except Declined as reason:
        return str(reason)
    except Exception:  # the model's own code, on stand-ins that it was not written for
        return "its code needs more than a block's inputs"
