"""Every family's cases in one list."""

from fusewright.ops.activation import cases as activation
from fusewright.ops.alignment import cases as alignment
from fusewright.ops.attention import cases as attention
from fusewright.ops.block import cases as block
from fusewright.ops.clamped import cases as clamped
from fusewright.ops.convolution import cases as convolution
from fusewright.ops.cross_entropy import cases as cross_entropy
from fusewright.ops.distill import cases as distill
from fusewright.ops.embedding import cases as embedding
from fusewright.ops.group_norm import cases as group_norm
from fusewright.ops.int8 import cases as int8
from fusewright.ops.int8.attention import cases as int8_attention
from fusewright.ops.kda import cases as kda
from fusewright.ops.log_probs import cases as log_probs
from fusewright.ops.moe import cases as moe
from fusewright.ops.norm import cases as norm
from fusewright.ops.residual import cases as residual
from fusewright.ops.rope import cases as rope

DENSE = [*norm.CASES, *rope.CASES, *activation.CASES, *block.CASES, *cross_entropy.CASES]
"""The ops that train a dense transformer."""
POST_TRAINING = [*log_probs.CASES, *alignment.CASES, *distill.CASES]
MULTIMODAL = [*attention.CASES, *moe.CASES, *clamped.CASES, *group_norm.CASES, *embedding.CASES, *rope.MULTIMODAL]
"""What expert, vision and speech models add."""
HYBRID = [*activation.SITU, *residual.CASES]
"""What Kimi K3 adds."""
CASES = [
    *DENSE, *POST_TRAINING, *MULTIMODAL, *kda.CASES, *convolution.CASES, *HYBRID, *int8.CASES, *int8_attention.CASES
]  # fmt: skip
