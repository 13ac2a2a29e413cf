import copy
import os
import signal
from unittest import mock

import pytest
import torch
from transformers import AutoModelForSequenceClassification

import fusewright as fw
from fusewright.quant import convert, survey
from fusewright.runtime.memory import peak_memory
from tests.support.quantised import FAMILIES, assert_same_but_for_ties, distances, floats, logits, pair, simulated, text

_LLAMA = "input_layernorm post_attention_layernorm self_attn.v_proj mlp.up_proj"
SMOOTHED = {
    **dict.fromkeys(["llama", "mistral", "qwen2", "qwen3"], _LLAMA),
    "gemma2": "input_layernorm pre_feedforward_layernorm self_attn.v_proj mlp.up_proj",
    "phi3": "input_layernorm post_attention_layernorm self_attn.qkv_proj mlp.gate_up_proj",
    "mixtral": "input_layernorm post_attention_layernorm self_attn.v_proj",
    "opt": "self_attn_layer_norm final_layer_norm self_attn.v_proj fc1",
    "opt post-norm": "self_attn.v_proj fc1",
    "bloom": "input_layernorm post_attention_layernorm self_attention.query_key_value",
    "falcon": "input_layernorm self_attention.query_key_value",
    "falcon two norms": "ln_attn ln_mlp self_attention.query_key_value",
    "gpt2": "ln_1 ln_2 attn.c_attn",
}


def assert_unchanged(model, before):
    assert [type(m) for m in model.modules()] == [type(m) for m in before.modules()]
    assert all(torch.equal(a, b) for a, b in zip(model.parameters(), before.parameters(), strict=True))
    assert [vars(m).keys() for m in model.modules()] == [vars(m).keys() for m in before.modules()]
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


def same_state(a, b):
    return all(torch.equal(value, b.state_dict()[key]) for key, value in a.state_dict().items())


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_traced_and_computes_what_a_simulation_does(family, device):
    stock, model, report = pair(family, device, alpha="auto")
    assert not report.rolled_back
    considered = {*report.smoothed, *(path for path, why in report.unsmoothed.items() if "search" in why)}
    assert {path.split(".1.")[1] for path in considered if ".1." in path} == set(SMOOTHED[family].split())
    assert {path.rpartition(".")[2] for path in report.kept_float} == {"lm_head", *["gate"] * (family == "mixtral")}
    assert not any(isinstance(m, torch.nn.Linear) for m in model.base_model.modules())
    ids = text(device, 3)  # a text in which no tie changes a router's choice
    assert_same_but_for_ties(logits(model, ids), logits(simulated(stock, model), ids))
    assert distances(logits(model), logits(stock)).median() < 0.04


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
@pytest.mark.parametrize(("level", "activations"), [("O1", "token"), ("O2", "tensor"), ("O3", "static")])
def test_levels(family, level, activations, device):
    stock, model, _ = pair(family, device, level=level, alpha="auto")
    layers = {path: m for path, m in model.named_modules() if isinstance(m, fw.nn.Int8Linear)}
    assert {layer.activations for layer in layers.values()} == {activations}
    assert all(len(m.weight_scale.unique()) == 1 for path, m in layers.items() if "experts" not in path)
    assert_same_but_for_ties(logits(model), logits(simulated(stock, model)))
    assert distances(logits(model), logits(stock)).median() < 0.1


def inputs_of(model, path, ids):
    seen = []
    with model.get_submodule(path).register_forward_pre_hook(lambda _, args: seen.append(args[0].flatten(0, -2))):
        logits(model, ids)
    return seen[0]


@pytest.mark.parametrize(("family", "offset"), [("llama", 0), ("gemma2", 1)])
def test_scales_follow_the_published_formula_and_static_ones_come_after_smoothing(family, offset):
    stock, model, _ = pair(family, alpha=0.8, level="O3", ignore="o_proj")
    before, after = stock.model.layers[1], model.model.layers[1]
    x = inputs_of(stock, "model.layers.1.self_attn.q_proj", torch.cat([text(), text(seed=1)]))
    weights = torch.cat([getattr(before.self_attn, f"{name}_proj").weight for name in "qkv"]).detach()
    scales = x.abs().amax(0) ** 0.8 / weights.abs().amax(0) ** 0.2
    torch.testing.assert_close(after.input_layernorm.weight, (before.input_layernorm.weight + offset) / scales - offset)
    for name in "qkv":
        found = getattr(after.self_attn, f"{name}_proj").input_scale / ((x / scales).abs().max() / 127)
        assert 0.9999 < found < 1.01


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "mixtral"])
def test_smoothing_tames_outliers(family):
    stock = floats(family)
    with torch.no_grad():  # the same function, with activations forty times larger in one channel
        for group in survey.survey(stock, text()[:1, :8], lambda path: False, bool).groups:
            if group.weight.dim() == 1:
                group.weight[7] = (group.weight[7] + group.offset) * 40 - group.offset
                for reader in group.readers:
                    reader.parameter.select(reader.axis, 7).div_(40)
    errors, ids = {}, text(seed=5, shape=(32, 32))
    for alpha in (None, 0.5, "auto"):
        fw.quantize(model := copy.deepcopy(stock), text(shape=(16, 32)), alpha=alpha)
        errors[alpha] = distances(logits(model, ids), logits(stock, ids)).median()
    assert max(errors["auto"], errors[0.5]) < 0.6 * errors[None]


