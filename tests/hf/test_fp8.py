"""`patch(precision="fp8")`, against transformers' own code around linear layers that round in float64."""

import copy
import io
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

import fusewright as fw
from fusewright.models import KdaHybridConfig, KdaHybridForCausalLM
from fusewright.models.presets import PRESETS
from fusewright.ops.fp8 import choice
from fusewright.ops.fp8.choice import EMULATED, IN_FP8, NOT_IN_FP8
from tests.support import fp8
from tests.support.blocks import in_four_bits, layers_of, layout, paths, with_lora
from tests.support.models import distance, ran, step, tiny

pytestmark = pytest.mark.usefixtures("unread_logits")
GPU = torch.cuda.is_available()
IN_A_BLOCK = [f"{name}: {IN_FP8}" for name in ("attention's input", "attention's output", "the MLP")]


def in_fp8(stock):
    fw.patch(model := copy.deepcopy(stock), precision="fp8", strict=True)
    return model


def defined(stock):
    """Each linear layer of each layer, but for adapters."""
    for layer in layers_of(model := copy.deepcopy(stock)):
        for name, child in layer.named_modules():
            if type(child) is nn.Linear and "lora_" not in name:
                child.forward = partial(fp8.linear, weight=child.weight, bias=child.bias)
    return model


def assert_rounds_as_defined(stock, model, batch):
    """A value that is on the edge may round the other way, and later ones then follow. So this cannot be tight."""
    found, wanted, unrounded = (step(one, batch) for one in (model, defined(stock), stock))
    assert distance(found, wanted) < distance(found, unrounded) / 2 < 0.15


ARCHITECTURES = [
    ("llama", {"attention_bias": True, "mlp_bias": True}),
    ("qwen3", {}),
    ("gemma3_text", {"sliding_window": 4}),
    ("phi3", {}),
    ("olmo", {}),
    ("olmo2", {}),
]


@pytest.mark.parametrize(("model_type", "overrides"), [*ARCHITECTURES, ("cohere", {}), ("qwen3_5_text", {})], ids=str)
def test_a_cpu_emulates_the_rounding(model_type, overrides):
    stock = tiny(model_type, num_hidden_layers=1, **overrides)
    model, batch = in_fp8(stock), layout("right")
    found, unrounded = step(model, batch), step(stock, batch)
    assert EMULATED in ran(model) and 0.02 < distance(found, unrounded) < 0.3
    if model_type != "qwen3_5_text":  # whose narrow projections stay as they are
        assert_rounds_as_defined(stock, model, batch)


@pytest.mark.parametrize(("model_type", "overrides"), ARCHITECTURES, ids=str)
def test_blocks(model_type, overrides, fp8_kernels, device):
    stock = tiny(model_type, device, num_hidden_layers=1, **overrides)
    assert_rounds_as_defined(stock, model := in_fp8(stock), layout("both sides", device))
    assert paths(model) == ["whole flat"] and set(IN_A_BLOCK) <= set(ran(model))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("lora", [False, True])
def test_checkpointing_changes_nothing(lora, reentrant, fp8_kernels, device):
    stock, batch = tiny("llama", device, num_hidden_layers=1), layout("right", device)
    model = in_fp8(with_lora(stock) if lora else stock)
    wanted = step(model, batch)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert distance(step(model, batch), wanted) < 1e-4 and set(IN_A_BLOCK) <= set(ran(model))


@pytest.mark.parametrize("targets", ["all-linear", ["v_proj", "down_proj"], ["up_proj", "o_proj"]], ids=str)
@pytest.mark.parametrize("kernels", [False, True])
def test_lora_leaves_its_adapters_unrounded(targets, kernels, device, request):
    request.getfixturevalue("fp8_kernels") if kernels else (device := torch.device("cpu"))
    stock = with_lora(tiny("llama", device, num_hidden_layers=1), r=16, target_modules=targets)
    assert_rounds_as_defined(stock, model := in_fp8(stock), layout("right", device))
    assert set(IN_A_BLOCK if kernels else [EMULATED]) <= set(ran(model))


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("kernels", [False, True])
def test_experts(model_type, kernels, device, request):
    request.getfixturevalue("fp8_kernels") if kernels else (device := torch.device("cpu"))
    count = tiny(model_type).config.num_local_experts  # each token picks all, so that rounding changes no choice
    stock, batch = tiny(model_type, device, num_hidden_layers=1, num_experts_per_tok=count), layout("right", device)
    assert 0.02 < distance(step(model := in_fp8(stock), batch), step(stock, batch)) < 0.3
    assert (IN_FP8 if kernels else EMULATED) in fw.explain(model).ran["model.layers.0.mlp.experts"]


