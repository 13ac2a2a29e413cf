"""Fused kernels for language models. `fusewright.patch(model)` speeds up any Hugging Face model."""

from typing import TYPE_CHECKING, Any

from fusewright import extensions, nn
from fusewright.hf.explain import explain
from fusewright.hf.patch import patch, unpatch
from fusewright.hf.registration import register_with_transformers
from fusewright.hf.report import PatchReport
from fusewright.hf.trl_head import patch_trl, unpatch_trl
from fusewright.hf.verify import Verification, verify
from fusewright.ops.activation.api import geglu, situ_glu, swiglu
from fusewright.ops.alignment.grpo import LossOutput, grpo_loss
from fusewright.ops.alignment.preference import cpo_loss, dpo_loss, kto_loss, orpo_loss, simpo_loss
from fusewright.ops.attention.api import attention
from fusewright.ops.attention.plan import AttentionPlan, prepare_attention
from fusewright.ops.clamped.api import clamped_swiglu
from fusewright.ops.convolution.api import causal_conv1d
from fusewright.ops.cross_entropy.api import CrossEntropyOutput, cross_entropy, linear_cross_entropy
from fusewright.ops.distill.api import jsd, kl_div
from fusewright.ops.distill.linear import linear_jsd, linear_kl_div
from fusewright.ops.embedding.api import embedding
from fusewright.ops.fp8.api import fp8_linear
from fusewright.ops.group_norm.api import group_norm
from fusewright.ops.int8.api import int8_linear, int8_ternary_matmul, pack_ternary, unpack_ternary
from fusewright.ops.int8.attention.api import int8_attention
from fusewright.ops.int8.producers import int8_layer_norm, int8_quantize, int8_rms_norm, int8_rope, int8_swiglu
from fusewright.ops.kda.api import (
    chunk_gated_delta_rule,
    chunk_kda,
    fused_recurrent_gated_delta_rule,
    fused_recurrent_kda,
)
from fusewright.ops.log_probs.api import LogProbs, linear_log_probs
from fusewright.ops.moe.api import routed_experts
from fusewright.ops.norm.api import add_rms_norm, layer_norm, rms_norm
from fusewright.ops.residual.api import attention_residual
from fusewright.ops.rope.api import rope
from fusewright.ops.rope.multimodal import mrope
from fusewright.quant.api import quantize
from fusewright.quant.checkpoint.load import load_quantized
from fusewright.quant.report import QuantizeReport
from fusewright.runtime.device import DeviceFacts, device_facts
from fusewright.runtime.dispatch import Explanation, use_backend
from fusewright.runtime.errors import (
    BackendError,
    DataError,
    ExtensionError,
    FusewrightError,
    PatchError,
    StaleLogitsError,
)

if TYPE_CHECKING:
    from fusewright.quant.cache.api import Int8Cache

__version__ = "0.1.0"

__all__ = [
    "AttentionPlan",
    "BackendError",
    "CrossEntropyOutput",
    "DataError",
    "DeviceFacts",
    "Explanation",
    "ExtensionError",
    "FusewrightError",
    "Int8Cache",
    "LogProbs",
    "LossOutput",
    "PatchError",
    "PatchReport",
    "QuantizeReport",
    "StaleLogitsError",
    "Verification",
    "add_rms_norm",
    "attention",
    "attention_residual",
    "causal_conv1d",
    "chunk_gated_delta_rule",
    "chunk_kda",
    "clamped_swiglu",
    "cpo_loss",
    "cross_entropy",
    "device_facts",
    "dpo_loss",
    "embedding",
    "explain",
    "extensions",
    "fp8_linear",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_kda",
    "geglu",
    "group_norm",
    "grpo_loss",
    "int8_attention",
    "int8_layer_norm",
    "int8_linear",
    "int8_quantize",
    "int8_rms_norm",
    "int8_rope",
    "int8_swiglu",
    "int8_ternary_matmul",
    "jsd",
    "kl_div",
    "kto_loss",
    "layer_norm",
    "linear_cross_entropy",
    "linear_jsd",
    "linear_kl_div",
    "linear_log_probs",
    "load_quantized",
    "mrope",
    "nn",
    "orpo_loss",
    "pack_ternary",
    "patch",
    "patch_trl",
    "prepare_attention",
    "quantize",
    "register_with_transformers",
    "rms_norm",
    "rope",
    "routed_experts",
    "simpo_loss",
    "situ_glu",
    "swiglu",
    "unpack_ternary",
    "unpatch",
    "unpatch_trl",
    "use_backend",
    "verify",
]


def __getattr__(name: str) -> Any:
    """`Int8Cache` derives from a class of transformers, which takes seconds to import."""
    if name != "Int8Cache":
        raise AttributeError(f"module 'fusewright' has no attribute {name!r}")
    from fusewright.quant.cache.api import Int8Cache

    return Int8Cache
