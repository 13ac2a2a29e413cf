"""Loss and every gradient against the stock model, for the most common architectures."""

import pytest

import fusewright as fw
from fusewright.hf.attention import takeover
from tests.support.models import assert_same_step, make_batch, step, tiny, watch_logits

OVERRIDES = {"granite": {"logits_scaling": 8.0}, "gemma2": {"final_logit_softcapping": 0.5}}  # the defaults hide them

EXPECTED = {
    "llama": {"rope, half-split", "swiglu", "rms_norm, cast before weight"},
    "qwen3": {"rope, half-split", "swiglu", "rms_norm, cast before weight"},
    "gemma2": {"rope, half-split", "geglu, tanh", "rms_norm, 1 + weight"},
    "gemma3_text": {"rope, half-split", "geglu, tanh", "rms_norm, 1 + weight"},
    "granite": {"rope, half-split", "swiglu", "rms_norm, cast before weight"},
    "cohere": {"rope, interleaved", "swiglu", "layer_norm"},
    "glm": {"rope, interleaved", "swiglu, one gate-up projection", "rms_norm, cast before weight"},
    "phi": {"rope, half-split", "layer_norm, for large GPU inputs"},
    "gpt2": {"layer_norm, for large GPU inputs", takeover.FUSED},
}


def compare(model, device):
    batch = make_batch(device)
    wanted = step(model, batch)
    report = fw.patch(model)
    with watch_logits() as counts:
        assert_same_step(step(model, batch), wanted)
    return report, counts


@pytest.mark.parametrize("model_type", EXPECTED)
def test_common_architectures_are_fused_whole(model_type, backend, device):
    report, counts = compare(tiny(model_type, device, num_hidden_layers=2, **OVERRIDES.get(model_type, {})), device)
    layers = [report.patched.pop(f"model.layers.{index}", "") for index in range(2)]
    is_block = model_type not in ("gpt2", "phi", "cohere")  # no rotation, or parallel branches
    assert [layer.startswith("a block") for layer in layers] == [is_block] * 2
    assert report.patched.pop("transformer" if model_type == "gpt2" else "model").startswith("looks for packed")
    has_other_tables = model_type in ("gpt2", "gemma3_text", "cohere")
    assert (report.patched.pop("model.rotary_emb", None) is None) == has_other_tables
    assert {what.split(";")[0] for what in report.patched.values()} == EXPECTED[model_type] | {
        "linear_cross_entropy, through lazy logits"
    }
    assert (report.skipped, counts.fused, counts.built) == ({}, 1, 0)


@pytest.mark.parametrize("model_type", ["t5", "bert"])
def test_models_that_are_not_causal(model_type, device):
    from transformers import AutoModelForMaskedLM, AutoModelForSeq2SeqLM

    from tests.support.tiny_models import tiny_config

    extra = {"decoder_start_token_id": 0} if model_type == "t5" else {}
    kind = AutoModelForSeq2SeqLM if model_type == "t5" else AutoModelForMaskedLM
    _, counts = compare(kind.from_config(tiny_config(model_type, is_decoder=False, **extra)).to(device), device)
    assert (counts.fused, counts.built) == (1, 0)
