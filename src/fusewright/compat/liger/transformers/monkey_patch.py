"""Liger's patching functions. Each calls `fusewright.patch`, so they differ only in their flags and defaults."""

from typing import Any

from torch import nn

from fusewright.compat.liger.transformers._flags import applier, chosen_flags, patch_new_models, patch_with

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

apply_liger_kernel_to_deepseek_v2 = applier("deepseek_v2", _SWIGLU, rope=False)
apply_liger_kernel_to_deepseek_v3 = applier("deepseek_v3", _SWIGLU, rope=False)
apply_liger_kernel_to_deepseek_v4 = applier("deepseek_v4", _SWIGLU, rope=False, swiglu=False)
apply_liger_kernel_to_exaone4 = applier("exaone4", _SWIGLU)
apply_liger_kernel_to_falcon_h1 = applier("falcon_h1", _SWIGLU)
apply_liger_kernel_to_gemma = applier("gemma", _GEGLU)
apply_liger_kernel_to_gemma2 = applier("gemma2", _GEGLU)
apply_liger_kernel_to_gemma3 = applier("gemma3", _VISION_GEGLU)
apply_liger_kernel_to_gemma3_text = applier("gemma3_text", _GEGLU)
apply_liger_kernel_to_gemma4 = applier("gemma4", _VISION_GEGLU, rope=False, layer_norm=False)
apply_liger_kernel_to_gemma4_text = applier("gemma4_text", _GEGLU, rope=False)
apply_liger_kernel_to_glm4 = applier("glm4", _SWIGLU, rope=False)
apply_liger_kernel_to_glm4v = applier("glm4v", _SWIGLU, rope=False)
apply_liger_kernel_to_glm4v_moe = applier("glm4v_moe", _SWIGLU, rope=False)
apply_liger_kernel_to_gpt_oss = applier("gpt_oss", _SWIGLU, swiglu=False)
apply_liger_kernel_to_granite = applier("granite", _SWIGLU, cross_entropy=True, fused_linear_cross_entropy=False)
apply_liger_kernel_to_hunyuan_v1_dense = applier("hunyuan_v1_dense", _SWIGLU)
apply_liger_kernel_to_hunyuan_v1_moe = applier("hunyuan_v1_moe", _SWIGLU)
apply_liger_kernel_to_internvl = applier("internvl", _ANY_BACKBONE)
apply_liger_kernel_to_llama = applier("llama", _SWIGLU)
apply_liger_kernel_to_llama4 = applier("llama4", f"rope {_LOSS} rms_norm swiglu model layer_norm")
apply_liger_kernel_to_llava = applier("llava", f"{_LOSS} model **")
apply_liger_kernel_to_ministral = applier("ministral", _SWIGLU)
apply_liger_kernel_to_mistral = applier("mistral", _SWIGLU)
apply_liger_kernel_to_mixtral = applier("mixtral", _SWIGLU)
apply_liger_kernel_to_mllama = applier("mllama", _VISION_SWIGLU)
apply_liger_kernel_to_muse_glimmer = applier("muse_glimmer", _VISION_SWIGLU)
apply_liger_kernel_to_nemotron = applier("nemotron", f"relu_squared {_LOSS} model **")
apply_liger_kernel_to_olmo2 = applier("olmo2", _SWIGLU)
apply_liger_kernel_to_olmo3 = applier("olmo3", _SWIGLU)
apply_liger_kernel_to_paligemma = applier("paligemma", _VISION_GEGLU)
apply_liger_kernel_to_phi3 = applier("phi3", _SWIGLU)
apply_liger_kernel_to_pixtral = applier("pixtral", "rope rms_norm swiglu model")
apply_liger_kernel_to_qwen2 = applier("qwen2", _SWIGLU)
apply_liger_kernel_to_qwen2_5_vl = applier("qwen2_5_vl", _SWIGLU)
apply_liger_kernel_to_qwen2_vl = applier("qwen2_vl", f"rope {_LOSS} rms_norm layer_norm swiglu model")
apply_liger_kernel_to_qwen3 = applier("qwen3", _SWIGLU)
apply_liger_kernel_to_qwen3_5 = applier("qwen3_5", _SWIGLU)
apply_liger_kernel_to_qwen3_5_moe = applier("qwen3_5_moe", _SWIGLU)
apply_liger_kernel_to_qwen3_moe = applier("qwen3_moe", _SWIGLU)
apply_liger_kernel_to_qwen3_next = applier("qwen3_next", _SWIGLU, rope=False)
apply_liger_kernel_to_qwen3_vl = applier("qwen3_vl", _SWIGLU, swiglu=False)
apply_liger_kernel_to_qwen3_vl_moe = applier("qwen3_vl_moe", _SWIGLU)
apply_liger_kernel_to_smollm3 = applier("smollm3", _SWIGLU)
apply_liger_kernel_to_smolvlm = applier("smolvlm", _ANY_BACKBONE)

_PREFIX = "apply_liger_kernel_to_"
MODEL_TYPE_TO_APPLY_LIGER_FN = {
    name.removeprefix(_PREFIX): globals()[name] for name in __all__ if name.startswith(_PREFIX)
}
MODEL_TYPE_TO_APPLY_LIGER_FN |= {"mllama_text_model": apply_liger_kernel_to_mllama} | {
    f"{name}_text": MODEL_TYPE_TO_APPLY_LIGER_FN[name]
    for name in ("llama4", "qwen2_vl", "qwen2_5_vl", "qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe")
}
