"""Fused kernels for language models. `fusewright.patch(model)` speeds up any Hugging Face model."""

from fusewright import extensions, nn
from fusewright.hf.patch import patch, unpatch
from fusewright.hf.report import PatchReport
from fusewright.hf.verify import Verification, verify
from fusewright.ops.activation.api import geglu, swiglu
from fusewright.ops.convolution.api import causal_conv1d
from fusewright.ops.cross_entropy.api import CrossEntropyOutput, cross_entropy, linear_cross_entropy
from fusewright.ops.int8.api import int8_linear, int8_ternary_matmul, pack_ternary, unpack_ternary
from fusewright.ops.int8.attention.api import int8_attention
from fusewright.ops.int8.producers import int8_layer_norm, int8_quantize, int8_rms_norm, int8_rope, int8_swiglu
from fusewright.ops.kda.api import (
    chunk_gated_delta_rule,
    chunk_kda,
    fused_recurrent_gated_delta_rule,
    fused_recurrent_kda,
)
from fusewright.ops.norm.api import add_rms_norm, layer_norm, rms_norm
from fusewright.ops.rope.api import rope
from fusewright.runtime.device import DeviceFacts, device_facts
from fusewright.runtime.dispatch import Explanation, explain, use_backend
from fusewright.runtime.errors import BackendError, ExtensionError, FusewrightError, PatchError, StaleLogitsError

__version__ = "0.1.0"

__all__ = [
    "BackendError",
    "CrossEntropyOutput",
    "DeviceFacts",
    "Explanation",
    "ExtensionError",
    "FusewrightError",
    "PatchError",
    "PatchReport",
    "StaleLogitsError",
    "Verification",
    "add_rms_norm",
    "causal_conv1d",
    "chunk_gated_delta_rule",
    "chunk_kda",
    "cross_entropy",
    "device_facts",
    "explain",
    "extensions",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_kda",
    "geglu",
    "int8_attention",
    "int8_layer_norm",
    "int8_linear",
    "int8_quantize",
    "int8_rms_norm",
    "int8_rope",
    "int8_swiglu",
    "int8_ternary_matmul",
    "layer_norm",
    "linear_cross_entropy",
    "nn",
    "pack_ternary",
    "patch",
    "rms_norm",
    "rope",
    "swiglu",
    "unpack_ternary",
    "unpatch",
    "use_backend",
    "verify",
]
