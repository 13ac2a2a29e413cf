"""What is particular to the losses."""

import pytest
import torch
import torch.nn.functional as F

import fusewright as fw
from fusewright.ops.case import Draw
from fusewright.testing.oracle import relative_error
from tests.support.heads import grads, head, peak_requested, products
from tests.support.processes import run_python


@pytest.fixture
def draw(device):
    return Draw(device, torch.float32)


@pytest.fixture(params=["cross_entropy", "linear_cross_entropy"])
def loss(request):
    """Either op, as a function of (hidden, weight, target)."""
    if request.param == "cross_entropy":
        return lambda x, head, target, **options: fw.cross_entropy(x @ head.T, target, **options)
    return lambda *tensors, **options: fw.linear_cross_entropy(*tensors, memory_budget=1024, **options)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_all_labels_ignored_give_zero_loss_and_zero_gradients(backend, draw, loss, reduction):
    x, weight, target = head(draw, ignored=1.0)
    options = {"weight": draw.normal(50).abs(), "z_loss": 0.1, "label_smoothing": 0.1, "return_metrics": True}
    result = loss(x, weight, target, reduction=reduction, **options)
    assert all(not part.any() for part in (*result, *grads(result.loss.sum(), x, weight)))


def test_each_token_gets_its_own_upstream_gradient(backend, draw, loss):
    x, weight, target = head(draw, tokens=2, ignored=0)
    found = grads((loss(x, weight, target, reduction="none") * torch.tensor([0, 1]).to(x)).sum(), x, weight)
    torch.testing.assert_close(found, grads(F.cross_entropy(x[1:] @ weight.T, target[1:]), x, weight))


def test_ignore_index_may_be_a_class(backend, draw, loss):
    x, weight, target = head(draw, ignored=0)
    target[:4] = 0
    ours, wanted = loss(x, weight, target, ignore_index=0), F.cross_entropy(x @ weight.T, target, ignore_index=0)
    torch.testing.assert_close((ours, *grads(ours, x, weight)), (wanted, *grads(wanted, x, weight)))


@pytest.mark.parametrize("as_tensor", [False, True])
def test_callers_denominator_makes_unequal_steps_sum_to_one_batch(backend, draw, loss, as_tensor):
    x, weight, target = head(draw)
    count = (target != -100).sum()
    options = {"denominator": count if as_tensor else int(count), "z_loss": 0.01}
    steps = sum(loss(x[part], weight, target[part], **options) for part in (slice(3), slice(3, None)))
    whole = loss(x, weight, target, z_loss=0.01)
    torch.testing.assert_close((steps, *grads(steps, x, weight)), (whole, *grads(whole, x, weight)))


def test_metrics(backend, draw, loss):
    x, weight, target = head(draw, tokens=20)
    logits = (x @ weight.T).detach()
    target[:8] = logits[:8].argmax(-1)
    counted = target != -100
    result = loss(x, weight, target, z_loss=0.1, return_metrics=True)
    torch.testing.assert_close(result.z_loss, 0.1 * logits[counted].logsumexp(-1).square().mean())
    torch.testing.assert_close(result.loss, F.cross_entropy(logits, target) + result.z_loss)
    torch.testing.assert_close(result.accuracy, (logits.argmax(-1) == target)[counted].float().mean())
    assert result.loss.requires_grad and not result.z_loss.requires_grad and not result.accuracy.requires_grad


def test_accuracy_gives_ties_to_the_first_class(backend, device):
    logits, target = torch.zeros(3, 40, device=device), torch.tensor([0, 39, -100], device=device)
    assert fw.cross_entropy(logits, target, reduction="none", return_metrics=True).accuracy.tolist() == [1, 0, 0]


@pytest.mark.parametrize("shift", [0.0, 1e4, -1e4])
def test_masked_classes_and_huge_logits(backend, draw, shift):
    logits = draw.normal(4, 600, mean=shift)
    logits[:, :300] = -torch.inf
    logits.requires_grad_()
    target = 300 + draw.labels(4, 300)
    ours, wanted = fw.cross_entropy(logits, target), F.cross_entropy(logits, target)
    torch.testing.assert_close((ours, *grads(ours, logits)), (wanted, *grads(wanted, logits)))


