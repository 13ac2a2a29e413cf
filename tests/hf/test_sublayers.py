"""Layers whose norms and residual adds run inside their sublayers, against transformers' own code."""

import copy
import gc
import pickle
import weakref
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import fusewright as fw
from fusewright.hf import mlps
from fusewright.hf.placeholder import Placeholder
from fusewright.hf.sublayers import attention, linears, recompute, uncompiled
from fusewright.runtime import late_products
from tests.support.models import assert_same_step, make_batch, step, tiny, twins

pytestmark = pytest.mark.usefixtures("triton_backend")
WHOLE = (
    "input_layernorm and the residual add inside self_attn; "
    "post_attention_layernorm and the residual add inside mlp, on a GPU"
)


@contextmanager
def watch():
    """Counts the fused attention inputs, the MLPs with a norm, the fused adds, and placeholders that were computed."""
    compute, counts = Placeholder.compute, SimpleNamespace()
    with (
        mock.patch.object(attention, "rotated_qkv", side_effect=attention.rotated_qkv) as qkv,
        mock.patch.object(attention, "add_projection", side_effect=attention.add_projection) as added,
        mock.patch.object(mlps, "gated_mlp", side_effect=mlps.gated_mlp) as mlp,
        mock.patch.object(Placeholder, "compute", autospec=True, side_effect=compute) as computed,
    ):
        yield counts
    normed = [call.kwargs for call in mlp.call_args_list if "norm_weight" in call.kwargs]
    counts.fused = qkv.call_count, len(normed), added.call_count + sum("adds" in kwargs for kwargs in normed)
    counts.computed = computed.call_count
    for spy in (qkv, added, mlp, computed):
        spy.reset_mock()


def same_step(stock, patched, device, tolerance=2e-4):
    with watch() as counts:
        found = step(patched, make_batch(device))
    assert_same_step(found, step(stock, make_batch(device)), tolerance)
    return counts


@pytest.mark.parametrize(
    ("model_type", "overrides", "fused"),
    [
        ("llama", {}, (2, 2, 4)),
        ("llama", {"attention_bias": True, "mlp_bias": True}, (2, 2, 4)),
        ("llama", {"attn_implementation": "eager"}, (2, 2, 4)),
        ("mistral", {}, (2, 2, 4)),
        ("qwen2", {}, (2, 2, 4)),
        ("qwen3", {}, (2, 2, 4)),
        ("gemma", {}, (2, 2, 4)),
        ("gemma3_text", {}, (2, 2, 0)),  # a norm stands between each sublayer and its sum
        ("granite", {"residual_multiplier": 0.5}, (2, 2, 0)),
        ("qwen3_moe", {}, (2, 0, 2)),
        ("phi3", {}, (0, 2, 0)),  # one projection for q, k and v, and a dropout before each sum
        ("olmo2", {}, (0, 0, 0)),  # its norms come after the sublayers
    ],
    ids=str,
)
def test_architectures(model_type, overrides, fused, device):
    implementation = overrides.get("attn_implementation", "sdpa")
    stock = tiny(model_type, device, num_hidden_layers=2, **{k: v for k, v in overrides.items() if v != "eager"})
    stock.set_attn_implementation(implementation)
    fw.patch(patched := copy.deepcopy(stock))
    counts = same_step(stock, patched, device)
    assert (counts.fused, counts.computed) == (fused, 0)


def test_report_and_norms_false():
    assert fw.patch(tiny("qwen3")).patched["model.layers.0"] == WHOLE
    assert "model.layers.0" not in fw.patch(tiny("qwen3"), norms=False).patched
    assert "self_attn" not in fw.patch(tiny("qwen3"), rope=False).patched["model.layers.0"]


