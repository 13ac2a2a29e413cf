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
from fusewright.hf.packing.trial import Form
from fusewright.hf.recipe import PATCHED, patch_of
from fusewright.ops.split import Pieces, Split
from fusewright.runtime.decisions import note, recorded
from fusewright.runtime.device import may_wait
from fusewright.runtime.dispatch import trace_constant
from fusewright.runtime.errors import PatchError

Forward = Callable[..., Any]
_MARKS = (*documents.BOUNDS_KEYWORDS, documents.INDEX_KEYWORD, "cu_seq_lens_k", "max_length_q", "max_length_k")
_ORDINARY = "its layers, in turn"


@dataclass(frozen=True, eq=False)
class Packing:
    forward: Forward
    """The stack's own code, with masks that are `made_apart`."""
    names: tuple[str, ...]
    """Its parameters."""
    takes_keywords: bool
    has_delta_layers: bool
    objections: dict[Form, str | None] = field(default_factory=dict)

    def call(
        self, forward: Forward, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], plain: Forward
    ) -> Any:
        """`forward` for a packed batch, which it refuses if the stack would mix its documents. Otherwise `plain`."""
        given = {**dict(zip(self.names, args, strict=False)), **kwargs}
        x: Any = marks.tokens_of(given)
        asked = given if x is None else as_the_user_gave(given, x)
        if x is None or (found := marks.read(asked, x.shape[0], x.shape[1])) is None:
            note(_ORDINARY)
            return plain(module, *args, **kwargs)
        if found.continues:
            note("its layers, in which attention sees all packed documents", "earlier tokens are in the cache")
            return self.apart(forward, module, found, x.device, given)
        if given.get(POSITIONS) is None:
            given = {**given, POSITIONS: asked.get(POSITIONS)}
        if isinstance(changes := self._changes(module, found, x, given, asked), str):
            refuse(module, changes, marks.holds_several(found, given[POSITIONS]))
            note(_ORDINARY)
            return plain(module, *args, **kwargs)
        note("its layers, with packed documents kept apart" + " by your own mask" * found.has_own_mask)
        return self.apart(forward, module, found, x.device, {**given, **changes})

    def _changes(
        self, module: nn.Module, found: Marks, x: Tensor, given: dict[str, Any], asked: dict[str, Any]
    ) -> dict[str, Any] | str:
        """The arguments with which the stack keeps documents apart in such a call, or why it cannot."""
        if given.get(marks.SOURCE) is not None:
            return {} if found.has_own_mask else "its cross-attention would show each one the whole source"
        config, has_cache = getattr(module, "config", None), any([given.get(n) is not None for n in marks.CACHES])
        wanted = True if has_cache else given.get("use_cache")
        form = Form(
            rows=1 if x.shape[0] == 1 else 2,
            width=0 if "input_ids" in self.names or x.dim() < 3 else int(x.shape[2]),
            marks=documents.INDEX_KEYWORD if given[POSITIONS] is None else POSITIONS,
            mask="whole" if found.has_own_mask else "" if asked.get(MASK) is None else "padding",
            implementation=getattr(config, "_attn_implementation", None) or "",
            compiled=torch.compiler.is_compiling(),
            caches=bool(getattr(config, "use_cache", False) if wanted is None else wanted),
        )
        if self._objection(module, form) is None:
            return {}
        if (reason := self._objection(module, Form(*form[:-1], False))) is None:
            # Unless the user has asked for one, there is no use for a cache of packed documents.
            return {"use_cache": False} if wanted is None else "it mixes them in its cache, so pass use_cache=False"
        if self._objection(module, Form(1, *form[1:-1], False)) is None:
            return "it takes packed documents only in a batch of one row"
        return reason

    def apart(
        self, forward: Forward, module: nn.Module, found: Marks, device: torch.device, given: dict[str, Any]
    ) -> Any:
        if self.has_delta_layers:
            given = {**given, documents.KEYWORD: found.documents}
        packed = None
        if not found.continues:
            index = found.documents.numbers().to(device)
            given = {**given, **marks.completed(index, given)}
            packed = None if found.has_own_mask else masks.Packed(index, given[POSITIONS])
        if packed is not None and marks.is_whole_mask(given.get(MASK)):
            given[MASK] = masks.apart(given[MASK], packed.document, getattr(module, "config", None))
        return self._run(forward, module, packed, given)

    def on_share(self, module: nn.Module, split: Split, packed: masks.Packed, given: dict[str, Any]) -> Any:
        """`packed` is of the whole rows, and `given` of this rank's share."""
        given = {name: value for name, value in given.items() if name not in _MARKS} | {"use_cache": False}
        if self.has_delta_layers:
            pieces = Pieces.of_starts(split, documents.starts_of(packed.document))
            given[documents.KEYWORD] = documents.Documents(split.rows, split.own, pieces.cu_seqlens, pieces=pieces)
        with masks.describing(split):
            return self._run(self.forward, module, packed, given)

    def objection_to_splitting(self, module: nn.Module) -> str | None:
        """Why a token may learn of others in a way that does not pass between ranks."""
        implementation = getattr(getattr(module, "config", None), "_attn_implementation", None) or ""
        if implementation not in ("sdpa", "fusewright", "eager"):
            return f"its attention is {implementation}; load it with attn_implementation='sdpa'"
        return self.objection(module, Form(2, 0, trial.UNMARKED, "", implementation, False, False))

    def _share_on_trial(self, module: nn.Module, **given: Any) -> Any:
        packed = masks.Packed(given.pop(trial.UNMARKED), given[POSITIONS])
        return self.on_share(module, Split.of(None, packed.document), packed, given)

    def _run(self, forward: Forward, module: nn.Module, packed: masks.Packed | None, given: dict[str, Any]) -> Any:
        outer, masks.local.packed = masks.local.packed, packed
        try:
            return forward(module, **self._taken(given))
        finally:
            masks.local.packed = outer

    def _taken(self, given: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in given.items() if self.takes_keywords or name in self.names}

    def _on_trial(self, module: nn.Module, **given: Any) -> Any:
        x: Any = marks.tokens_of(given)
        if (found := marks.read(given, *x.shape[:2])) is None:
            return self.forward(module, **self._taken(given))
        return self.apart(self.forward, module, found, x.device, given)

    def _objection(self, module: nn.Module, form: Form) -> str | None:
        return _traced_objection(id(module), *form) if form.compiled else self.objection(module, form)

    def objection(self, module: nn.Module, form: Form) -> str | None:
        if form not in self.objections:
            run = self._share_on_trial if form.marks == trial.UNMARKED else self._on_trial
            self.objections[form] = recorded(None, trial.objection, run, module, form)
        return self.objections[form]


@trace_constant
def _traced_objection(identity: int, *form: Any) -> str | None:
    module = PATCHED[identity]
    return patch_of(module).recipe.packing.objection(module, Form(*form))


def as_the_user_gave(given: dict[str, Any], x: Tensor) -> dict[str, Any]:
    """The model around a stack may drop the user's marks, or make masks and positions of its own."""
    if given.get(marks.SOURCE) is not None:  # the other marks may be the encoder's
        return {name: given.get(name) for name in (POSITIONS, MASK, *marks.CACHES)}
    outer = {} if torch.compiler.is_compiling() else callers.outer_arguments()
    return outer if (y := marks.tokens_of(outer)) is not None and y.shape[:2] == x.shape[:2] else given


def refuse(module: nn.Module, reason: str, is_packed: Tensor) -> None:
    message = (
        f"this batch packs several documents into a row, and {type(module).__name__} cannot keep them apart: "
        f"{reason}. Give each document a row of its own, or leave packing to the model's own code with "
        "patch(model, attention=False, delta=False)"
    )
    if not may_wait(is_packed):
        torch._assert_async(~is_packed, message)
    elif is_packed:
        raise PatchError(message)
