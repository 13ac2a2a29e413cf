"""Layers that run as one autograd node, against transformers' own code."""

import copy
import gc
import pickle
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

import fusewright as fw
from fusewright.hf.block import projections, uncompiled
from fusewright.hf.block.description import RECOMPUTES
from tests.support.blocks import LAYOUTS, layers_of, layout, paths, same_step, with_twin
from tests.support.models import assert_same_step, make_batch, ran, step, tiny, twins

pytestmark = pytest.mark.usefixtures("triton_backend", "unread_logits")
assembly = pytest.importorskip("fusewright.hf.block.assembly")
WHOLE, FLAT = ["whole"] * 2, ["whole flat"] * 2


@pytest.mark.parametrize(
    ("model_type", "overrides", "path"),
    [
        ("llama", {}, "whole"),
        ("llama", {"attention_bias": True, "mlp_bias": True}, "whole"),
        ("mistral", {"sliding_window": 5}, "whole"),
        ("qwen2", {}, "whole"),
        ("qwen3", {}, "whole"),
        ("gemma", {}, "whole"),
        ("gemma3_text", {"sliding_window": 4}, "whole"),  # norms before and after each branch
        ("granite", {"residual_multiplier": 0.5, "attention_multiplier": 0.3}, "whole"),
        ("phi3", {}, "whole"),  # one projection for q, k and v
        ("phi3", {"partial_rotary_factor": 0.5}, "whole"),
        ("olmo", {}, "whole"),  # LayerNorm without weights
        ("olmo2", {}, "whole"),  # norms after the branches, and over all heads
        ("smollm3", {"no_rope_layers": [1, 0]}, "whole"),
        ("glm4", {}, "whole"),  # interleaved
        ("qwen3_moe", {}, "half"),
        ("mixtral", {}, "half"),
    ],
    ids=str,
)
def test_architectures(model_type, overrides, path, device):
    stock, patched = twins(model_type, device, **overrides)
    assert same_step(stock, patched, layout("full", device)) == [path] * 2
    for model in (stock, patched):
        model.gradient_checkpointing_enable({"use_reentrant": False})
    assert same_step(stock, patched, layout("both sides", device)) == [f"{path} flat"] * 2


@pytest.mark.parametrize(
    ("model_type", "overrides", "reason"),
    [
        ("llama", {"attention_dropout": 0.1}, "dropout"),
        ("llama", {"attn_implementation": "eager"}, "only 'sdpa'"),
        ("olmo", {"clip_qkv": 2.0}, "clamp"),
        ("cohere", {}, "not attention and then a feed-forward part"),
        ("qwen3_5_text", {}, "sigmoid"),
    ],
    ids=str,
)
def test_a_layer_that_is_no_block_says_why(model_type, overrides, reason, device):
    stock = tiny(model_type, device, num_hidden_layers=1, **{k: v for k, v in overrides.items() if v != "eager"})
    stock.set_attn_implementation(overrides.get("attn_implementation", "sdpa"))
    stock, patched = with_twin(stock)
    assert same_step(stock, patched, layout("right", device)) == ["modules"]
    assert reason in str(fw.explain(patched).ran["model.layers.0"])


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("window", [None, 4])
def test_each_layout(name, window, device):
    found = same_step(*twins("mistral", device, sliding_window=window), layout(name, device))
    others = {"full": WHOLE, "pads labelled": WHOLE, "amid": ["modules flat"] * 2}  # a token is predicted from padding
    assert found == others.get(name, FLAT)


@pytest.mark.parametrize("name", ["left", "amid"])
def test_without_labels_every_position_gets_the_stock_value(name, device):
    (stock, patched), batch = twins("qwen3", device), layout(name, device) | {"labels": None}
    steps = [step(model, batch, lambda outputs: outputs.logits.square().mean()) for model in (patched, stock)]
    assert_same_step(*steps)
    assert paths(patched) == (WHOLE if name == "left" else ["modules"] * 2)


def test_a_mask_of_your_own(device):
    (stock, patched), batch = twins("llama", device), make_batch(device)
    causal = torch.ones(16, 16, dtype=torch.bool, device=device).tril()
    prefix, holes = causal.clone(), causal.clone()
    prefix[:, :6], holes[9, 4] = True, False
    assert same_step(stock, patched, batch | {"attention_mask": prefix[None, None]}) == WHOLE
    assert same_step(stock, patched, batch | {"attention_mask": holes[None, None]}) == ["modules"] * 2


