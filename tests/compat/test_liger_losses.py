"""Liger's losses, against their formulas on whole logits in float64."""

import pytest
import torch
import torch.nn.functional as F

from fusewright.compat import liger
from fusewright.compat.liger.chunked_loss import functional as chunked
from fusewright.compat.liger.transformers import functional
from tests.compat.oracle import agree, close, randn

CLASSES = 19
TARGET = torch.tensor([[-100, -100, 3, 18, 0], [1, 2, 3, 4, 5], [7, 7, 7, 7, -100], [-100, 9, -100, 11, 12]])
COUNTED = TARGET != -100


def head(*tokens):
    return randn(*tokens, 8), randn(CLASSES, 8, scale=0.5), randn(CLASSES)


def token_scores(x, w, b, target=TARGET, temperature=1.0):
    return -F.cross_entropy((F.linear(x, w, b) / temperature).movedim(-1, 1), target, reduction="none")


def sequence_scores(x, w, b, average=False):
    return token_scores(x, w, b).sum(1) / (COUNTED.sum(1) if average else 1)


def pair_statistics(x, w, b, average, nll_target=TARGET):
    logits = F.linear(x, w, b)
    nll = F.cross_entropy(logits[:2].flatten(0, 1), nll_target[:2].flatten())
    return *sequence_scores(x, w, b, average).chunk(2), logits[:2].mean(), logits[2:].mean(), nll


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("form", ["logits", "head", "scaled"])
def test_cross_entropy_with_every_option(form, reduction, device):
    options = dict(lse_square_scale=0.01, label_smoothing=0.1, softcap=3.0, reduction=reduction)
    options |= dict(return_z_loss=True, return_token_accuracy=True, return_predicted_tokens=True)

    def adapter(x, w, b, target):
        if form == "logits":
            result = liger.LigerCrossEntropyLoss(**options)(F.linear(x, w, b), target)
        else:
            loss = liger.LigerFusedLinearCrossEntropyLoss(use_token_scaling=form == "scaled", **options)
            result = loss(w, x, target, b)
        return result.loss, result.z_loss, result.token_accuracy, result.predicted_tokens

    def formula(x, w, b, target):
        logits, counted = 3 * (F.linear(x, w, b) / 3).tanh(), target != -100
        scale = (-F.cross_entropy(logits, target, reduction="none")).exp().detach() if form == "scaled" else 1
        z = 0.01 * logits.logsumexp(1).square() * counted * scale
        loss = F.cross_entropy(logits, target, reduction="none", label_smoothing=0.1) * scale + z
        right = (logits.argmax(1) == target).double()
        if reduction != "none":
            count = counted.sum() if reduction == "mean" else 1
            loss, z, right = loss.sum() / count, z.sum() / count, right.sum() / counted.sum()
        return loss, z, right, logits.argmax(1).masked_fill(~counted, -1)

    agree(adapter, formula, *head(20), TARGET.flatten(), device=device)


def test_cross_entropy_with_class_weights(backend, device):
    weights = torch.rand(CLASSES)
    agree(
        lambda x, w, b, t: functional.liger_fused_linear_cross_entropy(x, w, t, b, weights.to(device), 7),
        lambda x, w, b, t: F.cross_entropy(F.linear(x, w, b), t, weights.double(), ignore_index=7),
        *head(20),
        TARGET.flatten().clamp(min=0),
        device=device,
    )


def test_cross_entropy_dtypes_and_settings():
    logits, target = torch.randn(20, CLASSES).bfloat16(), TARGET.flatten()
    loss = liger.LigerCrossEntropyLoss()
    assert loss(logits, target).dtype is torch.bfloat16
    loss.reduction, loss.loss_dtype = "sum", torch.float32
    close(loss(logits, target), F.cross_entropy(logits.double(), target, reduction="sum"))
    result = functional.liger_cross_entropy(logits, target, return_token_accuracy=True)
    assert result.z_loss is result.predicted_tokens is None


def test_a_loss_compiles_whole():
    (x, w, b), loss = head(20), liger.LigerFusedLinearCrossEntropyLoss()
    compiled = torch.compile(loss, backend="eager", fullgraph=True)
    close(compiled(w, x, TARGET.flatten(), b), F.cross_entropy(F.linear(x, w, b), TARGET.flatten()))


def divergence(student, teacher, beta):
    q, p = student.log_softmax(1), teacher.detach().log_softmax(1)
    if beta in (0, 1):
        return (p.exp() * (p - q) if beta == 0 else q.exp() * (q - p)).sum(1)
    m = (beta * p.exp() + (1 - beta) * q.exp()).log()
    return (beta * p.exp() * (p - m) + (1 - beta) * q.exp() * (q - m)).sum(1)


