"""KDA and gated-delta layers against transformers' own code. For packed input, that code runs each document alone."""

import copy
import pickle
import re
import sys
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import AutoModel, DataCollatorWithFlattening, DynamicCache
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

import fusewright as fw
from fusewright.hf.delta import convolution, documents
from fusewright.ops.kda import api
from tests.support.models import assert_same_step, make_batch, step, tiny
from tests.support.tiny_models import tiny_config

KDA = ["kimi_linear", "bailing_hybrid", "glm5_next"]
GATED = ["qwen3_next", "qwen3_5", "qwen3_5_moe", "olmo_hybrid", "lara_mini", "qwen4", "qwen4_moe", "qwen4_exp"]
TYPES = [name for name in KDA + GATED if name in CONFIG_MAPPING]
ONE_OF_EACH = ["kimi_linear", "qwen3_5"]
RULES = ["chunk_kda", "fused_recurrent_kda", "chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"]
LENGTHS = (5, 1, 2, 8)
"""Two documents are shorter than the convolution."""


class Headless(nn.Module):
    """A backbone that has no causal LM class, with the least that these tests ask of one."""

    def __init__(self, config):
        super().__init__()
        self.model = AutoModel.from_config(config)

    def forward(self, input_ids, labels=None, **kwargs):
        outputs = self.model(input_ids, **kwargs)
        outputs.logits, outputs.loss = outputs.last_hidden_state, outputs.last_hidden_state.sin().mean()
        return outputs


@cache
def _built(model_type, attention):
    name = f"{model_type}_text" if f"{model_type}_text" in CONFIG_MAPPING else model_type
    config = tiny_config(name)
    settings = {"num_hidden_layers": 2, "layer_types": ["linear_attention", config.layer_types[-attention]]}
    settings |= {"linear_num_key_heads": 2, "linear_value_head_dim": 8} if model_type in GATED else {}
    for field, value in config.to_dict().items():
        if field != "layer_types" and isinstance(value, list) and len(value) == config.num_hidden_layers:
            settings[field] = value[:1] * 2
    torch.manual_seed(0)
    if model_type == "olmo_hybrid" and not attention:  # its configuration insists on a softmax layer
        stock = tiny(name, **{**settings, "num_hidden_layers": 3, "layer_types": config.layer_types[-3:]})
        del stock.model.layers[2]
    elif model_type == "glm5_next":
        stock = Headless(tiny_config(name, **settings, qk_rope_head_dim=0))
    else:
        stock = tiny(name, **settings)
    with torch.no_grad():  # a long memory and strong taps, so that a leak shows
        for path, parameter in stock.named_parameters():
            if path.endswith(("A_log", "dt_bias", "conv1d.weight")):
                parameter.normal_(0 if "conv" in path else -1, 0.5)
    patched = copy.deepcopy(stock)
    return stock, patched, fw.patch(patched)


def pair(model_type, device="cpu", attention=True):
    """A stock and a patched model: a delta-rule layer, then a softmax layer or a second delta-rule layer."""
    return [copy.deepcopy(model).to(device) for model in _built(model_type, attention)[:2]]


def first_layer(model):
    return next(module for module in model.modules() if hasattr(module, "conv1d"))


@contextmanager
def watch_ops():
    with ExitStack() as stack:
        places = [*((api, name) for name in RULES), (convolution, "causal_conv1d")]
        yield {
            name: stack.enter_context(mock.patch.object(owner, name, side_effect=getattr(owner, name)))
            for owner, name in places
        }


def called(ops):
    return {name for name, op in ops.items() if op.called}


def packed_batch(device, lengths=LENGTHS, keep=("position_ids",)):
    ids = torch.randint(3, 250, (sum(lengths),), generator=torch.Generator().manual_seed(0))
    collate = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    batch = collate([{"input_ids": part} for part in ids.split(lengths)])
    return {**{name: batch[name].to(device) for name in ("input_ids", *keep)}, "use_cache": False}


def scored(model, logits):
    """The logits and every gradient, of a loss that gives each token its own weight."""
    model.zero_grad()
    weights = torch.randn(logits.shape, generator=torch.Generator().manual_seed(1)).to(logits.device)
    (logits * weights).sum().backward()
    return {"logits": logits.detach(), **{name: p.grad for name, p in model.named_parameters() if p.grad is not None}}


