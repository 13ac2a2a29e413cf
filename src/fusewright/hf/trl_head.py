"""Routes the head of TRL's trainers through `linear_log_probs`.

They run the backbone and read the head's weight themselves, so `patch`'s lazy logits never see it. The function that
they call is private. It is replaced only if it takes arguments that are known here, and computes the same from them.
"""

import importlib
import inspect
import sys
import warnings
from collections.abc import Sequence
from functools import cache
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from fusewright.hf import probe
from fusewright.hf.recipe import patch_of
from fusewright.hf.report import PatchReport
from fusewright.ops.log_probs.api import linear_log_probs
from fusewright.runtime.decisions import note, recorded
from fusewright.runtime.device import autocast_dtype
from fusewright.runtime.dispatch import use_backend
from fusewright.runtime.errors import PatchError, first_line

_MODULE, _NAME = "trl.trainer.utils", "_ChunkedLogProbFunction"
_PATH = f"{_MODULE}.{_NAME}"
_OUTPUTS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


def _scores(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    chunk_size: int = 0,
    final_logit_softcapping: float | None = None,
    logit_scale: float = 1.0,
    outputs: Sequence[str] = _OUTPUTS,
    support_ids: Tensor | None = None,
    score_ids: Tensor | None = None,
    vocab_size: int | None = None,
) -> tuple[Tensor | None, ...]:
    """The parameters have TRL's names."""
    if vocab_size is not None and vocab_size < weight.shape[0]:
        weight, bias = weight[:vocab_size], None if bias is None else bias[:vocab_size]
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
            squares = linear_log_probs(*head, temperature=temperature / 2, **options).logsumexp - 2 * found.logsumexp
    return (
        log_probs,
        found.entropy,
        squares,
        None if found.mean_logit is None else found.mean_logit.detach(),
        None if found.top1 is None else found.top1 == targets,
        None if score_ids is None else scores.masked_fill(score_ids < 0, 0),
    )


_KNOWN = frozenset(inspect.signature(_scores).parameters)


def _signature(function: Any) -> inspect.Signature:
    """Of `function.apply`."""
    return inspect.Signature(list(inspect.signature(function.forward).parameters.values())[1:])


class _Head:
    """Stands in for TRL's `autograd.Function`."""

    def __init__(self, original: Any) -> None:
        self.original, self.signature = original, _signature(original)
        self.for_all = False
        """Whether it also takes the calls of models whose head is not patched."""

    def _refusal(self, given: dict[str, Any]) -> str | None:
        if hasattr(given["weight"], "ds_id"):
            return "ZeRO-3 frees the head's weight before the backward pass"
        unknown = [name for name in given.keys() - _KNOWN if given[name] is not self.signature.parameters[name].default]
        unknown += [name for name in given.get("outputs", ()) if name not in _OUTPUTS]
        return f"TRL asks for {unknown[0]}, which fusewright does not know" if unknown else None

    def _run(self, args: tuple[Any, ...]) -> Any:
        bound = self.signature.bind(*args)
        bound.apply_defaults()
        if reason := self._refusal(bound.arguments):
            note("TRL's own head", reason)
            warnings.warn(f"{reason}, so TRL's own head runs", stacklevel=1)
            return self.original.apply(*args)
        note("the scores that TRL asks for, a chunk of logits at a time")
        return _scores(**{name: value for name, value in bound.arguments.items() if name in _KNOWN})

    @torch._disable_dynamo
    def apply(self, *args: Any) -> Any:
        fused = _patched_head(sys._getframe(1))
        if fused is None:
            return self._run(args) if self.for_all else self.original.apply(*args)
        fused.record = {}
        return recorded(fused.record, self._run, args)


def _patched_head(frame: FrameType) -> Any:
    """The patch on the head of the model that TRL is running. The weight, maybe a gathered copy, does not say."""
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("torch."):
        frame = frame.f_back
    head = getattr(frame.f_locals.get("self"), "get_output_embeddings", lambda: None)()
    fused = patch_of(head) if isinstance(head, torch.nn.Module) else None
    return fused if fused is not None and fused.recipe is not None else None


