"""Models on a share of each row, against stock transformers on one rank with each document by itself."""

import copy
from contextlib import nullcontext
from functools import partial
from itertools import pairwise

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

import fusewright as fw
from fusewright.hf.packing.split_rows import SPLIT
from tests.support.blocks import paths, with_lora
from tests.support.many_ranks import summed
from tests.support.models import assert_same_step, distance, ran, step, tiny, watch_logits

TOKENS = 36
DOCUMENTS = {"whole": [[0, TOKENS]], "packed": [[0, 5, 12, 30, TOKENS], [0, 20, 31]]}
"""Each row's boundaries. The last row is padded."""
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}


def batch_of(rows, device):
    """The first half has no labels, so that the first rank has none."""
    ids = torch.randint(3, 250, (len(rows), TOKENS), generator=torch.Generator().manual_seed(0))
    positions = torch.stack([torch.cat([torch.arange(b - a) for a, b in pairwise([*e, TOKENS])]) for e in rows])
    real = torch.arange(TOKENS) < torch.tensor([[edges[-1]] for edges in rows])
    labels = ids.masked_fill(~real | (positions == 0) | (torch.arange(TOKENS) <= TOKENS // 2), -100)
    batch = {"input_ids": ids, "position_ids": positions, "labels": F.pad(labels[:, 1:], (0, 1), value=-100)}
    return {name: x.to(device) for name, x in (batch | ({} if real.all() else {"attention_mask": real.long()})).items()}


def on_one_rank(stock, rows, batch):
    stock.zero_grad()
    ids, labels, loss = batch["input_ids"], batch["labels"], 0
    for row, edges in enumerate(rows):
        for begin, end in pairwise(edges):
            logits = stock(ids[row : row + 1, begin:end], use_cache=False).logits[0]
            loss = loss + F.cross_entropy(logits, labels[row, begin:end], reduction="sum") / (labels != -100).sum()
    loss.backward()
    return {"loss": loss.detach()} | {name: p.grad for name, p in stock.named_parameters() if p.grad is not None}


def on_all_ranks(model, rank, batch, lengths, narrow=True, **options):
    model.zero_grad()
    share = {name: rank.share(x, lengths).contiguous() for name, x in batch.items()}
    if "attention_mask" in share and share["attention_mask"].all():
        del share["attention_mask"]
    with watch_logits() as counts:
        with torch.autocast("cuda", torch.bfloat16) if narrow and rank.device.type == "cuda" else nullcontext():
            count = (batch["labels"] != -100).sum()
            loss = model(**share, shift_labels=share["labels"], num_items_in_batch=count, **options).loss
        loss.backward()
    assert (counts.fused, counts.built) == (1, 0)
    grads = {name: summed(p.grad) for name, p in model.named_parameters() if p.grad is not None}
    return {"loss": summed(loss)} | grads


def tolerance(rank):
    return 0.08 if rank.device.type == "cuda" else 2e-4


def compare(rank, stock, backends=(None,), checkpoints=False):
    """A GPU runs float32 too. bfloat16 may route a token elsewhere, so experts get only float32."""
    is_gpu, has_experts = rank.device.type == "cuda", any("experts" in name for name in stock.state_dict())
    fw.patch(model := copy.deepcopy(stock))
    if checkpoints:
        fw.patch(model, activations="offload")
    for rows in DOCUMENTS.values():
        wanted = on_one_rank(stock, rows, batch := batch_of(rows, rank.device))
        split = partial(on_all_ranks, model, rank, batch, rank.lengths(TOKENS), sequence_group=dist.group.WORLD)
        for backend in backends:
            with fw.use_backend(backend):
                assert_same_step(split(narrow=False), wanted, 0.01 if is_gpu else 2e-4)
        if is_gpu and not has_experts:
            with torch.autocast("cuda", torch.bfloat16):
                narrow = on_one_rank(stock, rows, batch)
            assert_same_step(split(), wanted, 0.02 + 2 * distance(narrow, wanted))
    return model


def blocks(rank):
    for model_type, options in (
        ("llama", {}),
        ("qwen3", {"num_key_value_heads": 1}),
        ("gemma2", {"sliding_window": 7, "attn_implementation": "eager"}),
        ("gpt_oss", {"sliding_window": 7}),
    ):
        implementation = options.pop("attn_implementation", None)
        stock = tiny(model_type, rank.device, num_hidden_layers=2, **HEADS | options)
        if implementation:
            stock.set_attn_implementation(implementation)
        stock = with_lora(stock) if model_type == "qwen3" else stock
        model = compare(rank, stock, rank.backends, checkpoints=model_type in ("llama", "gpt_oss"))
        assert SPLIT in ran(model)
        if len(rank.backends) > 1 and rank.lengths(TOKENS)[rank.index] > 1:
            assert paths(model) == ["half" if model_type == "gpt_oss" else "whole"] * 2


def delta_layers(rank):
    for model_type in ("qwen3_5_text", "kimi_linear"):
        stock = tiny(model_type, rank.device, **HEADS | ({"num_key_value_heads": 4} if "kimi" in model_type else {}))
        assert SPLIT in ran(compare(rank, stock, checkpoints="kimi" in model_type))


def the_hybrid(rank):
    from fusewright.models import KdaHybridConfig, KdaHybridForCausalLM
    from fusewright.models.presets import PRESETS

    torch.manual_seed(0)
    config = KdaHybridConfig(vocab_size=256, **PRESETS["tiny"].shape | {"num_attention_heads": 4})
    for checkpoints in (False, True):
        compare(rank, KdaHybridForCausalLM(config).to(rank.device), checkpoints=checkpoints)


def balanced_experts(rank):
    """The ranks' losses are summed if they are given the labels' count, and else weighted by their own counts."""
    batch, lengths = batch_of([[0, TOKENS // 3], [0, 24]], rank.device), rank.lengths(TOKENS)
    batch["position_ids"] = torch.arange(TOKENS, device=rank.device).expand(2, -1)
    count = (batch["labels"] != -100).sum()
    for model_type in ("qwen3_moe", "gpt_oss"):
        options = {"num_hidden_layers": 2, "output_router_logits": True, "router_aux_loss_coef": 5.0}
        stock = tiny(model_type, rank.device, **HEADS, **options)
        fw.patch(model := copy.deepcopy(stock))
        wanted = step(stock, batch | {"shift_labels": batch["labels"]})
        found = on_all_ranks(model, rank, batch, lengths, narrow=False, sequence_group=dist.group.WORLD)
        assert_same_step(found, wanted, 0.01 if rank.device.type == "cuda" else 2e-4)

        model.zero_grad()
        share = {name: rank.share(x, lengths).contiguous() for name, x in batch.items()}
        mean = model(**share, shift_labels=share["labels"], sequence_group=dist.group.WORLD).loss
        own = (share["labels"] != -100).sum()
        (loss := torch.where(own > 0, mean, 0) * own / count).backward()
        found = {"loss": summed(loss)} | {name: summed(p.grad) for name, p in model.named_parameters()}
        assert_same_step(found, wanted, 0.01 if rank.device.type == "cuda" else 2e-4)
        assert step(stock, batch | {"shift_labels": batch["labels"]})["loss"] == wanted["loss"]

    logits = model.model(share["input_ids"], position_ids=share["position_ids"], sequence_group=dist.group.WORLD)
    whole = stock.model(batch["input_ids"], position_ids=batch["position_ids"])
    found, wanted = (
        load_balancing_loss_func(one.router_logits, one.router_logits[0].shape[1]) for one in (logits, whole)
    )
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=0)  # another model's function, imported before the call


def wrappers(rank):
    """Mamba's drops keywords that it does not know, and Gemma 3's makes the masks itself."""
    compare(rank, tiny("gemma3", rank.device))
    with pytest.raises(fw.PatchError, match="cannot split a row"):
        compare(rank, tiny("mamba", rank.device))
    fw.patch(model := tiny("llama", rank.device, **HEADS), attention=False)
    with pytest.raises(fw.PatchError, match="attention=True"):
        model(**batch_of(DOCUMENTS["whole"], rank.device), sequence_group=dist.group.WORLD)


def refusals(rank):
    batch = {name: rank.share(x, rank.lengths(TOKENS)) for name, x in batch_of(DOCUMENTS["whole"], "cpu").items()}
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    for model_type, options, changes, error, message in (
        (
            "lfm2",
            HEADS | {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
            {},
            fw.PatchError,
            "in layers.*conv",
        ),
        ("gpt2", {"n_head": 1}, {}, ValueError, "1 heads do not divide"),
        ("llama", HEADS, {"position_ids": None}, ValueError, "needs its position_ids"),
        ("llama", {"rope_parameters": rope, "max_position_embeddings": 20}, {}, fw.PatchError, "past position 20"),
    ):
        fw.patch(model := tiny(model_type, **options))
        with pytest.raises(error, match=message):
            model(**batch | changes, sequence_group=dist.group.WORLD)


CHECKS = blocks, delta_layers, the_hybrid, balanced_experts, wrappers, refusals
