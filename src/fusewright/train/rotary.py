"""Rotary tables that depend on a sequence's length, made for each document by itself.

transformers takes that length from the highest position in the batch, so one long document, or a row's padding, would
change the tables of all the others.
"""

from typing import Any

import torch
from torch import Tensor, nn


def _threshold(module: Any) -> int | None:
    """The length up to which its tables stay the same. None if they always do."""
    kind = getattr(module, "rope_type", None)
    if not isinstance(kind, str | dict) or not hasattr(module, "config") or any(module.children()):
        return None
    config, found = module.config, []
    for layer, name in kind.items() if isinstance(kind, dict) else [(None, kind)]:
        if name == "longrope":
            settings = config.rope_parameters[layer] if layer else config.rope_parameters
            found.append(settings["original_max_position_embeddings"])
        elif "dynamic" in name:
            found.append(config.max_position_embeddings)
    return min(found, default=None)


class DocumentTables:
    """Hooks the modules of `model` that make such tables."""

    def __init__(self, model: nn.Module) -> None:
        self.lengths: list[int] = []
        """Of the documents and the padding of the pass in hand, row after row. A recomputed layer reads them too."""
        self.thresholds = {module: limit for module in model.modules() if (limit := _threshold(module))}
        for module in self.thresholds:
            module.register_forward_hook(self._remake, with_kwargs=True)

    def _remake(self, module: nn.Module, args: tuple, kwargs: dict[str, Any], tables: Any) -> Any:
        given = args[1] if len(args) > 1 else kwargs["position_ids"]
        if not self.lengths or given.shape[-1] <= self.thresholds[module]:
            return tables

        def alone(length: int) -> tuple[Tensor, ...]:
            positions = torch.arange(length, device=given.device).expand(*given.shape[:-2], 1, length)
            if len(args) > 1:
                made = module.forward(args[0], positions, *args[2:], **kwargs)
            else:
                made = module.forward(*args, **kwargs | {"position_ids": positions})
            return made if isinstance(made, tuple) else (made,)

        made = {length: alone(length) for length in sorted(set(self.lengths))}
        joined = tuple(
            torch.cat(parts, 1)[0].unflatten(0, (-1, given.shape[-1]))
            for parts in zip(*(made[length] for length in self.lengths), strict=True)
        )
        return joined if isinstance(tables, tuple) else joined[0]
