"""Liger's patching functions. Each calls `fusewright.patch`, so they differ only in their flags and defaults.

Without `model`, one patches each model of its type that the process builds or loads later. For that it wraps
`post_init`, `from_pretrained` and `_from_config` of `PreTrainedModel`. The last call for a type decides. Classes are
not replaced, so an earlier model stays stock, and `fusewright.unpatch` restores any model.

A False flag leaves that kind of module out, and with every flag False nothing is patched. `swiglu` and `geglu` cover
experts too, and `relu_squared` fuses nothing. Either loss flag gives lazy logits, so there is no `skip_logits`.
"""

from typing import Any

from torch import nn

from fusewright.compat.liger.transformers._flags import chosen_flags, patch_function, patch_new_models, patch_with

__all__ = [
    "_apply_liger_kernel",
    "_apply_liger_kernel_to_instance",
    "apply_liger_kernel_to_deepseek_v2",
    "apply_liger_kernel_to_deepseek_v3",
    "apply_liger_kernel_to_deepseek_v4",
    "apply_liger_kernel_to_exaone4",
    "apply_liger_kernel_to_falcon_h1",
    "apply_liger_kernel_to_gemma",
    "apply_liger_kernel_to_gemma2",
    "apply_liger_kernel_to_gemma3",
    "apply_liger_kernel_to_gemma3_text",
    "apply_liger_kernel_to_gemma4",
    "apply_liger_kernel_to_gemma4_text",
    "apply_liger_kernel_to_glm4",
    "apply_liger_kernel_to_glm4v",
    "apply_liger_kernel_to_glm4v_moe",
    "apply_liger_kernel_to_gpt_oss",
    "apply_liger_kernel_to_granite",
    "apply_liger_kernel_to_hunyuan_v1_dense",
    "apply_liger_kernel_to_hunyuan_v1_moe",
    "apply_liger_kernel_to_internvl",
    "apply_liger_kernel_to_llama",
    "apply_liger_kernel_to_llama4",
    "apply_liger_kernel_to_llava",
    "apply_liger_kernel_to_ministral",
    "apply_liger_kernel_to_mistral",
    "apply_liger_kernel_to_mixtral",
    "apply_liger_kernel_to_mllama",
    "apply_liger_kernel_to_muse_glimmer",
    "apply_liger_kernel_to_nemotron",
    "apply_liger_kernel_to_olmo2",
    "apply_liger_kernel_to_olmo3",
    "apply_liger_kernel_to_paligemma",
    "apply_liger_kernel_to_phi3",
    "apply_liger_kernel_to_pixtral",
    "apply_liger_kernel_to_qwen2",
    "apply_liger_kernel_to_qwen2_5_vl",
    "apply_liger_kernel_to_qwen2_vl",
    "apply_liger_kernel_to_qwen3",
    "apply_liger_kernel_to_qwen3_5",
    "apply_liger_kernel_to_qwen3_5_moe",
    "apply_liger_kernel_to_qwen3_moe",
    "apply_liger_kernel_to_qwen3_next",
    "apply_liger_kernel_to_qwen3_vl",
    "apply_liger_kernel_to_qwen3_vl_moe",
    "apply_liger_kernel_to_smollm3",
    "apply_liger_kernel_to_smolvlm",
]


def _apply_liger_kernel(model_type: str, **kwargs: Any) -> None:
    """Patches each model of this type that is made from now on. The type need not be one that Liger knows."""
    patch_new_models(model_type, chosen_flags(model_type, kwargs))


def _apply_liger_kernel_to_instance(model: nn.Module, **kwargs: Any) -> None:
    """Patches this model, of any type. As in Liger, a flag that only other types have is dropped."""
    patch_with(chosen_flags(getattr(getattr(model, "config", None), "model_type", ""), kwargs), model)


_LOSS = "cross_entropy fused_linear_cross_entropy"
_SWIGLU = f"rope {_LOSS} rms_norm swiglu model"
_GEGLU = f"rope {_LOSS} rms_norm geglu model"
_VISION_SWIGLU = f"rope {_LOSS} layer_norm rms_norm swiglu model"
_VISION_GEGLU = f"rope {_LOSS} layer_norm rms_norm geglu model"
_ANY_BACKBONE = f"{_LOSS} rms_norm layer_norm model **"

