"""The sizes that `fusewright train --preset` pretrains."""

from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from fusewright.models.config import KdaHybridConfig


class Preset(NamedTuple):
    tokenizer: str
    """"bytes", or a hub name."""
    tokens: int
    batch: int
    learning_rate: float
    shape: dict[str, Any]
    experts: dict[str, Any]
    """What changes for the latent mixture of experts, which has about as many parameters."""


_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
PRESETS = {
    "tiny": Preset(
        "bytes", 128, 8, 5e-3,
        {
            "hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 4, "residual_block_layers": 2,
            "linear_num_heads": 2, "linear_head_dim": 32, "num_attention_heads": 2, "q_lora_rank": 32,
            "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 32,
        },
        {"num_local_experts": 8, "num_experts_per_tok": 2, "moe_latent_size": 32, "moe_intermediate_size": 32},
    ),
    "0.1b": Preset(
        _TOKENIZER, 2048, 8, 1e-3,
        {
            "hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 16, "linear_num_heads": 4,
            "num_attention_heads": 4, "q_lora_rank": 192, "kv_lora_rank": 128,
        },
        {"num_local_experts": 16, "num_experts_per_tok": 2, "moe_latent_size": 256},
    ),
    "0.5b": Preset(_TOKENIZER, 4096, 4, 6e-4, {}, {"num_local_experts": 32}),
}  # fmt: skip


def preset_config(name: str, tokenizer: "PreTrainedTokenizerBase", experts: bool = False) -> "KdaHybridConfig":
    from fusewright.models import KdaHybridConfig

    preset = PRESETS[name]
    ids = {f"{kind}_token_id": getattr(tokenizer, f"{kind}_token_id") for kind in ("pad", "bos", "eos")}
    return KdaHybridConfig(vocab_size=len(tokenizer), **ids, **preset.shape, **(preset.experts if experts else {}))
