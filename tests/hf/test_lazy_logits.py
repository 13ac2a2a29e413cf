"""Whatever is done with `outputs.logits`, values and gradients are the stock model's."""

import copy
import pickle
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fusewright as fw
from fusewright.hf.logits_source import LogitsSource
from fusewright.runtime.memory import peak_memory
from tests.support.models import assert_same_step, make_batch, step, twins, watch_logits


@pytest.fixture(params=["llama", "gemma2", "phi"])  # a plain head, a soft cap, a bias
def models(request, device):
    return twins(request.param, device, num_hidden_layers=1)


@pytest.fixture
def batch(device):
    return make_batch(device)


def entropy(logits, **options):
    rows = logits.reshape(-1, logits.shape[-1])
    return F.cross_entropy(rows, torch.arange(len(rows), device=rows.device), **options)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * ctx.saved_tensors[0] * grad


def hooked(z):
    z.register_hook(lambda grad: 3 * grad)
    return entropy(z / 2)


def written(z):
    z[..., 100:] = -1.0
    z /= 2
    return entropy(z)


def written_through_a_view(z):
    view, scaled = z[:, 1:], z * 2
    z[0].mul_(0.5)
    return entropy(view) + entropy(z) + entropy(scaled)


def written_then_given_to_a_function(z):
    z.mul_(3)
    return Square.apply(z).mean()


def read_without_gradients_first(z):
    with torch.no_grad():
        z.argmax(-1)
        frozen = z.float() * 2
    assert not frozen.requires_grad
    return entropy(z) + entropy(frozen)


def hooked_view(z):
    view = z[:, 1:]
    view.register_hook(lambda grad: grad.clamp(-1e-3, 1e-3))
    return entropy(view) + view.square().mean()


def hooked_after_reading(z):
    scaled, view = z / 2, z[:, 1:]
    for derived in (scaled, view):
        derived.argmax(-1)
        derived.register_hook(lambda grad: 3 * grad)
        derived.register_hook(lambda grad: 0 * grad).remove()
    return entropy(scaled) + entropy(view)


def written_through_an_alias_then_given_to_a_function(z):
    view = z.view(-1, z.shape[-1])
    z[:, :-1].div_(0.5)
    return Square.apply(z).mean() + Square.apply(view).mean()


def watched_view_of_written_logits(z):
    view = z.view(-1, z.shape[-1])
    view.retain_grad()
    z.mul_(3)
    return entropy(view)


def reshaped_in_place(z):
    z = z[:1] * 1
    z.squeeze_(0)
    return z.view(z.size(0), -1).logsumexp(-1).mean()


def checkpointed_then_read(z):
    losses = [checkpoint(f, z, use_reentrant=False) for f in (entropy, lambda x: x.tanh().logsumexp(-1).mean())]
    z.argmax(-1)
    return sum(losses)


def own_loss(z, **options):
    return fw.cross_entropy(z[0], torch.arange(16, device=z.device), z_loss=0.01, logit_scale=0.5, **options)


FUSED = {
    "fusewright's own loss": lambda z: own_loss(z, return_metrics=True).loss,
    "shift": lambda z: entropy(z[..., :-1, :].contiguous().float()),
    "scale": lambda z: entropy(0.5 * z / -4, label_smoothing=0.1, ignore_index=3),
    "vocabulary slice": lambda z: entropy(z[1, :, 5:200]),
    "per token": lambda z: entropy(z.flatten(0, 1).to(z.device), reduction="none").cumsum(0).mean(),
    "class weights": lambda z: entropy(z, weight=torch.linspace(1, 2, z.size(-1), device=z.device)),
    "twice": lambda z: entropy(z) + entropy(z[:1]),
}
COMPUTED = {
    "log_softmax": lambda z: -z.log_softmax(-1)[..., 0].mean(),
    "classes in dimension 1": lambda z: F.cross_entropy(z.transpose(1, 2), z.new_ones(2, 16).long()),
    "probabilities": lambda z: F.cross_entropy(z[0], z[1].detach().softmax(-1)),
    "two caps": lambda z: entropy(z.tanh().tanh()),
    "mask": lambda z: entropy(z[torch.arange(16, device=z.device).expand(2, 16) > 3]),
    "inside a list": lambda z: entropy(torch.cat([z, z])),
    "custom function": lambda z: Square.apply(z / 3).mean(),
    "custom function that returns lazy logits": lambda z: entropy(Reverse.apply(z).float()),
    "fusewright's own loss, capped twice": lambda z: own_loss(z.tanh(), softcap=2.0),
    **{f.__name__: f for f in (hooked_after_reading, written_through_an_alias_then_given_to_a_function)},
    **{f.__name__: f for f in (watched_view_of_written_logits, reshaped_in_place, checkpointed_then_read)},
    **{f.__name__: f for f in (hooked, hooked_view, written, written_through_a_view, written_then_given_to_a_function)},
    "read without gradients first": read_without_gradients_first,
}


@pytest.mark.parametrize("name", [*FUSED, *COMPUTED])
def test_any_use_gives_the_stock_gradients(models, batch, name):
    def loss_of(outputs):
        return outputs.loss + (FUSED | COMPUTED)[name](outputs.logits)

    stock, patched = models
    with watch_logits() as counts:
        assert_same_step(step(patched, batch, loss_of), step(stock, batch, loss_of))
    assert (counts.built == 0) == (name in FUSED)