def test_nan_reaches_the_loss(backend, draw, loss):
    x, weight, target = head(draw, ignored=0)
    weight.detach()[7, 0] = torch.nan
    assert loss(x, weight, target).isnan()


def test_logits_that_another_node_saved_are_left_alone(backend, draw):
    x, target = draw.leaf(5, 20), draw.labels(5, 20)
    ours, wanted = (grads(function(x.softmax(-1), target), x) for function in (fw.cross_entropy, F.cross_entropy))
    torch.testing.assert_close(ours, wanted)


def test_bfloat16_weight_gradient_does_not_decay_over_many_chunks(backend, device, bf16):
    x, weight, target = head(Draw(device, bf16), tokens=1024, hidden=32, classes=64, ignored=0)
    wide = [tensor.detach().double().requires_grad_() for tensor in (x, weight)]
    exact = grads(F.cross_entropy(wide[0] @ wide[1].T, target), *wide)
    stock = grads(F.cross_entropy((x @ weight.T).float(), target), x, weight)
    ours = grads(fw.linear_cross_entropy(x, weight, target, memory_budget=1536), x, weight)
    for mine, theirs, wanted in zip(ours, stock, exact, strict=True):
        assert relative_error(mine, wanted) <= 1.25 * relative_error(theirs, wanted)


def test_float16_loss_scale_arrives_before_the_downcast(backend, device, loss):
    x, weight, target = head(Draw(device, torch.float16), tokens=64, hidden=16, classes=4096, ignored=0)
    wide = weight.detach().double().requires_grad_()
    others = torch.ones(4096, dtype=torch.bool, device=device).index_fill(0, target, False)
    exact = grads(1024 * F.cross_entropy(x.double() @ wide.T, target), wide)[0][others]
    stock = grads(1024 * F.cross_entropy((x @ weight.T).float(), target), weight)[0][others]
    ours = grads(1024 * loss(x, weight, target), weight)[0][others]
    assert relative_error(ours, exact) <= 2 * relative_error(stock, exact)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_autocast_with_float32_parameters_and_backward_outside_it(backend, draw, reduction):
    x, weight, target = head(draw)
    x, bias = x.detach().half().requires_grad_(), draw.leaf(50)
    with torch.autocast(draw.device.type, torch.float16):
        ours = fw.linear_cross_entropy(x, weight, target, linear_bias=bias, reduction=reduction, memory_budget=1024)
        wanted = F.cross_entropy(F.linear(x, weight, bias), target, reduction=reduction)
    found, expected = (grads(value.sum(), x, weight, bias) for value in (ours, wanted))
    torch.testing.assert_close(found, expected, rtol=0.01, atol=0.003)


def test_frozen_inputs_and_ignored_tokens_cost_no_products(backend, draw):
    def count(*tensors):
        return products(lambda: fw.linear_cross_entropy(*tensors))

    x, weight, target = head(draw, ignored=0.5)
    assert len(count(x, weight, target)) == 3
    assert len(count(x, weight.detach(), target)) == len(count(x.detach(), weight, target)) == 2
    assert [shapes[0] for shapes in count(x.detach(), weight.detach(), target)] == [[6, 8]]


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_scratch_follows_the_budget_and_stays_flat_at_ten_times_the_tokens(draw, reduction):
    def scratch(tokens):
        x, weight, target = head(draw, tokens=tokens, hidden=64, classes=8192, ignored=0)

        def step():
            grads(fw.linear_cross_entropy(x, weight, target, reduction=reduction, memory_budget=2**22).sum(), x, weight)

        step()  # libraries allocate their workspaces once
        return peak_requested(step, draw.device) - x.nbytes - weight.nbytes

    small, large = scratch(512), scratch(5120)
    assert 2**21 < small < 1.1 * 2**22 and large < 1.1 * 2**22  # the logits would be 16 and 160 MiB


