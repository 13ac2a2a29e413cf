"""The alignment losses' modules, from hidden states, against each paper's formula on float64 logits."""

import pytest
import torch
import torch.nn.functional as F

import fusewright as fw
from fusewright.ops.case import Draw
from tests.support.heads import grads


class Batch:
    """Four sequences, of which the last has one token that counts."""

    def __init__(self, device):
        draw = Draw(device, torch.float32)
        self.leaves = self.x, self.weight, self.bias = draw.leaf(4, 6, 8), draw.leaf(30, 8, std=0.5), draw.leaf(30)
        self.target = draw.labels(24, 30, 0.2).view(4, 6)
        self.target[3] = torch.tensor([-100] * 5 + [7])
        self.reference = {"ref_input": draw.normal(4, 6, 12), "ref_weight": draw.normal(30, 12, std=0.5)}
        self.reference["ref_bias"] = draw.normal(30)
        self.mask = self.target != -100
        self.logits = self.logits_of(*self.leaves)
        self.own, self.ref = self.pick(self.logits), self.pick(self.logits_of(*self.reference.values()))
        self.old = (self.own.detach() + draw.normal(4, 6, std=0.4)).float()
        self.advantages = torch.tensor([1.0, -0.5, 0.0, 2.0], device=device)
        self.desirable = torch.tensor([True, False, False, True], device=device)

    def logits_of(self, *head):
        return 4 * torch.tanh(1.5 * F.linear(*(tensor.double() for tensor in head)) / 4) / 0.8

    def pick(self, logits):
        return -F.cross_entropy(logits.transpose(1, 2), self.target, reduction="none")

    def run(self, module, options, *args, budget=2048, **kwargs):
        module = module(softcap=4, logit_scale=1.5, temperature=0.8, memory_budget=budget, **options)
        return module(self.x, self.weight, self.target, *args, linear_bias=self.bias, **kwargs)

    def assert_same(self, found, wanted):
        pairs = [
            (value.float(), *torch.autograd.grad(value, self.leaves, retain_graph=True)) for value in (found, wanted)
        ]
        torch.testing.assert_close(*pairs, rtol=1e-4, atol=1e-5)

    def sums(self, log_probs, average=False):
        return (log_probs.sum(1) / (self.mask.sum(1) if average else 1)).chunk(2)

    def nll(self):
        return -self.own[:2].sum() / self.mask[:2].sum()


@pytest.fixture
def batch(device):
    return Batch(device)


def smoothed(margin, share):
    return F.binary_cross_entropy_with_logits(margin, torch.full_like(margin, 1 - share))


@pytest.mark.parametrize(
    ("options", "formula"),
    [
        ({}, lambda gap: smoothed(0.1 * gap, 0)),
        ({"beta": 0.5, "label_smoothing": 0.2}, lambda gap: smoothed(0.5 * gap, 0.2)),
        ({"beta": 0.3, "loss_type": "hinge"}, lambda gap: (1 - 0.3 * gap).clamp(min=0).mean()),
        ({"beta": 0.25, "loss_type": "ipo"}, lambda gap: ((gap - 2) ** 2).mean()),
    ],
)
def test_dpo_with_each_form_of_reference_and_any_budget(backend, batch, options, formula):
    chosen, rejected = batch.sums(batch.own - batch.ref, options.get("loss_type") == "ipo")
    junk = batch.ref.float().masked_fill(~batch.mask, torch.nan)
    for reference in (
        batch.reference,
        {"ref_log_probs": junk},
        {"ref_log_probs": batch.ref.sum(1).float(), "budget": None},
    ):
        batch.assert_same(batch.run(fw.nn.LinearDPOLoss, options, **reference).loss, formula(chosen - rejected))