@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
def test_distillation(beta, device):
    def adapter(x, w, b, tx, tw, tb, t):
        student, teacher = F.linear(x, w).log_softmax(1), F.linear(tx, tw).log_softmax(1)
        mixed = liger.LigerFusedLinearJSDLoss(0.2, 0.7, beta, temperature=2.0, return_soft_hard_loss=True)
        plain = liger.LigerJSD(beta)(student, teacher, t)
        return plain, liger.LigerFusedLinearJSD(beta, temperature=2.0)(x, w, tx, tw, t), mixed(x, w, tx, tw, t, b, tb)

    def formula(x, w, b, tx, tw, tb, t):
        def mean(student, teacher):
            return divergence(student, teacher, beta)[t != -100].mean()

        soft, hard = mean(F.linear(x, w, b) / 2, F.linear(tx, tw, tb) / 2), F.cross_entropy(F.linear(x, w, b), t)
        return mean(x @ w.T, tx @ tw.T), mean(x @ w.T / 2, tx @ tw.T / 2), 0.7 * soft + 0.2 * hard, soft, hard

    agree(adapter, formula, *head(20), *head(20), TARGET.flatten(), device=device, differentiable=3)


@pytest.mark.parametrize("reduction", ["batchmean", "sum", "none"])
def test_kl_div_with_zeros_in_the_target(reduction, device):
    agree(
        liger.LigerKLDIVLoss(reduction=reduction),
        lambda q, p: F.kl_div(q, p.detach(), reduction=reduction),
        *(randn(4, 9).log_softmax(1), randn(4, 9).relu()),
        device=device,
    )


@pytest.mark.parametrize(
    ("loss_type", "average", "with_ref"), [("sigmoid", False, True), ("hinge", True, True), ("sigmoid", True, False)]
)
def test_dpo(loss_type, average, with_ref, device):
    loss = liger.LigerFusedLinearDPOLoss(
        beta=0.3,
        alpha=0.4,
        compute_nll_loss=True,
        use_ref_model=with_ref,
        average_log_prob=average,
        loss_type=loss_type,
    )

    def formula(x, w, b, *ref):
        statistics = pair_statistics(x, w, b, average)
        ratios = sequence_scores(x, w, b, average) - with_ref * sequence_scores(*ref, average).detach()
        chosen, rejected = (0.3 * ratios).chunk(2)
        each = F.softplus(rejected - chosen) if loss_type == "sigmoid" else (1 - chosen + rejected).relu()
        return each.mean() + 0.4 * statistics[-1], statistics, chosen, rejected

    target = TARGET.to(device)
    agree(lambda x, w, b, *ref: loss(w, x, target, b, *ref), formula, *head(4, 5), *head(4, 5), device=device)


@pytest.mark.parametrize(("name", "average", "gamma"), [("CPO", False, 0.0), ("SimPO", True, 0.5)])
def test_cpo_and_simpo(name, average, gamma, device):
    loss = getattr(liger, f"LigerFusedLinear{name}Loss")(beta=0.3, alpha=0.4, label_smoothing=0.1)

    def formula(x, w, b, _):
        chosen, rejected, *_, nll = statistics = pair_statistics(x, w, b, average)
        margin = 0.3 * (chosen - rejected) - gamma
        each = 0.9 * F.softplus(-margin) + 0.1 * F.softplus(margin)
        return each.mean() + 0.4 * nll, statistics, 0.3 * chosen, 0.3 * rejected

    agree(lambda x, w, b, t: loss(w, x, t, b), formula, *head(4, 5), TARGET, device=device)


@pytest.mark.parametrize("nll_target", [None, TARGET.clamp(min=1)])
def test_orpo(nll_target, device):
    def formula(x, w, b, _):
        statistics = pair_statistics(x, w, b, True, TARGET if nll_target is None else nll_target)
        chosen, rejected, *_, nll = statistics
        gap = chosen.exp().logit() - rejected.exp().logit()
        ratio = F.logsigmoid(gap).mean()
        return nll - 0.1 * ratio, statistics, 0.1 * chosen, 0.1 * rejected, ratio, gap.mean()

    loss, own = liger.LigerFusedLinearORPOLoss(), None if nll_target is None else nll_target.to(device)
    agree(lambda x, w, b, t: loss(w, x, t, b, own), formula, *head(4, 5), TARGET, device=device)


@pytest.mark.parametrize("labels", [[True, False, False, True], [True] * 4])
def test_kto(labels, device):
    def adapter(x, w, b, rx, rw, rb, t, liked):
        return liger.LigerFusedLinearKTOLoss(use_ref_model=True)(x, w, t, b, liked, rx, rw, rb, x.new_tensor([0.3]))

    def formula(x, w, b, rx, rw, rb, _, liked):
        own = sequence_scores(x, w, b)
        ratio = own - sequence_scores(rx, rw, rb).detach()
        loss = (1 - (0.1 * (ratio - 0.3) * (2 * liked - 1)).sigmoid()).mean()
        return loss, [part[side].sum() for part in (own, F.linear(x, w, b), 0.1 * ratio) for side in (liked, ~liked)]

    agree(adapter, formula, *head(4, 5), *head(4, 5), TARGET, torch.tensor(labels), device=device)


