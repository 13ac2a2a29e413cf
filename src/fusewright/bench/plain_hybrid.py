"""The hybrid's forward pass in stock PyTorch ops, on the same parameters. The rival, and in float64 the oracle."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.case import widen
from fusewright.ops.moe.cases import plain_experts
from fusewright.ops.residual.cases import plain_attention_residual


def _norm(norm: Any, x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], norm.weight, norm.eps)


def _delta(layer: Any, x: Tensor, rule: Callable[..., Any]) -> Tensor:
    def heads(y: Tensor) -> Tensor:
        return y.unflatten(2, (layer.num_heads, -1))

    def convolved(name: str) -> Tensor:
        y, weight = getattr(layer, f"{name}_proj")(x), getattr(layer, f"{name}_conv1d").weight
        y = F.conv1d(y.mT, weight, padding=weight.shape[2] - 1, groups=len(weight))[..., : x.shape[1]]
        return heads(F.silu(y).mT.contiguous())

    o, _ = rule(
        *map(convolved, "qkv"), heads(layer.f_proj(x)), layer.b_proj(x), A_log=layer.A_log, dt_bias=layer.dt_bias,
        use_qk_l2norm_in_kernel=True, use_gate_in_kernel=True, use_beta_sigmoid_in_kernel=True,
        safe_gate=layer.safe_gate, lower_bound=layer.lower_bound,
    )  # fmt: skip
    return layer.o_proj(_norm(layer.o_norm, o).flatten(2) * layer.g_proj(x).sigmoid())  # type: ignore[no-any-return]


def _latent(layer: Any, x: Tensor) -> Tensor:
    q = layer.q_proj(x) if layer.q_proj else layer.q_b_proj(_norm(layer.q_a_layernorm, layer.q_a_proj(x)))
    latent, shared = layer.kv_a_proj_with_mqa(x).split(layer.latent_sizes, 2)
    q, kv = (y.unflatten(2, (layer.heads, -1)) for y in (q, layer.kv_b_proj(_norm(layer.kv_a_layernorm, latent))))
    k, v = kv.split(layer.head_sizes, 3)
    k = torch.cat([k, shared[:, :, None].expand(*k.shape[:3], -1)], 3)
    y = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), is_causal=True)
    y = y.transpose(1, 2).flatten(2)
    return layer.o_proj(y * layer.g_proj(x).sigmoid() if layer.g_proj else y)  # type: ignore[no-any-return]


def _dense(mlp: Any, x: Tensor) -> Tensor:
    gate, up = mlp.gate_proj(x), mlp.up_proj(x)
    y = F.silu(gate) * up if mlp.activation == "silu" else (gate / 4).tanh() * gate.sigmoid() * (up / 25).tanh() * 100
    return mlp.down_proj(y)  # type: ignore[no-any-return]


def _experts(moe: Any, x: Tensor, config: Any) -> Tensor:
    rows, experts = x.flatten(0, 1), moe.experts
    scores = F.linear(widen(rows), widen(moe.gate.weight)).sigmoid()
    chosen = (scores + moe.gate.e_score_correction_bias).topk(config.num_experts_per_tok).indices
    weights = F.normalize(scores.gather(1, chosen), p=1) * config.routed_scaling_factor
    stacks = experts.gate_up_proj, experts.down_proj
    y = plain_experts(moe.to_latent(rows), chosen, weights, *stacks, activation=config.hidden_act)
    y = (moe.from_latent(_norm(moe.latent_norm, y)) if config.moe_latent_size else y).view(x.shape)
    return y + _dense(moe.shared_experts, x) if moe.shared_experts else y


def plain_logits(model: Any, ids: Tensor, rule: Callable[..., Any]) -> Tensor:
    """`rule` has FLA's `chunk_kda`'s signature."""
    config, every = model.config, model.config.residual_block_layers
    sources = [F.embedding(ids, model.model.embed_tokens.weight)]

    def read(reader: Any) -> Tensor:
        if not every:
            return _norm(reader, sources[0])
        return plain_attention_residual(sources, reader.query * reader.key_weight, None, reader.weight, reader.eps)

    for index, layer in enumerate(model.model.layers):
        x, mixer = read(layer.input_layernorm), layer.self_attn
        y = _latent(mixer, x) if config.layer_types[index] == "full_attention" else _delta(mixer, x, rule)
        sources.append(y if every and index % every == 0 else sources.pop() + y)
        x = read(layer.post_attention_layernorm)
        sources[-1] = sources[-1] + (
            _experts(layer.mlp, x, config) if hasattr(layer.mlp, "experts") else _dense(layer.mlp, x)
        )
    return F.linear(read(model.model.norm), model.lm_head.weight)


def plain_loss(model: Any, ids: Tensor, rule: Callable[..., Any]) -> Tensor:
    labels = F.pad(ids[:, 1:], (0, 1), value=-100)
    return F.cross_entropy(widen(plain_logits(model, ids, rule)).flatten(0, 1), labels.flatten())