@pytest.mark.parametrize(
    "path",
    ["input_layernorm", "post_attention_layernorm", "self_attn", "mlp", "mlp.up_proj", "mlp.act_fn"]
    + [f"self_attn.{name}" for name in ("q_proj", "v_proj", "o_proj", "k_norm")],
)
def test_a_hook_sees_real_tensors_and_changes_the_result(path, device):
    def double(module, args, kwargs, result):
        assert not any(isinstance(value, Placeholder) for value in (*args, *kwargs.values(), result))
        return (2 * result[0], *result[1:]) if isinstance(result, tuple) else 2 * result

    models = twins("qwen3", device)
    for model in models:
        model.model.layers[0].get_submodule(path).register_forward_hook(double, with_kwargs=True)
    assert same_step(*models, device).fused in ((1, 2, 3), (2, 1, 3))


@pytest.mark.parametrize("frozen", ["norm", "proj", "k_proj", "embed|norm", "embed|layers.0", "gate_proj|q_norm"])
def test_frozen_parameters(frozen, device):
    models = twins("qwen3", device)
    for model in models:
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(not any(part in name for part in frozen.split("|")))
    assert same_step(*models, device).fused == (2, 2, 4)


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("model_type", ["llama", "qwen3"])
def test_tables_that_get_other_memory_after_a_layer_has_read_them(model_type, whole, device):
    def halve(layer, args, kwargs):
        for table in kwargs["position_embeddings"]:
            table.data = table / 2  # no version counts this

    models = twins(model_type, device)
    for model in models:
        model.model.layers[1].register_forward_pre_hook(halve, with_kwargs=True)
        if not whole:
            model.model.layers[0].input_layernorm.register_forward_hook(lambda *args: None)
    assert same_step(*models, device).fused[0] == 1 + whole


def _keep_products(ctx, op, *args, **kwargs):
    return CheckpointPolicy.MUST_SAVE if op is torch.ops.aten.mm.default else CheckpointPolicy.PREFER_RECOMPUTE


@pytest.mark.parametrize(
    ("options", "calls"),
    [
        ({"use_reentrant": False}, 4),
        ({"use_reentrant": True}, 2),
        ({"use_reentrant": False, "context_fn": partial(create_selective_checkpoint_contexts, _keep_products)}, 0),
    ],
)
def test_activation_checkpointing(options, calls, device):
    stock, patched = twins("qwen3", device)
    patched.gradient_checkpointing_enable(options)
    with mock.patch.object(recompute, "LEAST_ELEMENTS", 0):
        assert same_step(stock, patched, device).fused[:2] == (calls, calls)


def test_rotated_q_and_k_are_freed_and_made_again(device):
    stock, patched = twins("qwen3", device, num_key_value_heads=4, num_attention_heads=4)
    made = []

    def note(*args, run=attention.rotated_qkv, **kwargs):
        results = run(*args, **kwargs)
        made.extend(weakref.ref(x.untyped_storage()) for x in results[:2])
        return results

    with mock.patch.object(recompute, "LEAST_ELEMENTS", 0), mock.patch.object(attention, "rotated_qkv", note):
        loss = patched(**make_batch(device)).loss
    assert len(made) == 4 and not any(storage() for storage in made)
    for _ in range(2):
        loss.backward(retain_graph=True)
    found = {"loss": loss.detach(), **{name: p.grad / 2 for name, p in patched.named_parameters()}}
    assert_same_step(found, step(stock, make_batch(device)))


def test_a_step_leaves_no_cycles(device):
    def placeholders():
        return sum(issubclass(type(found), Placeholder) for found in gc.get_objects())

    _, patched = twins("qwen3", device)
    step(patched, make_batch(device))
    gc.collect()
    gc.disable()
    try:
        before = placeholders()
        with mock.patch.object(recompute, "LEAST_ELEMENTS", 0):
            step(patched, make_batch(device))
        assert placeholders() == before
    finally:
        gc.enable()


