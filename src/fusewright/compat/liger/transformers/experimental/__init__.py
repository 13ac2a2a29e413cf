"""Stands in for `liger_kernel.transformers.experimental`."""

from fusewright.compat.liger.transformers.experimental.embedding import LigerEmbedding

__all__ = ["LigerEmbedding"]