@pytest.mark.parametrize("kind", ["norms", "rope", "attention", "mlps"])
def test_leaving_a_kind_out_leaves_blocks_out(kind):
    assert "a block" in fw.patch(tiny("qwen3")).patched["model.layers.0"]
    assert "model.layers.0" not in fw.patch(tiny("qwen3"), **{kind: False}).patched


@pytest.mark.parametrize(
    "path",
    ["input_layernorm", "post_attention_layernorm", "self_attn", "mlp", "mlp.up_proj", "mlp.act_fn"]
    + [f"self_attn.{name}" for name in ("q_proj", "o_proj", "k_norm")],
)
def test_a_hook_sees_the_stock_values_and_changes_the_result(path, device):
    def double(module, args, result):
        seen.append(result[0] if isinstance(result, tuple) else result)
        return (2 * result[0], *result[1:]) if isinstance(result, tuple) else 2 * result

    models, seen = twins("qwen3", device), []
    for model in models:
        model.model.layers[1].get_submodule(path).register_forward_hook(double)
    found = same_step(*models, layout("right", device))
    assert found == ["whole", "half" if path.startswith(("mlp", "post")) else "modules"]
    torch.testing.assert_close(*seen, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("frozen", ["norm", "proj", "k_proj", "embed|norm", "embed|layers.0", "gate_proj|q_norm"])
@pytest.mark.parametrize("model_type", ["qwen3", "olmo2"])
def test_frozen_parameters(model_type, frozen, device):
    models = twins(model_type, device)
    for model in models:
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(not any(part in name for part in frozen.split("|")))
    assert same_step(*models, make_batch(device)) == WHOLE


def test_a_weight_that_two_projections_share(device):
    models = twins("llama", device)
    for model in models:
        model.model.layers[0].mlp.up_proj.weight = model.model.layers[0].mlp.gate_proj.weight
    assert same_step(*models, make_batch(device)) == WHOLE


@pytest.mark.parametrize("name", ["full", "right"])
def test_tables_that_get_other_memory_after_a_layer_has_read_them(name, device):
    def halve(layer, args, kwargs):
        for table in kwargs["position_embeddings"]:
            table.data = table / 2  # no version counts this

    models = twins("llama", device)
    for model in models:
        model.model.layers[1].register_forward_pre_hook(halve, with_kwargs=True)
    assert same_step(*models, layout(name, device)) == WHOLE


def _keep_products(ctx, op, *args, **kwargs):
    return CheckpointPolicy.MUST_SAVE if op is torch.ops.aten.mm.default else CheckpointPolicy.PREFER_RECOMPUTE


@pytest.mark.parametrize(
    ("options", "path"),
    [
        ({"use_reentrant": False}, "whole flat"),
        ({"use_reentrant": True}, "whole flat"),
        ({"use_reentrant": False, "context_fn": partial(create_selective_checkpoint_contexts, _keep_products)}, None),
    ],
)
def test_checkpointing(options, path, device):
    stock, patched = twins("qwen3", device)
    patched.gradient_checkpointing_enable(options)
    assert same_step(stock, patched, layout("right", device)) == [path or "modules flat"] * 2
    assert (RECOMPUTES in ran(patched)) == bool(path)
    assert all(type(layer._gradient_checkpointing_func) is partial for layer in layers_of(patched))


@pytest.mark.parametrize("kind", [*CheckpointImpl, "around transformers' own", "around the stack"], ids=str)
def test_a_checkpoint_of_the_callers_own(kind, device):
    stock, patched = twins("qwen3", device, num_hidden_layers=1)
    if kind == "around transformers' own":
        patched.gradient_checkpointing_enable({"use_reentrant": False})
    wrap = partial(checkpoint_wrapper, checkpoint_impl=CheckpointImpl.NO_REENTRANT if type(kind) is str else kind)
    if kind == "around the stack":
        patched.model = wrap(patched.model)
    else:
        patched.model.layers[0] = wrap(patched.model.layers[0])
    batch = layout("left", device)
    found = {name.replace("_checkpoint_wrapped_module.", ""): value for name, value in step(patched, batch).items()}
    assert_same_step(found, step(stock, batch))
    assert paths(patched) == ["whole" if kind == "around the stack" else "whole flat"]


def test_a_loss_that_is_kept_keeps_no_frozen_weight(device):
    _, patched = twins("llama", device, num_hidden_layers=1)
    weight = weakref.ref(patched.model.layers[0].mlp.up_proj.weight.requires_grad_(False))
    (loss := patched(**layout("right", device, 7)).loss).backward()
    del patched
    gc.collect()
    assert weight() is None
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_a_checkpointed_block_keeps_only_its_input(model_type, device):
    def kept(tensor):
        sizes.extend([] if isinstance(tensor, nn.Parameter) else [tensor.numel()])
        return tensor

    def count(layers):
        model = tiny(model_type, device, num_hidden_layers=layers)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        fw.patch(model)
        sizes.clear()
        with torch.autograd.graph.saved_tensors_hooks(kept, lambda tensor: tensor):
            model(**batch)
        return sum(sizes) / model.config.hidden_size

    sizes, batch = [], layout("right", device)
    real = batch["attention_mask"]
    assert count(2) - count(1) == (real.sum() if model_type == "llama" else real.numel())


@pytest.mark.parametrize("checkpoints", [False, True])
def test_two_forward_passes_and_a_retained_graph(checkpoints, device):
    results = []
    for model in twins("qwen3", device):
        if checkpoints:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        loss = model(**layout("right", device)).loss + model(**layout("left", device, seed=1)).loss
        loss.backward(retain_graph=True)
        loss.backward()
        results.append({"loss": loss.detach(), **{name: p.grad for name, p in model.named_parameters()}})
    assert_same_step(*results)


def test_a_weight_that_is_written_to_between_the_passes_is_refused(device):
    _, patched = twins("llama", device)
    loss = patched(**make_batch(device)).loss
    patched.model.layers[0].mlp.up_proj.weight.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_step_holds_no_module_and_leaves_no_cycles(device):
    _, patched = twins("qwen3", device)
    patched.gradient_checkpointing_enable({"use_reentrant": False})
    step(patched, layout("right", device))
    gc.collect()
    gc.disable()
    try:
        step(patched, layout("right", device))
        weight = weakref.ref(patched.model.layers[0].mlp.up_proj.weight)
        del patched
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "mistral"])
def test_a_long_prompt_fills_the_cache(model_type, device):
    stock, patched = (model.eval() for model in twins(model_type, device))
    batch = {name: layout("left", device)[name] for name in ("input_ids", "attention_mask")}
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    with mock.patch.object(projections, "LEAST_TOKENS", 8), torch.inference_mode():
        patched.generate(**batch, max_new_tokens=1)
        assert paths(patched) == WHOLE
        found = patched.generate(**batch, max_new_tokens=3, **options)
    wanted = stock.generate(**batch, max_new_tokens=3, **options)
    torch.testing.assert_close(found.logits, wanted.logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("only_later", [False, True])
def test_gradients_flow_back_through_the_cache(only_later, device):
    def two_calls(model):
        first = model(**batch | {"use_cache": True})
        seen.append(paths(model) if model is patched else None)
        mask = F.pad(batch["attention_mask"], (0, 4), value=1)
        cache = first.get("cache") or first.get("past_key_values")
        later = model(batch["input_ids"][:, :4], attention_mask=mask, past_key_values=cache).logits.square().mean()
        (loss := later if only_later else later + first.loss).backward()
        return {"loss": loss.detach(), **{name: p.grad for name, p in model.named_parameters()}}

    (stock, patched), batch, seen = twins("qwen3", device), layout("left", device), []
    assert_same_step(two_calls(patched), two_calls(stock))
    assert seen[0] == FLAT


@pytest.mark.parametrize("checkpoints", [False, True])
def test_autocast_with_a_gradient_scaler(checkpoints, device):
    results, batch = [], layout("right", device)
    for model in twins("qwen3", device):
        if checkpoints:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        scaler = torch.amp.GradScaler(device.type, init_scale=256)
        with torch.autocast(device.type, torch.float16):
            loss = model(**batch).loss
        scaler.scale(loss).backward()
        results.append({"loss": loss.detach(), **{name: p.grad / 256 for name, p in model.named_parameters()}})
    assert_same_step(*results, 0.02)
    assert paths(model) == FLAT


@pytest.mark.parametrize(
    ("child", "name", "value"),
    [("input_layernorm", "variance_epsilon", 0.1), ("self_attn", "scaling", 0.9), ("", "residual_multiplier", 0.3)],
)
def test_a_setting_that_is_changed_after_patching(child, name, value, device):
    models = twins("granite", device)
    for changed in (False, True):
        for model in models if changed else ():
            setattr(model.model.layers[0].get_submodule(child), name, value)
        assert same_step(*models, make_batch(device)) == WHOLE


@pytest.mark.parametrize("change", ["config", "dropout", "function", "sdpa"])
def test_a_change_that_no_block_describes(change, device, monkeypatch):
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    models, sdpa = twins("phi3" if change == "dropout" else "olmo", device), F.scaled_dot_product_attention
    stock = ALL_ATTENTION_FUNCTIONS["sdpa"]
    for model in models:
        model.config.clip_qkv = 0.01 if change == "config" else None
        for module in model.modules():
            module.__dict__.update({"p": 0.5} if isinstance(module, nn.Dropout) else {})
    if change == "function":
        monkeypatch.setitem(
            ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", lambda *a, **k: (2 * stock(*a, **k)[0], None)
        )
    if change == "sdpa":
        monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *a, **k: 2 * sdpa(*a, **k))
    assert same_step(*models, layout("right", device)) == ["modules"] * 2


