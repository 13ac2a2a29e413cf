"""A table that is both the embedding and the head, against transformers' own code."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fusewright as fw
from fusewright.hf import stock_layers
from fusewright.hf.probe import Trace
from fusewright.ops.case import Draw
from fusewright.runtime.dense_gradients import noting_dense_gradient
from tests.support.models import assert_same_step, make_batch, step, twins

pytestmark = [pytest.mark.usefixtures("triton_backend"), pytest.mark.filterwarnings("error:Sparse")]
tied = pytest.importorskip("fusewright.ops.embedding.tied")


@pytest.fixture(autouse=True)
def small_tables(monkeypatch):
    monkeypatch.setattr(stock_layers, "_LEAST_ROWS", 0)


@contextmanager
def sparse_gradients(count):
    with mock.patch.object(tied, "_sparse", side_effect=tied._sparse) as spy:
        yield
    assert spy.call_count == count


def pair(device, **overrides):
    return twins("llama", device, **{"num_hidden_layers": 1, "tie_word_embeddings": True, **overrides})


def table(model):
    return model.get_input_embeddings().weight


@pytest.mark.parametrize("padding", [-1, 0, 1, 4])
@pytest.mark.parametrize("counts", [(1,), (0, 1, 63, 64, 65), (200, 128, 0, 2, 1)])
@pytest.mark.parametrize("integers", [torch.int32, torch.int64])
def test_each_row_gets_its_own_tokens_however_the_runs_fall(counts, padding, integers, device):
    draw = Draw(device, torch.float32)
    ids = torch.repeat_interleave(torch.tensor(counts, device=device))
    ids = ids[draw.normal(len(ids)).argsort()].to(integers)
    weight, upstream = draw.leaf(7, 3), draw.normal(3, len(ids), std=9.0).round().T  # exact sums
    y = tied.lookup(weight, ids, padding, False)
    with sparse_gradients(1):
        ((y * upstream).sum() + 2 * noting_dense_gradient(weight).sum()).backward()
    wanted = torch.full_like(weight, 2).index_add_(0, ids, upstream * (ids != padding)[:, None])
    assert torch.equal(y, weight[ids]) and torch.equal(weight.grad, wanted)


def test_a_frequent_ids_16_bit_gradient_does_not_stall(device):
    weight = Draw(device, torch.float16).leaf(4, 8)
    y = tied.lookup(weight, torch.ones(3, 1000, dtype=torch.long, device=device), -1, False)
    with sparse_gradients(1):
        (y.sum() + 2 * noting_dense_gradient(weight).sum()).backward()
    assert weight.grad.tolist() == [[value] * 8 for value in (2, 3002, 2, 2)]


@pytest.mark.gpu  # Triton's interpreter holds on to the gradient's storage
def test_the_rows_are_added_to_the_heads_own_gradient(device):
    (stock, patched), batch, places = pair(device), make_batch(device), []

    def loss_of(outputs):
        outputs.logits._source.weight.register_hook(lambda grad: places.append(grad.data_ptr()))
        return outputs.loss

    with sparse_gradients(1):
        assert_same_step(step(patched, batch, loss_of), step(stock, batch))
    assert places == [table(patched).grad.data_ptr()]


def test_an_untied_heads_gradient_is_not_held_back(device):
    (_, patched), order = pair(device, tie_word_embeddings=False), []
    for name, parameter in patched.named_parameters():
        parameter.register_hook(lambda grad, name=name: order.append(name))
    step(patched, make_batch(device))
    assert order[0] == "lm_head.weight"


def _twice(model, batch):
    (loss := model(**batch).loss).backward(retain_graph=True)
    return 3 * loss


def _hidden_after_the_loss(model, batch):
    outputs = model(**batch, output_hidden_states=True)
    outputs.loss.backward(retain_graph=True)
    model.zero_grad()
    return outputs.hidden_states[-1].sin().sum()


def _two_batches(model, batch):
    return model(**batch).loss + model(**make_batch(batch["labels"].device, 1)).loss


def _decayed(model, batch):
    before = table(model).square().sum()
    return before + model(**batch).loss + table(model).sin().sum()


def _hooked(model, batch):
    table(model).register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    return model(**batch).loss


def _embedded_in_a_checkpoint(model, batch, reentrant):
    scale = torch.ones((), device=batch["labels"].device, requires_grad=True)
    embeds = checkpoint(lambda s: s * model.get_input_embeddings()(batch["input_ids"]), scale, use_reentrant=reentrant)
    return model(inputs_embeds=embeds, labels=batch["labels"], use_cache=False).loss


def _head_frozen(model, batch):
    hook = model.lm_head.register_forward_pre_hook(lambda module, args: module.requires_grad_(False) and None)
    loss = model(**batch).loss
    hook.remove()
    model.requires_grad_()
    return loss


USES = {
    "the loss": (lambda model, batch: model(**batch).loss, 1),
    "the logits": (lambda model, batch: model(**batch).logits.sin().sum(), 1),
    "detached logits": (
        lambda m, b: (o := m(**b, output_hidden_states=True)).hidden_states[1].sum() * o.loss.item(),
        0,
    ),
    "no head": (lambda model, batch: model.model(batch["input_ids"])[0].sin().sum(), 0),
    "two passes back": (_twice, 2),
    "the head in an earlier pass": (_hidden_after_the_loss, 1),
    "two batches": (_two_batches, 1),
    "other uses of the table": (_decayed, 1),
    "a hook": (_hooked, 1),
    "a checkpoint": (lambda model, batch: _embedded_in_a_checkpoint(model, batch, False), 1),
    "a reentrant checkpoint": (lambda model, batch: _embedded_in_a_checkpoint(model, batch, True), 0),
    "a frozen head": (_head_frozen, 0),
}


@pytest.mark.parametrize("use", USES)
def test_the_tables_gradient_is_dense_and_whole(use, device):
    (loss_of, count), models = USES[use], pair(device, pad_token_id=int(make_batch()["input_ids"][1, 3]))
    with sparse_gradients(count):
        for model in models:
            loss_of(model, make_batch(device)).backward()
    torch.testing.assert_close(table(models[1]).grad, table(models[0]).grad, rtol=1e-3, atol=1e-4)


def test_a_dispatch_mode_sees_no_sparse_gradient(device):
    (stock, patched), batch = pair(device), make_batch(device)
    loss = patched(**batch).loss
    with sparse_gradients(0), Trace():
        loss.backward()
    torch.testing.assert_close(
        table(patched).grad, step(stock, batch)["model.embed_tokens.weight"], rtol=1e-3, atol=1e-4
    )


def test_autograd_grad_and_autocast(device):
    models = pair(device)
    with sparse_gradients(1), torch.autocast(device.type, torch.float16):
        wanted, found = [torch.autograd.grad(m(**make_batch(device)).loss, table(m))[0] for m in models]
    assert not found.is_sparse and (found - wanted).norm() < 0.01 * wanted.norm()


@pytest.mark.parametrize("how", ["untied", "loss=False"])
def test_without_a_lazy_tied_head_the_gradient_is_made_whole(how, device):
    (stock, patched), batch = pair(device, tie_word_embeddings=how != "untied"), make_batch(device)
    if how == "loss=False":
        fw.unpatch(patched), fw.patch(patched, loss=False)
    with sparse_gradients(0):
        assert_same_step(step(patched, batch), step(stock, batch))
