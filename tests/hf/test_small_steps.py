"""Blocks that are replayed from CUDA graphs. On a CPU, a stand-in runs the recorded call's own function again."""

import copy
import gc
import threading
import weakref
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import fusewright as fw
from fusewright.hf.block import small_steps
from fusewright.hf.block.small_steps import LAUNCHED, REPLAYED
from fusewright.ops.fp8.choice import IN_FP8
from fusewright.runtime import graphs, replay
from tests.support.blocks import in_four_bits, layers_of, layout, same_step, with_lora, with_twin
from tests.support.models import assert_same_step, ran, step, tiny
from tests.train.support import chat, save_chat_model, train, write_chats

pytestmark = pytest.mark.usefixtures("triton_backend", "unread_logits")
GPU = torch.cuda.is_available()
LAYERS = 2 if GPU else 1


class StandIn(replay._Graph):
    """It overwrites what it owns, as a graph does."""

    pool = SimpleNamespace(loans=[])

    def __init__(self, function, like, device, copied):
        self.function, self.copied, self.owned = function, copied, {}
        self._pool, self._rank = self.pool, next(replay._ranks)

    def replay(self, inputs):
        results = self.function(inputs)
        for name in results.keys() - {*(results if self.copied is None else self.copied)}:
            self.owned.setdefault(name, results[name].clone()).data.copy_(results.pop(name))
        return results


@pytest.fixture(autouse=True)
def recorded(monkeypatch):
    """A weak set of the graphs."""
    made, kind = weakref.WeakSet(), replay._Graph if GPU else StandIn
    monkeypatch.setattr(replay, "_Graph", lambda *args: made.add(graph := kind(*args)) or graph)
    monkeypatch.setattr(graphs, "has_room", bool)
    if not GPU:
        monkeypatch.setattr(graphs, "is_usable", bool)
        monkeypatch.setattr("fusewright.ops.block.batch._LEAST_STEP", 16)
    return made


def models(device, model_type="qwen3", checkpoints=False, lora=None, base=None):
    stock = base or tiny(model_type, device, num_hidden_layers=LAYERS)
    if checkpoints:
        stock.gradient_checkpointing_enable({"use_reentrant": False})
    return with_twin(stock.train() if lora is None else with_lora(stock, **lora))


def short(device, name="right", tokens=7, seed=0):
    return layout(name, device, tokens, seed)


def settle(model, batch):
    for _ in range(3):
        step(model, batch)
    assert REPLAYED in ran(model)


@pytest.mark.parametrize(
    ("model_type", "checkpoints", "lora"),
    [("qwen3", False, None), ("llama", True, {}), ("olmo2", True, None), ("qwen3_moe", False, None)],
    ids=str,
)
def test_one_pair_of_graphs_serves_new_shapes_and_new_weights(model_type, checkpoints, lora, device, recorded):
    pair, replayed = models(device, model_type, checkpoints, lora), []
    for seed, (name, tokens) in enumerate([("right", 7), ("right", 6), ("left", 7), ("full", 5), ("both sides", 8)]):
        same_step(*pair, short(device, name, tokens, seed))
        replayed.append(REPLAYED in ran(pair[1]))
        for parameter in (one for model in pair for one in model.parameters()):
            parameter.data.mul_(1.02)
    assert replayed == [False, False, True, True, True] and len(recorded) == 2 * LAYERS


@pytest.mark.parametrize("lora", [None, {}], ids=["full", "lora"])
def test_fp8_is_replayed_from_the_current_weights(lora, fp8_kernels, device):
    """Against the same kernels, launched one by one."""
    stock = tiny("llama", device, num_hidden_layers=LAYERS, hidden_size=128, intermediate_size=256).train()
    stock = stock if lora is None else with_lora(stock)
    fw.patch(replayed := copy.deepcopy(stock), precision="fp8")
    fw.patch(stock, precision="fp8", graphs=False)
    for seed, name in enumerate(["right", "right", "left", "both sides"]):
        found, wanted = (step(model, short(device, name, 7, seed)) for model in (replayed, stock))
        assert_same_step(found, wanted, 0.01)
        for parameter in (*replayed.parameters(), *stock.parameters()):
            parameter.data.mul_(1.1)
    assert {REPLAYED, f"the MLP: {IN_FP8}"} <= ran(replayed) and REPLAYED not in ran(stock)


