"""The kernels that work inside a matrix product on Hopper: exponentials, log-probabilities and the GLU's gradient.

Small shapes are sent to them by force: in bfloat16 on a Hopper GPU, and in float32 in the interpreter.
"""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import fusewright as fw
from fusewright.ops.block.cases import mlp_case
from fusewright.ops.case import Draw
from fusewright.ops.cross_entropy.cases import _case
from fusewright.ops.log_probs.cases import EVERYTHING, log_probs_case
from fusewright.testing.oracle import check, evaluate

exp_kernels = pytest.importorskip("fusewright.ops.cross_entropy.exp_kernels")
product_kernel = pytest.importorskip("fusewright.ops.block.product_kernel")
log_probs_kernels = pytest.importorskip("fusewright.ops.log_probs.product_kernels")
hopper = pytest.importorskip("fusewright.ops.hopper")
BUDGET = 2**15


@pytest.fixture
def draw(device, triton_backend):
    if device.type == "cuda" and fw.device_facts(device).capability != (9, 0):
        pytest.skip("needs a Hopper GPU")
    with (
        mock.patch.object(exp_kernels, "_pays", return_value=True),
        mock.patch.object(product_kernel, "_pays", return_value=True),
        mock.patch.object(log_probs_kernels, "_pays", return_value=True),
        mock.patch.object(hopper, "launch_persistent", side_effect=hopper.launch_persistent) as run,
    ):
        yield Draw(device, torch.bfloat16 if device.type == "cuda" else torch.float32)
    assert run.called


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"ignored": 0.02, "reduction": "sum"},
        {"reduction": "none", "z_loss": 0.01},
        {"weighted": True, "z_loss": 0.01, "logit_scale": -0.7},
        {"std": 12.0},  # some rows need the product again, and some do not
        {"std": 300.0, "ignored": 0.02},
    ],
    ids=str,
)
@pytest.mark.parametrize("classes", [300, 512])
def test_against_float64(draw, classes, options):
    check(_case(100, 80, classes, memory_budget=BUDGET, **options), draw)


@pytest.mark.parametrize(
    "options",
    [{}, {"entropy": True, "std": 40.0, "ignored": 0.02}, {**EVERYTHING, "bias": False}, {"memory_budget": 2**13}],
    ids=str,
)
@pytest.mark.parametrize("classes", [1, 300, 512])
def test_log_probs_against_float64(draw, classes, options):
    check(log_probs_case(140, 80, classes, **options), draw)


def test_top1_takes_the_first_of_equals_in_any_tile(draw):
    # Sums of these are exact. A CPU's BLAS rounds equal rows differently at different places.
    x, weight = ((32 * t).round() / 32 for t in (draw.normal(140, 32), draw.normal(300, 32).repeat(3, 1)))
    target = 300 + draw.labels(140, 300)
    found = fw.linear_log_probs(x, weight, target, top1=True, memory_budget=2**17).top1
    wanted = (x.double() @ weight[:300].double().T).argmax(1)
    assert torch.equal(found[wanted + 300 != target], wanted[wanted + 300 != target])


def test_more_than_one_band_of_row_tiles(draw):
    check(_case(4500, 16, 40, ignored=0.0, memory_budget=2304 * 48 * draw.dtype.itemsize), draw)


@pytest.mark.parametrize("frozen", [None, "input", "linear_weight"])
def test_repeated_labels_and_frozen_inputs_give_the_same_bits_twice(draw, frozen):
    case = _case(100, 32, 300, ignored=0.0, memory_budget=BUDGET)
    inputs = case.inputs(draw)
    inputs["target"] = inputs["target"] % 2 * 299
    if frozen:
        inputs[frozen].requires_grad_(False)
    check(case, draw, inputs=inputs)
    first, second = (evaluate(case.function, inputs, case.options, [torch.ones((), device=draw.device)]) for _ in "12")
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_tokens_that_are_almost_certain(draw):
    case = _case(100, 64, 300, ignored=0.0, memory_budget=BUDGET)
    inputs = case.inputs(draw)
    inputs["input"] = (14 * inputs["linear_weight"][inputs["target"]]).detach().requires_grad_()
    check(case, draw, inputs=inputs)


@pytest.mark.parametrize(
    ("tokens", "width", "inner", "activation"), [(130, 80, 304, "silu"), (2200, 16, 32, "gelu_tanh")]
)
def test_gated_mlp(draw, tokens, width, inner, activation):
    check(mlp_case(tokens, width, inner=inner, activation=activation), draw)


def test_nan_reaches_the_loss(draw):
    inputs = _case(100, 32, 300).inputs(draw)
    inputs["linear_weight"].detach()[7, 0] = torch.nan
    assert fw.linear_cross_entropy(**inputs, memory_budget=BUDGET).isnan()
    assert fw.linear_log_probs(**inputs).log_probs[inputs["target"] != -100].isnan().all()


@pytest.mark.gpu
def test_cuda_graph_decides_on_each_replay_whether_to_run_the_product_again(draw):
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        inputs = _case(100, 32, 300).inputs(draw)
        fw.linear_cross_entropy(**inputs, memory_budget=BUDGET).backward()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            loss = fw.linear_cross_entropy(**inputs, memory_budget=BUDGET)
        for factor in (1, 256):
            x = inputs["input"].detach().mul_(factor)
            graph.replay()
            wanted = F.cross_entropy(x.double() @ inputs["linear_weight"].double().T, inputs["target"])
            torch.testing.assert_close(loss, wanted.float(), rtol=1e-4, atol=0)
