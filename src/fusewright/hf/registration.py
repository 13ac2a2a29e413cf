"""The implementations named "fusewright" in transformers' own interfaces."""

import sys
import weakref
from typing import Any

from torch import nn

from fusewright.hf import experts, probe
from fusewright.hf.attention.functions import attention_forward
from fusewright.hf.recipe import Declined
from fusewright.runtime.dispatch import trace_constant

_NAME = "fusewright"
_recipes: "weakref.WeakKeyDictionary[nn.Module, experts.ExpertsRecipe]" = weakref.WeakKeyDictionary()


def _experts_forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if module not in _recipes:
        try:
            with probe.sandbox():
                if (found := experts.recognise(module)) is None:
                    raise Declined("its weights are not stacked")
        except Declined as reason:
            raise NotImplementedError(
                f"fusewright cannot run {type(module).__name__}: {reason}. Choose another experts_implementation"
            ) from None
        _recipes[module] = found
    recipe = _recipes[module]
    x, indices, weights = *args, *(kwargs[name] for name in recipe.arguments[len(args) :])
    return recipe.apply(x, indices, weights, [getattr(module, name) for name in recipe.parameters])


def _needs_no_eager(kind: Any) -> bool:
    """Those with sinks or a soft cap support FlexAttention, and not SDPA."""
    return bool(kind._supports_sdpa or kind._supports_flex_attn)


@trace_constant
def _takes_sdpa_masks(config_module: str) -> bool:
    code = sys.modules.get(config_module.replace(".configuration_", ".modeling_"))
    models: list[Any] = (
        [kind for kind in vars(code).values() if isinstance(kind, type) and hasattr(kind, "_supports_sdpa")]
        if code
        else []
    )
    return not models or (hasattr(code, "ALL_ATTENTION_FUNCTIONS") and any(map(_needs_no_eager, models)))


def _mask(*args: Any, **kwargs: Any) -> Any:
    """A model that attends by itself would take SDPA's mask, or its absence, for its own, and see the future."""
    from transformers.masking_utils import sdpa_mask

    config = kwargs.get("config")
    if not _takes_sdpa_masks(type(config).__module__):
        raise NotImplementedError(
            f"a model of {type(config).__name__} does not support 'sdpa' or 'flex_attention' through transformers' "
            "attention interface, so it cannot use fusewright's; load it with another attn_implementation"
        )
    return sdpa_mask(*args, **kwargs)


def register_with_transformers() -> None:
    """Lets any model take `attn_implementation="fusewright"` and `experts_implementation="fusewright"`.

    `patch` does not need it. It takes the masks that transformers makes for SDPA. A model that supports neither "sdpa"
    nor "flex_attention" through the attention interface raises, and so do sparse indices.
    """
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    AttentionInterface.register(_NAME, attention_forward)
    AttentionMaskInterface.register(_NAME, _mask)
    ALL_EXPERTS_FUNCTIONS.register(_NAME, _experts_forward)
