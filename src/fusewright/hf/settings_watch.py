"""Notices when a setting that a probe has read, such as a norm's epsilon, is changed afterwards."""

from typing import Any

from torch import nn

from fusewright.hf import probe

_SCALARS = (bool, int, float, str, type(None))


class SettingsWatch:
    """It holds only numbers and names, and so keeps no module alive."""

    def __init__(self, module: nn.Module, children: tuple[str, ...]) -> None:
        """`children` are the names of those to watch, with "" for the module itself."""
        self._seen: list[tuple[str, list[str], list[Any]]] = []
        for child in children:
            owner: Any = module._modules[child] if child else module
            found = {n: v for n, v in probe.settings(owner).items() if type(v) in _SCALARS and not n.startswith("_")}
            found.pop("gradient_checkpointing", None)
            self._seen.append((child, list(found), list(found.values())))

    def holds(self, module: nn.Module) -> bool:
        for child, names, values in self._seen:
            owner = module._modules.get(child) if child else module
            if owner is not None and list(map(owner.__dict__.get, names)) != values:
                return False
        return True
