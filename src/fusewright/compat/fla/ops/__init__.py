"""Stands in for `fla.ops`.

`disable_recompute`, `cu_seqlens_cpu`, `chunk_indices`, `use_graph` and `max_num_seqs` only tune FLA, and have no
effect. Unlike FLA's, the recurrent functions have gradients, and an unknown keyword raises.
"""

from fusewright.compat.fla.ops.gated_delta_rule import (
    chunk_gated_delta_rule,
    chunk_gdn,
    fused_recurrent_gated_delta_rule,
    fused_recurrent_gdn,
)
from fusewright.compat.fla.ops.kda import chunk_kda, fused_recurrent_kda

__all__ = [
    "chunk_gated_delta_rule",
    "chunk_gdn",
    "chunk_kda",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gdn",
    "fused_recurrent_kda",
]
