"""Tiles of tokens and offloading, against transformers' own code."""

import copy
import functools
import gc
import sys
import weakref
from unittest import mock

import pytest
import torch

import fusewright as fw
from fusewright.hf.activations import KEPT, OFFLOADED
from fusewright.hf.packing import masks
from fusewright.runtime import offload
from tests.support.blocks import layers_of, layout, paths, same_step, with_lora
from tests.support.models import assert_same_step, make_batch, ran, step, tiny, twins

pytestmark = pytest.mark.usefixtures("unread_logits")
GPU = torch.cuda.is_available()


@pytest.fixture
def tiles(triton_backend, monkeypatch):
    """The tokens of each pass of an MLP."""
    from fusewright.ops.block import branches

    monkeypatch.setattr("fusewright.ops.tiles.MOST_ELEMENTS", 2**11)
    with mock.patch.object(branches.Mlp, "forward", autospec=True, side_effect=branches.Mlp.forward) as forward:
        yield lambda: [len(call.args[1]) for call in forward.call_args_list]


@pytest.fixture
def everything_moves(monkeypatch):
    """Small tensors too, in several chunks. Without a GPU they move within the host."""
    monkeypatch.setattr(offload, "can_move", lambda tensor: type(tensor) is torch.Tensor and tensor.numel() > 0)
    monkeypatch.setattr(offload, "_CHUNK", 2**12)
    if not GPU:
        monkeypatch.setattr(offload, "_side_stream", lambda device: torch.cpu.Stream())
    yield
    gc.collect()


@pytest.mark.parametrize(
    ("model_type", "overrides", "lora"),
    [("llama", {"mlp_bias": True}, False), ("gemma3_text", {}, False), ("llama", {}, True)],
    ids=str,
)
def test_a_checkpointed_mlp_goes_tile_by_tile(model_type, overrides, lora, tiles, device):
    stock = tiny(model_type, device, num_hidden_layers=1, **overrides)
    stock = with_lora(stock) if lora else stock
    stock.gradient_checkpointing_enable({"use_reentrant": False})
    fw.patch(model := copy.deepcopy(stock))
    assert same_step(stock, model, layout("right", device)) == ["whole flat"]
    assert len(tiles()) > 4 and max(tiles()) * 2 * stock.config.intermediate_size <= 2**11


def test_tiles_draw_dropouts_mask_again_in_the_backward_pass(tiles, device):
    fw.patch(model := with_lora(tiny("llama", device, num_hidden_layers=1), lora_dropout=0.4))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    found = step(model, batch := layout("full", device))
    name, weight = next((name, one) for name, one in model.named_parameters() if "up_proj.lora_A" in name)
    direction, losses = found[name] / found[name].norm(), []
    for change in (0.01, -0.02):
        weight.data += change * direction
        losses.append(step(model, batch)["loss"])
    assert len(tiles()) > 4 and float(losses[0] - losses[1]) / 0.02 == pytest.approx(
        float(found[name].norm()), rel=0.02
    )


def test_tiles_in_fp8(tiles, fp8_kernels, device):
    fw.patch(model := tiny("llama", device, num_hidden_layers=1), precision="fp8")
    wanted = step(model, batch := layout("right", device))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_same_step(step(model, batch), wanted, 2e-3)
    assert len(tiles()) > 4


@pytest.mark.parametrize("reentrant", [False, True])
def test_so_does_an_mlp_outside_a_block(reentrant, tiles, device):
    stock = tiny("cohere", device, num_hidden_layers=1)
    fw.patch(model := copy.deepcopy(stock))
    step(model, batch := layout("full", device))
    assert tiles() == [63]
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert same_step(stock, model, batch) == ["modules"]
    assert len(tiles()) > 4 and max(tiles()[1:]) * 2 * stock.config.intermediate_size <= 2**11


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
def test_so_do_experts(model_type, backend, monkeypatch, device):
    from fusewright.ops.moe.api import ROUTED_EXPERTS

    monkeypatch.setattr("fusewright.ops.tiles.MOST_ELEMENTS", 2**12)
    stock, model = twins(model_type, device, num_hidden_layers=1)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    with mock.patch("fusewright.ops.moe.api.ROUTED_EXPERTS", side_effect=ROUTED_EXPERTS, registered=()) as op:
        same_step(stock, model, layout("full", device))
    assert op.call_count > 4 and max(len(call.args[1]) for call in op.call_args_list) < 32


