"""4 bits and FP8, from `quantize` to other tools' loaders, and rounding with error compensation."""

import copy
import json
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import fusewright as fw
from fusewright.nn import narrow
from fusewright.nn.int8 import QuantizedLinear
from fusewright.quant import formats
from fusewright.quant.compensation import compensated
from fusewright.quant.layerwise import Walk
from tests.support.models import tiny

SCHEMES = {"w4a16": 0.2, "fp8": 0.1}
"""How far each may move a random model's logits."""
IDS = torch.randint(3, 250, (8, 48), generator=torch.Generator().manual_seed(0))


def model_of(model_type="llama", device="cpu", **options):
    sizes = {"intermediate_size": 128} if model_type == "llama" else {}
    return tiny(model_type, device, **{"num_hidden_layers": 2} | sizes | options).eval()


@torch.no_grad()
def logits(model, ids=IDS):
    return model(ids.to(model.device)).logits.float().cpu()


def distance(found, wanted):
    return float((found - wanted).norm() / wanted.norm())


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "qwen3_moe", "gemma3_text"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_checkpoint_comes_back_here_and_in_transformers(scheme, model_type, device, tmp_path):
    wanted = logits(model := model_of(model_type, device))
    report = fw.quantize(model, IDS, scheme=scheme)
    assert report.quantized and 0 < distance(found := logits(model), wanted) < SCHEMES[scheme]
    assert report.int8_bytes < report.float_bytes / (5 if scheme == "w4a16" else 3)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(fw.load_quantized(tmp_path, device=device)), found)
    pytest.importorskip("compressed_tensors")
    # With FP8 it takes other scales for the activations, or leaves them as they are.
    assert distance(logits(AutoModelForCausalLM.from_pretrained(tmp_path)), found) < (
        1e-4 if scheme == "w4a16" else 0.12
    )


@pytest.mark.parametrize("scheme", SCHEMES)
def test_experts_are_stored_quantised_if_asked(scheme, device, tmp_path):
    fw.quantize(
        model := model_of("qwen3_moe", device), IDS[:1, :2], scheme=scheme, compensate=True
    )  # most experts see no token
    model.save_pretrained(tmp_path, int8_experts=True)
    assert "model.layers.0.mlp.experts.3.up_proj.weight_scale" in load_file(tmp_path / "model.safetensors")
    assert (
        torch.equal(logits(fw.load_quantized(tmp_path, device=device)), logits(model))
        and logits(model).isfinite().all()
    )


def test_groups_follow_each_width_and_layers_share_products(tmp_path):
    report = fw.quantize(model := model_of(), IDS, scheme="w4a16")
    layer = model.model.layers[0]
    assert (layer.mlp.down_proj.format, layer.mlp.up_proj.format) == ("int4/128", "int4/64")
    assert "one product for 3 layers" in report.fused["model.layers.0.input_layernorm"]
    report = fw.quantize(model_of(intermediate_size=72), IDS, scheme="w4a16")
    assert "groups of 32" in report.kept_float["model.layers.0.mlp.down_proj"]