def test_the_search_beats_each_alpha_on_new_text():
    """Judged on one group's own output. A toy model's logits depend on the luck of a few weights' rounding."""
    stock = floats(num_hidden_layers=1, hidden_size=256, intermediate_size=512)
    stock.model.embed_tokens.weight.data.mul_(torch.randn(320, 256).mul(torch.rand(256)).exp())
    stock.model.layers[0].input_layernorm.weight.data.mul_(torch.randn(256).exp())

    def queries(model):
        block, x = model.model.layers[0], model.model.embed_tokens(text(seed=5, shape=(8, 32)))
        return block.self_attn.q_proj(block.input_layernorm(x)).detach()

    errors = {}
    for alpha in ("auto", 0.3, 0.5, 0.7):
        report = fw.quantize(model := copy.deepcopy(stock), text(shape=(16, 32)), alpha=alpha, ignore="mlp")
        errors[report.smoothed["model.layers.0.input_layernorm"]] = distances(queries(model), queries(stock)).mean()
    assert min(errors, key=errors.get) == "fitted"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["gemma2", "opt", "mixtral"])
def test_16_bit_models_halve(family, dtype, device):
    stock = floats(family, device).to(dtype)
    report = fw.quantize(model := copy.deepcopy(stock), text(device))
    assert report.smoothed and not report.rolled_back and model.dtype is dtype
    weights = [p for p in model.parameters() if p.dtype is torch.int8]
    originals = [p for path in report.quantized for p in stock.get_submodule(path).parameters() if p.dim() > 1]
    assert 2 * sum(p.nbytes for p in weights) == sum(p.nbytes for p in originals) <= report.float_bytes
    assert distances(logits(model), logits(stock)).median() < 0.06


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_group_that_changes_the_float_output_is_rolled_back(dtype):
    stock, real = floats("gemma2").to(dtype), survey._norm_sources

    def mistaken(model):
        found = real(model)
        found[model.model.layers[1].pre_feedforward_layernorm].offset = 0.0
        return found

    with mock.patch.object(survey, "_norm_sources", mistaken):
        report = fw.quantize(model := copy.deepcopy(stock), text(), alpha=0.5)
    path = "model.layers.1.pre_feedforward_layernorm"
    assert list(report.rolled_back) == [path] and path not in report.smoothed and "rolled back" in repr(report)
    assert torch.equal(model.get_submodule(path).weight, stock.get_submodule(path).weight)
    assert distances(logits(model), logits(stock)).median() < 0.06


def test_the_router_chooses_as_before():
    stock, model, _ = pair("mixtral", ignore="self_attn")
    with torch.no_grad():
        wanted, found = (m(text(), output_router_logits=True).router_logits[0] for m in (stock, model))
    assert not torch.equal(model.model.layers[0].mlp.gate.weight, stock.model.layers[0].mlp.gate.weight)
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


def test_post_norm_blocks_say_why_they_are_not_smoothed():
    assert "residual" in pair("opt post-norm")[2].unsmoothed["model.decoder.layers.0.self_attn_layer_norm"]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("masked", [True, False])
def test_padding_is_left_out(side, masked):
    plain, padded, ids = floats(pad_token_id=0), floats(pad_token_id=0), text(shape=(2, 24))
    short = slice(10, None) if side == "left" else slice(14)
    mask = torch.ones_like(ids)
    mask[0] = 0
    mask[0, short] = 1
    fw.quantize(plain, [ids[:1, short], ids[1:]], level="O3")
    fw.quantize(padded, [{"input_ids": ids, "attention_mask": mask} if masked else ids * mask], level="O3")
    assert same_state(plain, padded)


def test_it_does_not_depend_on_the_callers_modes():
    plain, other = floats(attention_dropout=0.5), floats(attention_dropout=0.5).train()
    fw.quantize(plain, text())
    fw.patch(other)
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        fw.quantize(other, iter([text()]))
    assert same_state(plain, other) and not other.training and torch.equal(logits(plain), logits(other))


