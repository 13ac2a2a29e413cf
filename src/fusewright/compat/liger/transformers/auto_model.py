"""Liger's stand-in for `AutoModelForCausalLM`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fusewright.compat.liger.transformers._flags import DEFAULTS, chosen_flags, patch_with

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

__all__ = ["AutoLigerKernelForCausalLM"]


def _patched(load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    flags = {name: kwargs.pop(name) for name in DEFAULTS if name in kwargs}
    result = load(*args, **kwargs)
    model = result[0] if isinstance(result, tuple) else result  # a pair under output_loading_info
    patch_with(chosen_flags(model.config.model_type, flags), model)
    return result


class AutoLigerKernelForCausalLM:
    """Takes `AutoModelForCausalLM`'s arguments and Liger's flags, and patches just the returned model, of any type."""

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *model_args: Any, **kwargs: Any) -> Any:
        from transformers import AutoModelForCausalLM

        return _patched(AutoModelForCausalLM.from_pretrained, pretrained_model_name_or_path, *model_args, **kwargs)

    @classmethod
    def from_config(cls, config: "PreTrainedConfig", **kwargs: Any) -> Any:
        from transformers import AutoModelForCausalLM

        return _patched(AutoModelForCausalLM.from_config, config, **kwargs)