@pytest.mark.parametrize("model_type", ["llama", "qwen3"])
def test_a_long_prompt_fills_the_cache(model_type, device):
    stock, patched = (model.eval() for model in twins(model_type, device))
    ids = make_batch(device)["input_ids"]
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    mask = torch.ones_like(ids)
    mask[0, :3] = 0
    with mock.patch.object(linears, "LEAST_TOKENS", 8), watch() as counts, torch.inference_mode():
        found = patched.generate(ids, attention_mask=mask, **options)
    assert counts.fused == (2, 2, 4)
    wanted = stock.generate(ids, attention_mask=mask, **options)
    torch.testing.assert_close(found.logits, wanted.logits, rtol=1e-4, atol=1e-4)


def test_autocast(device):
    stock, patched = twins("qwen3", device)
    with torch.autocast(device.type, torch.float16), watch() as counts:
        found, wanted = step(patched, make_batch(device)), step(stock, make_batch(device))
    assert (counts.fused, counts.computed) == ((2, 2, 4), 0)
    assert_same_step(found, wanted, 0.02)


def with_lora(device, **options):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        **{"r": 4, "lora_alpha": 12, "target_modules": "all-linear", "init_lora_weights": False} | options
    )
    stock = peft.get_peft_model(tiny("qwen3", device, num_hidden_layers=2), config).train()
    fw.patch(patched := copy.deepcopy(stock))
    return stock, patched


@pytest.mark.parametrize(
    ("options", "fused"),
    [
        ({}, (2, 2, 4)),
        ({"target_modules": ["q_proj", "v_proj", "down_proj"], "use_rslora": True}, (2, 2, 4)),
        ({"lora_dropout": 0.3}, (0, 0, 0)),
        ({"use_dora": True}, (0, 0, 0)),
    ],
    ids=str,
)
def test_lora(options, fused, device):
    assert same_step(*with_lora(device, **options), device).fused == fused


@pytest.mark.parametrize("change", ["disabled", "merged", "two"])
def test_lora_follows_its_switches(change, device):
    results = []
    for model in with_lora(device):
        if change == "two":
            torch.manual_seed(0)
            model.add_adapter("other", copy.deepcopy(model.peft_config["default"]))
            model.base_model.set_adapter(["default", "other"])
        else:
            model.base_model.disable_adapter_layers() if change == "disabled" else model.merge_adapter()
        results.append(model(**make_batch(device)).loss)
    torch.testing.assert_close(*results)


class Odd(nn.Module):
    """A layer around Llama's modules, which departs from the usual one only when `how` is set after patching."""

    how = ""

    def __init__(self, stock):
        super().__init__()
        self.norm, self.mlp = stock.post_attention_layernorm, stock.mlp

    def forward(self, x):
        normed = self.norm(x)
        y = self.mlp(normed.mul_(2) if self.how == "writes the norm" else normed)
        if self.how == "adds twice":
            return (x + y) * (y + x)
        if self.how == "adds another":
            return 2 * x + y
        return torch.add(x, y, alpha=3) * normed if self.how == "reads both" else x + y


@pytest.mark.parametrize("how", ["", "writes the norm", "adds twice", "adds another", "reads both"])
def test_a_use_that_was_not_probed_is_still_right(how, device):
    stock = Odd(tiny("llama", device).model.layers[0])
    patched = copy.deepcopy(stock)
    assert fw.patch(patched).patched[""] == "norm and the residual add inside mlp, on a GPU"
    x = torch.randn(2, 5, stock.norm.weight.numel(), device=device, requires_grad=True)
    results = []
    for module in (patched, stock):
        module.how = how
        results.append([y := module(x), *torch.autograd.grad(y.square().sum(), [x, *module.parameters()])])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


def test_code_that_tells_a_placeholder_from_a_tensor_keeps_its_norm():
    class Checks(Odd):
        def forward(self, x):
            normed = self.norm(x)
            return x + self.mlp(normed) if isinstance(normed, torch.Tensor) else x - self.mlp(normed)

    assert "" not in fw.patch(Checks(tiny().model.layers[0])).patched


def test_a_layer_with_a_checkpoint_of_its_own_keeps_its_norm():
    class Checkpoints(Odd):
        def forward(self, x):
            normed = self.norm(x)
            return x + (checkpoint(self.mlp, normed, use_reentrant=True) if self.how else self.mlp(normed))

    assert "" not in fw.patch(Checkpoints(tiny().model.layers[0])).patched


