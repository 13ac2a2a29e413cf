"""`verify`."""

from unittest import mock

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch import nn

import fusewright as fw
from fusewright.hf.fused_forward import installed
from fusewright.hf.norms import NormRecipe
from tests.support.models import four_bit, make_batch, step, tiny, twins, watch_logits
from tests.support.other_models import padded_text
from tests.support.tiny_models import tiny_config


def attributes(model):
    return {path: (set(vars(module)), len(module._forward_hooks)) for path, module in model.named_modules()}


@pytest.mark.parametrize("patched", [False, True])
def test_it_agrees_and_leaves_everything_as_it_was(patched, device):
    model, batch = twins("gpt2", device)[patched], make_batch(device)
    grads = {name: grad.clone() for name, grad in step(model, batch).items()}
    before, random_state = attributes(model), torch.get_rng_state()
    with watch_logits() as counts:
        result = fw.verify(model, batch["input_ids"])
    assert result.ok and "agree" in str(result) and counts.fused == 1 and result.tolerance == 1e-3
    assert result.gradient_differences.keys() == grads.keys() - {"loss"}
    assert attributes(model) == before and torch.equal(torch.get_rng_state(), random_state)
    assert all(torch.equal(parameter.grad, grads[name]) for name, parameter in model.named_parameters())


def without_a_loss(kind, device):
    batch = {name: padded_text(device, "left")[name] for name in ("input_ids", "attention_mask")}
    if kind == "backbone":
        return tiny(device=device).model, batch
    if kind == "classifier":
        config = tiny_config("llama", pad_token_id=0)
        return transformers.AutoModelForSequenceClassification.from_config(config).to(device), batch
    if kind == "embeddings in":
        return tiny(device=device), {"inputs_embeds": torch.randn(2, 5, 64, device=device)}
    layer = tiny(device=device).model.layers[0]
    return nn.Sequential(layer.input_layernorm, layer.mlp), torch.randn(2, 5, 64, device=device)


@pytest.mark.parametrize("kind", ["backbone", "classifier", "embeddings in", "plain module"])
def test_a_model_without_a_loss_is_compared_by_its_outputs(kind, device):
    model, batch = without_a_loss(kind, device)
    fw.patch(model)
    result = fw.verify(model, batch)
    assert result.ok and len(result.gradient_differences) > 3
    with wrong_norms():
        assert not fw.verify(model, batch)


def wrong_norms():
    run = NormRecipe.run
    return mock.patch.object(NormRecipe, "run", lambda *args: 1.5 * run(*args))


def test_it_notices_a_wrong_op():
    _, model = twins()
    with wrong_norms():
        result = fw.verify(model, make_batch())
    assert not result and "DIFFER" in str(result)


def test_the_tolerance_follows_four_bit_layers_that_multiply_in_bfloat16(tmp_path, device):
    model = get_peft_model(four_bit(tmp_path, device), LoraConfig(init_lora_weights=False)).train()
    assert {p.dtype for p in model.parameters()} == {torch.float32, torch.uint8}
    results = [fw.verify(model, make_batch(device, seed)) for seed in range(3)]
    assert all(result.ok and result.tolerance == 0.1 for result in results)


def test_the_tolerance_follows_autocast_that_begins_inside_the_model(device):
    model = tiny(device=device)
    model.forward = torch.autocast(device.type, torch.bfloat16)(model.forward)  # as Accelerate does
    result = fw.verify(model, make_batch(device))
    assert result.ok and result.tolerance == 0.1


def test_it_names_what_is_missing():
    model = tiny()
    model.register_forward_hook(lambda *args: "text")
    with pytest.raises(ValueError, match="a str with no loss"):
        fw.verify(model, make_batch())
    assert not any(map(installed, model.modules()))
    with pytest.raises(ValueError, match="unfreeze"):
        fw.verify(model.requires_grad_(False), make_batch())