def packed(device):
    batch = layout("right", device)
    return batch | {"position_ids": (torch.arange(21, device=device) % 8).expand(3, -1)}


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text", "gpt_oss", "qwen3_5_text"])
def test_a_long_row_gets_no_mask_of_tokens_by_tokens(model_type, backend, monkeypatch, device):
    window = {"sliding_window": 5} if model_type.startswith("g") else {}
    stock, model = twins(model_type, device, **window)
    jumping = layout("full", device) | {"attention_mask": None, "position_ids": torch.arange(21, device=device)[None]}
    jumping["position_ids"][:, 9:] += 3
    batches = [layout(name, device) for name in ("full", "right", "both sides")] + [jumping]
    batches = batches[: 2 if model_type == "gpt_oss" else None]  # eager attention's left padding takes the whole mask
    wanted = [step(stock, batch) for batch in batches] + [step(model, packed(device))]
    monkeypatch.setattr(masks, "LONG", 20)
    with mock.patch.object(masks, "_whole", side_effect=masks._whole) as built:
        for batch, result in zip([*batches, packed(device)], wanted, strict=True):
            assert_same_step(step(model, batch), result)
    assert not [call for call in built.call_args_list if call.kwargs["inputs_embeds"].shape[1] > 20]
    assert model_type != "llama" or paths(model) == ["whole flat" if backend == "triton" else "modules flat"] * 2


def test_code_that_reads_a_long_rows_mask_gets_it(monkeypatch, device):
    (stock, model), seen = twins("mistral", device, sliding_window=5), []
    monkeypatch.setattr(masks, "LONG", 20)
    for one in (model, stock):
        attention = layers_of(one)[1].self_attn
        attention.register_forward_pre_hook(
            lambda _, __, given: seen.append(given["attention_mask"][:]), with_kwargs=True
        )
    same_step(stock, model, layout("left", device) | {"use_cache": True})
    assert torch.equal(*seen)


def test_the_hybrid_offloads(everything_moves, device):
    from fusewright.models import KdaHybridConfig, KdaHybridForCausalLM
    from fusewright.models.presets import PRESETS

    model = KdaHybridForCausalLM(KdaHybridConfig(vocab_size=256, **PRESETS["tiny"].shape)).to(device)
    wanted, before = step(model, batch := layout("full", device)), offload._Pinned.now
    fw.patch(model, activations="offload")
    assert_same_step(step(model, batch), wanted)
    assert model(**batch).loss.requires_grad and offload._Pinned.most > before


def offloading(model_type, device, **overrides):
    stock, model = twins(model_type, device, **{"num_hidden_layers": 3} | overrides)
    fw.patch(model, activations="offload")
    return stock, model


@pytest.mark.parametrize("reentrant", [None, True])
@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe", "cohere", "qwen3_next"])
def test_offloading_changes_no_gradient_and_frees_each_input(model_type, reentrant, everything_moves, device):
    (stock, model), batch, inputs = offloading(model_type, device), layout("full", device), []
    if reentrant:
        model.gradient_checkpointing_enable({"use_reentrant": True})
    assert_same_step(step(model, batch), step(stock, batch))
    assert OFFLOADED in ran(model)
    for layer in layers_of(model)[1:]:
        layer.register_forward_pre_hook(lambda _, args: inputs.append(weakref.ref(args[0].untyped_storage())))
    loss = model(**batch).loss
    assert [storage() is None for storage in inputs] == [True, False] and loss.requires_grad


@pytest.mark.parametrize("name", ["full", "right"])
def test_a_blocks_input_leaves(name, everything_moves, triton_backend, device):
    fw.patch(model := tiny("llama", device, num_hidden_layers=2), activations="offload")
    before, batch = offload._Pinned.now, layout(name, device)
    loss = model(**batch).loss
    assert offload._Pinned.now - before == batch["attention_mask"].sum() * model.config.hidden_size * 4
    assert loss.requires_grad and paths(model)[0].startswith("whole")


def test_offloading_blocks_with_adapters_and_a_second_backward_pass(everything_moves, triton_backend, device):
    stock, batch = with_lora(tiny("llama", device, num_hidden_layers=3)), layout("right", device)
    fw.patch(model := copy.deepcopy(stock), activations="offload")
    assert same_step(stock, model, batch) == ["whole flat"] * 3 and OFFLOADED in ran(model)
    loss, weights = model(**batch).loss, [one for one in model.parameters() if one.requires_grad]
    torch.testing.assert_close(*(torch.autograd.grad(loss, weights, retain_graph=True) for _ in range(2)))
    weights[0].detach().add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_nothing_stays_after_a_step_a_lone_forward_pass_or_an_exception(everything_moves, device):
    (_, model), batch = offloading("llama", device), layout("full", device)
    gc.collect()
    before, functions = offload._Pinned.now, [layer._gradient_checkpointing_func for layer in layers_of(model)]
    loss = model(**batch).loss
    assert offload._Pinned.now > before
    loss.backward()
    assert offload._Pinned.now == before
    model(**batch)
    assert offload._Pinned.now == before
    layers_of(model)[2].mlp.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(**batch)
    gc.collect()
    assert offload._Pinned.now == before
    assert [layer._gradient_checkpointing_func for layer in layers_of(model)] == functions