def test_pytorchs_shapes_and_probability_targets(draw):
    logits, class_weight = draw.leaf(3, 7, 2, 5), draw.normal(7).abs()
    cases = [
        (logits, draw.labels(30, 7, 0.2).view(3, 2, 5)),
        (logits, draw.normal(3, 7, 2, 5).softmax(1)),
        (logits[0, :, 0, 0], draw.labels(1, 7)[0]),
    ]
    for (x, target), reduction in [(case, reduction) for case in cases for reduction in ("mean", "none")]:
        options = {"weight": class_weight, "reduction": reduction, "label_smoothing": 0.1}
        torch.testing.assert_close(fw.cross_entropy(x, target, **options), F.cross_entropy(x, target, **options))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize(("batch", "extra"), [((), ()), ((6,), ()), ((6,), (2, 3))])
def test_superset_of_pytorchs_linear_cross_entropy(draw, batch, extra, soft, reduction):
    x, weight, bias = draw.leaf(*batch, 8), draw.leaf(7, *extra, 8), draw.leaf(7, *extra)
    logits = (x @ weight.flatten(0, -2).T).unflatten(-1, (7, *extra)) + bias
    scores = draw.normal(*logits.shape)
    target = scores.softmax(len(batch)) if soft else scores.argmax(len(batch))
    options = {"weight": draw.normal(7).abs(), "reduction": reduction, "label_smoothing": 0.1}
    wanted = F.cross_entropy(logits, target, **options)
    if hasattr(F, "linear_cross_entropy"):
        torch.testing.assert_close(F.linear_cross_entropy(x, weight, target, linear_bias=bias, **options), wanted)
        options["options"] = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=4)
    ours = fw.linear_cross_entropy(x, weight, target, linear_bias=bias, **options)
    torch.testing.assert_close(
        (ours, *grads(ours.sum(), x, weight, bias)), (wanted, *grads(wanted.sum(), x, weight, bias))
    )


def test_batched_tokens_and_int32_labels(backend, draw):
    x, weight, target = head(draw)
    found = fw.linear_cross_entropy(x.view(3, 4, 8), weight, target.view(3, 4).int(), reduction="none")
    torch.testing.assert_close(found, F.cross_entropy(x @ weight.T, target, reduction="none").view(3, 4))


@pytest.mark.parametrize("label", [50, -1, 2**40])
def test_label_out_of_range_is_named_on_the_cpu(loss, label):
    x, weight, target = head(Draw(torch.device("cpu"), torch.float32))
    target[5] = label
    with pytest.raises(ValueError, match=rf"target holds {label} \(flat position 5\).*\[0, 50\)"):
        loss(x, weight, target)


@pytest.mark.gpu
@pytest.mark.parametrize("call", ["cross_entropy(x, target)", "linear_cross_entropy(x, x, target)"])
def test_label_out_of_range_asserts_on_the_gpu(backend, call):
    code = f"""
import torch, fusewright as fw
x = torch.randn(256, 256, device="cuda", dtype=torch.bfloat16, requires_grad=True)
target = torch.tensor([1, 2**40, -7, 256] * 64, device="cuda")
with fw.use_backend({backend!r}):
    fw.{call}.item()
"""
    result = run_python("-c", code, check=False)
    assert "neither a class index nor ignore_index" in result.stdout + result.stderr
    assert "illegal memory access" not in result.stderr


def test_the_torch_backend_rounds_a_float16_bias_gradient_once(device):
    draw = Draw(device, torch.float16)
    weight, bias, target = draw.normal(50, 8), draw.leaf(50), draw.labels(200, 50)
    x = weight.new_zeros(200, 8)  # so the logits are exact
    with fw.use_backend("torch"):
        fw.linear_cross_entropy(x, weight, target, linear_bias=bias, reduction="sum").backward()
    exact = 200 * bias.detach().double().softmax(0) - target.bincount(minlength=50)
    assert relative_error(bias.grad, exact) <= 1.01 * relative_error(exact.half(), exact)
