"""The hybrid as a transformers model: saving, the Auto classes, caches and `generate`."""

import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForCausalLM, DynamicCache

from fusewright.models import KdaHybridConfig, KdaHybridForCausalLM
from fusewright.models.presets import PRESETS, preset_config

GREEDY = {"do_sample": False, "max_new_tokens": 5}


def test_saves_and_loads_through_the_auto_classes(hybrid, ids, device, tmp_path):
    model = hybrid(num_local_experts=4).eval()
    model.save_pretrained(tmp_path)
    loaded, notes = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(notes.values()) and loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert torch.equal(loaded.to(device)(ids).logits, model(ids).logits)
    assert torch.equal(AutoModel.from_pretrained(tmp_path).to(device)(ids)[0], model.model(ids)[0])
    narrow = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16).state_dict()
    wide = {name.split(".")[-1] for name, value in narrow.items() if value.dtype is torch.float32}
    assert wide == {"A_log", "dt_bias", "e_score_correction_bias"}


def test_a_stored_model_of_format_1_gives_its_stored_logits():
    folder = Path(__file__).parent / "format_1"
    expected = load_file(folder / "expected.safetensors")
    found = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(expected["ids"]).logits
    torch.testing.assert_close(found, expected["logits"], rtol=1e-4, atol=1e-4)


def test_a_newer_format_is_refused(hybrid, tmp_path):
    hybrid().save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["format_version"] == 1
    (tmp_path / "config.json").write_text(json.dumps(config | {"format_version": 2}))
    with pytest.raises(ValueError, match="format version 2"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_importing_the_package_and_its_presets_leaves_transformers_alone():
    code = "import sys, fusewright.models.presets; sys.exit('transformers' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_cache_continues_as_one_pass_would(hybrid, ids):
    model = hybrid(num_local_experts=4).eval()
    with torch.no_grad():
        cache = DynamicCache(config=model.config)
        parts = [model(part, past_key_values=cache).logits for part in ids.split([2, 1, 11, 1, 6], 1)]
        torch.testing.assert_close(torch.cat(parts, 1), model(ids, use_cache=False).logits, rtol=1e-4, atol=1e-4)
    assert cache.get_seq_length() == 21


@pytest.mark.parametrize("beams", [1, 3])
def test_cached_generation_equals_uncached_with_left_padding(hybrid, ids, beams):
    model, mask = hybrid().eval(), torch.ones_like(ids[:, :9])
    mask[1, :4] = 0
    with mock.patch.object(model.model.embed_tokens, "forward", wraps=model.model.embed_tokens.forward) as embed:
        cached = model.generate(ids[:, :9], attention_mask=mask, num_beams=beams, **GREEDY)
    assert [call.args[0].shape[1] for call in embed.call_args_list] == [9, 1, 1, 1, 1]
    for row, start in enumerate((0, 4)):
        alone = model.generate(ids[row : row + 1, start:9], use_cache=False, num_beams=beams, **GREEDY)
        assert torch.equal(cached[row, start:], alone[0])


def test_generation_continues_from_an_earlier_cache(hybrid, ids):
    model = hybrid().eval()
    first = model.generate(ids[:1, :6], return_dict_in_generate=True, **GREEDY)
    longer = torch.cat([first.sequences, ids[:1, 6:9]], 1)
    continued = model.generate(longer, past_key_values=first.past_key_values, **GREEDY)
    assert torch.equal(continued, model.generate(longer, **GREEDY))


def test_hidden_states(hybrid, ids):
    found = hybrid().model(ids, output_hidden_states=True)
    assert len(found.hidden_states) == 6 and found.hidden_states[-1] is found.last_hidden_state


@pytest.mark.parametrize("experts", [False, True])
@pytest.mark.parametrize(("name", "size"), [("0.1b", 1e8), ("0.5b", 5e8)])
def test_presets_have_their_size_and_three_kda_layers_to_each_mla(name, size, experts):
    tokenizer = mock.MagicMock(pad_token_id=2, bos_token_id=1, eos_token_id=2, **{"__len__.return_value": 49152})
    with torch.device("meta"):
        model = KdaHybridForCausalLM(preset_config(name, tokenizer, experts))
    assert abs(model.num_parameters() / size - 1) < 0.1 and name in PRESETS
    assert model.config.layer_types[:4] == 3 * ["linear_attention"] + ["full_attention"]
    assert 4 * model.config.layer_types.count("full_attention") == model.config.num_hidden_layers


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hidden_size": 0}, "hidden_size is 0"),
        ({"residual_block_layers": 0}, "or None"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"linear_lower_bound": -6.0}, "lower_bound"),
        ({"layer_types": ["full_attention"]}, "num_hidden_layers is 24"),
        ({"num_local_experts": 2}, "at most num_local_experts"),
    ],
)
def test_bad_configurations(options, message):
    with pytest.raises(ValueError, match=message):
        KdaHybridConfig(**options)


def test_bad_calls(hybrid, ids):
    model, positions = hybrid().eval(), torch.arange(21, device=ids.device)[None] % 8
    calls = {
        "attention_mask has shape": {"attention_mask": ids[:, :5]},
        "pad at a row's end": {"position_ids": positions, "attention_mask": (positions > 0).expand(2, -1)},
        "a cache is given": {"seq_idx": positions // 4, "past_key_values": DynamicCache(config=model.config)},
        "output_attentions": {"output_attentions": True},
        "exactly one": {"inputs_embeds": ids},
    }
    for message, options in calls.items():
        with pytest.raises(ValueError, match=message):
            model(ids, **options)
    with pytest.raises(ValueError, match="DynamicCache"):
        model.generate(ids, cache_implementation="static", **GREEDY)
