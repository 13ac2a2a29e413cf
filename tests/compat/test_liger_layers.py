"""Liger's norms, MLPs and rotary functions, against transformers' modules in float64."""

import importlib
import pickle
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusewright as fw
from fusewright.compat import liger
from fusewright.compat.liger.transformers import functional, rms_norm, swiglu
from fusewright.compat.liger.transformers.qwen2vl_mrope import liger_multimodal_rotary_pos_emb
from tests.compat.oracle import agree, close, randn
from tests.support.tiny_models import tiny_config


def stock(family, name):
    return getattr(importlib.import_module(f"transformers.models.{family}.modeling_{family}"), name)


def same_module(ours, theirs, *inputs, device, **options):
    """With the same checkpoint, whose tensors get their gradients compared too."""
    names = [name for name, _ in theirs.named_parameters()]
    ours.load_state_dict(theirs.state_dict())

    def call(module):
        return lambda *xs: torch.func.functional_call(module, dict(zip(names, xs, strict=False)), xs[len(names) :])

    weights = [0.3 * torch.randn_like(p) for p in theirs.parameters()]
    agree(call(ours), call(theirs), *weights, *inputs, device=device, **options)


@pytest.mark.parametrize(
    ("suffix", "family", "name"),
    [
        ("", "llama", "LlamaRMSNorm"),
        ("ForGemma", "gemma", "GemmaRMSNorm"),
        ("ForGemma2", "gemma2", "Gemma2RMSNorm"),
        ("ForGemma3", "gemma3", "Gemma3RMSNorm"),
        ("ForGemma4", "gemma4", "Gemma4RMSNorm"),
        ("ForGlm4", "glm4", "Glm4RMSNorm"),
        ("ForOlmo2", "olmo2", "Olmo2RMSNorm"),
        ("ForQwen3Next", "qwen3_next", "Qwen3NextRMSNorm"),
    ],
)
def test_rms_norms(suffix, family, name, device):
    ours, theirs = getattr(rms_norm, f"LigerRMSNorm{suffix}")(13, 0.1), stock(family, name)(13, 0.1)
    close(ours.weight, theirs.weight)
    same_module(ours, theirs, randn(2, 3, 13), device=device)


def test_norm_options(backend, device):
    x, w = randn(5, 13), randn(13)
    bare = liger.LigerRMSNorm(13, offset=1.0, elementwise_affine=False)
    agree(bare, lambda x: F.rms_norm(x, (13,), eps=1e-6), x, device=device)
    agree(
        lambda x, r, w: functional.liger_fused_add_rms_norm(x, r, w, 0.1, 1.0, "gemma"),
        lambda x, r, w: (F.rms_norm(x + r, (13,), 1 + w, 0.1), x + r),
        *(x, randn(5, 13), w),
        device=device,
        differentiable=2,
    )
    y = x.to(device)
    close(liger.LigerFusedAddRMSNorm(13).to(device)(y, y), (F.rms_norm(2 * x, (13,), eps=1e-6), 2 * x))
    same_module(liger.LigerLayerNorm(13, 0.1), nn.LayerNorm(13, 0.1), x, device=device)
    same_module(liger.LigerGroupNorm(6, 2, 0.1), nn.GroupNorm(2, 6, 0.1), randn(2, 6, 5), device=device)


def test_a_norm_keeps_its_inputs_dtype_and_the_incoming_gradient(device):
    norm = liger.LigerRMSNorm(8, in_place=True).to(device)
    x = torch.randn(3, 8, device=device, dtype=torch.bfloat16, requires_grad=True)
    y, incoming = norm(x), torch.ones_like(x)
    y.backward(incoming)
    assert y.dtype is torch.bfloat16 and (incoming == 1).all()
    assert norm(x[:0]).shape == (0, 8)


@pytest.mark.parametrize(
    ("ours", "family", "name", "settings"),
    [
        ("LigerSwiGLUMLP", "llama", "LlamaMLP", {}),
        ("LigerMLP", "llama", "LlamaMLP", {}),
        ("LigerSwiGLUMLPForMuseGlimmer", "llama", "LlamaMLP", {}),
        ("LigerQwen3MoeSwiGLUMLP", "qwen3_moe", "Qwen3MoeMLP", {}),
        ("LigerPhi3SwiGLUMLP", "phi3", "Phi3MLP", {}),
        ("LigerGEGLUMLP", "gemma2", "Gemma2MLP", {}),
        ("LigerFalconH1SwiGLUMLP", "falcon_h1", "FalconH1MLP", {"mlp_multipliers": [0.5, 3.0], "mlp_bias": True}),
        ("LigerFalconH1MLP", "falcon_h1", "FalconH1MLP", {"mlp_multipliers": [0.5, 3.0]}),
    ],
)
def test_mlps(ours, family, name, settings, device):
    config = tiny_config(family, **settings)
    x = randn(2, 3, config.hidden_size, scale=0.2)
    same_module(getattr(liger, ours)(config), stock(family, name)(config), x, device=device)


