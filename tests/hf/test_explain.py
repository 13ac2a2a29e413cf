"""`explain(model)`."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn

import fusewright as fw
from fusewright.hf.block.description import HALF, WHOLE
from tests.support.models import four_bit, make_batch, ran, step, tiny, twins

MLP, NORM = "model.layers.0.mlp", "model.layers.0.post_attention_layernorm"


def adapted(kind, folder, device):
    base = four_bit(folder, device) if kind == "QLoRA" else tiny(device=device, num_hidden_layers=2)
    model = get_peft_model(base, LoraConfig(target_modules="all-linear", lora_dropout=0.1 * (kind == "dropout")))
    fw.patch(model.train())
    step(model, make_batch(device))
    return fw.explain(model)


def test_lora_dropout_and_qlora_read_differently_under_default_settings(tmp_path, device):
    plain, dropout, quantised = (str(adapted(kind, tmp_path, device)) for kind in ("LoRA", "dropout", "QLoRA"))
    assert "LoRA" in plain and "dropout" not in plain and "4-bit" not in plain
    assert "LoRA with dropout" in dropout and "4-bit weights and LoRA" in quantised


def test_a_block_speaks_for_its_children_until_a_hook_parts_them(device, triton_backend):
    _, model = twins(device=device)
    model.model.layers[1].mlp.up_proj.register_forward_hook(lambda *_: None)
    step(model, make_batch(device))
    found = fw.explain(model).ran
    assert WHOLE in found["model.layers.0"] and [*found[MLP]] == [*found[NORM]] == ["inside its layer's block"]
    assert "hook" in found["model.layers.1"][HALF] and "swiglu, in a Triton kernel" in found["model.layers.1.mlp"]


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text", "qwen3_moe", "qwen3_next", "gpt2"])
def test_it_fits_a_screen_and_gives_each_reason_once(model_type, device):
    fw.patch(model := tiny(model_type, device))
    step(model, make_batch(device))
    explanation = fw.explain(model)
    lines = str(explanation).splitlines()
    assert len(lines) <= 50 and max(map(len, lines)) <= 100
    reasons = {why for record in explanation.ran.values() for why in record.values() if why}
    assert sum(line.startswith("[") for line in lines) == len(reasons) > 0


def test_it_follows_the_last_call(device):
    _, model = twins(device=device)
    assert ran(model) == {"no call yet"} and "Run a step first" in str(fw.explain(model))
    outputs = model(**make_batch(device))
    assert "the loss, a chunk of logits at a time" in ran(model) and "the whole logits" not in ran(model)
    outputs.logits.argmax(-1)
    assert fw.explain(model).ran["lm_head"]["the whole logits"] == "argmax needs their values"
    with torch.no_grad():
        model.eval()(make_batch(device)["input_ids"])
    assert "no labels" in fw.explain(model).ran["lm_head"]["the model's own code"]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_path(device, reentrant):
    _, model = twins(device=device)
    step(model, make_batch(device))
    wanted = fw.explain(model).ran[MLP]
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    step(model, make_batch(device))
    assert fw.explain(model).ran[MLP].keys() >= wanted.keys()


def test_it_names_modules_that_are_skipped_or_newer_than_the_patch():
    model = tiny("bloom")
    assert "Call fusewright.patch(model)" in str(fw.explain(model))
    fw.patch(model)
    model.transformer.ln_f = nn.RMSNorm(64)
    step(model, make_batch())
    found = {path: record.get("the model's own code") for path, record in fw.explain(model).ran.items()}
    assert (
        "does not call transformers" in found["transformer.h.0.self_attention"]
        and "patch again" in found["transformer.ln_f"]
    )


def test_it_says_that_compiled_calls_are_not_recorded():
    _, model = twins()
    model.model.layers[0].compile(backend="eager")
    step(model, make_batch())
    assert "torch.compile" in str(fw.explain(model)) and fw.explain(model).ran[MLP] == {"no call yet": ""}
