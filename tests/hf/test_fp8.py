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
from fusewright.hf.block.small_steps import REPLAYED
from fusewright.models import KdaHybridConfig, KdaHybridForCausalLM
from fusewright.models.presets import PRESETS
from fusewright.ops import tiles
from fusewright.ops.fp8 import choice
from fusewright.ops.fp8.choice import EMULATED, IN_FP8, NOT_IN_FP8
from fusewright.runtime.dispatch import path_of
from tests.support import fp8
from tests.support.blocks import in_four_bits, layers_of, layout, paths, with_lora
from tests.support.models import distance, ran, step, tiny

pytestmark = pytest.mark.usefixtures("unread_logits")
NATIVE = path_of("gated_mlp", "native")
NATIVE_GRADIENTS = "attention's weight gradients, in a native kernel"
GPU = torch.cuda.is_available()
IN_A_BLOCK = [f"{name}: {IN_FP8}" for name in ("attention's input", "attention's output", "the MLP")]


def in_fp8(stock):
    fw.patch(model := copy.deepcopy(stock), precision="fp8", strict=True)
    return model


def with_rounded_slopes(mlp):
    parts = []

    def activate(module, args):
        gate, up = torch.cat(parts, -1).chunk(2, -1)
        parts.clear()
        return fp8.Sloped.apply(lambda gate, up: activation(gate) * up, gate, up)

    activation = getattr(mlp, "act_fn", None) or mlp.activation_fn
    for name in {"gate_proj", "up_proj", "gate_up_proj"} & set(mlp._modules):
        mlp.get_submodule(name).register_forward_hook(lambda module, args, y: parts.append(y))
    mlp.down_proj.register_forward_pre_hook(activate)


def defined(stock, in_blocks):
    """Each linear layer of each layer, but for adapters."""
    for layer in layers_of(model := copy.deepcopy(stock)):
        for name, child in layer.named_modules():
            if type(child) is nn.Linear and "lora_" not in name:
                child.forward = partial(fp8.linear, weight=child.weight, bias=child.bias)
        if in_blocks:
            with_rounded_slopes(layer.mlp)
    return model


def assert_rounds_as_defined(stock, model, batch):
    """A value that is on the edge may round the other way, and later ones then follow. So this cannot be tight."""
    found, unrounded = step(model, batch), step(stock, batch)
    wanted = step(defined(stock, IN_A_BLOCK[2] in ran(model)), batch)
    assert distance(found, wanted) < distance(found, unrounded) / 2 < 0.15


ARCHITECTURES = [
    ("llama", {"attention_bias": True, "mlp_bias": True}),
    ("qwen3", {}),
    ("gemma3_text", {"sliding_window": 4}),
    ("phi3", {}),
    ("olmo", {}),
    ("olmo2", {}),
    ("stablelm", {"partial_rotary_factor": 1.0}),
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


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("model_type", "overrides"), [("llama", {"attention_bias": True}), *ARCHITECTURES[1:]], ids=str
)
def test_native_blocks_launched_replayed_and_checkpointed(model_type, overrides, on_hopper, device, monkeypatch):
    def in_bfloat16(one):
        with torch.autocast("cuda", torch.bfloat16):
            return step(one, batch)

    stock = tiny(model_type, device, num_hidden_layers=1, intermediate_size=128, **overrides)
    model, batch = in_fp8(stock), layout("full", device, 150)
    with fw.use_backend("native"):
        found, *later = [in_bfloat16(model) for _ in range(3)]
        assert {*IN_A_BLOCK, NATIVE, NATIVE_GRADIENTS, REPLAYED} <= set(ran(model))
        model.gradient_checkpointing_enable()
        later.append(in_bfloat16(model))
        monkeypatch.setattr(tiles, "MOST_ELEMENTS", 2**15)
        fw.patch(model, activations="offload")
        later.append(in_bfloat16(model))
        assert NATIVE in ran(model) and max(distance(one, found) for one in later) < 0.01
    exact, wanted = step(stock, batch), step(defined(stock, True), batch)
    assert distance(found, exact) < 1.25 * distance(wanted, exact)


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


@pytest.mark.parametrize(("model_type", "alone"), [("cohere", 1), ("gpt_neox", 1), ("qwen3_5_text", 3), ("opt", 0)])
def test_layers_that_run_by_modules_keep_fp8_where_nothing_else_keeps_the_floats(model_type, alone):
    def kept(model):
        saved = {}
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.setdefault(x.data_ptr(), x), lambda x: x):
            model.base_model(layout("full")["input_ids"], use_cache=False)
        return [x for x in saved.values() if x.dim() > 1]

    fw.patch(model := tiny(model_type, num_hidden_layers=2 if alone > 1 else 1))
    found = kept(in_fp8(model))
    assert sum(x.dtype is torch.float8_e4m3fn for x in found) == alone
    assert sum(x.nbytes for x in found) <= sum(x.nbytes for x in kept(model))


