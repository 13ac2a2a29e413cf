"""`routed_experts` inside transformers models."""

from unittest import mock

import pytest
import torch

import fusewright as fw
from fusewright.hf import experts
from tests.support.models import assert_same_step, make_batch, step, tiny

FUSED = {
    "mixtral": "routed_experts, silu",
    "qwen3_moe": "routed_experts, silu",
    "gpt_oss": "routed_experts, silu, clamped",
    "deepseek_v4": "routed_experts, silu, clamped",
    "nemotron_h": "routed_experts, relu2, ungated",
}


@pytest.fixture
def calls():
    with mock.patch.object(experts, "routed_experts", side_effect=fw.routed_experts) as spy:
        yield spy


def louder(model):
    """So that a clamp acts, and a bias shows."""
    for module in filter(experts.is_stack, model.modules()):
        for name, parameter in module.named_parameters():
            parameter.data = torch.randn_like(parameter) * (0.7 if "up_proj" in name else 0.02)
    return model


@pytest.mark.parametrize("model_type", FUSED)
def test_loss_and_gradients_are_the_stock_ones(backend, device, calls, model_type):
    model, batch = louder(tiny(model_type, device)), make_batch(device)
    wanted, report = step(model, batch), fw.patch(model, norms=False, rope=False, loss=False)
    calls.reset_mock()
    assert_same_step(step(model, batch), wanted)
    assert calls.called and {what for path, what in report.patched.items() if path.endswith(".experts")} == {
        FUSED[model_type]
    }


@pytest.mark.parametrize("model_type", ["mixtral", "gpt_oss"])
def test_registered_implementation(device, calls, model_type):
    fw.register_with_transformers()
    model, batch = louder(tiny(model_type, device, num_hidden_layers=2)), make_batch(device)
    wanted = step(model, batch)
    model.set_experts_implementation("fusewright")
    assert_same_step(step(model, batch), wanted)
    assert calls.called


def test_autocast_checkpointing_and_the_routers_own_loss(device):
    model = tiny("qwen3_moe", device, num_hidden_layers=1, output_router_logits=True)
    model.set_experts_implementation("eager")
    model.gradient_checkpointing_enable()
    with torch.autocast(device.type, torch.bfloat16):
        fw.patch(model, norms=False, rope=False)
        assert fw.verify(model, make_batch(device))


def test_compiles_as_one_graph_and_leaves_float64_to_the_model(device, calls):
    model, batch = tiny("mixtral", device, num_hidden_layers=1), make_batch(device)
    wanted = step(model, batch)
    fw.patch(model)
    with mock.patch.object(experts, "routed_experts", fw.routed_experts):
        model.model.layers[0].mlp.compile(backend="aot_eager", fullgraph=True)
        assert_same_step(step(model, batch), wanted)
    model = tiny("mixtral", device, num_hidden_layers=1).double()
    model.set_experts_implementation("eager")
    fw.patch(model)
    calls.reset_mock()
    step(model, batch)
    assert not calls.called


def test_a_hook_on_the_activation_still_runs(device):
    model = tiny("mixtral", device, num_hidden_layers=1)
    fw.patch(model)
    model.model.layers[0].mlp.experts.act_fn.register_forward_hook(lambda module, args, y: 2 * y)
    assert fw.verify(model, make_batch(device))


def test_lora_on_the_stacked_weights_trains(device, calls):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(target_modules=[], target_parameters=["experts.gate_up_proj"], init_lora_weights=False)
    model, batch = get_peft_model(tiny("qwen3_moe", device, num_hidden_layers=1), config), make_batch(device)
    wanted = step(model, batch)
    fw.patch(model)
    calls.reset_mock()
    assert_same_step(step(model, batch), wanted)
    assert calls.called


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda stack: setattr(stack, "act_fn", torch.nn.Tanh()), "activation is none"),
        (
            lambda stack: setattr(stack, "act_fn", torch.nn.Sequential(stack.act_fn, torch.nn.Dropout(1e-9))),
            "also runs",
        ),
        (lambda stack: stack.register_buffer("scale", torch.ones(4)), "also have scale"),
        (lambda stack: delattr(stack, "has_gate"), "does not follow"),
    ],
)
def test_near_misses_are_declined(change, reason):
    fw.register_with_transformers()
    model = tiny("mixtral", num_hidden_layers=1)
    change(model.model.layers[0].mlp.experts)
    assert reason in fw.patch(model).skipped["model.layers.0.mlp.experts"]
    model.set_experts_implementation("fusewright")
    with pytest.raises(NotImplementedError, match=reason):
        model(**make_batch())