def _agrees(function: Any, **options: Any) -> bool:
    leaves = probe.random_leaf(6, 8), probe.random_leaf(23, 8), probe.random_leaf(23)
    given: dict[str, Any] = dict(zip(("hidden", "weight", "bias"), leaves, strict=True))
    given |= {"targets": torch.tensor([3, 0, 19, 7, 7, 11]), "temperature": 0.7, "chunk_size": 16, **options}
    parameters = _signature(function).parameters
    given = {name: given.get(name, parameter.default) for name, parameter in parameters.items()}
    theirs, ours = function.apply(*given.values()), _scores(**{n: value for n, value in given.items() if n in _KNOWN})

    def same(a: Any, b: Any) -> bool:
        if a is None or b is None or a.requires_grad != b.requires_grad:
            return a is b
        return probe.same_function(a, b, leaves) if b.requires_grad else probe.close(a, b)

    return len(theirs) == len(ours) and all(map(same, theirs, ours))


@cache
def _difference(function: Any) -> str | None:
    """How TRL's function differs from `_scores`, if it does."""
    if not (isinstance(function, type) and function.__module__.startswith("trl.")):
        return "other code has removed or replaced it"
    parameters = _signature(function).parameters
    needed = [name for name, parameter in parameters.items() if parameter.default is parameter.empty]
    if not _KNOWN.issuperset(needed) or not parameters.keys() >= {"hidden", "weight", "bias", "targets", "temperature"}:
        return f"it takes other arguments than the adapter does: {', '.join(parameters)}"
    with probe.sandbox(), use_backend("torch"):
        ids = torch.tensor([[3, 0, 19, 7, 7, 11], [5, 2, -1, 7, 1, 4], [9, 8, 6, 12, -1, 2]]).T.contiguous()
        shaped = {"final_logit_softcapping": 3.0, "logit_scale": 1.5, "vocab_size": 20, "outputs": _OUTPUTS}
        cases = ({"outputs": ()}, shaped, shaped | {"support_ids": ids, "score_ids": ids[:, 1:].contiguous()})
        try:
            agrees = all(recorded(None, _agrees, function, **options) for options in cases)
        except Exception as error:  # TRL's own code
            return f"trying it on a CPU raised {type(error).__name__}: {first_line(error)}"
    return None if agrees else "it computes something else than the adapter does"


def _adapter() -> _Head | str:
    """The one in force, which is put there if need be; or why there is none."""
    try:
        importlib.import_module("trl")
        module = importlib.import_module(_MODULE)
    except Exception as error:
        return f"TRL does not import: {first_line(error)}"
    if isinstance(function := getattr(module, _NAME, None), _Head):
        return function
    if reason := _difference(function):
        return reason
    setattr(module, _NAME, adapter := _Head(function))
    return adapter


@cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        f"TRL's trainers apply the model's head themselves, and fusewright cannot fuse that here: {reason}. "
        "The rest of the patch holds. TRL 1.20 and 1.21 are known to work",
        stacklevel=1,
    )


def follow() -> None:
    """Once TRL's trainers are imported, gives them the fused head for patched models. It imports nothing."""
    if _MODULE in sys.modules and not isinstance(getattr(sys.modules[_MODULE], _NAME, None), _Head):
        if isinstance(reason := _adapter(), str):
            _warn_once(reason)


def patch_trl(*, strict: bool = False) -> PatchReport:
    """Makes every TRL trainer in this process score tokens with `linear_log_probs`, until `unpatch_trl`.

    A patched model needs no such call. If TRL's function differs from ours, it changes nothing, and warns and says why.
    So it does under DeepSpeed's ZeRO-3. The head's scale and cap stay those that TRL reads from the config. DPO's
    `use_weighting` costs one more matrix product. TRL's distillation trainers are not changed.

    Args:
        strict: raise `PatchError` instead.
    """
    if isinstance(found := _adapter(), str):
        if strict:
            raise PatchError(f"strict=True, and TRL's head was not changed, because {found}")
        warnings.warn(f"fusewright left TRL's head as it is: {found}", stacklevel=2)
        return PatchReport({}, {_PATH: found})
    found.for_all = True
    return PatchReport({_PATH: "linear_log_probs"}, {})


def unpatch_trl() -> None:
    """Undoes `patch_trl`. A patched model still gets the fused head."""
    if isinstance(function := getattr(sys.modules.get(_MODULE), _NAME, None), _Head):
        setattr(sys.modules[_MODULE], _NAME, function.original)