def test_sizes_share_memory_in_any_order(device, recorded):
    stock, patched = models(device, checkpoints=True)
    batches = [short(device, "right", tokens) for tokens in ((20, 300, 100) if GPU else (7, 14))]
    for batch in batches:
        settle(patched, batch)
    results = []
    for model in (patched, stock):
        model.zero_grad()
        losses = [model(**batch).loss for batch in batches]
        for loss in [losses[0], *losses]:
            loss.backward(retain_graph=True)
        results.append({"loss": sum(losses).detach(), **{name: p.grad for name, p in model.named_parameters()}})
    assert_same_step(*results)
    assert REPLAYED in ran(patched) and len(recorded) == 2 * LAYERS * len(batches)


def test_a_fixed_shape_lends_its_activations(device, recorded):
    (stock, patched), batches = models(device), [short(device, "full", 128 if GPU else 16, seed) for seed in range(2)]
    settle(patched, batches[0])
    same_step(stock, patched, batches[1])
    assert len(recorded) == 2 * LAYERS and layers_of(patched)[0].forward.__self__.replays._lender
    for _ in range(2):  # each later pass finds the first one's activations on loan
        results = []
        for model in (patched, stock):
            model.zero_grad()
            losses = [model(**batch).loss for batch in batches]
            torch.no_grad()(model)(**batches[1])
            losses[0].backward(retain_graph=True)
            (model(**batches[1]).loss + losses[0] + 2 * losses[1]).backward()
            results.append({"loss": sum(losses).detach(), **{name: p.grad for name, p in model.named_parameters()}})
        assert_same_step(*results)


@pytest.mark.parametrize("how", ["padded", "offloaded", "by modules"])
def test_another_kind_of_step_gets_the_memory_back(device, how):
    (_, patched), batch = models(device), short(device, "full", 128 if GPU else 16)
    settle(patched, batch)
    if how == "by modules":
        layers_of(patched)[0].input_layernorm.register_forward_hook(lambda *args: None)
    with torch.autograd.graph.save_on_cpu() if how == "offloaded" else nullcontext():
        step(patched, short(device) if how == "padded" else batch)
    assert not layers_of(patched)[0].forward.__self__.replays._lender


def test_layers_lend_again_after_an_earlier_one_is_recorded_anew(device):
    layers, x, lent = [replay.Replays(), replay.Replays()], torch.ones(4, device=device), []
    for number in range(24):
        loans = []
        for layer, form in zip(layers, (number > 3, True), strict=True):
            layer.of(form, replay.Placement.of([x]), device)
            loans.append(
                layer.borrow("key", lambda given: {"y": given["x"] + 1, "kept": given["x"] * 2}, {"x": x}, ["y"])
            )
        lent.append(all(loans))
    assert lent[1:4] == [True] * 3 and not lent[12] and lent[-1]


@pytest.mark.gpu
def test_an_earlier_layer_does_not_write_over_a_later_ones_loan(device):
    pair, batch, results = models(device), short(device, "full", 128), []
    settle(pair[1], batch)
    for model in pair[::-1]:
        model.zero_grad()
        x = torch.randn(3, 128, model.config.hidden_size, generator=torch.Generator().manual_seed(0)).to(device)
        tables = model.model.rotary_emb(x, torch.arange(128, device=device)[None])
        loss = sum(layer(x, position_embeddings=tables).square().mean() for layer in layers_of(model)[::-1])
        loss.backward()
        results.append({"loss": loss.detach(), **{n: p.grad for n, p in model.model.layers.named_parameters()}})
    assert_same_step(*results)


