"""The chunked losses as functions. Each takes the input before the weight."""

from fusewright.compat.liger.chunked_loss.cpo_loss import liger_fused_linear_cpo
from fusewright.compat.liger.chunked_loss.dpo_loss import liger_fused_linear_dpo
from fusewright.compat.liger.chunked_loss.grpo_loss import liger_fused_linear_grpo
from fusewright.compat.liger.chunked_loss.jsd_loss import liger_fused_linear_jsd
from fusewright.compat.liger.chunked_loss.kto_loss import liger_fused_linear_kto
from fusewright.compat.liger.chunked_loss.orpo_loss import liger_fused_linear_orpo
from fusewright.compat.liger.chunked_loss.simpo_loss import liger_fused_linear_simpo

__all__ = [
    "liger_fused_linear_cpo",
    "liger_fused_linear_dpo",
    "liger_fused_linear_grpo",
    "liger_fused_linear_jsd",
    "liger_fused_linear_kto",
    "liger_fused_linear_orpo",
    "liger_fused_linear_simpo",
]
