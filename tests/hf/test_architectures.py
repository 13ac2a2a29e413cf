"""Loss and every gradient against the stock model, for each causal LM that transformers can build at toy size."""

import warnings
from unittest import mock

import pytest

import fusewright as fw
from fusewright.hf.sublayers import linears
from tests.support.models import assert_same_step, make_batch, step, tiny, watch_logits
from tests.support.tiny_models import all_types

# The only types that may build their logits, and why.
UNFUSED = {
    "prophetnet": "its loss is log_softmax, then nll_loss",
    "dory": "its head is not a plain linear layer",
    "ergo": "its head is not a plain linear layer",
}
OVERRIDES = {
    # Reformer reseeds from the clock in every layer, and BigBird rebuilds its attention in the first call.
    "reformer": {"hidden_dropout_prob": 0.0, "local_attention_probs_dropout_prob": 0.0},
    "big_bird": {"attention_type": "original_full"},
    # At the defaults, moving the stock weights by one ulp moves the gradients by 0.2%.
    "cpmant": {"init_std": 0.05},
    "dory": {"num_hidden_layers": 1},
    # Scales whose defaults are 1.
    "granite": {"logits_scaling": 8.0},
    "gemma2": {"final_logit_softcapping": 0.5},
}
# Types that the builder cannot shrink, or that need more than token ids, in some supported transformers.
UNBUILT = {
    *("dots3_note", "dots3_note_text", "gemma3n", "gemma4_assistant", "gemma4_unified_assistant", "git"),
    *("kolibri1_1", "musicgen", "musicgen_melody", "zamba"),
}
EXPECTED = {
    "llama": {"rope, half-split", "swiglu", "rms_norm, cast before weight"},
    "qwen3": {"rope, half-split", "swiglu", "rms_norm, cast before weight"},
    "gemma2": {"rope, half-split", "geglu, tanh", "rms_norm, 1 + weight"},
    "gemma3_text": {"rope, half-split", "geglu, tanh", "rms_norm, 1 + weight"},
    "granite": {"rope, half-split", "swiglu", "rms_norm, cast before weight"},
    "cohere": {"rope, interleaved", "swiglu", "layer_norm"},
    "glm": {"rope, interleaved", "swiglu, one gate-up projection", "rms_norm, cast before weight"},
    "phi": {"rope, half-split", "layer_norm, for large GPU inputs"},
    "gpt2": {"layer_norm, for large GPU inputs", "attention, for padded and packed batches on a GPU"},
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
    layers = [report.patched.pop(f"model.layers.{index}", None) for index in range(2)]
    assert all(layers) == any(what.startswith("rms_norm") for what in EXPECTED[model_type])
    assert report.patched.pop("transformer" if model_type == "gpt2" else "model").startswith("looks for packed")
    has_other_tables = model_type in ("gpt2", "gemma3_text", "cohere")
    assert (report.patched.pop("model.rotary_emb", None) is None) == has_other_tables
    assert {what.split(";")[0] for what in report.patched.values()} == EXPECTED[model_type] | {
        "linear_cross_entropy, through lazy logits"
    }
    assert (report.skipped, counts.fused, counts.built) == ({}, 1, 0)


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", [name for name in all_types() if name not in UNBUILT])
def test_every_architecture(model_type, device):
    # Forced, since at toy size a GPU's norms would go to PyTorch's own kernel.
    with (
        warnings.catch_warnings(action="ignore"),
        fw.use_backend("triton" if device.type == "cuda" else None),
        mock.patch.object(linears, "triton_refusal", return_value=None),  # so that a CPU fuses whole layers too
    ):
        _, counts = compare(tiny(model_type, device, **OVERRIDES.get(model_type, {})), device)
    assert model_type in UNFUSED or (counts.fused > 0 and counts.built == 0)


@pytest.mark.parametrize("model_type", ["t5", "bert"])
def test_models_that_are_not_causal(model_type, device):
    from transformers import AutoModelForMaskedLM, AutoModelForSeq2SeqLM

    from tests.support.tiny_models import tiny_config

    extra = {"decoder_start_token_id": 0} if model_type == "t5" else {}
    kind = AutoModelForSeq2SeqLM if model_type == "t5" else AutoModelForMaskedLM
    _, counts = compare(kind.from_config(tiny_config(model_type, is_decoder=False, **extra)).to(device), device)
    assert (counts.fused, counts.built) == (1, 0)
