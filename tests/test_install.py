"""`make test`: is this install sound? Each test takes the backends that a user would get here."""

import copy

import pytest
import torch

import fusewright as fw
from fusewright.ops.case import Draw
from fusewright.ops.cases import CASES
from fusewright.testing.oracle import check, check_inference
from tests.support.blocks import layout, with_lora
from tests.support.models import assert_same_step, step, tiny
from tests.train.support import chat, curves, invoke, save_chat_model, train, write_chats

FIRST = {case.op: case for case in reversed(CASES) if case.use == "test"}


@pytest.mark.parametrize("op", sorted(FIRST))
def test_an_op_agrees_with_float64(op, device):
    (check_inference if FIRST[op].inference else check)(FIRST[op], Draw(device, torch.float32))


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_a_patched_lora_step_has_the_stock_gradients(model_type, device):
    stock, batch = with_lora(tiny(model_type, device)), layout("right", device)
    fw.patch(model := copy.deepcopy(stock), strict=True)
    assert_same_step(step(model, batch), step(stock, batch))


def test_from_a_file_of_chats_to_a_quantised_models_answer(tmp_path):
    base, data = save_chat_model(tmp_path / "base", vocab_size=262), tmp_path / "chats.jsonl"
    write_chats(data, *[chat("Jam?", "Top shelf.")] * 4)
    tuned, small = tmp_path / "tuned", tmp_path / "small"
    train(
        "--model",
        base,
        "--data",
        data,
        "--sft",
        "--out",
        tuned,
        "--steps",
        40,
        "--learning-rate",
        1e-2,
        "--tokens",
        64,
        "--held-out",
        0,
    )
    assert curves(tuned)["training", 40] < 0.5
    invoke("quantize", tuned, "--data", data, "--sft", "--out", small, "--eval-windows", 0)
    assert invoke("generate", small, "--prompt", "Jam?", "--temperature", 0, notices=False).strip() == "Top shelf."