def test_mixtral_experts(device):
    config = tiny_config("mixtral")
    config._experts_implementation = "eager"
    x, chosen = randn(5, config.hidden_size, scale=0.2), torch.rand(5, config.num_local_experts).argsort()[:, :2]
    theirs = stock("mixtral", "MixtralExperts")(config)
    same_module(swiglu.LigerExperts(config), theirs, x, chosen, randn(5, 2), device=device)
    one = liger.LigerBlockSparseTop2MLP(config)
    close(one(x), one.w2(F.silu(one.w1(x)) * one.w3(x)))


@pytest.mark.parametrize(("half", "doubled", "rotary_dim"), [(4, True, None), (2, True, None), (4, False, 8)])
def test_rope(half, doubled, rotary_dim, backend, device):
    angles = torch.randn(1, 5, half).repeat(1, 1, 2)
    given = (angles if doubled else angles[..., :half]).to(device)
    agree(
        lambda q, k: liger.liger_rotary_pos_emb(q, k, given.cos(), given.sin(), rotary_dim=rotary_dim),
        lambda q, k: stock("phi3", "apply_rotary_pos_emb")(q, k, angles.cos(), angles.sin()),
        *(randn(2, 4, 5, 8), randn(2, 2, 5, 8)),
        device=device,
        differentiable=2,
    )


def test_multimodal_rope(device):
    angles = torch.randn(3, 2, 5, 4)
    mixed, given = angles[[0, 1, 2, 2], :, :, range(4)].permute(1, 2, 0).repeat(1, 1, 2), angles.repeat(1, 1, 1, 2)
    agree(
        lambda q, k: liger_multimodal_rotary_pos_emb(q, k, given.cos().to(device), given.sin().to(device), [1, 1, 2]),
        lambda q, k: stock("llama", "apply_rotary_pos_emb")(q, k, mixed.cos(), mixed.sin()),
        *(randn(2, 4, 5, 8), randn(2, 2, 5, 8)),
        device=device,
        differentiable=2,
    )


def test_attention_residual(device):
    def formula(v, query, weight):
        return ((F.rms_norm(v, (8,), weight, 1e-6) @ query).softmax(0)[..., None] * v).sum(0)

    inputs = randn(3, 2, 5, 8), randn(8), randn(8)
    agree(functional.liger_attn_res, formula, *inputs, device=device)
    agree(lambda v, *rest: functional.liger_attn_res(list(v), *rest), formula, *inputs, device=device)


def test_embedding_gives_zeros_for_padding(device):
    ours = liger.LigerEmbedding(7, 4, padding_idx=2)
    agree(
        lambda w, ids: torch.func.functional_call(ours, {"weight": w}, ids),
        lambda w, ids: w[ids] * (ids != 2)[..., None],
        *(randn(7, 4), torch.tensor([[2, 0, 6], [0, 2, 0]])),
        device=device,
    )


def test_modules_pickle_compile_and_can_be_patched():
    config = tiny_config("llama")
    model = nn.Sequential(liger.LigerRMSNorm(config.hidden_size), liger.LigerSwiGLUMLP(config))
    x = randn(3, config.hidden_size)
    wanted = model(x)
    close(pickle.loads(pickle.dumps(model))(x), wanted)
    close(torch.compile(model, backend="eager", fullgraph=True)(x), wanted)
    fw.patch(model)
    close(model(x), wanted)


HEADS, TABLE = torch.zeros(1, 2, 3, 8), torch.zeros(1, 3, 8)


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda: liger.LigerRMSNorm(8, init_fn="random"), "init_fn"),
        (lambda: liger.LigerRMSNorm(8, casting_mode="olmo")(TABLE), "casting_mode"),
        (lambda: liger.LigerRMSNorm(7)(TABLE), "weight"),
        (lambda: liger.LigerGroupNorm(6, 4), "num_groups"),
        (lambda: liger.LigerGroupNorm(6, 3)(TABLE), "X has shape"),
        (lambda: liger.LigerSwiGLUMLP(SimpleNamespace(hidden_act="relu")), "hidden_act"),
        (lambda: liger.liger_rotary_pos_emb(HEADS, HEADS, TABLE, TABLE, unsqueeze_dim=2), "unsqueeze_dim"),
        (lambda: liger.liger_rotary_pos_emb(HEADS, HEADS, TABLE, TABLE, rotary_dim=5), "rotary_dim"),
        (lambda: liger.liger_rotary_pos_emb(HEADS, HEADS, TABLE, TABLE, rotary_dim=10), "rotary_dim"),
    ],
)
def test_refusals(call, named):
    with pytest.raises(ValueError, match=named):
        call()
