"""What is particular to the divergences."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import fusewright as fw
from fusewright.ops.case import Draw
from fusewright.ops.distill.cases import distill_case, plain_jsd
from fusewright.testing.oracle import check, relative_error
from tests.support.heads import grads, head, peak_requested, products

BETAS = pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])


@pytest.fixture
def draw(device):
    return Draw(device, torch.float32)


def log_probs(x, weight):
    return (x @ weight.T).to(torch.promote_types(x.dtype, torch.float32)).log_softmax(-1)


def unfused(function):
    return lambda x, weight, hidden, teacher, *target, **options: function(
        log_probs(x, weight), log_probs(hidden, teacher).detach(), *target, **options
    )


def stored(x, weight, hidden, teacher, target=None, **options):
    kept = log_probs(hidden, teacher).topk(len(teacher))
    return fw.linear_jsd(x, weight, target=target, teacher_log_probs=kept.values, teacher_ids=kept.indices, **options)


@pytest.fixture(params=["jsd", "linear_jsd", "a stored teacher"])
def loss(request):
    """Each form, as a function of both heads and the target."""
    if request.param == "linear_jsd":
        return lambda *tensors, **options: fw.linear_jsd(*tensors, memory_budget=4096, **options)
    return unfused(fw.jsd) if request.param == "jsd" else stored


def heads(draw, **shape):
    x, weight, target = head(draw, **shape)
    return x, weight, *head(draw, **shape | {"hidden": 16})[:2], target


@BETAS
def test_every_form_is_the_same_loss_and_the_teacher_gets_no_gradient(backend, draw, loss, beta):
    x, weight, hidden, teacher, target = tensors = heads(draw)
    ours, wanted = loss(*tensors, beta=beta), unfused(plain_jsd)(*tensors, beta=beta)
    torch.testing.assert_close((ours, *grads(ours, x, weight)), (wanted, *grads(wanted, x, weight)))
    assert not loss(x.detach(), weight.detach(), hidden, teacher, target).requires_grad


def test_defaults_are_the_symmetric_divergence_over_all_tokens(backend, draw, loss):
    tensors = heads(draw)[:4]
    q, p = log_probs(*tensors[:2]).exp(), log_probs(*tensors[2:]).exp()
    wanted = sum(side * (2 * side / (p + q)).log() for side in (p, q)).sum(1).mean() / 2
    torch.testing.assert_close(loss(*tensors), wanted)


@pytest.mark.parametrize("reverse", [False, True])
def test_linear_kl_div_and_its_module(backend, draw, reverse):
    tensors = heads(draw)[:4]
    sides = [(x @ weight.T / 2).log_softmax(1) for x, weight in (tensors[:2], tensors[2:])]
    wanted = F.kl_div(*sides[:: -1 if reverse else 1], log_target=True, reduction="batchmean")
    torch.testing.assert_close(fw.linear_kl_div(*tensors, reverse=reverse, temperature=2), wanted)
    torch.testing.assert_close(fw.nn.LinearKLDivLoss(reverse=reverse, temperature=2)(*tensors), wanted)
    torch.testing.assert_close(fw.nn.LinearJSDLoss(beta=reverse, temperature=2)(*tensors), wanted)
    torch.testing.assert_close(fw.nn.JSDLoss(beta=reverse)(sides[0], sides[1].detach()), wanted)


@pytest.mark.filterwarnings("ignore:reduction. 'mean' divides")
@pytest.mark.parametrize("reduction", ["mean", "batchmean", "sum", "none"])
def test_kl_div_is_pytorchs_with_zero_targets_and_three_dimensions(backend, draw, reduction):
    input, target = draw.leaf(2, 3, 9), draw.normal(2, 3, 9).relu()
    wanted = F.kl_div(input, target, reduction=reduction)
    ours = fw.nn.KLDivLoss(reduction=reduction)(input, target)
    torch.testing.assert_close((ours, *grads(ours.sum(), input)), (wanted, *grads(wanted.sum(), input)))


@BETAS
def test_a_target_that_wants_a_gradient_gets_one(draw, beta):
    input, target = draw.leaf(4, 9), draw.leaf(4, 9)
    torch.testing.assert_close(*(grads(f(input, target, beta=beta), input, target) for f in (fw.jsd, plain_jsd)))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_all_tokens_ignored_give_zero_loss_and_zero_gradients(backend, draw, loss, reduction):
    tensors = heads(draw, ignored=1.0)
    value = loss(*tensors, reduction=reduction)
    assert all(not part.any() for part in (value, *grads(value.sum(), *tensors[:2])))


def test_ignore_index_is_used_and_may_be_a_class(backend, draw, loss):
    x, weight, hidden, teacher, target = heads(draw, ignored=0)
    target = target.clamp(min=1).index_fill(0, torch.arange(4, device=draw.device), 0)
    torch.testing.assert_close(
        loss(x, weight, hidden, teacher, target, ignore_index=0), loss(x[4:], weight, hidden[4:], teacher)
    )


def test_booleans_say_which_tokens_count(backend, draw, loss):
    *tensors, target = heads(draw)
    assert loss(*tensors, target != -100) == loss(*tensors, target)


def test_each_token_gets_its_own_upstream_gradient(backend, draw, loss):
    x, weight, hidden, teacher, _ = heads(draw, tokens=2)
    found = grads(loss(x, weight, hidden, teacher, reduction="none") @ torch.tensor([0, 1]).to(x), x, weight)
    torch.testing.assert_close(found, grads(unfused(plain_jsd)(x[1:], weight, hidden[1:], teacher), x, weight))


def test_callers_denominator_makes_unequal_steps_sum_to_one_batch(backend, draw, loss):
    x, weight, hidden, teacher, target = tensors = heads(draw)
    parts = [(x[part], weight, hidden[part], teacher, target[part]) for part in (slice(3), slice(3, None))]
    steps, whole = sum(loss(*part, denominator=(target != -100).sum()) for part in parts), loss(*tensors)
    torch.testing.assert_close((steps, *grads(steps, x, weight)), (whole, *grads(whole, x, weight)))


@BETAS
def test_classes_masked_on_both_sides_are_as_if_absent(backend, draw, beta):
    x, weight, hidden, teacher, target = heads(draw)
    bias = torch.zeros(50, device=draw.device).masked_fill(torch.arange(50).to(x) >= 20, -torch.inf)
    wanted = unfused(plain_jsd)(x, weight[:20], hidden, teacher[:20], target, beta=beta)
    sides = [F.linear(*side, bias).log_softmax(1) for side in ((x, weight), (hidden, teacher))]
    for ours in (
        fw.linear_jsd(x, weight, hidden, teacher, target, student_bias=bias, teacher_bias=bias, beta=beta),
        fw.jsd(sides[0], sides[1].detach(), target, beta=beta),
    ):
        torch.testing.assert_close(ours, wanted)
        torch.testing.assert_close(grads(ours, x, weight), torch.autograd.grad(wanted, (x, weight), retain_graph=True))


@BETAS
def test_a_student_that_is_the_teacher_has_no_loss_and_nan_reaches_it(backend, draw, loss, beta):
    x, weight, _ = head(draw)
    value = loss(x, weight, x, weight, beta=beta)
    assert max(part.abs().max() for part in (value, *grads(value, x, weight))) < 1e-6
    for side in (0, 2):
        tensors = [x.clone(), weight, x.clone(), weight]
        tensors[side][3, 0] = torch.nan
        assert loss(*tensors, beta=beta).isnan()


@BETAS
def test_stored_teachers_padding_changes_nothing(backend, draw, beta):
    x, weight, hidden, teacher, target = heads(draw)
    values, ids = log_probs(hidden, teacher).topk(4)

    def value(values, ids):
        found = fw.linear_jsd(x, weight, target=target, teacher_log_probs=values, teacher_ids=ids, beta=beta)
        return found, *grads(found, x, weight)

    torch.testing.assert_close(value(F.pad(values, (0, 2)), F.pad(ids, (0, 2), value=-1)), value(values, ids))
    torch.testing.assert_close(value(F.pad(values, (0, 2), value=-torch.inf), F.pad(ids, (0, 2))), value(values, ids))
    assert all(part.isfinite().all() for part in value(values.log_softmax(1).bfloat16(), ids))


def test_stored_teacher_renormalised_over_its_top_classes(backend, draw):
    x, weight, hidden, teacher, _ = heads(draw)
    values, ids = log_probs(hidden, teacher).topk(4)
    ours = fw.linear_kl_div(x, weight, teacher_log_probs=values.log_softmax(1), teacher_ids=ids)
    wanted = F.kl_div(log_probs(x, weight).gather(1, ids), values.softmax(1), reduction="batchmean")
    torch.testing.assert_close((ours, *grads(ours, x, weight)), (wanted, *grads(wanted, x, weight)))


def test_teachers_logits_in_several_parts(triton_backend, draw):
    with mock.patch("fusewright.ops.distill.row_kernel._TEACHER_TOKENS", 4):
        check(distill_case(13, 24, 97, reduction="none"), draw)


def test_teacher_of_another_dtype(backend, draw):
    x, weight, hidden, teacher, target = heads(draw)
    tensors = x, weight, hidden.half(), teacher.half(), target
    torch.testing.assert_close(fw.linear_jsd(*tensors), unfused(plain_jsd)(*tensors))


def test_bfloat16_weight_gradient_does_not_decay_over_many_chunks(backend, device, bf16):
    tensors = heads(Draw(device, bf16), tokens=1024, hidden=32, classes=64)[:4]
    wide = [tensor.double() for tensor in tensors]
    exact, stock = (grads(unfused(plain_jsd)(*side), *side[:2]) for side in (wide, tensors))
    for mine, theirs, wanted in zip(
        grads(fw.linear_jsd(*tensors, memory_budget=4096), *tensors[:2]), stock, exact, strict=True
    ):
        assert relative_error(mine, wanted) <= 1.25 * relative_error(theirs, wanted)


def test_float16_loss_scale_arrives_before_the_downcast(backend, device, loss):
    tensors = heads(Draw(device, torch.float16), tokens=64, hidden=16, classes=4096)[:4]
    wide = [tensor.double() for tensor in tensors]
    exact, stock = (grads(1024 * unfused(plain_jsd)(*side), side[1])[0] for side in (wide, tensors))
    assert relative_error(grads(1024 * loss(*tensors), tensors[1])[0], exact) <= 2 * relative_error(stock, exact)


def test_frozen_inputs_and_ignored_tokens_cost_no_products(backend, draw):
    def count(*student):
        return products(lambda: fw.linear_jsd(*student, *others))

    x, weight, *others = heads(draw, ignored=0.5)
    assert len(count(x, weight)) == 4
    assert len(count(x, weight.detach())) == len(count(x.detach(), weight)) == 3
    assert [shapes[0] for shapes in count(x.detach(), weight.detach())] == [[6, 8], [6, 16]]


@BETAS
def test_scratch_follows_the_budget_and_stays_flat_at_ten_times_the_tokens(draw, beta):
    def scratch(tokens):
        x, weight, *others = heads(draw, tokens=tokens, hidden=64, classes=8192, ignored=0)

        def step():
            grads(fw.linear_jsd(x, weight, *others, beta=beta, memory_budget=2**22), x, weight)

        step()  # libraries allocate their workspaces once
        return peak_requested(step, draw.device) - x.nbytes - weight.nbytes

    small, large = scratch(256), scratch(2560)
    assert 2**21 < small < 1.1 * 2**22 and large < 1.1 * 2**22
