"""Stands in for `liger_kernel.transformers`."""

from fusewright.compat.liger.transformers import monkey_patch
from fusewright.compat.liger.transformers.auto_model import AutoLigerKernelForCausalLM
from fusewright.compat.liger.transformers.cross_entropy import LigerCrossEntropyLoss
from fusewright.compat.liger.transformers.fused_add_rms_norm import LigerFusedAddRMSNorm
from fusewright.compat.liger.transformers.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyLoss
from fusewright.compat.liger.transformers.fused_linear_jsd import LigerFusedLinearJSD
from fusewright.compat.liger.transformers.geglu import LigerGEGLUMLP
from fusewright.compat.liger.transformers.group_norm import LigerGroupNorm
from fusewright.compat.liger.transformers.jsd import LigerJSD
from fusewright.compat.liger.transformers.kl_div import LigerKLDIVLoss
from fusewright.compat.liger.transformers.layer_norm import LigerLayerNorm
from fusewright.compat.liger.transformers.mlp import LigerFalconH1MLP, LigerMLP
from fusewright.compat.liger.transformers.monkey_patch import *  # noqa: F403
from fusewright.compat.liger.transformers.rms_norm import (
    LigerRMSNorm,
    LigerRMSNormForMuseGlimmer,
    LigerRMSNormForMuseGlimmerTextCentered,
)
from fusewright.compat.liger.transformers.rope import liger_rotary_pos_emb
from fusewright.compat.liger.transformers.swiglu import (
    LigerBlockSparseTop2MLP,
    LigerExperts,
    LigerFalconH1SwiGLUMLP,
    LigerPhi3SwiGLUMLP,
    LigerQwen3MoeSwiGLUMLP,
    LigerSwiGLUMLP,
    LigerSwiGLUMLPForMuseGlimmer,
)
from fusewright.compat.liger.transformers.tiled_mlp import LigerTiledGEGLUMLP, LigerTiledSwiGLUMLP

__all__ = [
    "AutoLigerKernelForCausalLM",
    "LigerBlockSparseTop2MLP",
    "LigerCrossEntropyLoss",
    "LigerExperts",
    "LigerFalconH1MLP",
    "LigerFalconH1SwiGLUMLP",
    "LigerFusedAddRMSNorm",
    "LigerFusedLinearCrossEntropyLoss",
    "LigerFusedLinearJSD",
    "LigerGEGLUMLP",
    "LigerGroupNorm",
    "LigerJSD",
    "LigerKLDIVLoss",
    "LigerLayerNorm",
    "LigerMLP",
    "LigerPhi3SwiGLUMLP",
    "LigerQwen3MoeSwiGLUMLP",
    "LigerRMSNorm",
    "LigerRMSNormForMuseGlimmer",
    "LigerRMSNormForMuseGlimmerTextCentered",
    "LigerSwiGLUMLP",
    "LigerSwiGLUMLPForMuseGlimmer",
    "LigerTiledGEGLUMLP",
    "LigerTiledSwiGLUMLP",
    "liger_rotary_pos_emb",
]
__all__ += monkey_patch.__all__