@pytest.mark.parametrize("change", ["weight", "memory", "frozen", "setting"])
def test_a_change_to_a_layer_is_never_replayed(change, device):
    pair, batch = models(device), short(device)
    settle(pair[1], batch)
    for layer in (layers_of(model)[0] for model in pair):
        weight = layer.mlp.up_proj.weight
        if change == "weight":
            layer.mlp.up_proj.weight = torch.nn.Parameter(2 * weight.detach())
        elif change == "memory":
            weight.data = 2 * weight.data
        elif change == "frozen":
            weight.requires_grad_(False)
        else:
            layer.input_layernorm.variance_epsilon = 0.1
    same_step(*pair, batch)


def test_weights_that_keep_moving_stop_being_recorded(device, monkeypatch):
    made, replays, x = mock.Mock(wraps=replay._Graph), replay.Replays(), torch.ones(4, device=device)
    monkeypatch.setattr(replay, "_Graph", made)
    for weight in torch.arange(100.0, device=device):
        for _ in range(3):
            found = replays.of("form", replay.Placement.of([weight]), device).run(
                "key", lambda given, w=weight: {"y": given["x"] * w}, {"x": x}
            )
            assert found["y"][0] == weight
    assert 0 < made.call_count < 16


def test_a_rare_size_takes_a_larger_ones_graphs(device, recorded, monkeypatch):
    monkeypatch.setattr(small_steps, "_RAREST", 2)
    pair = models(device)
    settle(pair[1], short(device, "right", 100 if GPU else 14))
    same_step(*pair, short(device))
    assert REPLAYED in ran(pair[1]) and len(recorded) == 2 * LAYERS
    same_step(*pair, short(device, "right", 200 if GPU else 20))
    assert "rare" in fw.explain(pair[1]).ran["model.layers.0"][LAUNCHED]


def test_weights_that_move_between_the_passes(device):
    (stock, patched), batch = models(device, checkpoints=True), short(device)
    settle(patched, batch)
    patched.zero_grad()
    loss = patched(**batch).loss
    for parameter in layers_of(patched)[0].parameters():  # as FSDP gathers them again
        old, parameter.data = parameter.data, parameter.data.clone()
        old.data.fill_(torch.nan)
    loss.backward()
    assert_same_step({"loss": loss.detach(), **{n: p.grad for n, p in patched.named_parameters()}}, step(stock, batch))


def test_adapters_go_off_and_on_in_each_step(device):
    stock, patched = models(device, "llama", True, {})
    for seed in range(3):
        batch, scores = short(device, seed=seed), []
        for model in (stock, patched):
            with model.disable_adapter(), torch.inference_mode():
                scores.append(model(**batch).loss)
        torch.testing.assert_close(*scores)
        scored = ran(patched)
        same_step(stock, patched, batch)
    assert REPLAYED in scored & ran(patched)


def test_dropout_draws_new_masks_and_the_same_as_without_graphs(device):
    plain, patched = models(device, "llama", True, {"lora_dropout": 0.3})
    fw.patch(plain, graphs=False)
    settle(patched, batch := short(device))
    assert_same_step(found := step(patched, batch), step(plain, batch))
    assert "graphs=False" in fw.explain(plain).ran["base_model.model.model.layers.0"][LAUNCHED]
    assert len({float(found["loss"]), *(patched(**batch).loss.item() for _ in range(2))}) == 3


@pytest.mark.parametrize("one_at_a_time", [False, True])
def test_four_bit_weights(tmp_path, device, one_at_a_time, monkeypatch):
    if one_at_a_time:
        monkeypatch.setattr("fusewright.ops.projection.products._LIGHT_BYTES", 0)
    pair = models(device, "llama", True, {}, in_four_bits(tmp_path, device, use_double_quant=True))
    settle(pair[1], short(device))
    same_step(*pair, short(device, "left"))
    assert REPLAYED in ran(pair[1])