def test_ignored_layers_stay_float_and_right():
    stock, model, report = pair(ignore=["layers.0.mlp", "k_proj"])
    assert len(report.kept_float) == 6 and "ignore" in report.kept_float["model.layers.1.self_attn.k_proj"]
    assert_same_but_for_ties(logits(model), logits(simulated(stock, model)))
    assert distances(logits(model), logits(stock)).median() < 0.04


def test_a_layer_whose_input_is_cast_to_its_weights_dtype_stays_float():
    class Casting(torch.nn.Sequential):
        def forward(self, x):
            return self[0](x.to(self[0].weight.dtype))

    stock = floats()
    stock.model.layers[0].mlp.down_proj = Casting(stock.model.layers[0].mlp.down_proj)
    report = fw.quantize(model := copy.deepcopy(stock), text())
    assert "dtype" in report.kept_float["model.layers.0.mlp.down_proj.0"] and len(report.kept_float) == 2
    assert distances(logits(model), logits(stock)).median() < 0.04


def test_a_reward_model_keeps_its_head_and_is_fused():
    stock = AutoModelForSequenceClassification.from_config(floats(num_labels=1, pad_token_id=None).config).eval()
    report = fw.quantize(model := copy.deepcopy(stock), text().split(1), alpha=0.5)
    assert report.kept_float == {"score": "it is the output head"} and report.fused and not report.rolled_back
    assert abs(logits(model, text()[:1]) - logits(stock, text()[:1])) < 0.01


def test_dead_channels_and_zero_weights():
    stock = floats()
    with torch.no_grad():
        block = stock.model.layers[0]
        block.input_layernorm.weight[:3] = block.mlp.down_proj.weight[:, 9] = block.mlp.up_proj.weight[4] = 0
        stock.model.layers[1].self_attn.o_proj.weight.zero_()
    report = fw.quantize(model := copy.deepcopy(stock), text())
    assert not report.rolled_back and distances(logits(model), logits(stock)).median() < 0.04


@pytest.mark.parametrize(
    ("batches", "options", "error", "message"),
    [
        ([], {}, ValueError, "no tokens"),
        (["some text"], {}, TypeError, "batch 0 holds str"),
        ([text(), text().float()], {}, TypeError, "batch 1 holds torch.float32"),
        ([text()[0]], {}, ValueError, r"\[sequences, tokens\]"),
        ([text() + 300], {}, ValueError, "its own tokenizer"),
        ([text(shape=(1, 513))], {}, ValueError, "512 positions"),
        (text(), {"alpha": 1.5}, ValueError, "alpha is 1.5"),
        (text(), {"alpha": float("nan")}, ValueError, "alpha is nan"),
        (text(), {"level": "O4"}, ValueError, "O4"),
        (text(), {"ignore": "dwon_proj"}, ValueError, "matches no module"),
        (text(), {"ignore": "layers"}, ValueError, "no linear layer"),
    ],
)
def test_bad_input_leaves_the_model_unchanged(batches, options, error, message):
    with pytest.raises(error, match=message):
        fw.quantize(model := floats(), batches, **options)
    assert_unchanged(model, floats())


@pytest.mark.parametrize("stage", ["Calibrating", "Smoothing", "Checking"])
def test_an_interrupt_leaves_the_model_unchanged(stage):
    def progress(name, done, total):
        if name == stage and done == total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fw.quantize(model := floats("mixtral"), text(), progress=progress)
    assert_unchanged(model, floats("mixtral"))


@pytest.fixture
def interruptible():
    """A shell's background job starts with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_an_interrupt_during_the_conversion_waits_for_its_end(interruptible):
    real = convert.Conversion._converted

    def interrupted(*args):
        os.kill(os.getpid(), signal.SIGINT)
        return real(*args)

    with mock.patch.object(convert.Conversion, "_converted", interrupted), pytest.raises(KeyboardInterrupt):
        fw.quantize(model := floats(), [text(), text(seed=1)], alpha=0.5)
    assert torch.equal(logits(model), logits(pair()[1]))


def test_nan_weights_and_a_second_conversion_are_refused():
    model = floats()
    model.model.layers[0].mlp.up_proj.weight.data[3, 3] = torch.nan
    with pytest.raises(ValueError, match=r"layers\.0\.mlp.* NaN"):
        fw.quantize(model, text())
    with pytest.raises(ValueError, match="quantised already"):
        fw.quantize(pair()[1], text())


def test_memory_stays_near_one_copy():
    model, cpu = floats(hidden_size=512, intermediate_size=1536, num_hidden_layers=12), torch.device("cpu")
    peak = peak_memory(lambda: fw.quantize(copy.deepcopy(model), text(shape=(1, 16)), alpha=0.5), cpu)
    assert peak < 1.2 * sum(p.nbytes for p in model.parameters())
