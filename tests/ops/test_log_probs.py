"""What is particular to `linear_log_probs`."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import fusewright as fw
from fusewright.ops.case import Draw
from fusewright.ops.log_probs.cases import log_probs_case, plain_log_probs
from fusewright.testing.oracle import check, relative_error
from tests.support.heads import grads, head, peak_requested, products

ALL = dict.fromkeys(("entropy", "logsumexp", "mean_logit", "top1"), True)


@pytest.fixture
def draw(device):
    return Draw(device, torch.float32)


@given(st.integers(2, 40), st.integers(2, 70), st.integers(0, 4), st.sampled_from([1, 1500, 6000]), st.booleans())
def test_any_shape_and_tiling(backend, device, tokens, classes, ids, budget, bias):
    case = log_probs_case(tokens, 8, classes, ids=ids, bias=bias, entropy=True, memory_budget=budget)
    check(case, Draw(device, torch.float32))


def test_fields_are_shaped_like_the_target_and_none_unless_asked_for(backend, draw):
    x, weight, target = head(draw)
    x, target, ids = x.view(3, 4, 8), target.view(3, 4).int(), draw.labels(24, 50).view(3, 4, 2)
    assert fw.linear_log_probs(x, weight, target)[1:] == (None,) * 5
    found = fw.linear_log_probs(x, weight, target, ids=ids, **ALL)
    assert [part.shape for part in found] == [(3, 4)] * 5 + [(3, 4, 2)]
    assert torch.equal(found.top1, torch.where(target == -100, -1, (x @ weight.T).argmax(-1)))
    assert fw.linear_log_probs(x[0, 0], weight, ids[0, 0, 0]).log_probs.shape == ()


@pytest.mark.parametrize("budget", [None, 256])
def test_top1_gives_ties_to_the_first_class(backend, draw, budget):
    x, weight, target = draw.normal(3, 8), draw.normal(40, 8) * 0, torch.tensor([0, 39, 5], device=draw.device)
    bias = (torch.arange(40, device=draw.device) % 17 == 5).float()
    for given_bias, wanted in ((None, 0), (bias, 5)):
        found = fw.linear_log_probs(x, weight, target, linear_bias=given_bias, top1=True, memory_budget=budget)
        assert found.top1.tolist() == [wanted] * 3


def test_compiled_top1(backend, draw):
    x, weight, target = head(draw)
    torch.compiler.reset()
    compiled = torch.compile(lambda *tensors: fw.linear_log_probs(*tensors, **ALL), backend="aot_eager", fullgraph=True)
    found, wanted = compiled(x, weight, target), fw.linear_log_probs(x, weight, target, **ALL)
    torch.testing.assert_close(*((*part[:5], *grads(sum(part[:4]).sum(), x, weight)) for part in (found, wanted)))


def test_all_tokens_ignored_give_zeros_and_zero_gradients(backend, draw):
    x, weight, target = head(draw, ignored=1.0)
    found = fw.linear_log_probs(x, weight, target, ids=torch.full((12, 2), 999, device=draw.device), **ALL)
    assert (found.top1 == -1).all()
    assert all(not part.any() for part in (*found[:4], found[5], *grads(sum(found[:4]).sum(), x, weight)))


def test_ignore_index_may_be_a_class(backend, draw):
    x, weight, target = head(draw, ignored=0)
    target[:4] = 0
    wanted = -F.cross_entropy(x @ weight.T, target, ignore_index=0, reduction="none")
    torch.testing.assert_close(fw.linear_log_probs(x, weight, target, ignore_index=0).log_probs, wanted)


def test_each_token_gets_its_own_upstream_gradient(backend, draw):
    x, weight, target = head(draw, tokens=2, ignored=0)
    found = grads(fw.linear_log_probs(x, weight, target).log_probs @ torch.tensor([0, 1]).to(x), x, weight)
    torch.testing.assert_close(found, grads(-F.cross_entropy(x[1:] @ weight.T, target[1:]), x, weight))


@pytest.mark.parametrize("mask", [-torch.inf, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("kept", [1, 20])
def test_masked_classes_are_as_if_absent(backend, draw, mask, kept):
    x, weight, _ = head(draw)
    target, bias = (
        draw.labels(12, kept),
        torch.zeros(50, device=draw.device).masked_fill(torch.arange(50).to(x) >= kept, mask),
    )
    options = {"entropy": True, "logsumexp": True, "temperature": 0.5}
    found = fw.linear_log_probs(x, weight, target, linear_bias=bias, memory_budget=2048, **options)[:3]
    wanted = plain_log_probs(x, weight[:kept], target, **options)[:3]
    torch.testing.assert_close(*((*part, *grads(sum(part).sum(), x, weight)) for part in (found, wanted)))


def test_nan_stays_in_its_token(backend, draw):
    x, weight, target = head(draw, ignored=0)
    x.detach()[3, 0] = torch.nan
    found = fw.linear_log_probs(x, weight, target, entropy=True, memory_budget=1024)
    assert found.log_probs.isnan().nonzero().tolist() == found.entropy.isnan().nonzero().tolist() == [[3]]


def test_a_target_that_is_almost_certain_keeps_its_loss_and_gradient(backend, draw):
    """In float32, log_softmax gives these tokens exactly 0."""
    weight, target = F.normalize(draw.normal(50, 64)), draw.labels(12, 50)
    x = (40 * weight[target]).requires_grad_()
    wide = x.detach().double().requires_grad_()
    logits = wide @ weight.double().T
    exact = -(logits - logits.gather(1, target[:, None])).exp().scatter(1, target[:, None], 0).sum(1).log1p()
    found = fw.linear_log_probs(x, weight, target).log_probs
    assert exact.min() > -1e-8 and relative_error(found, exact) < 1e-4
    assert relative_error(*grads(found.sum(), x), *grads(exact.sum(), wide)) < 1e-4


@pytest.mark.parametrize(("tokens", "classes"), [(512, 64), (64, 512)])
def test_bfloat16_gradients_do_not_decay_over_many_tiles(backend, device, bf16, tokens, classes):
    x, weight, target = head(Draw(device, bf16), tokens=tokens, hidden=32, classes=classes, ignored=0)
    wide = [tensor.detach().double().requires_grad_() for tensor in (x, weight)]
    exact = grads(plain_log_probs(*wide, target).log_probs.sum(), *wide)
    stock = grads(plain_log_probs(x, weight, target).log_probs.sum(), x, weight)
    ours = grads(fw.linear_log_probs(x, weight, target, memory_budget=1536).log_probs.sum(), x, weight)
    allowed = 1.25 if fw.device_facts(device).vendor == "nvidia" else 2**0.5  # elsewhere each term is rounded too
    for mine, theirs, wanted in zip(ours, stock, exact, strict=True):
        assert relative_error(mine, wanted) <= allowed * relative_error(theirs, wanted)


def test_float16_loss_scale_arrives_before_the_downcast(backend, device):
    x, weight, target = head(Draw(device, torch.float16), tokens=64, hidden=16, classes=4096, ignored=0)
    others = torch.ones(4096, dtype=torch.bool, device=device).index_fill(0, target, False)

    def gradient(function, x, weight):
        return grads(1024 * function(x, weight, target).log_probs.mean(), weight)[0][others]

    exact, stock = gradient(plain_log_probs, x.double(), weight.double()), gradient(plain_log_probs, x, weight)
    assert relative_error(gradient(fw.linear_log_probs, x, weight), exact) <= 2 * relative_error(stock, exact)


def test_autocast_with_float32_parameters_and_backward_outside_it(backend, draw):
    x, weight, target = head(draw)
    x, bias = x.detach().half().requires_grad_(), draw.leaf(50)
    with torch.autocast(draw.device.type, torch.float16):
        ours = fw.linear_log_probs(x, weight, target, linear_bias=bias, memory_budget=1024)
        wanted = plain_log_probs(x, weight, target, bias)
    found, expected = (grads(value.log_probs.sum(), x, weight, bias) for value in (ours, wanted))
    torch.testing.assert_close(found, expected, rtol=0.01, atol=0.003)


def test_frozen_inputs_and_ignored_tokens_cost_no_products(backend, draw):
    def count(*tensors):
        return products(lambda: fw.linear_log_probs(*tensors, target).log_probs.sum())

    x, weight, target = head(draw, ignored=0.5)
    assert len(count(x, weight)) == 4
    assert len(count(x, weight.detach())) == len(count(x.detach(), weight)) == 3
    assert [shapes[0] for shapes in count(x.detach(), weight.detach())] == [[6, 8]]


@pytest.mark.parametrize("options", [{}, {"entropy": True, "softcap": 5.0}], ids=str)
def test_scratch_follows_the_budget_and_stays_flat_at_ten_times_the_tokens(draw, options):
    def scratch(tokens):
        x, weight, target = head(draw, tokens=tokens, hidden=64, classes=8192, ignored=0)

        def step():
            grads(fw.linear_log_probs(x, weight, target, memory_budget=2**22, **options).log_probs.sum(), x, weight)

        step()  # libraries allocate their workspaces once
        return peak_requested(step, draw.device) - x.nbytes - weight.nbytes

    small, large = scratch(512), scratch(5120)
    assert 2**21 < small < 1.15 * 2**22 and large < 1.15 * 2**22  # the logits would be 16 and 160 MiB


@pytest.mark.parametrize("compiled", [False, True])
def test_one_ignored_token_among_many_may_hold_anything(backend, draw, compiled):
    x, weight, target = head(draw, tokens=100, ignored=0)
    x.detach()[0], target[0] = torch.nan, -100
    torch.compiler.reset()
    function = torch.compile(fw.linear_log_probs, backend="aot_eager") if compiled else fw.linear_log_probs
    found, wanted = function(x, weight, target), plain_log_probs(x[1:], weight, target[1:])
    torch.testing.assert_close(*(grads(part.log_probs.sum(), x, weight) for part in (found, wanted)))


def test_a_large_shared_offset_costs_no_precision(backend, draw):
    x, weight, target = head(draw)
    x, weight = ((4 * tensor.detach()).round().div(4).requires_grad_() for tensor in (x, weight))  # exact logits
    found = fw.linear_log_probs(x, weight, target, linear_bias=torch.full_like(weight[:, 0], 1e4), entropy=True)[:2]
    wanted = plain_log_probs(x, weight, target, entropy=True)[:2]
    torch.testing.assert_close(*((*part, *grads(sum(part).sum(), x, weight)) for part in (found, wanted)))
