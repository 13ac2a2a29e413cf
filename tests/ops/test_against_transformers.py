"""The ops against the models' own code and autograd, where a constant mistyped twice would show."""

import pytest
import torch
from transformers.activations import ACT2FN
from transformers.models.cohere import modeling_cohere
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.gpt_neox import modeling_gpt_neox
from transformers.models.gpt_oss import modeling_gpt_oss
from transformers.models.llama import modeling_llama
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextRMSNormGated

import fusewright as fw
from fusewright.ops.case import Draw
from fusewright.testing.oracle import outputs_of


def assert_same_function(ours, theirs, leaves):
    ours, theirs = outputs_of(ours), outputs_of(theirs)
    upstream = [torch.randn_like(output) for output in theirs]
    torch.testing.assert_close(ours, theirs)
    grads = [torch.autograd.grad(outputs, leaves, upstream) for outputs in (ours, theirs)]
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-5)


@pytest.fixture
def draw(device):
    return Draw(device, torch.float32)


@pytest.mark.parametrize(
    ("kind", "options"),
    [(modeling_llama.LlamaRMSNorm, {"cast": "before_weight"}), (GemmaRMSNorm, {"offset": 1.0})],
    ids=["llama", "gemma"],
)
def test_offset_and_cast_order_give_the_models_own_bits(backend, device, kind, options):
    draw = Draw(device, torch.float16)
    module, x = kind(64).to(device, torch.float16), draw.normal(50, 64)
    module.weight.data = draw.normal(64)
    other = {**options, "cast": "last" if "cast" in options else "before_weight"}
    assert (fw.rms_norm(x, module.weight, **options) != module(x)).float().mean() < 0.01
    assert (fw.rms_norm(x, module.weight, **other) != module(x)).float().mean() > 0.1


def test_gated_norm(backend, draw):
    module, x, gate = Qwen3NextRMSNormGated(64).to(draw.device), draw.leaf(5, 64), draw.leaf(5, 64)
    ours = fw.rms_norm(x, module.weight, gate=gate)
    assert_same_function(ours, module(x, gate), [x, gate, module.weight])


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("silu", fw.swiglu),
        ("gelu_new", fw.geglu),
        ("gelu_pytorch_tanh", fw.geglu),
        ("gelu_python", lambda gate, up: fw.geglu(gate, up, approximate="none")),
    ],
)
def test_activations(backend, draw, name, function):
    gate = torch.linspace(-8, 8, 161, device=draw.device).requires_grad_()
    up = draw.leaf(161)
    assert_same_function(function(gate, up), ACT2FN[name](gate) * up, [gate, up])


@pytest.mark.parametrize(
    ("module", "width", "options"),
    [
        (modeling_llama, 16, {}),
        (modeling_gpt_neox, 4, {}),
        (modeling_cohere, 16, {"interleaved": True}),
        (modeling_gpt_oss, 8, {"half_tables": True}),
    ],
    ids=["llama", "partial", "interleaved", "half tables"],
)
def test_rope_with_other_positions_in_each_row(backend, draw, module, width, options):
    q, k, cos, sin = draw.leaf(2, 4, 5, 16), draw.leaf(2, 2, 5, 16), draw.normal(2, 5, width), draw.normal(2, 5, width)
    assert_same_function(fw.rope(q, k, cos, sin, **options), module.apply_rotary_pos_emb(q, k, cos, sin), [q, k])


def test_geglu_then_linear_in_half_precision(backend, device):
    """The linear's weight gradient must come from the very value that the forward pass used."""
    draw = Draw(device, torch.float16)
    gate, up, weight, upstream = draw.leaf(8, 32), draw.leaf(8, 32), draw.leaf(4, 32), draw.normal(8, 4)
    hidden = fw.geglu(gate, up)
    seen = hidden.detach().clone()
    grad = torch.autograd.grad(hidden @ weight.T, [weight, gate, up], upstream)[0]
    assert torch.equal(hidden, seen)
    torch.testing.assert_close(grad, upstream.T @ seen)