def test_the_cache_gets_the_real_tokens(device):
    (stock, patched), batch = models(device), short(device, "full", 5) | {"use_cache": True}
    settle(patched, batch)
    found = []
    for model in (patched, stock):
        outputs = model(**batch)
        layer = (outputs.get("cache") or outputs.get("past_key_values")).layers[-1]
        loss = outputs.loss + layer.keys.square().sum() + layer.values.sin().sum()
        found.append([loss, *torch.autograd.grad(loss, model.model.embed_tokens.weight)])
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("obstacle", ["hooks", "thread", "large", "full", "out of memory"])
def test_where_no_graph_is_used(obstacle, device, monkeypatch, recorded):
    @fw.use_backend("triton")
    def steps():
        with torch.autograd.graph.save_on_cpu() if obstacle == "hooks" else nullcontext():
            found.extend(step(patched, batch) for _ in range(2))

    (stock, patched), batch, found = models(device), short(device), []
    if obstacle == "large":
        monkeypatch.setattr(small_steps, "MOST_WORK", 2**10)
    elif obstacle == "full":
        monkeypatch.setattr(graphs, "has_room", lambda device: False)
    elif obstacle == "out of memory":
        monkeypatch.setattr(replay, "_Graph", mock.Mock(side_effect=torch.OutOfMemoryError))
    if obstacle == "thread":
        (thread := threading.Thread(target=steps)).start(), thread.join()
    else:
        steps()
    assert_same_step(found[1], step(stock, batch))
    assert not recorded and (LAUNCHED in ran(patched)) == (obstacle != "large")


@pytest.mark.parametrize("options", [[], ["--lora", "--gradient-checkpointing"]], ids=str)
def test_the_train_commands_batches_are_replayed(options, tmp_path, monkeypatch):
    replayed, run = [], replay.Graphs.run
    monkeypatch.setattr(
        replay.Graphs, "run", lambda self, *args: (run(self, *args), replayed.append(self.has_replayed))[0]
    )
    base, data = save_chat_model(tmp_path / "base", num_hidden_layers=1), tmp_path / "data.jsonl"
    write_chats(data, chat("a?", "b"), chat("c?", "dede"))
    train("--model", base, "--data", data, "--sft", "--tokens", 64, "--steps", 4, "--out", tmp_path / "run", *options)
    assert replayed[:2] == [False] * 2 and replayed[-2:] == [True] * 2


def test_unpatch_frees_the_graphs(device, recorded):
    _, patched = models(device)
    settle(patched, short(device))
    fw.unpatch(patched)
    gc.collect()
    assert not recorded


@pytest.mark.gpu
def test_graphs_hold_no_weight_and_outlive_each_other(device):
    for _ in range(2):
        stock, patched = models(device)
        settle(patched, short(device))
        same_step(stock, patched, short(device))
        storage = StorageWeakRef(layers_of(patched)[0].mlp.up_proj.weight.untyped_storage())
        patched.cpu()
        assert storage.expired()
        del patched
        gc.collect()


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "name"), [(1024, "full"), (900, "right")])
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_gives_the_bits_that_it_gives_without_graphs(autocast, tokens, name, device):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "head_dim": 128, "max_position_embeddings": 1024}
    base = tiny("qwen3", device, num_hidden_layers=2, **sizes).to(torch.float32 if autocast else torch.bfloat16)
    (_, patched), batch = models(device, checkpoints=autocast, base=base), short(device, name, tokens)
    with fw.use_backend(None), torch.autocast("cuda", torch.bfloat16, enabled=autocast, cache_enabled=False):
        first = step(patched, batch)
        settle(patched, batch)
        assert_same_step(step(patched, batch), first, 0.01 if name == "full" else 1e-6)  # cuDNN's sums have no order
