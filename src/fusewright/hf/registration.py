"""The implementations named "fusewright" in transformers' own interfaces."""

import weakref
from typing import Any

from torch import nn

from fusewright.hf import experts, probe
from fusewright.hf.attention.functions import attention_forward
from fusewright.hf.recipe import Declined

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


def register_with_transformers() -> None:
    """Lets any model take `attn_implementation="fusewright"` and `experts_implementation="fusewright"`.

    `patch` does not need it.
    """
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
    from transformers.masking_utils import sdpa_mask

    AttentionInterface.register(_NAME, attention_forward)
    AttentionMaskInterface.register(_NAME, sdpa_mask)
    ALL_EXPERTS_FUNCTIONS.register(_NAME, _experts_forward)
