"""What a checkpoint must look like for vLLM 0.36, by its source. vLLM itself does not run here."""

import json
import warnings

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import fusewright as fw
from tests.support.quantised import distances, logits, pair


def saved(model, folder, **options):
    """The tensors and the scheme of a save that has nothing to say of vLLM, and loads back exactly."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "vLLM")
        model.save_pretrained(folder, **options)
    torch.testing.assert_close(fw.load_quantized(folder).state_dict(), model.state_dict(), rtol=0, atol=0)
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    return load_file(folder / "model.safetensors"), config


@pytest.mark.parametrize(
    ("family", "level", "ignored", "joined"),
    [
        ("llama", None, "layers.0.self_attn.q_proj", ["k_proj", "v_proj"]),
        ("qwen2", "O3", "layers.0.self_attn.v_proj", ["q_proj", "k_proj"]),
        ("llama", "O1", "layers.0.mlp.up_proj", ["gate_proj"]),
        ("llama", None, "layers.0.mlp.down_proj", []),
        ("qwen3_5_text", None, "layers.0.linear_attn.in_proj_z", ["in_proj_qkv"]),
        ("deepseek_v3", None, "layers.0.self_attn.q_a_proj", ["kv_a_proj_with_mqa"]),
    ],
)
def test_layers_that_it_joins_are_stored_alike(family, level, ignored, joined, tmp_path):
    _, model, report = pair(family, level=level, ignore=ignored)
    experts = family == "deepseek_v3"
    tensors, config = saved(model, tmp_path, int8_experts=experts)
    parent = f"model.{ignored.rpartition('.')[0]}."
    as_floats = {name for name in report.quantized if name in config["ignore"]}
    assert as_floats == {parent + name for name in joined}
    assert all(tensors[f"{n}.weight"].is_floating_point() and f"{n}.weight_scale" not in tensors for n in as_floats)
    if not experts:
        assert distances(logits(AutoModelForCausalLM.from_pretrained(tmp_path)), logits(model)).median() < 0.08


@pytest.mark.parametrize("level", [None, "O1"])
def test_int8_experts_have_their_published_names_and_a_scale_for_each_channel(level, tmp_path):
    tensors, config = saved(pair("mixtral", level=level)[1], tmp_path, int8_experts=True)
    assert config["config_groups"]["group_0"]["weights"]["strategy"] == "channel"
    assert tensors["model.layers.1.block_sparse_moe.experts.7.w2.weight_scale"].shape == (64, 1)
    assert not any(".mlp." in key for key in tensors)


@pytest.mark.parametrize("level", [None, "O3"])
def test_stacks_that_it_reads_need_no_warning(level, tmp_path):
    saved(pair("qwen3_moe", level=level)[1], tmp_path)


@pytest.mark.parametrize(
    ("family", "options", "int8_experts", "message"),
    [
        ("mixtral", {}, False, r"cannot load.*block_sparse_moe\.experts\.0\.w1.*int8_experts=True"),
        ("mixtral", {"ignore": "layers.1.mlp.experts"}, True, "cannot load.*no experts ignored"),
        ("deepseek_v3", {}, False, "may not load.*int8_experts=True"),
        ("qwen3_moe", {"level": "O3"}, True, "cannot load.*int8 experts need a scale for each token"),
        ("llama", {"level": "O2"}, False, "cannot load.*O2"),
    ],
)
def test_what_it_cannot_read_is_said(family, options, int8_experts, message, tmp_path):
    with pytest.warns(UserWarning, match=f"vLLM 0.36 {message}"):
        pair(family, **options)[1].save_pretrained(tmp_path, int8_experts=int8_experts)