def test_values_and_metadata(models, batch):
    wanted, found = (model(**batch).logits for model in models)
    with watch_logits() as counts:
        for describe in (len, lambda z: (z.shape, z.dtype, z.device, z.requires_grad, z.stride(), z.dim(), z.numel())):
            assert describe(found[:, 1:]) == describe(wanted[:, 1:])
    assert counts.built == 0 and isinstance(found, torch.Tensor)
    assert repr(found).startswith("tensor([[[")
    for read in (
        lambda z: z,
        lambda z: z.data,
        lambda z: z.detach().cpu().numpy(),
        lambda z: torch.tensor(z[0, 0].tolist()),
        lambda z: pickle.loads(pickle.dumps(z)),
        lambda z: copy.deepcopy(z.detach()),
        lambda z: z.mT.double().float(),
        lambda z: 1 - z[-1, -1, 7],
    ):
        torch.testing.assert_close(read(models[1](**batch).logits), read(wanted))


def test_retained_gradient(models, batch):
    found = []
    for model in models:
        outputs = model(**batch)
        outputs.logits.retain_grad()
        outputs.loss.backward()
        found.append(outputs.logits.grad)
    torch.testing.assert_close(*found)


def test_gradient_with_respect_to_the_logits(models, batch):
    found = []
    for model in models:
        outputs = model(**batch)
        view = outputs.logits[:, 1:]
        view.argmax(-1)
        view.retain_grad()
        of_loss = torch.autograd.grad(outputs.loss, outputs.logits, retain_graph=True)
        entropy(view).backward()
        with torch.no_grad():
            leaf = model(**batch).logits
        entropy(leaf.requires_grad_()).backward()
        found.append((of_loss, view.grad, leaf.grad))
    torch.testing.assert_close(*found)


def test_write_through_a_view_in_inference_mode(models, batch):
    with torch.inference_mode():
        found = [model(**batch).logits for model in models]
        for logits in found:
            logits[:, -1].zero_()
        torch.testing.assert_close(*found)


@pytest.mark.parametrize("training", [True, False])
def test_head_and_loss_inside_a_checkpoint(models, batch, training):
    def loss_of(model, labels):
        hidden = model.train(training).model(labels).last_hidden_state
        return checkpoint(lambda h: entropy(model.lm_head(h)), hidden, use_reentrant=False)

    found = [torch.autograd.grad(loss_of(model, batch["input_ids"]), model.lm_head.weight) for model in models]
    torch.testing.assert_close(*found)


UPDATES = {
    "plain": lambda model: torch.optim.SGD(model.parameters(), lr=1.0).step(),
    "fused": lambda model: torch.optim.AdamW(model.parameters(), lr=0.1, fused=True).step(),
    "through .data": lambda model: [p.data.sub_(p.grad) for p in model.parameters()],
}


@pytest.mark.parametrize("update", UPDATES)
def test_logits_read_after_the_optimizer_step_are_the_old_ones(models, batch, update):
    stock, patched = models
    outputs = patched(**batch)
    outputs.loss.backward()
    UPDATES[update](patched)
    torch.testing.assert_close(outputs.logits, stock(**batch).logits)


@pytest.mark.parametrize("update", UPDATES)
def test_logits_that_can_no_longer_be_computed_raise(models, batch, update):
    model = models[1]
    step(model, batch)
    with torch.no_grad():
        unread, read = model(**batch).logits, model(**batch).logits
    before = read.detach().clone()
    UPDATES[update](model)
    assert torch.equal(read, before)
    for use in (torch.argmax, entropy):
        with pytest.raises(fw.StaleLogitsError, match="Read them sooner"):
            use(unread)


def test_weight_is_copied_only_while_the_caller_holds_the_logits(models, batch):
    model = models[1]
    outputs = model(**batch)
    source, loss = weakref.ref(outputs.logits._source), outputs.loss
    del outputs
    with mock.patch.object(LogitsSource, "_take_snapshot") as snapshot:
        loss.backward()
    assert source() is None and not snapshot.called

    outputs = model(**batch)
    outputs.loss.backward()
    assert outputs.logits._source.snapshot is not None
    model(**batch)
    assert outputs.logits._source.snapshot is None


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_evaluation_is_lazy_only_with_labels(models, batch, mode):
    stock, patched = (model.eval() for model in models)
    with mode(), watch_logits() as counts:
        assert type(patched(batch["input_ids"]).logits) is torch.Tensor
        found, wanted = patched(**batch), stock(**batch)
    assert (counts.fused, counts.built) == (1, 0)
    torch.testing.assert_close((found.loss, found.logits), (wanted.loss, wanted.logits))


def test_hand_written_loss_is_fused_in_training(models, batch):
    del batch["labels"]
    with watch_logits() as counts:
        found, wanted = (step(model, batch, lambda outputs: entropy(outputs.logits)) for model in models[::-1])
    assert_same_step(found, wanted)
    assert (counts.fused, counts.built) == (1, 0)


def test_hook_that_changes_the_heads_output(models, batch):
    for model in models:
        model.lm_head.register_forward_hook(lambda module, args, out: out + args[0][..., :1])
    assert_same_step(step(models[1], batch), step(models[0], batch))


@pytest.mark.parametrize("frozen", ["head", "body"])
def test_frozen_head_or_body(device, batch, frozen):
    models = twins("phi", device)
    for model in models:
        (model.lm_head if frozen == "head" else model.model).requires_grad_(False)
    assert_same_step(step(models[1], batch), step(models[0], batch))


def test_step_on_the_cpu_never_holds_the_logits():
    _, model = twins(vocab_size=32000, num_hidden_layers=1)
    ids = torch.randint(32000, (8, 256))
    peak = peak_memory(lambda: model(input_ids=ids, labels=ids).loss.backward(), ids.device)
    assert peak < ids.numel() * 32000 * 4 / 4
