"""Rotary tables that depend on a sequence's length, made for each document by itself.

transformers takes that length from the highest position in the batch, so one long document, or a row's padding, would
change the tables of all the others.
"""

from typing import Any

import torch
from torch import Tensor, nn

from fusewright.hf.rotary_tables import threshold_of


class DocumentTables:
    """Hooks the modules of `model` that make such tables."""

    def __init__(self, model: nn.Module) -> None:
        self.lengths: list[int] = []
        """Of the documents and the padding of the pass in hand, row after row. A recomputed layer reads them too."""
        self.thresholds = {module: limit for module in model.modules() if (limit := threshold_of(module))}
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