def test_too_little_host_memory_is_refused_before_the_first_layer(everything_moves, monkeypatch, device):
    _, model = offloading("llama", device)
    monkeypatch.setattr(offload._Pinned, "most", 0)
    assert offload._free_bytes() > 0
    monkeypatch.setattr(offload, "_free_bytes", lambda: 2**30)
    with pytest.raises(fw.FusewrightError, match=r"host memory.*shorten the rows"):
        model(**layout("full", device))
    assert not paths(model)[0]


def test_the_option_brings_checkpointing_and_takes_only_that_away():
    _, model = offloading("llama", "cpu")
    step(model, layout("full"))
    assert model.is_gradient_checkpointing and KEPT in ran(model)
    fw.unpatch(model)
    assert not model.is_gradient_checkpointing
    model.gradient_checkpointing_enable()
    fw.patch(model, activations="offload")
    fw.patch(model, activations="keep")
    step(model, layout("full"))
    assert model.is_gradient_checkpointing and KEPT not in ran(model)
    with pytest.raises(fw.PatchError, match="causal language models"):
        fw.patch(torch.nn.LayerNorm(8), activations="offload")
    with pytest.raises(ValueError, match="activations is 'disk'"):
        fw.patch(model, activations="disk")


@pytest.mark.gpu
def test_long_rows_with_default_settings_keep_their_bits(device):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(vocab_size=256, hidden_size=1024, intermediate_size=8192, num_attention_heads=16)
    config.num_hidden_layers = 6
    fw.patch(model := LlamaForCausalLM(config).to(device, torch.bfloat16))
    model.model.embed_tokens.requires_grad_(False)  # PyTorch adds this many tokens' gradients up in any order
    batches = [
        layout(name, device, tokens) | {"attention_mask": None} for name, tokens in (("full", 12001), ("full", 13001))
    ]
    kept = [step(model, batch) for batch in batches]
    model.gradient_checkpointing_enable({"use_reentrant": False})
    tiled = [step(model, batch) for batch in batches]
    fw.patch(model, activations="offload")
    for batch, wanted, whole in [*zip(batches, tiled, kept, strict=True)] * 2:
        torch.testing.assert_close(step(model, batch), wanted, rtol=0, atol=0)
        assert_same_step(wanted, whole, 0.02)
    assert OFFLOADED in ran(model) and paths(model) == ["whole"] * 6
    model.model.embed_tokens.requires_grad_()  # a frozen one's result is a leaf, which autograd keeps
    before = torch.cuda.memory_allocated()
    loss = model(**batches[0]).loss
    # The last layer's input, the final norm's input and result, and the head's gradient. Five more have left.
    assert loss.requires_grad and torch.cuda.memory_allocated() - before < 4.5 * 36003 * 1024 * 2


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield torch.distributed.group.WORLD
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {}),
        ("llama", {"loss": False}),
        ("llama", {"loss": False, "rope": False, "norms": False}),
        ("mamba", {"loss": False}),  # its wrapper drops the keyword
    ],
    ids=str,
)
def test_split_rows_are_refused_without_attention(model_type, options, one_rank):
    stock, batch = tiny(model_type), make_batch()
    fw.patch(model := copy.deepcopy(stock), attention=False, **options)
    for part in (model, model.base_model):
        with pytest.raises(fw.PatchError, match="patched with attention=False"):
            part(batch["input_ids"], sequence_group=one_rank)
    assert_same_step(step(model, batch | {"sequence_group": None}), step(stock, batch))


def test_a_compiled_model_refuses_them_too(one_rank):
    fw.patch(model := tiny("llama", num_hidden_layers=1), attention=False, loss=False)
    with pytest.raises(fw.PatchError, match="patched with attention=False"):
        torch.compile(model, backend="eager")(**make_batch(), sequence_group=one_rank)
    torch.compiler.reset()


def test_the_head_refuses_them_if_other_code_runs_the_stack(one_rank):
    model = tiny("llama", num_hidden_layers=1)
    model.model.forward = functools.partial(model.model.forward)
    assert "model" in fw.patch(model).skipped
    with pytest.raises(fw.PatchError, match="stack of layers is not patched"):
        model(**make_batch(), sequence_group=one_rank)