@pytest.mark.parametrize(
    ("model_type", "overrides"), [("qwen3", {}), ("llama", {"attention_bias": True, "mlp_bias": True})]
)
def test_the_operands_of_a_product_that_is_put_off_outlast_the_backward_pass(model_type, overrides, device):
    stock, patched = twins(model_type, device, **overrides)
    leaves, wanted = list(patched.parameters()), step(stock, make_batch(device))
    loss = patched(**make_batch(device)).loss
    with (
        mock.patch.object(late_products, "LEAST_ELEMENTS", 0),
        torch.autograd.set_multithreading_enabled(False),
        late_products.collected(leaves) as products,
    ):
        grads = list(torch.autograd.grad(loss, leaves, allow_unused=True))
    assert len(products) == 6
    for product in products:
        product.add_to(grads)
    assert_same_step(wanted | dict(zip(dict(patched.named_parameters()), grads, strict=True)), wanted)


def test_a_pickled_model_is_fused_again(device):
    stock, patched = twins("qwen3", device)
    assert same_step(stock, pickle.loads(pickle.dumps(patched)), device).fused == (2, 2, 4)


@pytest.mark.parametrize(("fullgraph", "fused"), [(False, (2, 2, 4)), (True, (0, 0, 0))])
def test_compiled_layers_stay_fused_unless_graph_breaks_are_forbidden(fullgraph, fused, device):
    stock, patched = twins("qwen3", device)
    torch.compiler.reset()
    for one in patched.model.layers:
        one.compile(backend="aot_eager", fullgraph=fullgraph)
    with mock.patch.object(uncompiled, "is_large", lambda x: True):
        assert [same_step(stock, patched, device).fused for _ in range(2)] == [fused] * 2


@pytest.mark.parametrize("then", ["train", "short", "evaluate", "unpatch", "fullgraph", "copy", "hook"])
def test_a_compiled_layer_skips_the_compiler_only_where_it_would_leave_the_graph(then, device, monkeypatch):
    def compile_layers(**options):
        for one in patched.model.layers:
            one.compile(backend="aot_eager", **options)
            one._compiled_call_impl = partial(counted, one._compiled_call_impl)

    def counted(call, *args, **kwargs):
        entered.append(1)
        return call(*args, **kwargs)

    (stock, patched), entered = twins("llama", device), []
    torch.compiler.reset()
    monkeypatch.setattr(uncompiled, "is_large", lambda x: True)
    compile_layers()
    same_step(stock, patched, device)
    assert len(entered) == 2
    entered.clear()
    if then == "short":
        monkeypatch.setattr(uncompiled, "is_large", lambda x: False)
    elif then == "evaluate":
        stock.eval(), patched.eval()
    elif then == "unpatch":
        fw.unpatch(patched)
    elif then == "fullgraph":
        torch.compiler.reset()
        compile_layers(fullgraph=True)
    elif then == "copy":
        patched = pickle.loads(pickle.dumps(copy.deepcopy(patched)))
    elif then == "hook":
        for model in (stock, patched):
            model.model.layers[0].register_forward_hook(lambda module, args, y: y * 2)
    same_step(stock, patched, device)
    assert len(entered) == (0 if then in ("train", "copy") else 1 if then == "hook" else 2)


def test_a_compiled_hook_saves_the_same_tensors_in_both_runs_of_a_checkpoint(device, monkeypatch):
    stock, patched = twins("llama", device)
    torch.compiler.reset()
    monkeypatch.setattr(uncompiled, "is_large", lambda x: True)
    for model in (stock, patched):
        for one in model.model.layers:
            one.register_forward_hook(lambda module, args, y: (2 * y).sin())
        model.gradient_checkpointing_enable({"use_reentrant": False})
    for one in patched.model.layers:
        one.compile(backend="aot_eager")
    for _ in range(2):
        same_step(stock, patched, device)
