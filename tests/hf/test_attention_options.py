"""Windows, sinks and soft caps in patched models. The oracle is each model's own eager code."""

import copy
import sys

import pytest
import torch
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import fusewright as fw
from fusewright.hf.attention import functions
from fusewright.ops.attention import reference
from fusewright.testing.oracle import relative_error
from tests.support.blocks import largest_tensor, layout, paths, same_step, with_lora
from tests.support.models import assert_same_step, ran, step, tiny

pytestmark = pytest.mark.usefixtures("unread_logits")
OPTIONS = {"gemma2": {"attn_logit_softcapping": 0.05}, "gpt_oss": {}, "gemma3_text": {}, "granite_swa": {}}
KERNEL, PLAIN = "attention, in a Triton kernel", "attention, in plain PyTorch"
NATIVE = "attention, in a native kernel"


@pytest.fixture(autouse=True)
def short_rows(monkeypatch):
    monkeypatch.setattr(functions, "_LEAST_QUERIES", 2)


def twins(model_type, device, implementation="eager", **options):
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5}
    stock = tiny(model_type, device, **layers | OPTIONS[model_type] | options)
    stock.config._attn_implementation = "eager"
    patched = copy.deepcopy(stock)
    patched.config._attn_implementation = implementation
    fw.patch(patched)
    return stock, patched


@pytest.mark.parametrize("name", ["full", "right", "left"])
@pytest.mark.parametrize("model_type", ["gemma2", "gpt_oss"])
def test_blocks(model_type, name, device, triton_backend):
    stock, patched = twins(model_type, device)
    found, wanted = same_step(stock, patched, layout(name, device)), "half" if model_type == "gpt_oss" else "whole"
    if (model_type, name) == ("gemma2", "left"):  # the first token is predicted from padding, which sees everything
        assert found == ["modules"] * 2 and f"{functions.EAGER}, for padding on the left" in ran(patched)
    else:
        assert found == [wanted + " flat" * (name != "full")] * 2
    assert KERNEL in ran(patched)


def test_sinks_under_checkpointing_and_lora(device, triton_backend):
    models = [with_lora(model, target_modules=["q_proj", "v_proj"]) for model in twins("gpt_oss", device)]
    for model in models:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        model.base_model.model.model.layers[0].self_attn.sinks.requires_grad_()
    assert same_step(*models, layout("both sides", device)) == ["half flat"] * 2


@pytest.mark.parametrize("name", ["full", "left", "right", "amid", "an empty row"])
@pytest.mark.parametrize("model_type", OPTIONS)
def test_without_kernels(model_type, name):
    stock, patched = twins(model_type, "cpu")
    same_step(stock, patched, batch := layout(name))
    assert (functions.EAGER in ran(patched)) == (name == "amid")
    torch.testing.assert_close(patched(**batch | {"labels": None}).logits, stock(**batch).logits, rtol=1e-4, atol=1e-4)


def test_no_whole_matrix_of_scores_is_made(monkeypatch):
    monkeypatch.setattr(reference, "MOST_SCORES", 2**14)
    stock, patched = twins("gpt_oss", "cpu", max_position_embeddings=1024)
    ids, sizes = torch.randint(3, 250, (1, 1024)), []
    for model in (stock, patched):
        with largest_tensor() as largest:
            model.model(ids).last_hidden_state.sum().backward()
        sizes.append(largest.elements)
    assert sizes[1] == 1024**2 < sizes[0] and PLAIN in ran(patched)  # the mask


@pytest.mark.parametrize("how", ["modules", "blocks", "compiled", "generating"])
def test_the_soft_cap_that_sdpa_would_drop(how, device, request):
    (stock, patched), batch = twins("gemma2", device, "sdpa"), layout("right", device)
    if how == "generating":
        options = {"max_new_tokens": 3, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
        found = [
            model.generate(batch["input_ids"], disable_compile=True, **options).logits for model in (patched, stock)
        ]
        return torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)
    if how == "compiled":
        torch.compiler.reset()
        for layer in patched.model.layers:
            layer.compile(backend="aot_eager", fullgraph=True)
    if how == "blocks":
        request.getfixturevalue("triton_backend")
    same_step(stock, patched, batch)
    assert ("whole flat" in paths(patched)) == (how == "blocks")


