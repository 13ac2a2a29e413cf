"""Liger's embedding module."""

from torch import Tensor, nn

import fusewright as fw

__all__ = ["LigerEmbedding"]


class LigerEmbedding(nn.Module):
    """Unlike PyTorch's, it returns zeros for `padding_idx` whatever that row of the weight holds."""

    def __init__(self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None) -> None:
        super().__init__()
        self.num_embeddings, self.embedding_dim, self.padding_idx = num_embeddings, embedding_dim, padding_idx
        self.weight = nn.Embedding(num_embeddings, embedding_dim, padding_idx).weight

    def forward(self, indices: Tensor) -> Tensor:
        rows = fw.embedding(indices, self.weight)
        return rows if self.padding_idx is None else rows.masked_fill((indices == self.padding_idx)[..., None], 0)