def test_cpo_simpo_and_orpo(backend, batch):
    (c, r), (mean_c, mean_r), nll = batch.sums(batch.own), batch.sums(batch.own, average=True), batch.nll()
    odds = torch.logit(mean_c.exp()) - torch.logit(mean_r.exp())
    for module, options, wanted in [
        (fw.nn.LinearCPOLoss, {}, smoothed(0.1 * (c - r), 0) + nll),
        (fw.nn.LinearCPOLoss, {"label_smoothing": 0.1, "alpha": 0.5}, smoothed(0.1 * (c - r), 0.1) + 0.5 * nll),
        (fw.nn.LinearSimPOLoss, {}, smoothed(0.1 * (mean_c - mean_r) - 0.5, 0) + nll),
        (fw.nn.LinearSimPOLoss, {"beta": 2, "gamma": 1, "alpha": 0}, smoothed(2 * (mean_c - mean_r) - 1, 0)),
        (fw.nn.LinearORPOLoss, {}, 0.1 * smoothed(odds, 0) + nll),
    ]:
        found = batch.run(module, options)
        batch.assert_same(found.loss, wanted)
        torch.testing.assert_close(found.metrics["nll_loss"], nll.float())
    torch.testing.assert_close(found.metrics["log_odds_chosen"], odds.mean().float())


def test_kto_with_class_weights(backend, batch):
    reward = 0.2 * ((batch.own - batch.ref).sum(1) - 0.7)
    wanted = torch.where(batch.desirable, 2 * (1 - reward.sigmoid()), 0.5 * (1 - (-reward).sigmoid())).mean()
    options = {"beta": 0.2, "desirable_weight": 2, "undesirable_weight": 0.5}
    found = batch.run(fw.nn.LinearKTOLoss, options, batch.desirable, kl=torch.tensor([0.7]), **batch.reference)
    batch.assert_same(found.loss, wanted)
    torch.testing.assert_close(found.metrics["rewards/chosen"], (reward + 0.14)[batch.desirable].mean().float())


@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize("loss_type", ["dapo", "bnpo", "dr_grpo", "grpo"])
def test_grpo(backend, batch, loss_type, level):
    mask, advantage, log_ratio = batch.mask, batch.advantages[:, None], batch.own - batch.old
    if level == "sequence":
        log_ratio = (log_ratio * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True)
    ratio, gap = log_ratio.exp(), batch.ref - batch.own
    kl = gap.exp() - gap - 1
    losses = (0.04 * kl - torch.minimum(ratio * advantage, ratio.clamp(0.9, 1.2) * advantage)) * mask
    wanted = losses.sum() / (4 * 9 if loss_type == "dr_grpo" else mask.sum())
    options = {"loss_type": loss_type, "level": level, "epsilon_low": 0.1, "max_completion_length": 9}
    found = batch.run(fw.nn.LinearGRPOLoss, options, batch.advantages, old_log_probs=batch.old, **batch.reference)
    batch.assert_same(found.loss, (losses.sum(1) / mask.sum(1)).mean() if loss_type == "grpo" else wanted)
    clipped = (ratio * advantage > ratio.clamp(0.9, 1.2) * advantage).expand_as(mask)
    entropy = torch.distributions.Categorical(logits=batch.logits).entropy()
    for name, values in {"kl": kl, "entropy": entropy, "clip_ratio/region_mean": clipped}.items():
        torch.testing.assert_close(found.metrics[name], values[mask].double().mean().float(), rtol=1e-4, atol=1e-5)
    assert level == "sequence" or 0 < found.metrics["clip_ratio/region_mean"] < 1


def test_grpo_on_policy_is_the_policy_gradient_with_an_advantage_for_each_token(batch):
    advantages = batch.old + 3
    found = batch.run(fw.nn.LinearGRPOLoss, {}, advantages).loss
    wanted = -(advantages * batch.own).sum() / batch.mask.sum()
    torch.testing.assert_close(grads(found, *batch.leaves), grads(wanted, *batch.leaves))


def test_grpo_ignores_junk_under_the_mask_and_a_clipped_ratio_that_overflows():
    log_probs, nan = torch.tensor([[-1.0, -1.0, -2.0]], requires_grad=True), torch.nan
    others = {"old_log_probs": torch.tensor([[-200.0, -1, nan]]), "ref_log_probs": torch.tensor([[-1, -1, torch.inf]])}
    loss = fw.grpo_loss(log_probs, torch.ones(1), torch.tensor([[1, 1, 0]]), **others)
    assert loss.item() == pytest.approx(-1.1) and grads(loss, log_probs)[0].tolist() == [[0, -0.5, 0]]


