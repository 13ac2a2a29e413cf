"""Routes the head of TRL's trainers through `linear_log_probs`.

They run the backbone and read the head's weight themselves, so `patch`'s lazy logits never see it. The function that
they call is private, which is why this is explicit, and takes only releases of TRL that it was tested with.
"""

import importlib
import inspect
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.hf.report import PatchReport
from fusewright.ops.log_probs.api import linear_log_probs
from fusewright.runtime.device import autocast_dtype
from fusewright.runtime.errors import PatchError, first_line

_MODULE, _NAME = "trl.trainer.utils", "_ChunkedLogProbFunction"
_PATH = f"{_MODULE}.{_NAME}"
_RELEASES = ("1.20",)
_OUTPUTS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


class _Head:
    """Stands in for TRL's `autograd.Function`."""

    def __init__(self, original: Any) -> None:
        self.original = original

    def apply(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        temperature: float,
        chunk_size: int,
        final_logit_softcapping: float | None = None,
        logit_scale: float = 1.0,
        outputs: Sequence[str] = _OUTPUTS,
        support_ids: Tensor | None = None,
        score_ids: Tensor | None = None,
    ) -> Any:
        if hasattr(weight, "ds_id"):
            warnings.warn(
                "ZeRO-3 frees the head's weight before the backward pass, so TRL's own head runs", stacklevel=1
            )
            settings = temperature, chunk_size, final_logit_softcapping, logit_scale, outputs
            return self.original.apply(hidden, weight, bias, targets, *settings, support_ids, score_ids)
        dtype = autocast_dtype(hidden) or hidden.dtype
        head = hidden.to(dtype), weight.to(dtype), targets
        options: dict[str, Any] = {"softcap": final_logit_softcapping, "logit_scale": logit_scale, "logsumexp": True}
        options["linear_bias"] = None if bias is None else bias.to(dtype)
        lists = [ids for ids in (support_ids, score_ids) if ids is not None]
        found: Any = linear_log_probs(
            *head,
            entropy="entropy" in outputs,
            mean_logit="mean_logits" in outputs,
            top1="is_top1" in outputs,
            ids=torch.cat(lists, 1) if lists else None,
            temperature=temperature,
            **options,
        )
        log_probs, scores, squares = found.log_probs, found.id_log_probs, None
        if support_ids is not None:
            support, scores = scores[:, : support_ids.shape[1]], scores[:, support_ids.shape[1] :]
            ordered, order = support_ids.sort(1)
            absent = (ordered < 0) | torch.nn.functional.pad(ordered[:, 1:] == ordered[:, :-1], (1, 0))
            log_mass = support.gather(1, order).masked_fill(absent, -torch.inf).logsumexp(1)
            log_probs, scores = log_probs - log_mass, scores - log_mass[:, None]
        if "log_sum_sq_probs" in outputs:
            with torch.no_grad():  # squaring the probabilities is halving the temperature
                squares = (
                    linear_log_probs(*head, temperature=temperature / 2, **options).logsumexp - 2 * found.logsumexp
                )
        return (
            log_probs,
            found.entropy,
            squares,
            None if found.mean_logit is None else found.mean_logit.detach(),
            None if found.top1 is None else found.top1 == targets,
            None if score_ids is None else scores.masked_fill(score_ids < 0, 0),
        )


def _refusal() -> str | None:
    try:
        version = str(importlib.import_module("trl").__version__)
        if version.rpartition(".")[0] not in _RELEASES:
            return f"this is TRL {version}, and the adapter is tested with {' and '.join(_RELEASES)} only"
        function = getattr(importlib.import_module(_MODULE), _NAME, None)
    except Exception as error:
        return f"TRL does not import: {first_line(error)}"
    if isinstance(function, _Head):
        return None
    if not (isinstance(function, type) and function.__module__.startswith("trl.")):
        return "other code has removed or replaced it"
    theirs, ours = (list(inspect.signature(f).parameters)[1:] for f in (function.forward, _Head.apply))  # type: ignore[attr-defined]
    return None if theirs == ours else f"it takes other arguments than the adapter does: {', '.join(theirs)}"


def patch_trl(*, strict: bool = False) -> PatchReport:
    """Makes every TRL trainer in this process score tokens with `linear_log_probs`, until `unpatch_trl`.

    With a release of TRL that it does not know, it changes nothing, and warns and reports why.

    Args:
        strict: raise `PatchError` instead.
    """
    if reason := _refusal():
        if strict:
            raise PatchError(f"strict=True, and TRL's head was not changed, because {reason}")
        warnings.warn(f"fusewright left TRL's head as it is: {reason}", stacklevel=2)
        return PatchReport({}, {_PATH: reason})
    module = sys.modules[_MODULE]
    if not isinstance(function := getattr(module, _NAME), _Head):
        setattr(module, _NAME, _Head(function))
    return PatchReport({_PATH: "linear_log_probs"}, {})


def unpatch_trl() -> None:
    """Undoes `patch_trl`. It does nothing if that is not in force."""
    if isinstance(function := getattr(sys.modules.get(_MODULE), _NAME, None), _Head):
        setattr(sys.modules[_MODULE], _NAME, function.original)
