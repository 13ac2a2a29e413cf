"""Turns the flags of Liger's `apply_liger_kernel_to_*` into a call of `fusewright.patch`."""

from collections.abc import Callable, Mapping
from functools import partial
from inspect import Parameter, Signature
from typing import Any

from torch import nn

import fusewright as fw
from fusewright.compat.liger.transformers import functional
from fusewright.compat.liger.transformers._new_models import for_new_models

DEFAULTS = {
    "rope": True,
    "cross_entropy": False,
    "fused_linear_cross_entropy": True,
    "rms_norm": True,
    "layer_norm": True,
    "swiglu": True,
    "geglu": True,
    "relu_squared": True,
}
_TEXT_SUFFIXES = ("", "_text", "_text_model")
"""A multimodal model's language model has a type of its own, and Liger's function covers both."""

_OWN_LOSS = functional.liger_fused_linear_cross_entropy

_family_flags: dict[str, dict[str, bool]] = {}


def chosen_flags(model_type: str, given: Mapping[str, Any]) -> dict[str, bool]:
    """The flags that Liger has for this type, or all of them for a type that it lacks."""
    if unknown := sorted(set(given) - set(DEFAULTS)):
        raise TypeError(f"{unknown[0]!r} is not one of Liger's flags, which are {', '.join(DEFAULTS)}")
    flags = {name: bool(given.get(name, default)) for name, default in _family_flags.get(model_type, DEFAULTS).items()}
    if flags.get("cross_entropy") and flags.get("fused_linear_cross_entropy"):
        raise ValueError("cross_entropy and fused_linear_cross_entropy are both True; set one of them to False")
    return flags


def patch_with(flags: Mapping[str, bool], model: nn.Module) -> None:
    if not any(flags.values()):
        return
    if flags.get("fused_linear_cross_entropy") and functional.liger_fused_linear_cross_entropy is not _OWN_LOSS:
        raise NotImplementedError(
            "liger_fused_linear_cross_entropy has been replaced, as by Axolotl's liger_use_token_scaling, but a "
            "patched model keeps its own loss; leave that option out, or call LigerForCausalLMLoss yourself"
        )
    # Liger's flags only say what to fuse. A kind of module for which this type has no flag is fused too.
    wanted = dict.fromkeys(DEFAULTS, True) | dict(flags)
    unwanted_norms = tuple(name for name in ("rms_norm", "layer_norm") if not wanted[name])
    gated = wanted["swiglu"] and wanted["geglu"]
    loss = wanted["cross_entropy"] or wanted["fused_linear_cross_entropy"]
    norms = any(flags.get(name) for name in ("rms_norm", "layer_norm")) or not unwanted_norms
    report = fw.patch(model, norms=norms, mlps=gated, experts=gated, rope=wanted["rope"], loss=loss)
    if norms and unwanted_norms:  # `patch` has one switch for both
        for path, op in report.patched.items():
            if op.startswith(unwanted_norms):
                fw.unpatch(model.get_submodule(path))


def patch_new_models(model_type: str, flags: Mapping[str, bool]) -> None:
    for suffix in _TEXT_SUFFIXES:
        for_new_models(model_type + suffix, partial(patch_with, flags))


def patch_function(model_type: str, names: str, **defaults: bool) -> Callable[..., None]:
    """Makes one `apply_liger_kernel_to_*`. `names` are its parameters in order, and `**` passes further flags."""
    values: dict[str, Any] = DEFAULTS | defaults | {"model": None}
    parameters = [
        Parameter("kwargs", Parameter.VAR_KEYWORD)
        if name == "**"
        else Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=values[name])
        for name in names.split()
    ]
    signature = Signature(parameters)
    own = {name: values[name] for name in DEFAULTS if name in signature.parameters or "kwargs" in signature.parameters}
    for suffix in _TEXT_SUFFIXES:
        _family_flags.setdefault(model_type + suffix, own)
    _family_flags[model_type] = own

    def apply(*args: Any, **kwargs: Any) -> None:
        given = signature.bind(*args, **kwargs).arguments
        model, further = given.pop("model", None), given.pop("kwargs", {})
        flags = chosen_flags(model_type, given | further)
        if model is None:
            patch_new_models(model_type, flags)
        else:
            patch_with(flags, model)

    apply.__name__ = apply.__qualname__ = f"apply_liger_kernel_to_{model_type}"
    apply.__module__ = f"{__package__}.monkey_patch"  # where pickle looks for it
    apply.__doc__ = f"Calls `fusewright.patch` on `model`, or without one on each {model_type} model made from now on."
    apply.__signature__ = signature  # type: ignore[attr-defined]
    return apply