def test_pair_metrics(batch):
    metrics = batch.run(fw.nn.LinearDPOLoss, {"beta": 0.5}, **batch.reference).metrics
    chosen, rejected = batch.sums(0.5 * (batch.own - batch.ref))
    wanted = {
        "rewards/chosen": chosen,
        "rewards/rejected": rejected,
        "rewards/margins": chosen - rejected,
        "rewards/accuracies": chosen > rejected,
        **dict(zip(("logps/chosen", "logps/rejected"), batch.sums(batch.own), strict=True)),
        "logits/chosen": batch.logits[:2][batch.mask[:2]],
        "logits/rejected": batch.logits[2:][batch.mask[2:]],
    }
    torch.testing.assert_close(metrics, {name: part.float().mean() for name, part in wanted.items()})
    assert not any(value.requires_grad for value in metrics.values())


def calls(batch, rows=slice(None)):
    reference = {"ref_log_probs": batch.ref[rows].float()}
    return {
        fw.nn.LinearDPOLoss: ((), reference),
        fw.nn.LinearCPOLoss: ((), {}),
        fw.nn.LinearSimPOLoss: ((), {}),
        fw.nn.LinearORPOLoss: ((), {}),
        fw.nn.LinearKTOLoss: ((batch.desirable[rows],), reference),
        fw.nn.LinearGRPOLoss: ((batch.advantages[rows],), reference),
    }


MODULES = pytest.mark.parametrize("module", calls(Batch(torch.device("cpu"))), ids=lambda module: module.__name__)


@MODULES
def test_callers_denominators_make_unequal_steps_sum_to_one_batch(batch, module):
    def step(rows, **counts):
        args, kwargs = calls(batch, rows)[module]
        return module()(
            batch.x[rows], batch.weight, batch.target[rows], *args, linear_bias=batch.bias, **kwargs, **counts
        ).loss

    counts = {"denominator": {fw.nn.LinearKTOLoss: 4, fw.nn.LinearGRPOLoss: batch.mask.sum()}.get(module, 2)}
    counts |= {} if calls(batch)[module][1] else {"nll_denominator": batch.mask[:2].sum()}
    batch.assert_same(step([0, 2], **counts) + step([1, 3], **counts), step(slice(None)))


@MODULES
def test_all_tokens_ignored_give_finite_results_and_zero_gradients(backend, batch, module):
    batch.target[:] = -100
    args, kwargs = calls(batch)[module]
    loss, metrics = batch.run(module, {}, *args, **kwargs)
    assert all(value.isfinite() for value in (loss, *metrics.values()))
    assert not any(grad.any() for grad in grads(loss, *batch.leaves))


@MODULES
def test_compiles_as_one_graph(backend, batch, module):
    torch.compiler.reset()
    (args, kwargs), eager = calls(batch)[module], module()
    found, wanted = (
        function(batch.x, batch.weight, batch.target, *args, linear_bias=batch.bias, **kwargs)
        for function in (torch.compile(eager, backend="aot_eager", fullgraph=True), eager)
    )
    torch.testing.assert_close(found.metrics, wanted.metrics)
    torch.testing.assert_close(*((loss, *grads(loss, *batch.leaves)) for loss in (found.loss, wanted.loss)))


def test_huge_margins_and_16_bit_inputs():
    chosen, zero = torch.tensor([-1e4, 0], dtype=torch.float16, requires_grad=True), torch.zeros(2).half()
    for loss in (fw.dpo_loss(chosen, zero, zero, zero), fw.orpo_loss(chosen, zero), fw.kto_loss(chosen, zero, zero)):
        assert loss.dtype is torch.float32 and loss.isfinite() and grads(loss, chosen)[0].isfinite().all()
    assert fw.dpo_loss(chosen, zero, zero, zero, reduction="none").tolist() == pytest.approx([1000, 0.693147])


def test_references_that_are_the_policy_itself_still_leave_a_gradient():
    own, ones = torch.full((2, 3), -1.0, requires_grad=True), torch.ones(2)
    for loss in (
        fw.dpo_loss(*own, *own),
        fw.kto_loss(own[:, 0], own[:, 0], ones),
        fw.grpo_loss(own, ones, old_log_probs=own, ref_log_probs=own),
    ):
        assert grads(loss, own)[0][0, 0] < 0


def test_a_modules_options_are_live_attributes(batch):
    module, tensors = fw.nn.LinearCPOLoss(), (batch.x, batch.weight, batch.target)
    module.beta = 0.5
    assert repr(module) == "LinearCPOLoss(beta=0.5)"
    torch.testing.assert_close(module(*tensors), fw.nn.LinearCPOLoss(beta=0.5)(*tensors))