@pytest.mark.parametrize("experts", [False, True])
def test_the_hybrid(experts):
    torch.manual_seed(0)
    more = PRESETS["tiny"].experts | {"num_local_experts": 2} if experts else {}
    stock = KdaHybridForCausalLM(KdaHybridConfig(vocab_size=256, **PRESETS["tiny"].shape, **more))
    model, batch = in_fp8(stock), layout("full")
    assert 0.02 < distance(step(model, batch), step(stock, batch)) < 0.5
    found = fw.explain(model).ran
    assert all(EMULATED in found[name] for name in found if name.endswith(("q_proj", "o_proj", "up_proj")))
    assert sum(name.endswith("q_proj") for name in found) == 3


def test_layers_that_run_by_modules_keep_only_scales_more():
    def kept(model):
        saved = {}
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.setdefault(x.data_ptr(), x), lambda x: x):
            model.model(layout("full")["input_ids"], use_cache=False)
        return sum(x.nbytes for x in saved.values() if x.dim() > 1)

    fw.patch(model := tiny("cohere", num_hidden_layers=1))
    assert kept(in_fp8(model)) <= kept(model)


def test_a_block_keeps_no_products_input_in_floats_but_the_one_that_attention_needs(fp8_kernels, device):
    fw.patch(model := tiny("llama", device, num_hidden_layers=1), precision="fp8", graphs=False)
    config, (layer,), kept = model.config, layers_of(model), []
    layer.register_forward_hook(lambda module, args, y: kept.extend(y.grad_fn.saved_tensors))
    step(model, batch := layout("full", device))
    tokens, heads = batch["input_ids"].numel(), config.num_attention_heads + config.num_key_value_heads
    floats = sum(x.numel() for x in kept if x.dim() > 1 and len(x) == tokens and not isinstance(x, nn.Parameter))
    # The two norms' inputs; q, k, v and attention's result; gate and up.
    assert floats == tokens * 2 * (config.hidden_size + heads * config.head_dim + config.intermediate_size)
    assert paths(model) == ["whole"]


def test_adapters_may_come_after_the_patch():
    stock, batch = tiny("llama", num_hidden_layers=1), layout("right")
    assert distance(step(with_lora(in_fp8(stock)), batch), step(in_fp8(with_lora(stock)), batch)) == 0


def test_some_weights_frozen(fp8_kernels, device):
    stock = tiny("llama", device, num_hidden_layers=1)
    for name in ("self_attn.k_proj", "mlp.gate_proj", "mlp.down_proj"):
        stock.model.layers[0].get_submodule(name).requires_grad_(False)
    assert_rounds_as_defined(stock, in_fp8(stock), layout("full", device))


def test_four_bit_weights(tmp_path, fp8_kernels, device):
    model, batch = with_lora(in_four_bits(tmp_path, device)), layout("right", device)
    unrounded = step(model, batch)
    fw.patch(model, precision="fp8")
    assert 0.02 < distance(step(model, batch), unrounded) < 0.3 and set(IN_A_BLOCK) <= set(ran(model))


