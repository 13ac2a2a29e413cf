"""Build a tiny, randomly initialised causal LM for a transformers model type, offline.

    model = build("llama")            # fp32, CPU, keeps the architecture's own defaults
    model = build("granite", logits_scaling=8.0)

Default config values are shrunk by field name and passed back through the config's constructor, so derived
fields are recomputed. Each model is built on the meta device first and refused if it is still large.
"""

import copy
import dataclasses
import inspect

import torch
from transformers import AutoModelForCausalLM, PretrainedConfig
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

VOCAB, HIDDEN, HEADS, LAYERS, MAX_PARAMS = 320, 64, 4, 4, 30_000_000

_SIZES = {
    VOCAB: "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size",
    HIDDEN: "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size embedding_dim word_embed_proj_dim "
    "lru_width attention_hidden_size input_embedding_size output_embedding_size d_embed out_hidden_size",
    96: "intermediate_size ffn_dim n_inner d_inner dff decoder_ffn_dim encoder_ffn_dim ffn_hidden_size d_ff "
    "intermediate_size_mlp dense_intermediate_size dim_ff mlp_dim prefix_dense_intermediate_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank o_lora_rank routed_expert_hidden_size "
    "expert_intermediate_size share_expert_dim",
    "layers": "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_decoder_layers "
    "num_encoder_layers num_blocks",
    HEADS: "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads "
    "attention_heads num_decoder_attention_heads num_encoder_attention_heads linear_num_value_heads "
    "linear_num_key_heads linear_num_heads index_n_heads swa_num_attention_heads",
    16: "head_dim global_head_dim v_head_dim kv_channels linear_key_head_dim linear_value_head_dim linear_head_dim "
    "mamba_d_state ssm_state_size state_size hidden_size_per_layer_input index_head_dim dim_head swa_head_dim "
    "mamba_chunk_size chunk_size qk_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim laurel_rank num_experts num_local_experts n_routed_experts "
    "moe_num_experts mamba_n_heads mamba_num_heads n_mamba_heads",
    2: "num_key_value_heads num_kv_heads swa_num_key_value_heads num_experts_per_tok num_experts_per_token moe_k "
    "moe_topk moe_top_k top_k_experts zero_expert_num depth",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers num_expert_group",
    0: "num_kv_shared_layers",
    512: "max_position_embeddings n_positions",
}
SMALL = {name: LAYERS if size == "layers" else size for size, names in _SIZES.items() for name in names.split()}
# Fields whose default is None but which the model needs.
_FILL_NONE = {"num_experts_per_tok", "n_routed_experts", "num_experts", "vocab_size", "n_group", "topk_group"}

_MIXED = ["linear_attention"] * 3 + ["full_attention"]
_BLT = dict(hidden_size_global=HIDDEN)
_QWEN4 = dict(indexer_budget=8, indexer_compress_ratio=2, indexer_n_heads=2, indexer_kv_heads=1, indexer_head_dim=16)
OVERRIDES = {
    "blt": dict(encoder_hash_byte_group_vocab=64, patch_in_forward=False, encoder_config=_BLT, decoder_config=_BLT),
    "dbrx": dict(attn_config=dict(rope_theta=1e4, clip_qkv=8.0, kv_n_heads=2), ffn_config=dict(ffn_hidden_size=HIDDEN)),
    "dots1": dict(n_shared_experts=1),
    "gpt_neo": dict(attention_types=[[["global", "local"], 2]]),
    "ministral": dict(head_dim=16),
    "zamba": dict(layers_block_type=["linear_attention", "hybrid"] * 2),
    "cohere_compass_text": dict(
        rope_parameters={"full_attention": dict(rope_type="default", rope_theta=1e4, mrope_section=[3, 3, 2])}
    ),
    "qwen4_exp": dict(text_config=_QWEN4),
    "qwen4_exp_text": _QWEN4,
    "hunyuan_v1_dense": dict(head_dim=16),
    "hunyuan_v1_moe": dict(head_dim=16),
    "lfm2_moe": dict(layer_types=["conv"] * 3 + ["full_attention"]),
    "mamba2": dict(num_heads=8),
    "nemotron": dict(num_key_value_heads=2),
    "reformer": dict(axial_pos_embds_dim=[32, 32], axial_pos_shape=[4, 4], attn_layers=["local"] * 2),
    "xmod": dict(default_language="en_XX"),
    "zaya": dict(num_experts_per_tok=1),
    "granitemoehybrid": dict(layer_types=_MIXED),
}


def _defaults(cls):
    found = {}
    if dataclasses.is_dataclass(cls):
        for f in dataclasses.fields(cls):
            if f.default is not dataclasses.MISSING:
                found[f.name] = f.default
    for name, p in inspect.signature(cls.__init__).parameters.items():
        if p.default is not p.empty:
            found.setdefault(name, p.default)
    return found


def _shrink(cls, full=None):
    """Constructor arguments that make `cls` small; `full` is its default instance where one can be built."""
    if full is None:
        try:
            full = cls()
        except Exception:
            full = None
    defaults, kw = _defaults(cls), {}
    depth = getattr(full, "num_hidden_layers", None) if full is not None else None
    for name, default in defaults.items():
        try:
            value = getattr(full, name, default)
        except Exception:  # per-layer attributes refuse a global read
            value = default
        if isinstance(value, PretrainedConfig):
            kw[name] = {**_shrink(type(value), value), "model_type": value.model_type}
        elif name in SMALL and type(value) is int and (value > 0 or (name in _FILL_NONE and value < 0)):
            kw[name] = SMALL[name]
        elif name in _FILL_NONE and value is None:
            kw[name] = SMALL[name]
        elif name.endswith(("token_id", "token_index")) and value is not None:
            if max(value if isinstance(value, (list, tuple)) else [value]) >= VOCAB:
                kw[name] = {"pad": 0, "bos": 1, "eos": 2}.get(name[:3], VOCAB - 1 - len(kw) % 16)
        elif isinstance(value, (list, tuple)) and depth and depth > LAYERS and len(value) == depth:
            kinds = list(dict.fromkeys(map(repr, value)))  # keep every kind of layer in the short stack
            first = [next(v for v in value if repr(v) == k) for k in kinds][:LAYERS]
            kw[name] = [first[0]] * (LAYERS - len(first)) + first
    if "kv_lora_rank" in kw:  # latent attention: no grouped heads, head_dim is the rotary part
        kw.update({k: v for k, v in (("num_key_value_heads", HEADS), ("head_dim", 8)) if k in defaults})
    if "is_decoder" in defaults:
        kw["is_decoder"] = True
    return kw


def _merge(base, extra):
    for k, v in copy.deepcopy(extra).items():
        if isinstance(v, dict) and isinstance(base.get(k), dict):
            _merge(base[k], v)
        else:
            base[k] = v
    return base


def tiny_config(model_type, **overrides):
    cls = CONFIG_MAPPING[model_type]
    return cls(**_merge(_merge(_shrink(cls), OVERRIDES.get(model_type, {})), overrides))


def build(model_type, seed=0, **overrides):
    with torch.device("meta"):
        probe = AutoModelForCausalLM.from_config(tiny_config(model_type, **overrides))
    n = sum(p.numel() for p in probe.parameters())
    if n > MAX_PARAMS:
        raise ValueError(f"{model_type}: still {n:,} parameters after shrinking")
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(tiny_config(model_type, **overrides), dtype=torch.float32)


def all_types():
    return sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
