"""Finds packed documents once for a whole stack of layers. No decoder layer hands `position_ids` to its delta rule."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from fusewright.hf import probe
from fusewright.hf.delta import documents
from fusewright.hf.recipe import Declined, Recipe, stock_forward

_INPUTS = ("input_ids", "inputs_embeds")
_CACHES = ("cache", "past_key_values", "cache_params")


@dataclass(frozen=True)
class BackboneRecipe(Recipe):
    names: tuple[str, ...]
    """The parameters of its forward."""

    def __str__(self) -> str:
        return "tells its delta-rule layers where packed documents begin"

    def run(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip(self.names, args, strict=False)), **kwargs}
        inputs = [x for x in [given.get(name) for name in _INPUTS] if isinstance(x, Tensor) and x.dim() > 1]
        if not inputs:
            return stock_forward(module, *args, **kwargs)
        rows, tokens = inputs[0].shape[:2]
        if any(given.get(name) is not None for name in (*documents.BOUNDS_KEYWORDS, documents.INDEX_KEYWORD)):
            kwargs[documents.KEYWORD] = documents.from_keywords(given, rows, tokens)
        elif all(given.get(name) is None for name in _CACHES):  # so `generate` never waits for the device here
            found = documents.from_positions(given.get("position_ids"), given.get("attention_mask"), rows, tokens)
            if found is not None:
                kwargs[documents.KEYWORD] = found
        return stock_forward(module, *args, **kwargs)

    def trace(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return self.run(module, *args, **kwargs)


def stacked(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Everything in the module's lists of layers, if it takes `position_ids`."""
    lists = {name: child for name, child in module.named_children() if isinstance(child, nn.ModuleList)}
    if lists and "position_ids" in probe.parameter_names(type(module).forward)[0]:
        for name, layers in lists.items():
            yield from layers.named_modules(prefix=name)


def recognise(paths: list[str], module: nn.Module) -> BackboneRecipe:
    """`paths` lead to its delta-rule layers."""
    steps = [path.split(".") for path in paths]
    between = [module.get_submodule(".".join(names[:end])) for names in steps for end in range(2, len(names))]
    blocks = [block for name in {names[0] for names in steps} for block in module.get_submodule(name).children()]
    carriers = [inner.forward for inner in (module, *between) if not isinstance(inner, (nn.ModuleList, nn.ModuleDict))]
    if not (all(map(probe.reads_keywords, carriers)) and all(probe.takes_keywords(b.forward) for b in blocks)):
        raise Declined("its **kwargs do not reach its delta-rule layers, so they cannot learn of packed documents")
    return BackboneRecipe(tuple(probe.parameter_names(type(module).forward)[0][1:]))