@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize("loss_type", ["dapo", "bnpo", "dr_grpo", "grpo"])
def test_grpo(loss_type, level, device):
    advantages, old = torch.tensor([1.0, -2.0, 0.0, 0.5]), torch.randn(4, 5) - 4
    weights = torch.randn(4, 5).relu()
    loss = liger.LigerFusedLinearGRPOLoss(
        loss_type=loss_type, importance_sampling_level=level, max_completion_length=7, temperature=0.8
    )

    def adapter(x, w, b, *ref):
        ids, mask, given = TARGET.masked_fill(~COUNTED, 10**6), COUNTED.long(), old.masked_fill(~COUNTED, torch.nan)
        ids, mask, a, given, ratio = (part.to(device) for part in (ids, mask, advantages, given, weights))
        return loss(x, w, ids, mask, a, b, None, given, *ref, vllm_is_ratio=ratio, num_items_in_batch=33)

    def formula(x, w, b, *ref):
        own, a, lengths = token_scores(x, w, b, temperature=0.8), advantages[:, None], COUNTED.sum(1, keepdim=True)
        gap, change = token_scores(*ref, temperature=0.8).detach() - own, (own - old) * COUNTED
        ratio = (change if level == "token" else change.sum(1, keepdim=True) / lengths).exp()
        kl = gap.exp() - gap - 1
        each = (0.04 * kl - weights * torch.minimum(ratio * a, ratio.clamp(0.8, 1.2) * a)) * COUNTED
        count = {"dapo": 33, "bnpo": COUNTED.sum(), "dr_grpo": 28, "grpo": 4 * lengths}[loss_type]
        clipped = ((ratio < 0.8) & (a < 0) | (ratio > 1.2) & (a > 0)).expand(4, 5)
        return (each / count).sum(), kl[COUNTED].mean(), clipped[COUNTED].double().mean()

    agree(adapter, formula, *head(4, 5), *head(4, 5), device=device)


def test_nothing_to_count_gives_finite_losses_and_zero_gradients():
    (x, w, _), none = head(4, 5), torch.full((4, 5), -100)
    w.requires_grad_()
    for loss in (
        functional.liger_fused_linear_cross_entropy(x.flatten(0, 1), w, none.flatten(), use_token_scaling=True),
        chunked.liger_fused_linear_dpo(x, w, none, use_ref_model=False, average_log_prob=True)[0],
        chunked.liger_fused_linear_cpo(x, w, none)[0],
        chunked.liger_fused_linear_simpo(x, w, none)[0],
        chunked.liger_fused_linear_orpo(x, w, none)[0],
        chunked.liger_fused_linear_grpo(x, w, none, torch.zeros(4, 5), torch.ones(4), beta=0.0)[0],
    ):
        assert loss.isfinite() and not torch.autograd.grad(loss, w)[0].any()


X, W, ONES = torch.zeros(4, 5, 8), torch.zeros(CLASSES, 8), torch.ones(CLASSES)


@pytest.mark.parametrize(
    ("call", "error", "named"),
    [
        (lambda: liger.LigerFusedLinearDPOLoss(loss_type="apo_zero"), ValueError, "apo_zero"),
        (lambda: liger.LigerFusedLinearDPOLoss(label_smoothing=0.1), ValueError, "label_smoothing"),
        (lambda: chunked.liger_fused_linear_dpo(X, W, TARGET, loss_type="ipo"), ValueError, "ipo"),
        (lambda: liger.LigerFusedLinearDPOLoss()(W, X, TARGET), ValueError, "ref_input"),
        (lambda: liger.LigerFusedLinearCPOLoss()(X, W, TARGET), ValueError, "order of the input and the weight"),
        (lambda: liger.LigerFusedLinearCPOLoss()(W, X[:3], TARGET[:3]), ValueError, "3 sequences"),
        (lambda: liger.LigerFusedLinearKTOLoss()(X, W, TARGET), ValueError, "preference_labels"),
        (lambda: liger.LigerFusedLinearGRPOLoss(loss_type="cispo"), ValueError, "cispo"),
        (lambda: liger.LigerFusedLinearGRPOLoss(delta=2.0), NotImplementedError, "delta"),
        (
            lambda: liger.LigerFusedLinearGRPOLoss(importance_sampling_level="sequence", use_bias_correction_kl=True),
            NotImplementedError,
            "use_bias_correction_kl",
        ),
        (lambda: liger.LigerKLDIVLoss(eps=1e-3)(W, W), NotImplementedError, "eps"),
        (lambda: liger.LigerCrossEntropyLoss(loss_dtype=torch.int8)(W, TARGET), ValueError, "loss_dtype"),
        (
            lambda: liger.LigerFusedLinearCrossEntropyLoss(ONES, use_token_scaling=True)(W, X[0], TARGET[0]),
            NotImplementedError,
            "ce_weight",
        ),
        (lambda: liger.LigerFusedLinearCrossEntropyLoss()(W, X[0], TARGET[1] + CLASSES), Exception, "target"),
    ],
)
def test_refusals(call, error, named):
    with pytest.raises(error, match=named):
        call()
