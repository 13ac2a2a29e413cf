"""Stands in for `liger_kernel.chunked_loss`. `compiled` and `chunk_size` only tune Liger, and have no effect."""

from fusewright.compat.liger.chunked_loss.cpo_loss import LigerFusedLinearCPOLoss
from fusewright.compat.liger.chunked_loss.dpo_loss import LigerFusedLinearDPOLoss
from fusewright.compat.liger.chunked_loss.grpo_loss import LigerFusedLinearGRPOLoss
from fusewright.compat.liger.chunked_loss.jsd_loss import LigerFusedLinearJSDLoss
from fusewright.compat.liger.chunked_loss.kto_loss import LigerFusedLinearKTOLoss
from fusewright.compat.liger.chunked_loss.orpo_loss import LigerFusedLinearORPOLoss
from fusewright.compat.liger.chunked_loss.simpo_loss import LigerFusedLinearSimPOLoss

__all__ = [
    "LigerFusedLinearCPOLoss",
    "LigerFusedLinearDPOLoss",
    "LigerFusedLinearGRPOLoss",
    "LigerFusedLinearJSDLoss",
    "LigerFusedLinearKTOLoss",
    "LigerFusedLinearORPOLoss",
    "LigerFusedLinearSimPOLoss",
]
