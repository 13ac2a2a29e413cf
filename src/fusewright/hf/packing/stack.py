"""Calls a stack of layers on a packed batch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fusewright.hf import callers
from fusewright.hf.delta import documents
from fusewright.hf.packing import marks, masks, trial
from fusewright.hf.packing.marks import MASK, POSITIONS, Marks
from fusewright.hf.recipe import PATCHED, patch_of
from fusewright.runtime.decisions import note, recorded
from fusewright.runtime.device import may_wait
from fusewright.runtime.dispatch import trace_constant
from fusewright.runtime.errors import PatchError


@dataclass(frozen=True, eq=False)
class Packing:
    forward: Callable[..., Any]
    """The stack's own code, with masks that are `made_apart`."""
    names: tuple[str, ...]
    """Its parameters."""
    takes_keywords: bool
    has_delta_layers: bool
    objections: dict[trial.Form, str | None] = field(default_factory=dict)

    def call(
        self, forward: Callable[..., Any], module: nn.Module, args: Any, kwargs: dict[str, Any], plain: Any
    ) -> Any:
        """`forward` for a packed batch, which it refuses if the stack would mix its documents. Otherwise `plain`."""
        given = asked = {**dict(zip(self.names, args, strict=False)), **kwargs}
        if (x := marks.tokens_of(given)) is None:
            return plain(module, *args, **kwargs)
        if not torch.compiler.is_compiling():
            # The model around a stack may drop the user's marks, or make masks and positions of its own.
            outer = callers.outer_arguments()
            asked = outer if (y := marks.tokens_of(outer)) is not None and y.shape[:2] == x.shape[:2] else given
        if (found := marks.read(asked, x.shape[0], x.shape[1])) is None:
            note("its layers, on one document in each row")
            return plain(module, *args, **kwargs)
        if found.continues:
            note("its layers, with packed documents kept apart in delta rules alone", "earlier tokens are in the cache")
            return self._apart(forward, module, found, x.device, given)
        note("its layers, with packed documents kept apart" + " by your own mask" * found.has_own_mask)
        if given.get(POSITIONS) is None:
            given = {**given, POSITIONS: asked.get(POSITIONS)}
        return self._apart(forward, module, found, x.device, {**given, **self._check(module, found, x, given, asked)})

    def _check(self, module: nn.Module, found: Marks, x: Tensor, given: dict[str, Any], asked: dict[str, Any]) -> Any:
        """Raises unless the stack keeps documents apart in such a call. It returns the arguments that this takes."""
        config, has_cache = getattr(module, "config", None), any([given.get(n) is not None for n in marks.CACHES])
        wanted = True if has_cache else given.get("use_cache")
        call = (
            0 if "input_ids" in self.names or x.dim() < 3 else int(x.shape[2]),
            documents.INDEX_KEYWORD if given[POSITIONS] is None else POSITIONS,
            "whole" if found.has_own_mask else "" if asked.get(MASK) is None else "padding",
            getattr(config, "_attn_implementation", None) or "",
            torch.compiler.is_compiling(),
        )
        rows, caches = (
            1 if x.shape[0] == 1 else 2,
            bool(getattr(config, "use_cache", False) if wanted is None else wanted),
        )
        if (reason := self._objection(module, rows, *call, caches)) is None:
            return {}
        if caches and (without := self._objection(module, rows, *call, False)) is None:
            if wanted is None:  # nobody asked for a cache of packed documents
                return {"use_cache": False}
            reason = "it mixes them when it fills a cache, so pass use_cache=False"
        elif rows > 1 and self._objection(module, 1, *call, False) is None:
            reason = "it takes packed documents only in a batch of one row"
        elif caches:
            reason = without
        message = (
            f"this batch packs several documents into a row, and {type(module).__name__} cannot keep them apart: "
            f"{reason}. Give each document a row of its own, or leave packing to the model's own code with "
            "patch(model, attention=False, delta=False)"
        )
        is_packed = found.documents.numbers().any()
        if not may_wait(is_packed):
            torch._assert_async(~is_packed, message)
        elif is_packed:
            raise PatchError(message)
        return {}

    def _apart(
        self, forward: Callable[..., Any], module: nn.Module, found: Marks, device: torch.device, given: dict[str, Any]
    ) -> Any:
        index = None if found.continues else found.documents.numbers().to(device)
        if self.has_delta_layers:
            given = {**given, documents.KEYWORD: found.documents}
        if index is not None:
            given = {**given, **marks.completed(index, given)}
        if found.has_own_mask:
            index = None
        if index is not None and marks.is_whole_mask(given.get(MASK)):
            given[MASK] = masks.apart(given[MASK], index, getattr(module, "config", None))
        outer, masks.local.index = masks.local.index, index
        try:
            return forward(module, **self._taken(given))
        finally:
            masks.local.index = outer

    def _taken(self, given: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in given.items() if self.takes_keywords or name in self.names}

    def _on_trial(self, module: nn.Module, **given: Any) -> Any:
        x: Any = marks.tokens_of(given)
        if (found := marks.read(given, *x.shape[:2])) is None:
            return self.forward(module, **self._taken(given))
        return self._apart(self.forward, module, found, x.device, given)

    def _objection(self, module: nn.Module, *facts: Any) -> str | None:
        if torch.compiler.is_compiling():
            return _traced_objection(id(module), *facts)
        return self.objection(module, trial.Form(*facts))

    def objection(self, module: nn.Module, form: trial.Form) -> str | None:
        if form not in self.objections:
            self.objections[form] = recorded(None, trial.objection, self._on_trial, module, form)
        return self.objections[form]


@trace_constant
def _traced_objection(identity: int, *facts: Any) -> str | None:
    module = PATCHED[identity]
    return patch_of(module).recipe.packing.objection(module, trial.Form(*facts))  # type: ignore[no-any-return]
