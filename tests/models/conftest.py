import pytest
import torch

from fusewright.models import KdaHybridConfig, KdaHybridForCausalLM
from tests.support.models import perturbed

SHAPE = {
    "vocab_size": 256, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 5, "residual_block_layers": 2,
    "linear_num_heads": 2, "linear_head_dim": 16, "num_attention_heads": 2, "q_lora_rank": 12, "kv_lora_rank": 16,
    "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16, "num_experts_per_tok": 2, "moe_latent_size": 16,
    "moe_intermediate_size": 8, "initializer_range": 0.15, "pad_token_id": 0,
}  # fmt: skip


@pytest.fixture
def hybrid(device):
    def build(**overrides):
        torch.manual_seed(0)
        model = perturbed(KdaHybridForCausalLM(KdaHybridConfig(**SHAPE | overrides)))
        for bias in model.buffers():
            bias.normal_(std=0.1)
        return model.to(device)

    return build


@pytest.fixture
def ids(device):
    return torch.randint(1, 256, (2, 21), generator=torch.Generator().manual_seed(0)).to(device)