apply_liger_kernel_to_deepseek_v2 = patch_function("deepseek_v2", _SWIGLU, rope=False)
apply_liger_kernel_to_deepseek_v3 = patch_function("deepseek_v3", _SWIGLU, rope=False)
apply_liger_kernel_to_deepseek_v4 = patch_function("deepseek_v4", _SWIGLU, rope=False, swiglu=False)
apply_liger_kernel_to_exaone4 = patch_function("exaone4", _SWIGLU)
apply_liger_kernel_to_falcon_h1 = patch_function("falcon_h1", _SWIGLU)
apply_liger_kernel_to_gemma = patch_function("gemma", _GEGLU)
apply_liger_kernel_to_gemma2 = patch_function("gemma2", _GEGLU)
apply_liger_kernel_to_gemma3 = patch_function("gemma3", _VISION_GEGLU)
apply_liger_kernel_to_gemma3_text = patch_function("gemma3_text", _GEGLU)
apply_liger_kernel_to_gemma4 = patch_function("gemma4", _VISION_GEGLU, rope=False, layer_norm=False)
apply_liger_kernel_to_gemma4_text = patch_function("gemma4_text", _GEGLU, rope=False)
apply_liger_kernel_to_glm4 = patch_function("glm4", _SWIGLU, rope=False)
apply_liger_kernel_to_glm4v = patch_function("glm4v", _SWIGLU, rope=False)
apply_liger_kernel_to_glm4v_moe = patch_function("glm4v_moe", _SWIGLU, rope=False)
apply_liger_kernel_to_gpt_oss = patch_function("gpt_oss", _SWIGLU, swiglu=False)
apply_liger_kernel_to_granite = patch_function("granite", _SWIGLU, cross_entropy=True, fused_linear_cross_entropy=False)
apply_liger_kernel_to_hunyuan_v1_dense = patch_function("hunyuan_v1_dense", _SWIGLU)
apply_liger_kernel_to_hunyuan_v1_moe = patch_function("hunyuan_v1_moe", _SWIGLU)
apply_liger_kernel_to_internvl = patch_function("internvl", _ANY_BACKBONE)
apply_liger_kernel_to_llama = patch_function("llama", _SWIGLU)
apply_liger_kernel_to_llama4 = patch_function("llama4", f"rope {_LOSS} rms_norm swiglu model layer_norm")
apply_liger_kernel_to_llava = patch_function("llava", f"{_LOSS} model **")
apply_liger_kernel_to_ministral = patch_function("ministral", _SWIGLU)
apply_liger_kernel_to_mistral = patch_function("mistral", _SWIGLU)
apply_liger_kernel_to_mixtral = patch_function("mixtral", _SWIGLU)
apply_liger_kernel_to_mllama = patch_function("mllama", _VISION_SWIGLU)
apply_liger_kernel_to_muse_glimmer = patch_function("muse_glimmer", _VISION_SWIGLU)
apply_liger_kernel_to_nemotron = patch_function("nemotron", f"relu_squared {_LOSS} model **")
apply_liger_kernel_to_olmo2 = patch_function("olmo2", _SWIGLU)
apply_liger_kernel_to_olmo3 = patch_function("olmo3", _SWIGLU)
apply_liger_kernel_to_paligemma = patch_function("paligemma", _VISION_GEGLU)
apply_liger_kernel_to_phi3 = patch_function("phi3", _SWIGLU)
apply_liger_kernel_to_pixtral = patch_function("pixtral", "rope rms_norm swiglu model")
apply_liger_kernel_to_qwen2 = patch_function("qwen2", _SWIGLU)
apply_liger_kernel_to_qwen2_5_vl = patch_function("qwen2_5_vl", _SWIGLU)
apply_liger_kernel_to_qwen2_vl = patch_function("qwen2_vl", f"rope {_LOSS} rms_norm layer_norm swiglu model")
apply_liger_kernel_to_qwen3 = patch_function("qwen3", _SWIGLU)
apply_liger_kernel_to_qwen3_5 = patch_function("qwen3_5", _SWIGLU)
apply_liger_kernel_to_qwen3_5_moe = patch_function("qwen3_5_moe", _SWIGLU)
apply_liger_kernel_to_qwen3_moe = patch_function("qwen3_moe", _SWIGLU)
apply_liger_kernel_to_qwen3_next = patch_function("qwen3_next", _SWIGLU, rope=False)
apply_liger_kernel_to_qwen3_vl = patch_function("qwen3_vl", _SWIGLU, swiglu=False)
apply_liger_kernel_to_qwen3_vl_moe = patch_function("qwen3_vl_moe", _SWIGLU)
apply_liger_kernel_to_smollm3 = patch_function("smollm3", _SWIGLU)
apply_liger_kernel_to_smolvlm = patch_function("smolvlm", _ANY_BACKBONE)

_PREFIX = "apply_liger_kernel_to_"
MODEL_TYPE_TO_APPLY_LIGER_FN = {
    name.removeprefix(_PREFIX): globals()[name] for name in __all__ if name.startswith(_PREFIX)
}
MODEL_TYPE_TO_APPLY_LIGER_FN |= {"mllama_text_model": apply_liger_kernel_to_mllama} | {
    f"{name}_text": MODEL_TYPE_TO_APPLY_LIGER_FN[name]
    for name in ("llama4", "qwen2_vl", "qwen2_5_vl", "qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe")
}
