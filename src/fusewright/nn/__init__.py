"""`torch.nn.Module` forms of the ops."""

from fusewright.nn.activation import GeGLU, SwiGLU
from fusewright.nn.alignment import (
    LinearCPOLoss,
    LinearDPOLoss,
    LinearGRPOLoss,
    LinearKTOLoss,
    LinearORPOLoss,
    LinearSimPOLoss,
)
from fusewright.nn.distill import JSDLoss, KLDivLoss, LinearJSDLoss, LinearKLDivLoss
from fusewright.nn.int8 import Int8Linear
from fusewright.nn.kda import KDACache, KimiDeltaAttention
from fusewright.nn.loss import CrossEntropyLoss, LinearCrossEntropyLoss
from fusewright.nn.norm import AddRMSNorm, LayerNorm, RMSNorm
from fusewright.nn.rope import RotaryEmbedding

__all__ = [
    "AddRMSNorm",
    "CrossEntropyLoss",
    "GeGLU",
    "Int8Linear",
    "JSDLoss",
    "KDACache",
    "KLDivLoss",
    "KimiDeltaAttention",
    "LayerNorm",
    "LinearCPOLoss",
    "LinearCrossEntropyLoss",
    "LinearDPOLoss",
    "LinearGRPOLoss",
    "LinearJSDLoss",
    "LinearKLDivLoss",
    "LinearKTOLoss",
    "LinearORPOLoss",
    "LinearSimPOLoss",
    "RMSNorm",
    "RotaryEmbedding",
    "SwiGLU",
]
