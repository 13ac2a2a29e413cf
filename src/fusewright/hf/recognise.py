"""Asks each recogniser about a module.

A recogniser builds a small CPU stand-in with the module's settings and random weights. It compares outputs and
gradients with each formula at input scales from 1e-6 to 1e4, in training and in evaluation, and reads the trace of the
operators. A clamp, a dropout, a multiplier or an epsilon in another place is declined with its reason. A fused module
returns the dtype that the stock one would. float64, tensor subclasses and extra arguments go to its own code.

A probe needs only the weights' shapes, which ZeRO-3 and FSDP keep. A module whose weights are empty, with no record of
their shapes, is recognised in its first call.
"""

from collections.abc import Callable, Hashable
from contextvars import Context
from dataclasses import replace
from functools import partial

from torch import nn

from fusewright.hf import (
    experts,
    heads,
    mlps,
    norms,
    precision,
    probe,
    prologue,
    rotary,
    rotary_tables,
    sharded,
    stock_layers,
)
from fusewright.hf.attention import takeover
from fusewright.hf.block import layer as blocks
from fusewright.hf.delta import backbone, gate, layer
from fusewright.hf.recipe import FP8, Declined, Recipe, Verdict, Waiting, is_linear

KINDS = frozenset({"norms", "mlps", "rope", "attention", "experts", "embeddings", "delta", "loss", "graphs"})
_BY_BEHAVIOUR: tuple[tuple[str, Callable[[nn.Module], Recipe | None]], ...] = (
    ("delta", gate.recognise),
    ("delta", layer.decline_own_functions),
    ("norms", stock_layers.recognise_group_norm),
    ("embeddings", stock_layers.recognise_embedding),
    ("rope", rotary_tables.recognise),
    ("norms", norms.recognise),
    ("mlps", mlps.recognise),
    ("experts", experts.recognise),
    ("attention", takeover.recognise),
)


def is_ours(module: nn.Module) -> bool:
    """Such a module calls the fused ops without a patch."""
    return type(module).__module__.startswith(("fusewright.nn", "fusewright.models"))


def _lacks_weights(module: nn.Module) -> bool:
    """Linear layers and embeddings state their sizes. Other modules' weights tell a probe theirs."""
    states_sizes = probe.linear_widths(module) or isinstance(module, nn.Embedding)
    return not states_sizes and any(map(sharded.is_absent, module._parameters.values()))


class Recogniser:
    """Remembers its verdicts, so that the layers of one model share a probe."""

    def __init__(self, kinds: frozenset[str] = KINDS) -> None:
        self._kinds = kinds
        self._verdicts: dict[Hashable, Verdict] = {}

    def __call__(self, module: nn.Module, is_head: bool) -> Verdict:
        if is_ours(module):
            return None
        if is_head:
            return self._ask(heads.recognise, module, id(module)) if "loss" in self._kinds else None
        if FP8 in module.__dict__ and is_linear(module):
            return precision.Fp8Recipe()
        if verdict := self._stack(module):
            return verdict
        if any(map(_lacks_weights, (module, *module.children()))):
            return Waiting()
        if "delta" in self._kinds and (verdict := self._delta_layer(module)):
            return verdict
        if "rope" in self._kinds and (verdict := self._ask(rotary.recognise, module, id(type(module)))):
            if isinstance(verdict, rotary.RotaryAttentionRecipe):
                return self._ask(partial(rotary.for_instance, verdict, self._kinds), module, id(module))
            attends = self._ask(takeover.recognise, module, id(module)) if "attention" in self._kinds else None
            return replace(attends, rotation=str(verdict)) if isinstance(attends, takeover.AttentionRecipe) else verdict
        key = probe.fingerprint(module)
        for kind, recognise in _BY_BEHAVIOUR:
            if kind in self._kinds and (verdict := self._ask(recognise, module, key)):
                return verdict
        if not self._kinds >= {"norms", "rope", "attention"}:
            return None
        return self._ask(partial(blocks.recognise, partial(self, is_head=False)), module, id(module))

    def _delta_layer(self, module: nn.Module) -> Verdict:
        verdict = self._ask(layer.recognise, module, id(type(module)))
        if isinstance(verdict, layer.DeltaRecipe):
            return self._ask(verdict.confirm, module, id(module))
        return verdict

    def _stack(self, module: nn.Module) -> Verdict:
        inner = backbone.stacked(module) if "delta" in self._kinds else ()
        delta = [
            path for path, child in inner if isinstance(self._ask(layer.recognise, child, id(type(child))), Recipe)
        ]
        if not delta and "attention" not in self._kinds:
            return None
        return self._ask(partial(prologue.recognise, "loss" in self._kinds, delta), module, id(module))

    def _ask(self, recognise: Callable[[nn.Module], Recipe | None], module: nn.Module, key: Hashable) -> Verdict:
        key = (recognise, key)
        if key not in self._verdicts:
            try:
                with probe.sandbox():  # a new context has none of the hub's kernels that a running call has switched on
                    self._verdicts[key] = Context().run(recognise, module)
            except Declined as reason:
                self._verdicts[key] = str(reason)
            except Exception as error:  # the model's own code, on inputs it was not written for
                self._verdicts[key] = f"probing it raised {type(error).__name__}: {error}"
        return self._verdicts[key]