@pytest.mark.parametrize("change", ["nothing", "hook", "dict", "data", "frozen", "activation", "bias"])
def test_a_layer_is_read_again_after_any_change(change, device):
    models, batch = twins("llama", device, num_hidden_layers=1), layout("right", device, 7)
    step(models[1], batch)
    for mlp in (model.model.layers[0].mlp for model in models):
        up = mlp.up_proj
        if change == "hook":
            up._forward_hooks[-1] = lambda module, args, y: 2 * y
        elif change == "dict":
            up._parameters["weight"] = nn.Parameter(2 * up.weight.detach())
        elif change == "data":
            up.weight.data = 2 * up.weight.data
        elif change == "frozen":
            up.requires_grad_(False)
        elif change == "activation":
            mlp.act_fn = nn.ReLU()
        elif change == "bias":
            up.bias = nn.Parameter(torch.ones(up.out_features, device=device))
    with mock.patch.object(assembly, "program", side_effect=assembly.program) as read:
        same_step(*models, batch)
    assert read.called == (change != "nothing")


@pytest.mark.parametrize("replaced", ["weight", "module"])
def test_what_is_replaced_is_freed_at_once(replaced, device):
    _, patched = twins("llama", device, num_hidden_layers=1)
    step(patched, layout("right", device, 7))
    mlp = patched.model.layers[0].mlp
    old = weakref.ref(mlp.up_proj.weight)
    if replaced == "weight":
        mlp.up_proj.weight = nn.Parameter(torch.ones(1))
    else:
        mlp.up_proj = nn.Identity()
    assert old() is None