@pytest.mark.parametrize("preset", ["W4A16", "FP8_DYNAMIC", "FP8", "W4A16_ASYM", "W8A16", "FP8_BLOCK"])
def test_other_tools_checkpoints(preset, tmp_path):
    """Written by compressed-tensors itself, which llm-compressor saves through."""
    tools = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model = model_of(hidden_size=128, head_dim=32, num_attention_heads=4, num_key_value_heads=4)
    wanted = logits(model)
    apply_quantization_config(model, QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"]))
    for layer in (layer for layer in model.modules() if hasattr(layer, "weight_scale")):
        groups = layer.weight.data.reshape(*layer.weight_scale.shape, -1)
        layer.weight_scale.data.copy_(
            calculate_qparams(groups.amin(-1), groups.amax(-1), layer.quantization_scheme.weights)[0]
        )
        getattr(layer, "input_scale", torch.empty(0)).data.fill_(0.05)
    compressor = tools.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    if preset not in ("W4A16", "FP8_DYNAMIC", "FP8"):
        with pytest.raises(ValueError, match="unsupported scheme"):
            fw.load_quantized(tmp_path)
        return
    found = logits(fw.load_quantized(tmp_path))
    assert distance(found, wanted) < 0.3
    assert distance(found, logits(AutoModelForCausalLM.from_pretrained(tmp_path))) < (
        1e-4 if preset == "W4A16" else 0.1
    )


def test_a_config_that_contradicts_its_tensors_is_refused(tmp_path):
    fw.quantize(model := model_of(), IDS, scheme="fp8")
    model.save_pretrained(tmp_path)
    tensors, key = load_file(path := tmp_path / "model.safetensors"), "model.layers.0.mlp.up_proj.weight"
    save_file({name: x.clone() for name, x in tensors.items()} | {key: tensors[key].view(torch.int8).clone()}, path)
    with pytest.raises(ValueError, match=r"up_proj.weight is torch.int8"):
        fw.load_quantized(tmp_path)


@pytest.mark.parametrize("name", ["w4a16", "fp8"])
def test_stored_checkpoints_still_open(name):
    folder = Path(__file__).parent / "format_2" / name
    expected = load_file(folder / "expected.safetensors")
    assert json.loads((folder / "config.json").read_text())["quantization_config"]
    assert distance(logits(fw.load_quantized(folder), expected["ids"]), expected["logits"]) < 0.02


def test_options_of_another_scheme_are_refused():
    with pytest.raises(ValueError, match="options of the scheme 'w8a8'"):
        fw.quantize(model_of(), IDS, scheme="fp8", level="O3")
    with pytest.raises(ValueError, match="scheme is 'int4'"):
        fw.quantize(model_of(), IDS, scheme="int4")


@pytest.mark.parametrize("format", ["int4/32", "token", "fp8"])
def test_compensation_lowers_the_outputs_error_despite_a_dead_channel(format):
    torch.manual_seed(0)
    x, weight = torch.randn(4000, 16) @ torch.randn(16, 160) + 0.3 * torch.randn(4000, 160), torch.randn(2, 24, 160)
    x[:, 7] = 0
    second, tokens = torch.stack([x.T @ x, torch.zeros(160, 160)]), torch.tensor([4000.0, 0.0])
    given = None if formats.group_of(format) else formats.stored_scale(weight.abs().amax(2, keepdim=True), format)
    levels, scales = compensated(format, weight.clone(), given, second, tokens)
    nearest = formats.levels(format, weight, scales)
    errors = [(x @ (one * formats.spread(scales, 160) - weight)[0].T).norm() for one in (levels, nearest)]
    assert errors[0] < 0.5 * errors[1]
    assert torch.equal(levels[0, :, 7], nearest[0, :, 7]) and torch.equal(levels[1], nearest[1])


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe", "gpt2"])
def test_compensation_brings_a_model_closer(model_type):
    wanted = logits(stock := model_of(model_type))
    distances = []
    for compensate in (True, False):
        fw.quantize(model := copy.deepcopy(stock), IDS, scheme="w4a16", compensate=compensate)
        distances.append(distance(logits(model), wanted))
    assert distances[0] < 0.9 * distances[1]


@pytest.mark.parametrize(("shared", "skips"), [(0, True), (2, False)])
def test_layers_are_skipped_only_if_none_needs_more_than_the_last_result(shared, skips):
    kinds = ["sliding_attention", "full_attention"] * 2
    model = tiny(
        "gemma3n_text", num_hidden_layers=4, layer_types=kinds, num_kv_shared_layers=shared, intermediate_size=64
    ).eval()
    with torch.no_grad():
        assert Walk(model, ["model.layers.0.mlp.up_proj"], IDS[:1]).skips == skips
    wanted = logits(model)
    fw.quantize(model, IDS[:2], compensate=True)
    assert distance(logits(model), wanted) < 0.2


def test_an_interruption_while_rounding_leaves_the_model_as_it_was():
    def interrupt(stage, done, total):
        if stage == "Rounding" and done:
            raise KeyboardInterrupt

    wanted = logits(model := model_of())
    with pytest.raises(KeyboardInterrupt):
        fw.quantize(model, IDS, scheme="w4a16", progress=interrupt)
    assert torch.equal(logits(model), wanted) and not any(isinstance(m, QuantizedLinear) for m in model.modules())
    assert not any("forward" in vars(module) or module._forward_pre_hooks for module in model.modules())


@pytest.mark.parametrize(
    ("model_type", "inside"),
    [("llama", ["rms_norm", "rms_norm", "swiglu"]), ("gemma", ["rms_norm"] * 2), ("phi3", ["swiglu"])],
)
def test_one_token_gets_its_norms_and_swiglu_inside_the_products(model_type, inside, device):
    model = model_of(model_type, device).to(torch.bfloat16 if device.type == "cuda" else torch.float32)
    fw.quantize(model, IDS, scheme="w4a16", compensate=False)
    with mock.patch.object(narrow, "narrow_linear", side_effect=narrow.narrow_linear) as product:
        found = logits(model, IDS[:1, :1])
    kinds = [call.args[4].kind for call in product.call_args_list if call.args[4]]
    assert kinds == 2 * inside
    wanted = logits(model, IDS[:1, :2])[:, :1]
    assert (found - wanted).norm() < max(1e-5, 4 * torch.finfo(model.dtype).eps) * wanted.norm()