def test_packed_documents_stay_apart(fp8_kernels, device):
    model, ids = in_fp8(tiny("llama", device, num_hidden_layers=1)), layout("full", device)["input_ids"][:1]
    positions = torch.cat([torch.arange(8), torch.arange(13)])[None].to(device)
    first, second = (
        model.model(one, position_ids=positions, use_cache=False).last_hidden_state[:, 8:]
        for one in (ids, torch.cat([ids[:, :8] // 2, ids[:, 8:]], 1))
    )
    assert torch.equal(first, second) and set(IN_A_BLOCK) <= set(ran(model))


@pytest.mark.parametrize("kernels", [False, True])
def test_a_run_switches_at_any_step_and_no_weight_is_stale(kernels, device, request):
    request.getfixturevalue("fp8_kernels") if kernels else (device := torch.device("cpu"))
    stock, batch = tiny("llama", device, num_hidden_layers=1), layout("full", device)
    fw.patch(model := copy.deepcopy(stock))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=True)
    for precision in ("fp8", None, "bf16", "fp8"):
        fw.patch(model, precision=precision)
        model(**batch).loss.backward()
        optimizer.step()
        model.model.layers[0].mlp.up_proj.weight.data.mul_(3)
        stock.load_state_dict(model.state_dict())
        if precision == "bf16":
            assert distance(step(model, batch), step(stock, batch)) < 1e-3 and "FP8" not in str(fw.explain(model))
        else:
            assert_rounds_as_defined(stock, model, batch)


def test_evaluation_uses_the_stored_weights_but_a_reference_pass_in_training_rounds():
    stock, batch = tiny("llama", num_hidden_layers=1), layout("full")
    loss = (model := in_fp8(stock))(**batch).loss
    with torch.no_grad():
        assert model(**batch).loss == pytest.approx(loss.item(), rel=1e-6)
        assert model.eval()(**batch).loss == pytest.approx(stock(**batch).loss.item(), rel=1e-6) != loss.item()
    assert choice.EVALUATING in str(fw.explain(model))


def test_sizes_that_fp8_cannot_take_are_explained(fp8_kernels, device):
    model = in_fp8(tiny("llama", device, num_hidden_layers=1, intermediate_size=72))
    step(model, layout("full", device))
    record = fw.explain(model).ran["model.layers.0"]
    assert "multiples of 16" in record[f"the MLP: {NOT_IN_FP8}"] and set(IN_A_BLOCK[:2]) <= set(record)


def test_copies_and_pickles_keep_it_and_unpatch_leaves_no_trace():
    stock, batch = tiny("llama", num_hidden_layers=1), layout("full")
    wanted = step(model := in_fp8(stock), batch)
    torch.save(model, file := io.BytesIO())
    assert b"_fusewright_fp8" in file.getvalue()  # stored pickles have the mark under this name
    for twin in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert distance(step(twin, batch), wanted) < 1e-4
    assert model.state_dict().keys() == stock.state_dict().keys()
    verification = fw.verify(model, batch)
    assert verification.ok and max(verification.gradient_differences.values()) > 0.02
    assert distance(step(model, batch), wanted) == 0
    fw.unpatch(model)
    assert [sorted(vars(one)) for one in model.modules()] == [sorted(vars(one)) for one in stock.modules()]


def test_a_compiled_model_rounds_too():
    stock, batch = tiny("llama", num_hidden_layers=1), layout("full")
    torch.compiler.reset()
    (model := in_fp8(stock)).model.layers[0].compile(backend="aot_eager", fullgraph=True)
    assert_rounds_as_defined(stock, model, batch)


def test_routers_listed_heads_and_lopsided_layers_stay_out():
    def layer():
        router = nn.ModuleDict({"inner": nn.Linear(64, 16)})
        return nn.ModuleDict({"usual": nn.Linear(64, 64), "narrow": nn.Linear(256, 16), "gate": router})

    model = nn.ModuleDict({"layers": nn.ModuleList([layer()]), "heads": nn.ModuleList([nn.Linear(64, 64)])})
    assert list(fw.patch(model, precision="fp8").patched) == ["layers.0.usual"]
    assert "not set to FP8: layers.*.narrow" in " ".join(str(fw.explain(model)).split())


def test_verify_stays_sharp_where_nothing_rounds_and_quantize_names_the_remedy():
    model, batch = in_fp8(tiny("llama", num_hidden_layers=1, hidden_size=72)), layout("full")
    assert (found := fw.verify(model, batch)).ok and found.tolerance == 1e-3
    with pytest.raises(ValueError, match="precision='bf16'"):
        fw.quantize(model, [batch["input_ids"]])


def test_refusals_change_nothing(monkeypatch):
    model = tiny("llama", num_hidden_layers=1)
    with pytest.raises(ValueError, match="precision is 'int8'"):
        fw.patch(model, precision="int8")
    with pytest.raises(fw.PatchError, match="fp8_linear"):
        fw.patch(tiny("falcon", num_hidden_layers=1), precision="fp8")
    ampere = replace(fw.device_facts("cpu"), vendor="nvidia", name="NVIDIA A100", fp8=False)
    monkeypatch.setattr(choice, "read_facts", lambda device: ampere)
    with pytest.raises(fw.PatchError, match=r"A100.*leave precision out"):
        fw.patch(model, precision="fp8")
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["bfloat16", "float32 under autocast", "float16 under autocast", "lora"])
def test_a_wide_model_with_default_settings_on_changing_batches(way, fp8_kernels, device):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16, "head_dim": 128}
    torch.manual_seed(0)
    stock = LlamaForCausalLM(LlamaConfig(vocab_size=256, num_hidden_layers=1, **sizes)).to(device)
    stock = with_lora(stock, r=16) if way == "lora" else stock
    model = in_fp8(stock if "autocast" in way else stock.bfloat16())
    stock.float()  # it keeps the rounded weights and rotary frequencies
    dtype = torch.float16 if "float16 " in way else torch.bfloat16
    for name, tokens in [("full", 3072), ("right", 5001), ("full", 40), *[("full", 1408)] * 4]:
        batch = layout(name, device, tokens)
        with fw.use_backend(None), torch.autocast("cuda", dtype, enabled="autocast" in way):
            found = step(model, batch, lambda outputs: outputs.loss * 1024)
        exact, wanted = (step(one, batch, lambda outputs: outputs.loss * 1024) for one in (stock, defined(stock)))
        assert distance(found, exact) < (1.25 if tokens > 40 else 0.5) * distance(wanted, exact)
        assert sum(path in ran(model) for path in IN_A_BLOCK) == {40: 0, 1408: 2}.get(tokens, 3)