def alone(model, ids, lengths=LENGTHS):
    logits = [model(input_ids=part, use_cache=False).logits for part in ids.reshape(1, -1).split(lengths, 1)]
    return scored(model, torch.cat(logits, 1).unflatten(1, ids.shape)[0])


def together(model, batch):
    return scored(model, model(**batch).logits + 0)


def test_every_architecture_with_a_delta_rule_is_listed():
    files = (Path(transformers.__file__).parent / "models").glob("*/modeling_*.py")
    pattern = re.compile(rb"def \w+_delta_(rule|attention)\(")
    found = {file.parent.name for file in files if b"_delta_" in (text := file.read_bytes()) and pattern.search(text)}
    assert found == set(TYPES)


@pytest.mark.parametrize("model_type", TYPES)
def test_training_and_packing_in_every_architecture(model_type, device):
    stock, patched = pair(model_type, device, attention=False)
    rule = "chunk_kda" if model_type in KDA else "chunk_gated_delta_rule"
    assert list(_built(model_type, False)[2].patched.values()).count(f"{rule} and causal_conv1d") == 2
    lengths = (3, 13)
    batch = packed_batch(device, lengths)
    wanted = alone(stock, batch["input_ids"], lengths)
    with watch_ops() as ops:
        assert_same_step(alone(patched, batch["input_ids"], lengths), wanted)
        assert_same_step(together(patched, batch), wanted)
    assert called(ops) == {rule, "causal_conv1d"}
    assert ops[rule].call_args.kwargs.get("use_gate_in_kernel", False) == (model_type in KDA)


@pytest.mark.parametrize("model_type", ONE_OF_EACH)
def test_padded_training_over_several_chunks(model_type, device):
    stock, patched = pair(model_type, device)
    ids = torch.randint(3, 250, (2, 70), generator=torch.Generator().manual_seed(0)).to(device)
    mask = torch.ones_like(ids)
    mask[0, :4], mask[1, 30:33], mask[1, -5:] = 0, 0, 0
    positions = (mask.cumsum(1) - 1) * mask  # they fall at the padding, where no document begins
    batch = {"input_ids": ids, "labels": ids, "attention_mask": mask, "position_ids": positions}
    assert_same_step(step(patched, batch), step(stock, batch))


@pytest.mark.parametrize("model_type", ONE_OF_EACH)
@pytest.mark.parametrize("how", ["sampled", "beams", "static", "lookup"])
def test_generate_with_left_padding(model_type, how, device):
    stock, patched = (model.eval() for model in pair(model_type, device))
    ids = make_batch(device)["input_ids"][:, :3].repeat(1, 2)
    mask = torch.tensor([[1] * 6, [0, 0, 1, 1, 1, 1]], device=device)
    options = {"max_new_tokens": 4, "pad_token_id": 0, "output_logits": True, "return_dict_in_generate": True} | {
        "sampled": {"do_sample": True},
        "beams": {"num_beams": 3},
        "static": {"cache_implementation": "static", "disable_compile": True},
        "lookup": {"prompt_lookup_num_tokens": 2},
    }[how]
    if how == "lookup":
        if not hasattr(DynamicCache, "get_recurrent_states_to_keep"):
            pytest.skip("this transformers cannot roll a recurrent state back")
        ids, mask = ids[:1], mask[:1]
    results = []
    with watch_ops() as ops:
        for model in (patched, stock):
            torch.manual_seed(0)
            outputs = model.generate(ids, attention_mask=mask, **options)
            results.append((outputs.sequences, outputs.logits))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
    assert called(ops) == {*(RULES[:2] if model_type in KDA else RULES[2:]), "causal_conv1d"}


def run_layer(model, pieces, **last):
    """The first delta-rule layer on each piece in turn, with one cache. The last piece gets the keywords."""
    layer, past = first_layer(model), DynamicCache(config=model.config)
    outputs = [layer(x, past, **(last if x is pieces[-1] else {})) for x in pieces]
    return torch.cat(outputs, 1), past.layers[0].recurrent_states[0], past.layers[0].conv_states[0]