def test_compiled_code_calls_a_function_that_has_taken_the_name_of_sdpa(monkeypatch):
    _, patched = twins("gemma2", "cpu", "sdpa")
    monkeypatch.setitem(
        ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", lambda _, q, *args, **kwargs: (q.transpose(1, 2), None)
    )
    wanted = step(patched, batch := layout("full"))
    torch.compiler.reset()
    for layer in patched.model.layers:
        layer.compile(backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(patched(**batch).loss.item(), float(wanted["loss"]))


@pytest.mark.parametrize("model_type", ["gemma2", "gpt_oss"])
def test_the_registered_implementation(model_type, device):
    fw.register_with_transformers()
    (stock, _), batch = twins(model_type, device), layout("right", device)
    wanted = step(stock, batch)
    stock.config._attn_implementation = "fusewright"
    assert_same_step(step(stock, batch), wanted)


@pytest.mark.parametrize("how", ["argument", "config", "hook"])
def test_whoever_asks_for_the_weights_gets_them(how, device, triton_backend):
    found, ids = [], layout("full", device)["input_ids"]
    for model in twins("gpt_oss", device):
        if how == "hook":
            model.model.layers[1].self_attn.register_forward_hook(lambda _, args, result: found.append(result[1]))
            model(ids)
        else:
            model.config.output_attentions = how == "config"
            found.append(model(ids, **{"output_attentions": True} if how == "argument" else {}).attentions[1])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)


def test_a_soft_cap_that_is_changed_after_the_patch(device, triton_backend):
    models = twins("gemma2", device)
    for model in models:
        model.model.layers[0].self_attn.attn_logit_softcapping = None
        model.model.layers[1].self_attn.attn_logit_softcapping = 0.2
    assert same_step(*models, layout("full", device)) == ["whole"] * 2


def own_function(change):
    def eager(module, query, key, value, attention_mask, scaling, dropout=0.0, **kwargs):
        key, value = (x.repeat_interleave(module.num_key_value_groups, 1) for x in (key, value))
        logits = change(torch.tanh(query @ key.mT * scaling / module.attn_logit_softcapping))
        weights = (logits * module.attn_logit_softcapping + attention_mask).softmax(3)
        return (weights @ value).transpose(1, 2), weights

    return eager


@pytest.mark.parametrize(
    ("change", "reason"),
    [(torch.clone, None), (lambda x: 1.01 * x, "more than a softmax"), (lambda x: x.clamp(max=2), "also runs clamp")],
)
def test_eager_code_is_known_by_what_it_computes(change, reason, monkeypatch):
    module = sys.modules[type(tiny("gemma2")).__module__]
    monkeypatch.setattr(module, "eager_attention_forward", own_function(change))
    stock, patched = twins("gemma2", "cpu")
    same_step(stock, patched, layout("right"))
    assert (PLAIN in ran(patched)) == (reason is None)
    assert (reason or "soft cap") in fw.patch(patched).patched["model.layers.0.self_attn"]


@pytest.mark.gpu
@pytest.mark.parametrize(("model_type", "size"), [("gpt_oss", 64), ("gemma2", 256), ("gemma3_text", 256)])
def test_bfloat16_is_as_close_to_float32_as_the_eager_code(model_type, size, device):
    sizes = {"head_dim": size, "sliding_window": 130, "max_position_embeddings": 1024}
    if model_type == "gpt_oss":  # every expert is chosen, or rounding would choose others
        sizes |= {"num_local_experts": 2, "num_experts_per_tok": 2}
    stock, patched = twins(model_type, device, **sizes)
    batch = layout("right", device, 700)
    wanted, rounded = step(stock, batch), step(copy.deepcopy(stock).bfloat16(), batch)
    for _ in range(3):
        found = step(patched.bfloat16(), batch)
    assert (KERNEL in ran(patched) or NATIVE in ran(patched)) and "modules" not in paths(patched)[0]
    for name, exact in wanted.items():
        assert relative_error(found[name], exact) < 2 * relative_error(rounded[name], exact) + 0.02, name
