"""The hybrid's configuration. Names that `KimiLinearConfig` has too mean the same there."""

from typing import Any

from transformers import PreTrainedConfig

from fusewright.ops.common import check_choice
from fusewright.ops.kda.checks import check_bound

FORMAT_VERSION = 1
_POSITIVE = (
    "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads kv_lora_rank qk_nope_head_dim "
    "v_head_dim linear_num_heads linear_head_dim linear_conv_kernel_dim num_experts_per_tok moe_intermediate_size"
)
_POSITIVE_OR_NONE = "q_lora_rank residual_block_layers moe_latent_size"
_NOT_NEGATIVE = "qk_rope_head_dim num_local_experts n_shared_experts first_k_dense_replace"


class KdaHybridConfig(PreTrainedConfig):
    """The defaults are the dense `0.5b` preset, and are part of the stored format.

    Fields that `KimiLinearConfig` has too mean the same. These are the others, and those with a special value:

    Args:
        layer_types: "linear_attention" or "full_attention" for each layer, with at least one of the second. By default
            every fourth layer and the last are full.
        hidden_act: "situ", or Kimi Linear's "silu".
        residual_block_layers: the layers in a block of the attention residuals. None is Kimi Linear's plain sum.
        linear_lower_bound: the bound of KDA's log decay. None is Kimi Linear's softplus gate.
        linear_output_gate: "full_rank", or Kimi Linear's "low_rank".
        q_lora_rank: MLA's query bottleneck. None, as in Kimi Linear, leaves it out.
        attention_output_gate: MLA's output gate, which Kimi Linear lacks.
        num_local_experts: 0 makes every layer dense.
        first_k_dense_replace: the dense layers before the experts begin.
        moe_latent_size: the routed experts' width. None is Kimi Linear's full width.
        expert_bias_rate: the step of `balance_experts`.

    With Kimi Linear's values, the `state_dict` differs from that of transformers' `kimi_linear` only in the KDA layers:

        forget_gate.f_a_proj, forget_gate.f_b_proj  ->  f_proj.0, f_proj.1
        forget_gate.A_log, forget_gate.dt_bias      ->  A_log, flattened, and dt_bias
        g_a_proj, g_b_proj                          ->  g_proj.0, g_proj.1
        conv1d                                      ->  its thirds: q_conv1d, k_conv1d, v_conv1d
    """

    model_type = "fusewright_kda_hybrid"
    keys_to_ignore_at_inference = ["past_key_values", "cache"]  # noqa: RUF012

    format_version: int = FORMAT_VERSION
    vocab_size: int = 49152
    hidden_size: int = 1024
    intermediate_size: int = 4096
    num_hidden_layers: int = 24
    layer_types: list[str] | None = None
    hidden_act: str = "situ"
    residual_block_layers: int | None = 4

    linear_num_heads: int = 8
    linear_head_dim: int = 128
    linear_conv_kernel_dim: int = 4
    linear_lower_bound: float | None = -5.0
    linear_output_gate: str = "full_rank"

    num_attention_heads: int = 8
    q_lora_rank: int | None = 384
    kv_lora_rank: int = 256
    qk_nope_head_dim: int = 128
    qk_rope_head_dim: int = 64
    v_head_dim: int = 128
    attention_output_gate: bool = True

    num_local_experts: int = 0
    num_experts_per_tok: int = 4
    n_shared_experts: int = 1
    moe_intermediate_size: int = 256
    moe_latent_size: int | None = 512
    first_k_dense_replace: int = 1
    routed_scaling_factor: float = 1.0
    expert_bias_rate: float = 1e-3

    rms_norm_eps: float = 1e-5
    initializer_range: float = 0.02
    tie_word_embeddings: bool = True
    use_cache: bool = True
    pad_token_id: int | None = None
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        if self.format_version != FORMAT_VERSION:
            raise ValueError(
                f"this model has format version {self.format_version}, and this fusewright reads {FORMAT_VERSION}; "
                "upgrade fusewright"
            )
        for names, least in ((_POSITIVE, 1), (_POSITIVE_OR_NONE, 1), (_NOT_NEGATIVE, 0)):
            for name in names.split():
                value, optional = getattr(self, name), names is _POSITIVE_OR_NONE
                if not (optional and value is None) and not (isinstance(value, int) and value >= least):
                    raise ValueError(
                        f"{name} is {value!r}; it must be a whole number from {least}{', or None' * optional}"
                    )
        count = self.num_hidden_layers
        if self.layer_types is None:
            full = [layer % 4 == 0 or layer == count for layer in range(1, count + 1)]
            self.layer_types = ["full_attention" if is_full else "linear_attention" for is_full in full]
        if len(self.layer_types) != count:
            raise ValueError(f"layer_types has {len(self.layer_types)} entries; num_hidden_layers is {count}")
        for kind in self.layer_types:
            check_choice("an entry of layer_types", kind, ("linear_attention", "full_attention"))
        if "full_attention" not in self.layer_types:
            raise ValueError("layer_types has no 'full_attention'; the cache counts its tokens in such a layer")
        check_choice("hidden_act", self.hidden_act, ("situ", "silu"))
        check_choice("linear_output_gate", self.linear_output_gate, ("full_rank", "low_rank"))
        check_bound(self.linear_lower_bound, self.linear_lower_bound is not None)
        if 0 < self.num_local_experts < self.num_experts_per_tok:
            raise ValueError(
                f"num_experts_per_tok is {self.num_experts_per_tok}; it must be at most num_local_experts, "
                f"{self.num_local_experts}"
            )
        super().__post_init__(**kwargs)
