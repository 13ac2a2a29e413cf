"""Liger's stand-in for Qwen2-VL's `apply_multimodal_rotary_pos_emb`."""

from fusewright.compat.liger.transformers.functional import liger_qwen2vl_mrope as liger_multimodal_rotary_pos_emb

__all__ = ["liger_multimodal_rotary_pos_emb"]
