"""Under default settings, whatever reads the padding gets the stock values."""

import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import Trainer, TrainingArguments

import fusewright as fw
from fusewright.hf import logits_readers
from fusewright.hf.block.description import UNPADDED
from tests.support.blocks import layout, with_twin
from tests.support.models import assert_same_step, ran, step, tiny, twins


def distilled(outputs):
    return outputs.loss + outputs.logits.log_softmax(-1).square().mean()


def flat_steps(stock, patched, batch, count=3, **how):
    found = []
    for _ in range(count):
        assert_same_step(step(patched, batch, **how), step(stock, batch, **how))
        found.append(UNPADDED in ran(patched))
    return found


@pytest.fixture(params=["llama", "qwen3_5_text"])
def pair(request, device):
    return with_twin(tiny(request.param, device))


def test_padding_goes_once_a_step_has_used_only_the_loss(pair, device):
    assert flat_steps(*pair, layout("right", device)) == [False, True, True]


@pytest.mark.parametrize("loss", ["distillation", "other targets", "loss_function"])
def test_a_loss_that_scores_the_padding(loss, pair, device):
    batch = layout("right", device)
    loss_of = {
        "distillation": distilled,
        "other targets": lambda out: F.cross_entropy(out.logits.flatten(0, 1), batch["input_ids"].flatten()),
        "loss_function": lambda out: out.loss,
    }[loss]
    for model in pair if loss == "loss_function" else ():
        model.loss_function = lambda logits, **_: logits.logsumexp(-1).square().mean()
    assert not any(flat_steps(*pair, batch, loss_of=loss_of))


def test_a_loss_function_that_fuses_other_targets(pair, device):
    batch = layout("right", device)
    for model in pair:
        model.loss_function = lambda logits, **_: F.cross_entropy(logits.flatten(0, 1), batch["input_ids"].flatten())
    assert not any(flat_steps(*pair, batch))


def test_a_teacher_and_two_passes_whose_logits_are_read_later(device):
    (stock, patched), batch = twins("llama", device), layout("right", device)
    flat_steps(stock, patched, batch)
    with torch.no_grad():
        for _ in range(2):
            for outputs in [patched(**batch), patched(**batch)]:
                torch.testing.assert_close(outputs.logits + 0, stock(**batch).logits, rtol=1e-4, atol=1e-4)
    assert flat_steps(stock, patched, batch, 1) == [True]


def test_a_loss_that_begins_to_score_the_padding_is_refused_and_then_right(pair, device, monkeypatch):
    monkeypatch.setattr(logits_readers, "CALLS_AFTER_A_READ", 2)
    batch = layout("right", device)
    flat_steps(*pair, batch, 1)
    with pytest.raises(fw.PatchError, match="scores logits at padding"):
        step(pair[1], batch, distilled)
    assert flat_steps(*pair, batch, 1, loss_of=distilled) == [False]
    assert flat_steps(*pair, batch) == [False, False, True]
    real = batch["attention_mask"] > 0
    assert flat_steps(*pair, batch, 1, loss_of=lambda outputs: outputs.logits[real].square().mean()) == [True]


class Averaging(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x) * x.mean((1, 2), keepdim=True).sigmoid()


@pytest.mark.parametrize("where", ["module", "linear", "forward"])
def test_code_that_mixes_a_rows_tokens_and_comes_later(where, device):
    pair, batch = twins("llama", device), layout("right", device)
    assert flat_steps(*pair, batch, 2)[1]
    for layer in (model.model.layers[1] for model in pair):
        if where == "module":
            layer.mlp = Averaging(layer.mlp)
        elif where == "linear":
            layer.self_attn.v_proj = Averaging(layer.self_attn.v_proj)
        else:
            layer.forward = lambda x, run=layer.forward, **given: run(x, **given) + x.mean(1, keepdim=True)
    assert not any(flat_steps(*pair, batch, 1))


def test_threads_share_a_checkpointed_model(device):
    def work():
        for _ in range(6):
            found.append(torch.autograd.grad(patched(**batch).loss, weight)[0])

    (stock, patched), batch, found = twins("llama", device), layout("right", device), []
    patched.gradient_checkpointing_enable({"use_reentrant": False})
    weight, function = patched.model.embed_tokens.weight, patched.model.layers[0]._gradient_checkpointing_func
    threads = [threading.Thread(target=work) for _ in range(3)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    torch.testing.assert_close(found, [step(stock, batch)["model.embed_tokens.weight"]] * 18, rtol=1e-3, atol=1e-5)
    assert patched.model.layers[0]._gradient_checkpointing_func is function


def test_trainer_leaves_padding_out_from_its_second_step(tmp_path, device):
    batch = layout("right")
    rows = [{name: batch[name][row] for name in ("input_ids", "attention_mask", "labels")} for row in range(3)]
    settings = {"max_steps": 2, "per_device_train_batch_size": 3, "save_strategy": "no", "disable_tqdm": True}
    arguments = TrainingArguments(tmp_path, gradient_checkpointing=True, use_cpu=device.type == "cpu", **settings)
    losses = [
        Trainer(model := one, arguments, train_dataset=rows).train().training_loss for one in twins("llama", device)
    ]
    assert losses[1] == pytest.approx(losses[0], rel=1e-5) and UNPADDED in ran(model)
