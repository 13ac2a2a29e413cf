import copy
import pickle
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch

import fusewright as fw
from fusewright.nn import int8
from fusewright.quant.fusion import recipes
from tests.support.quantised import assert_same_but_for_ties, distances, logits, pair, simulated, text


@contextmanager
def counted():
    counts = Counter()

    def counting(name, real):
        def call(*args, **options):
            kind = ("of int8" if args[0].dtype is torch.int8 else "of floats") + " silu" * bool(
                options.get("activation")
            )
            counts[f"product {kind}" if name == "int8_linear" else name] += 1
            return real(*args, **options)

        return call

    producers = [(recipes, f"int8_{name}") for name in ("rms_norm", "layer_norm", "swiglu")]
    with ExitStack() as stack:
        for module, name in [(int8, "int8_linear"), *producers]:
            stack.enter_context(mock.patch.object(module, name, counting(name, getattr(module, name))))
        yield counts


@pytest.mark.parametrize(
    ("family", "options", "each_layer"),
    [
        ("llama", {}, {"int8_rms_norm": 2, "int8_swiglu": 1, "product of int8": 3, "product of floats": 1}),
        (
            "llama",
            {"level": "O3"},
            {"int8_rms_norm": 2, "int8_swiglu": 1, "product of int8": 3, "product of floats": 1},
        ),
        ("llama", {"level": "O2"}, {"product of int8": 2, "product of int8 silu": 1, "product of floats": 2}),
        ("phi3", {}, {"int8_rms_norm": 2, "int8_swiglu": 1, "product of int8": 3, "product of floats": 1}),
        ("gemma2", {}, {"int8_rms_norm": 2, "product of int8": 2, "product of floats": 2}),
        ("gpt2", {}, {"int8_layer_norm": 2, "product of int8": 2, "product of floats": 2}),
        ("falcon", {}, {"int8_layer_norm": 1, "product of int8": 1, "product of floats": 2}),
    ],
)
def test_the_fused_steps_run(family, options, each_layer, device):
    _, model, report = pair(family, device, **options)
    with counted() as counts:
        logits(model)
    assert report.fused and counts == {name: 2 * count for name, count in each_layer.items()}


@pytest.mark.parametrize("family", ["qwen2", "opt"])
def test_on_the_triton_kernels(family, device, request):
    stock, model, _ = pair(family, device)
    ids = text(device, shape=(2, 6))
    request.getfixturevalue("triton_backend")
    assert_same_but_for_ties(logits(model, ids), logits(simulated(stock, model), ids))


def test_joining_layers_holds_no_weight_twice():
    _, model, _ = pair("qwen2")
    logits(model)
    storages = {p.untyped_storage().data_ptr(): p.untyped_storage().nbytes() for p in model.parameters()}
    assert len(storages) < len(list(model.parameters()))
    assert sum(storages.values()) == sum(p.nbytes for p in model.parameters())


def test_copies_are_right_and_independent(device, tmp_path):
    _, model, _ = pair("qwen2", device)
    wanted, twin, thawed = logits(model), copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    model.model.layers[0].self_attn.v_proj.weight.zero_()
    assert distances(logits(model), wanted).median() > 0.1
    assert torch.equal(logits(twin), wanted)
    assert_same_but_for_ties(logits(thawed), wanted)
    for each in (twin, thawed):
        each.save_pretrained(tmp_path)
        assert torch.equal(logits(fw.load_quantized(tmp_path, device=device)), wanted)
    model.load_state_dict(twin.state_dict())
    assert torch.equal(logits(model), wanted)


def test_hooks_see_floats_and_other_tools_work(device):
    _, model, _ = pair("llama", device)
    wanted, seen, block = logits(model), [], model.model.layers[0]
    for module in (block.input_layernorm, block.self_attn, block.self_attn.k_proj, block.mlp, block.mlp.down_proj):
        with module.register_forward_pre_hook(lambda _, a, k: seen.append((*a, *k.values())[0] * 1), with_kwargs=True):
            assert_same_but_for_ties(logits(model), wanted)
    assert [type(x) for x in seen] == [torch.Tensor] * 5
    with torch.inference_mode():
        assert torch.equal(logits(model), wanted)
    with torch.autocast(device.type, torch.bfloat16):
        assert distances(logits(model), wanted).median() < 0.04
    assert distances(logits(copy.deepcopy(model).bfloat16()), wanted).median() < 0.04
    assert_same_but_for_ties(logits(torch.compile(model, backend="aot_eager", fullgraph=True)), wanted)
    fw.unpatch(model)
    assert_same_but_for_ties(logits(model), wanted)


@pytest.mark.parametrize("level", [None, "O3"])
def test_a_backward_pass_raises_and_never_skips_a_layer(level):
    _, model, _ = pair(level=level)
    embeddings = model.get_input_embeddings()(text()).requires_grad_()
    with pytest.raises(RuntimeError, match="gradient"):
        model(inputs_embeds=embeddings).logits.sum().backward()
