"""Asks each recogniser about a module."""

from collections.abc import Callable, Hashable
from functools import partial

from torch import nn

from fusewright.hf import experts, heads, mlps, norms, probe, prologue, rotary, rotary_tables, stock_layers
from fusewright.hf.attention import seam
from fusewright.hf.delta import backbone, gate, layer
from fusewright.hf.recipe import Declined, Recipe
from fusewright.hf.sublayers import layer as sublayers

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
    ("attention", seam.recognise),
)


class Recogniser:
    """Remembers its verdicts, so that the layers of one model share a probe."""

    def __init__(self, kinds: frozenset[str] = KINDS) -> None:
        self._kinds = kinds
        self._verdicts: dict[Hashable, Recipe | str | None] = {}

    def __call__(self, module: nn.Module, is_head: bool) -> Recipe | str | None:
        """A recipe, the reason for declining, or None for a module that is nothing fusewright fuses."""
        if type(module).__module__.startswith(("fusewright.nn", "fusewright.models")):
            return None
        if is_head:
            return self._ask(heads.recognise, module, id(module)) if "loss" in self._kinds else None
        if "delta" in self._kinds and (verdict := self._delta_layer(module) or self._backbone(module)):
            return verdict
        if "rope" in self._kinds and (verdict := self._ask(rotary.recognise, module, id(type(module)))):
            if isinstance(verdict, rotary.RotaryRecipe):
                return self._ask(partial(rotary.for_instance, verdict, self._kinds), module, id(module))
            return verdict
        key = probe.fingerprint(module)
        for kind, recognise in _BY_BEHAVIOUR:
            if kind in self._kinds and (verdict := self._ask(recognise, module, key)):
                return verdict
        start = partial(prologue.recognise, "loss" in self._kinds)
        if "attention" in self._kinds and (verdict := self._ask(start, module, id(module))):
            return verdict
        if "norms" not in self._kinds:
            return None
        whole = partial(sublayers.recognise, partial(self, is_head=False), "graphs" in self._kinds)
        return self._ask(whole, module, id(module))

    def _delta_layer(self, module: nn.Module) -> Recipe | str | None:
        verdict = self._ask(layer.recognise, module, id(type(module)))
        if isinstance(verdict, layer.DeltaRecipe):
            return self._ask(verdict.confirm, module, id(module))
        return verdict

    def _backbone(self, module: nn.Module) -> Recipe | str | None:
        paths = [path for path, inner in backbone.stacked(module) if isinstance(self._delta_layer(inner), Recipe)]
        return self._ask(partial(backbone.recognise, paths), module, id(module)) if paths else None

    def _ask(
        self, recognise: Callable[[nn.Module], Recipe | None], module: nn.Module, key: Hashable
    ) -> Recipe | str | None:
        key = (recognise, key)
        if key not in self._verdicts:
            try:
                with probe.sandbox():
                    self._verdicts[key] = recognise(module)
            except Declined as reason:
                self._verdicts[key] = str(reason)
            except Exception as error:  # the model's own code, on inputs it was not written for
                self._verdicts[key] = f"probing it raised {type(error).__name__}: {error}"
        return self._verdicts[key]
