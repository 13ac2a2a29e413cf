"""Padding and packing change no loss, where the model itself looks at every token of a batch."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.train.support import ROUNDING, chat, curves, save_chat_model, train, write_chats

CHATS = [chat("a?", "b"), chat("c?", "de" * 3), chat("f?", "ghi" * 9)]
"""Of 24, 29 and 50 tokens."""


def stock_loss(folder, chats):
    """Of the stock model, with a row for each chat and a mask for the padding, and the count of its labels."""
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    batch = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    for row, messages in zip(labels, chats, strict=True):
        row[: len(tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True).input_ids)] = -100
    with torch.no_grad():
        return model(**batch, labels=labels, use_cache=False).loss.item(), int((labels != -100).sum())


def first_losses(model, chats, tmp_path, *flags):
    data, out = write_chats(tmp_path / "chats.jsonl", *chats), tmp_path / "out"
    output = train("--model", model, "--data", data, "--eval-data", data, "--sft", "--steps", 1, "--out", out, *flags)
    return [curves(out)["training", 1], curves(out)["held out", 0]], "not packed" not in output


@pytest.mark.parametrize("tokens", [64, 256])
@pytest.mark.parametrize(("model_type", "packed"), [("mixtral", True), ("gpt_oss", True), ("jamba", False)])
def test_the_balancing_term_leaves_out_padding(model_type, packed, tokens, tmp_path):
    model = save_chat_model(tmp_path / "model", model_type, output_router_logits=True, router_aux_loss_coef=1.0)
    wanted = pytest.approx([stock_loss(model, CHATS)[0]] * 2, rel=ROUNDING)
    assert first_losses(model, CHATS, tmp_path, "--tokens", tokens) == (wanted, packed)


def longrope(threshold, pairs=8):
    factors = {"short_factor": [1.0] * pairs, "long_factor": [9.0] * pairs, "factor": 4.0}
    return {"rope_type": "longrope", "original_max_position_embeddings": threshold, **factors}


@pytest.mark.parametrize(
    ("model_type", "rope", "chats", "packed"),
    [
        ("llama", longrope(32), CHATS[:1], True),  # only the padding is long
        ("llama", longrope(32), CHATS, True),
        ("llama", longrope(12), CHATS, True),  # the trial's documents lie on both sides
        ("lfm2", longrope(32), CHATS, False),
        ("llama", {"rope_type": "dynamic", "factor": 4.0}, CHATS, True),
    ],
)
def test_each_record_gets_the_rotary_tables_of_its_own_length(model_type, rope, chats, packed, tmp_path):
    shape = {"num_hidden_layers": 2, "max_position_embeddings": 128, "head_dim": 16}
    shape |= {"layer_types": ["conv", "full_attention"]} if model_type == "lfm2" else {}
    model = save_chat_model(tmp_path / "model", model_type, rope_parameters={"rope_theta": 1e4, **rope}, **shape)
    alone = [stock_loss(model, [messages]) for messages in chats]
    wanted = sum(loss * count for loss, count in alone) / sum(count for _, count in alone)
    found = first_losses(model, chats, tmp_path, "--gradient-checkpointing")
    assert found == (pytest.approx([wanted] * 2, rel=ROUNDING), packed)
