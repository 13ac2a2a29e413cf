"""Padding is left out under default settings on any device, where no kernel of the block runs too."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import fusewright as fw
from fusewright.hf.block.description import PADDED, UNPADDED
from tests.support.blocks import LAYOUTS, layout, same_step, with_lora, with_twin
from tests.support.models import assert_same_step, ran, step, tiny, twins
from tests.support.tiny_models import all_types

pytestmark = pytest.mark.usefixtures("unread_logits")
HYBRIDS = [name for name in ("qwen3_next", "qwen3_5_text", "kimi_linear", "olmo_hybrid") if name in all_types()]


def why_padded(model):
    return " ".join(record.get(PADDED, "") for record in fw.explain(model).ran.values())


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("model_type", ["gemma3_text", "qwen3_moe"])
def test_each_layout(model_type, name, device):
    found = same_step(*twins(model_type, device), layout(name, device))
    assert found == ["modules" if name in ("full", "pads labelled") else "modules flat"] * 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_dora_under_checkpointing(reentrant, device):
    stock = tiny("llama", device, num_hidden_layers=2)
    stock.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert same_step(*with_twin(with_lora(stock, use_dora=True)), layout("left", device)) == ["modules flat"] * 2


def test_padding_costs_no_product(device):
    def products(batch):
        with profile(activities=[ProfilerActivity.CPU], with_flops=True, acc_events=True) as recording:
            step(model, batch)
        return sum(event.flops for event in recording.events() if event.name in ("aten::mm", "aten::addmm"))

    (_, model), batch = twins("llama", device, vocab_size=256), layout("right", device)
    step(model, batch)
    longer = {
        name: torch.nn.functional.pad(batch[name], (0, 40), value=-100 * (name == "labels"))
        for name in ("input_ids", "attention_mask", "labels")
    }
    assert products(batch | longer) == products(batch) > 0


@pytest.mark.parametrize("checkpoints", [False, True])
def test_hidden_states_are_the_stock_ones_everywhere(checkpoints, device):
    pair, batch = twins("qwen3", device), layout("right", device)
    for model in pair if checkpoints else ():
        model.gradient_checkpointing_enable({"use_reentrant": False})
    results = []
    for model in pair:
        model.zero_grad()
        first, second = model(**batch), model(**batch, output_hidden_states=True)
        (loss := first.loss + second.hidden_states[1].square().mean()).backward()
        results.append({"loss": loss.detach(), **{name: p.grad for name, p in model.named_parameters()}})
    assert_same_step(*results)
    assert "outputs" in why_padded(pair[1])


@pytest.mark.parametrize("model_type", HYBRIDS)
def test_a_hybrid_runs_its_rows_end_to_end(model_type, device):
    stock, patched = with_twin(tiny(model_type, device))
    for name in ("right", "an empty row", "left"):
        batch = layout(name, device)
        batch["labels"] = batch["labels"].masked_fill(batch["attention_mask"].cumsum(1) < 2, -100)
        if name == "left":
            patched.gradient_checkpointing_enable({"use_reentrant": False})
            del batch["use_cache"]
        assert_same_step(step(patched, batch), step(stock, batch | {"use_cache": False}))
        assert UNPADDED in ran(patched)
    logits, real = [model(**batch).logits for model in (patched, stock)], batch["attention_mask"] > 0
    torch.testing.assert_close(logits[0][real], logits[1][real], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "more", "reason"),
    [
        ("left", {}, "is scored"),
        ("amid", {}, "amid"),
        ("right", {"use_cache": True}, "cache"),
        ("right", {"output_hidden_states": True}, "outputs"),
        ("right", {}, "hook"),
    ],
)
def test_a_hybrid_keeps_padding_that_may_be_read(name, more, reason, device):
    stock, patched = with_twin(tiny("qwen3_5_text", device))
    if reason == "hook":
        patched.model.embed_tokens.register_forward_hook(lambda *_: None)
    batch = layout(name, device) | more
    assert_same_step(step(patched, batch), step(stock, batch))
    assert UNPADDED not in ran(patched) and reason in why_padded(patched)