@pytest.mark.parametrize(("model_type", "lora"), [("llama", False), ("llama", True), ("olmo", False)])
def test_a_block_keeps_its_operands_in_fp8_and_only_attentions_own_floats(model_type, lora, fp8_kernels, device):
    model = tiny(model_type, device, num_hidden_layers=1)
    fw.patch(model := with_lora(model, r=4) if lora else model, precision="fp8", graphs=False)
    (layer,), kept = layers_of(model), []
    layer.register_forward_hook(lambda module, args, y: kept.extend(y.grad_fn.saved_tensors))
    step(model, batch := layout("full", device))
    rows = [x for x in kept if x.dim() > 1 and len(x) == batch["input_ids"].numel()]
    (inner, width), heads = layer.mlp.up_proj.weight.shape, layer.self_attn.q_proj.out_features
    floats, rounded = (
        sorted(x[0].numel() for x in rows if x.dtype is dtype) for dtype in (torch.float32, torch.float8_e4m3fn)
    )
    assert rounded == sorted([width, width, inner, 2 * inner])  # the norms' results, the activation and its slopes
    halves = [16, 16, 32, 48] * lora  # of the adapters
    assert floats == sorted([heads + 2 * layer.self_attn.k_proj.out_features, heads, *halves])
    assert paths(model) == ["whole"]


@pytest.mark.parametrize(("model_type", "offset"), [("llama", 0), ("gemma3_text", 1)])
def test_a_norms_weight_may_be_zero_or_tiny(model_type, offset, fp8_kernels, device):
    """The rounded result stands in for the norm's input, and must still hold such a column."""
    stock, batch = tiny(model_type, device, num_hidden_layers=1), layout("full", device)
    name = "model.layers.0.input_layernorm.weight"
    stock.get_parameter(name).data[:32] = torch.tensor([0, 2**-20, -(2**-16), 0.3] * 8) - offset
    found, wanted = step(model := in_fp8(stock), batch), step(defined(stock, True), batch)
    for start in range(4):
        assert distance({name: found[name][start:32:4]}, {name: wanted[name][start:32:4]}) < 0.1
    columns = [one[name.replace("input_layernorm", "self_attn.v_proj")][:, :32] for one in (found, step(stock, batch))]
    assert (
        not columns[0][:, ::4].any() and ((columns[0] - columns[1]).norm(dim=0) <= 0.3 * columns[1].norm(dim=0)).all()
    )
    assert set(IN_A_BLOCK) <= set(ran(model))


def test_adapters_may_come_after_the_patch():
    stock, batch = tiny("llama", num_hidden_layers=1), layout("right")
    assert distance(step(with_lora(in_fp8(stock)), batch), step(in_fp8(with_lora(stock)), batch)) == 0


@pytest.mark.parametrize("backend", ["triton", pytest.param("native", marks=pytest.mark.gpu)])
def test_gradients_accumulate(backend, fp8_kernels, device, request):
    if backend == "native":
        request.getfixturevalue("on_hopper")
    model = in_fp8(tiny("llama", device, num_hidden_layers=1, intermediate_size=128))
    batches = [layout("right", device, seed=seed) for seed in range(3)]
    with fw.use_backend(backend), torch.autocast(device.type, torch.bfloat16, enabled=GPU):
        each = [step(model, batch) for batch in batches]
        model.zero_grad()
        for batch in batches:
            model(**batch).loss.backward()
    found = {name: parameter.grad for name, parameter in model.named_parameters()}
    assert distance(found, {name: sum(one[name] for one in each) for name in found}) < 0.01
    assert set(IN_A_BLOCK) <= set(ran(model)) and (NATIVE in ran(model)) == (backend == "native")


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
        exact, wanted = (step(one, batch, lambda outputs: outputs.loss * 1024) for one in (stock, defined(stock, True)))
        assert distance(found, exact) < (1.25 if tokens > 40 else 0.5) * distance(wanted, exact)
        assert sum(path in ran(model) for path in IN_A_BLOCK) == {40: 0, 1408: 2}.get(tokens, 3)
        if tokens > 2048 and fw.device_facts(device).capability == (9, 0):
            assert (NATIVE in ran(model)) == (way in ("bfloat16", "float32 under autocast"))
            assert (NATIVE_GRADIENTS in ran(model)) == (way != "lora")