def test_a_pickled_model_is_fused_again(device):
    stock, patched = twins("qwen3", device)
    assert same_step(stock, pickle.loads(pickle.dumps(patched)), layout("right", device)) == FLAT


def test_a_callers_graph_captures_the_whole_step(device):
    if device.type != "cuda":
        pytest.skip("needs a GPU")
    (stock, patched), batch, stream = twins("qwen3", device), make_batch(device), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        step(patched, batch)
        patched.zero_grad()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            (loss := patched(**batch).loss).backward()
        batch["input_ids"].add_(1)
        graph.replay()
        found = {"loss": loss.detach(), **{name: p.grad for name, p in patched.named_parameters()}}
        assert_same_step(found, step(stock, batch))


@pytest.mark.parametrize(("fullgraph", "checkpoints"), [(False, False), (False, True), (True, False)])
def test_compiled_layers_stay_blocks_unless_graph_breaks_are_forbidden(fullgraph, checkpoints, device):
    stock, patched = twins("qwen3", device)
    torch.compiler.reset()
    if checkpoints:
        patched.gradient_checkpointing_enable({"use_reentrant": False})
    for one in patched.model.layers:
        one.compile(backend="aot_eager", fullgraph=fullgraph)
    with mock.patch.object(uncompiled, "is_large", lambda x: True):
        for _ in range(2):
            assert same_step(stock, patched, make_batch(device)) == ([""] * 2 if fullgraph else WHOLE)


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
    same_step(stock, patched, make_batch(device))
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
    same_step(stock, patched, make_batch(device))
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
        same_step(stock, patched, make_batch(device))