@pytest.mark.parametrize("model_type", ONE_OF_EACH)
@torch.no_grad()
def test_prefill_in_pieces_leaves_the_stock_cache(model_type, device):
    stock, patched = pair(model_type, device)
    pieces = torch.randn(2, 12, 64, device=device).split((2, 1, 8, 1), 1)
    torch.testing.assert_close(run_layer(patched, pieces), run_layer(stock, pieces), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("model_type", ONE_OF_EACH)
@pytest.mark.parametrize("capturing", [False, True])
@torch.no_grad()
def test_first_document_continues_the_cache_and_the_last_is_left_in_it(model_type, capturing, device):
    stock, patched = pair(model_type, device)
    x, cuts = torch.randn(2, 14, 64, device=device), (1, 4)
    index = torch.stack([torch.arange(9, device=device) >= cut for cut in cuts]).int()
    with mock.patch.object(documents, "is_capturing", return_value=capturing):
        found = run_layer(patched, x.split((5, 9), 1), seq_idx=index)
    for row, cut in enumerate(cuts):
        first, last = (run_layer(stock, [part]) for part in x[row : row + 1].tensor_split([5 + cut], 1))
        wanted = [torch.cat([first[0], last[0]], 1), *last[1:]]
        torch.testing.assert_close([value[row : row + 1] for value in found], wanted, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("model_type", ONE_OF_EACH)
def test_each_way_to_mark_documents(model_type, device):
    stock, patched = pair(model_type, device, attention=False)
    batch = packed_batch(device, keep=("position_ids", "seq_idx", "cu_seq_lens_q"))
    ids = batch["input_ids"]
    wanted = alone(stock, ids)
    leaked = stock(ids, position_ids=batch["position_ids"], use_cache=False).logits
    assert (leaked - wanted["logits"]).norm() > 0.01 * leaked.norm()
    for name in ("position_ids", "seq_idx", "cu_seq_lens_q"):
        assert_same_step(together(patched, {"input_ids": ids, name: batch[name], "use_cache": False}), wanted)

    # The same documents in two rows.
    wanted["logits"] = wanted["logits"].reshape(2, 8, -1)
    for name in ("position_ids", "seq_idx", "cu_seq_lens_q"):
        marks = batch[name].reshape(2, 8) if batch[name].dim() == 2 else batch[name]
        assert_same_step(together(patched, {"input_ids": ids.reshape(2, 8), name: marks, "use_cache": False}), wanted)


@pytest.mark.parametrize("model_type", ONE_OF_EACH)
@pytest.mark.parametrize("reentrant", [False, True])
def test_packed_hybrid_under_gradient_checkpointing(model_type, reentrant, device):
    stock, patched = pair(model_type, device)
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    batch = packed_batch(device, (6, 10))
    assert_same_step(together(patched, batch), alone(stock, batch["input_ids"], (6, 10)))


@pytest.mark.parametrize(
    ("positions", "mask", "bounds"),
    [
        ([0, 1, 2, 3], None, None),
        ([0, 1, 7, 8], None, None),
        ([2, 3, 2, 2], None, [0, 2, 3, 4]),
        ([0, 0, 0, 1], [0, 0, 1, 1], None),
        ([0, 1, 0, 0], [1, 1, 0, 0], None),
        ([0, 1, 0, 0], [1, 1, 0, 1], [0, 3, 4]),
    ],
)
def test_where_positions_begin_a_document(positions, mask, bounds):
    positions, mask = torch.tensor([positions]), mask and torch.tensor([mask])
    for given in (positions, positions.expand(4, 1, 4)):
        found = documents.from_positions(given, mask, 1, 4)
        assert (found and found.bounds.tolist()) == bounds
    image = torch.tensor([[0, 0, 0, 0], [0, 0, 1, 1], [0, 1, 0, 1]])[:, None]  # time, height and width
    assert documents.from_positions(image, mask, 1, 4) is None


def test_documents_are_counted_once_and_only_if_they_must_be():
    _, model = pair("qwen3_5", attention=False)
    for keep, waits in (((), 0), (("cu_seq_lens_q", "seq_idx", "position_ids"), 0), (("position_ids",), 1)):
        model(**packed_batch("cpu", keep=keep))  # the first such call also tries a stand-in
        with mock.patch.object(documents, "_from_starts", side_effect=documents._from_starts) as count:
            model(**packed_batch("cpu", keep=keep))
        assert count.call_count == waits


def test_bad_marks_raise():
    _, model = pair("qwen3_5")
    ids = make_batch()["input_ids"][:1]
    with pytest.raises(ValueError, match=r"seq_idx is .* shape \(1, 3\)"):
        model(ids, seq_idx=ids[:, :3])
    with pytest.raises(ValueError, match="cu_seq_lens_q is a list"):
        model(ids, cu_seq_lens_q=[0, 16])
    with pytest.raises(ValueError, match="must not decrease"):
        model(ids, cu_seq_lens_q=torch.tensor([0, 9, 4, 16]))


@pytest.mark.parametrize("model_type", ONE_OF_EACH)
@pytest.mark.parametrize("mode", ["autocast", "bfloat16"])
def test_low_precision(model_type, mode, device):
    results = []
    for model in pair(model_type, device):
        layer = first_layer(model).to(torch.bfloat16 if mode == "bfloat16" else torch.float32)
        x = torch.randn(2, 9, 64, generator=torch.Generator().manual_seed(0)).to(device, layer.conv1d.weight.dtype)
        with torch.autocast(device.type, torch.bfloat16, enabled=mode == "autocast"):
            y = layer(x)
        results.append(scored(layer, y))
    assert_same_step(*results, tolerance=0.05)


def test_float64_and_transforms_run_the_models_own_code():
    stock, patched = (first_layer(model) for model in pair("qwen3_5"))
    x = torch.randn(1, 4, 64)
    with watch_ops() as ops:
        torch.testing.assert_close(*(torch.func.jvp(layer, (x,), (x,)) for layer in (patched, stock)))
        torch.testing.assert_close(patched.double()(x.double()), stock.double()(x.double()))
    assert not called(ops)
    found = patched(x.double(), seq_idx=torch.tensor([[0, 0, 1, 1]]))
    torch.testing.assert_close(found[:, 2:], stock(x[:, 2:].double()), rtol=1e-4, atol=1e-6)


def test_lora_and_hooks_on_the_gate(device):
    def wrap(model):
        torch.manual_seed(0)
        return get_peft_model(model, LoraConfig(r=4, target_modules=["q_proj", "f_b_proj"], init_lora_weights=False))

    stock, patched = map(wrap, pair("kimi_linear", device))
    assert_same_step(step(patched, make_batch(device)), step(stock, make_batch(device)))
    for model in (stock, patched):
        gate = first_layer(model).forget_gate
        assert type(gate(torch.ones(1, 2, 64, device=device))) is torch.Tensor
        gate.register_forward_hook(lambda module, args, g: 3 * torch.as_tensor(g))
    assert_same_step(step(patched, make_batch(device)), step(stock, make_batch(device)))


def test_pickle_and_unpatch():
    stock, patched = pair("kimi_linear")
    library = sys.modules[type(stock).__module__]
    before, batch = dict(vars(library)), packed_batch("cpu", (6, 10))
    twin = pickle.loads(pickle.dumps(patched))
    twin.gradient_checkpointing_enable()
    assert_same_step(together(twin, batch), alone(stock, batch["input_ids"], (6, 10)))
    fw.unpatch(patched)
    assert [set(vars(module)) for module in patched.modules()] == [set(vars(module)) for module in stock.modules()]
    assert_same_step(together(patched, batch), together(stock, batch), tolerance=0)
    assert dict(vars(library)) == before
    assert not any("kda" in what or "delta" in what for what in fw.patch(stock, delta=False).patched.values())


@pytest.mark.parametrize(("model_type", "how"), [("qwen3_5", "layers"), ("kimi_linear", "model")])
def test_torch_compile_keeps_documents_apart(model_type, how, device):
    torch.compiler.reset()
    stock, patched = pair(model_type, device, attention=False)
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("inductor" if device.type == "cuda" else "eager")(graph, inputs)

    for module in patched.model.layers if how == "layers" else [patched]:
        module.compile(fullgraph=True, backend=backend)
    for lengths in ((6, 10), (14, 2)):
        batch = packed_batch(device, lengths)
        assert_same_step(together(patched, batch), alone(stock, batch["input_ids"], lengths))
    assert len(graphs) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", ONE_OF_EACH)
@torch.no_grad()
def test_documents_may_move_between_replays_of_a_cuda_graph(model_type, device):
    stock, patched = (first_layer(model) for model in pair(model_type, device))
    x, index = torch.randn(1, 16, 64, device=device), torch.zeros(1, 16, dtype=torch.int32, device=device)
    with mock.patch.object(documents, "is_capturing", return_value=True):
        patched(x, seq_idx=index)  # compiles the kernels that the capture launches
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = patched(x, seq_idx=index)
    index[:, 6:] = 1
    graph.replay()
    torch.testing.assert_close(y, torch.cat([stock(x[:, :6]), stock(x[:, 6:])], 1), rtol=1e-3, atol=1e-5)


def _changed(change):
    def build(function):
        def rule(query, key, value, g, beta, initial_state=None, output_final_state=0, use_qk_l2norm_in_kernel=0, **_):
            options = {"output_final_state": output_final_state, "use_qk_l2norm_in_kernel": use_qk_l2norm_in_kernel}
            return function(*change(query, key, value, g, beta), initial_state=initial_state, **options)

        return rule

    return build


LOOKALIKES = {
    "scale": _changed(lambda q, k, v, g, beta: (q, k, 1.01 * v, g, beta)),
    "gate floor": _changed(lambda q, k, v, g, beta: (q, k, v, g.clamp(min=-5), beta)),
    "beta clamp": _changed(lambda q, k, v, g, beta: (q, k, v, g, beta.clamp(max=1))),
    "detached": _changed(lambda q, k, v, g, beta: (q, k.detach(), v, g, beta)),
}


def assert_declined(layer, reason):
    x = torch.randn(1, 5, 64)
    wanted = layer(x)
    assert reason in fw.patch(layer, norms=False).skipped[""]
    assert "forward" not in vars(layer) and torch.equal(layer(x), wanted)


@pytest.mark.parametrize("name", LOOKALIKES)
def test_other_recurrences_are_declined(name, monkeypatch):
    layer = first_layer(pair("qwen3_5")[0])
    library = sys.modules[type(layer).__module__]
    monkeypatch.setattr(library, "torch_chunk_gated_delta_rule", LOOKALIKES[name](library.torch_chunk_gated_delta_rule))
    assert_declined(layer, "neither KDA nor the gated delta rule")


class Smoothing(nn.Module):
    def forward(self, x, gate):
        return x.cumsum(0)


def test_layers_that_would_still_mix_documents_are_declined():
    for (name, value), reason in zip(
        [("activation", "gelu"), ("norm", Smoothing())], ["activation is gelu", "not fused"], strict=True
    ):
        layer = first_layer(pair("qwen3_5")[0])
        setattr(layer, name, value)
        assert_declined(layer, reason)


def test_a_call_that_would_mix_documents_raises():
    layer = first_layer(pair("qwen3_5")[1])
    layer.activation = "gelu"
    x = torch.randn(1, 4, 64)
    assert layer(x).shape == x.shape
    with pytest.raises(fw.PatchError, match="cannot keep packed documents apart"):
        layer(x, seq_idx=torch.tensor([[0, 0, 1, 1]]))


class Forgetful(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layers = nn.ModuleList([layer])

    def forward(self, inputs_embeds, position_ids=None, **kwargs):
        return self.layers[0](inputs_embeds)


def test_a_stack_that_drops_keywords_is_reported():
    report = fw.patch(Forgetful(first_layer(pair("qwen3_5")[0])))
    assert "layers.0" in report.patched and "do not reach" in report.skipped[""]


def test_padding_that_repeats_position_zero_costs_no_chunk_for_each_token():
    found = documents.from_positions(torch.tensor([[*range(64), *[0] * 64]]), None, 1, 128)
    assert found.bounds is None and found.starts.sum() == 64


@pytest.mark.parametrize("rows", [1, 2])
def test_boundaries_leave_no_token_out_and_must_not_decrease(rows):
    found = documents.from_keywords({"cu_seq_lens_q": torch.tensor([0, 5])}, rows, 12)
    assert found.bounds.unique().tolist() == [0, 5, 12, 24][: 2 + rows]
    with pytest.raises(ValueError, match="must not decrease"):
        documents.from_keywords({"cu_seq_lens_q": torch.tensor([0, 9, 5, 12])}, rows, 12)
