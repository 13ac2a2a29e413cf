"""The way from a stack of layers to its delta-rule layers. No decoder layer hands `position_ids` to its delta rule."""

from collections.abc import Iterator

from torch import nn

from fusewright.hf import probe
from fusewright.hf.recipe import Declined


def stacked(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Everything in the module's lists of layers, if it takes `position_ids`."""
    lists = {name: child for name, child in module.named_children() if isinstance(child, nn.ModuleList)}
    if lists and "position_ids" in probe.parameter_names(type(module).forward)[0]:
        for name, layers in lists.items():
            yield from layers.named_modules(prefix=name)


def check_keywords(paths: list[str], module: nn.Module) -> None:
    """Declines unless the stack's `**kwargs` get to the layers at these paths."""
    steps = [path.split(".") for path in paths]
    between = [module.get_submodule(".".join(names[:end])) for names in steps for end in range(2, len(names))]
    blocks = [block for name in {names[0] for names in steps} for block in module.get_submodule(name).children()]
    carriers = [inner.forward for inner in (module, *between) if not isinstance(inner, (nn.ModuleList, nn.ModuleDict))]
    if not (all(map(probe.reads_keywords, carriers)) and all(probe.takes_keywords(b.forward) for b in blocks)):
        raise Declined("its **kwargs do not reach its delta-rule layers, so they cannot learn of packed documents")
