"""What is particular to `clamped_swiglu`: gpt-oss, FP8 and its scales, and the live row count."""

import pytest
import torch

import fusewright as fw
from fusewright.ops.case import Draw
from fusewright.ops.clamped.cases import fp8_case, plain_clamped
from fusewright.testing.oracle import check_inference
from tests.support.heads import grads
from tests.support.tiny_models import tiny_config

LARGEST = {torch.float8_e4m3fn: 448, torch.float8_e4m3fnuz: 240, torch.float8_e5m2: 57344, torch.float16: 65472}


@pytest.fixture
def draw(device):
    return Draw(device, torch.float32)


def number(value, draw, dtype=torch.float32):
    return torch.full((1,), value, device=draw.device, dtype=dtype)


def skip_if_refused(*args, **options):
    if fw.explain(fw.clamped_swiglu, *args, **options).backend is None:
        pytest.skip("the backend has no such FP8 here")


def test_is_gpt_oss_at_one_and_at_the_limits_too(backend, draw):
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

    points = torch.tensor([-30, -7.5, -6.99, 0, 1, 6.99, 7.5, 30], device=draw.device)
    x = torch.cartesian_prod(points, points).view(8, 16).requires_grad_()
    experts = GptOssExperts(tiny_config("gpt_oss"))
    results = [(y, *grads(y.sum(), x)) for y in (fw.clamped_swiglu(x), experts._apply_gate(x))]
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)


def test_scales_and_saturation_reach_the_gradient(backend, draw):
    x, scales = draw.leaf(9, 40, std=2.0), {"input_scale": number(2.0, draw), "expected_scale": number(2**-12, draw)}
    found = fw.clamped_swiglu(x, **scales, out_dtype=torch.float16, saturate=True)
    wanted = plain_clamped(x, **scales).clamp(-65472, 65472).half()
    assert found.max() == 65472
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(grads(found.float().sum(), x), grads(wanted.float().sum(), x), rtol=1e-4, atol=0.05)


def test_fp8_rounds_each_element_to_the_nearest(backend, draw):
    case = fp8_case(37, 200, "test")
    skip_if_refused(**case.inputs(draw))
    assert check_inference(case, draw) <= 1


@pytest.mark.parametrize("source", [torch.float32, torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
@pytest.mark.parametrize("stored", LARGEST, ids=str)
def test_the_actual_scale_of_one_call_just_fits_the_next(backend, draw, source, stored):
    x, scale, actual = draw.normal(33, 300, std=20.0).to(source), number(0.125, draw), number(0, draw)
    options = {"input_scale": scale, "out_dtype": stored, "saturate": stored is torch.float8_e5m2}
    skip_if_refused(x, **options)
    exact = plain_clamped(x.double() / 8)
    fw.clamped_swiglu(x, **options, actual_scale=actual)
    assert actual.item() == pytest.approx(exact.abs().max().item() / LARGEST[stored], rel=1e-5)
    y = fw.clamped_swiglu(x, **options, expected_scale=actual, actual_scale=(again := actual * 2))
    assert y.dtype is stored and y.float().abs().max() == LARGEST[stored] and again == actual * 2
    assert (y.double() * actual - exact).norm() < torch.finfo(stored).eps * exact.norm()


@pytest.mark.parametrize("stored", LARGEST, ids=str)
def test_overflow_saturates_only_when_asked_and_nan_stays(backend, draw, stored):
    x = torch.tensor([[1e3, 1e3, 1e3, -1e3, torch.nan, 0, 0, 0]], device=draw.device)
    skip_if_refused(x, out_dtype=stored, saturate=True)
    options, actual = {"limit": None, "out_dtype": stored}, number(0, draw)
    found = fw.clamped_swiglu(x, **options, saturate=True, actual_scale=actual).float()[0]
    assert found[[0, 1, 3]].tolist() == [LARGEST[stored], -LARGEST[stored], 0] and found[2].isnan() and actual.isnan()
    skip_if_refused(x, **options)
    beyond = torch.inf if stored in (torch.float16, torch.float8_e5m2) else torch.nan
    wanted = torch.tensor([[beyond, -beyond, torch.nan, 0]], device=draw.device)
    torch.testing.assert_close(fw.clamped_swiglu(x, **options).float(), wanted, equal_nan=True)


def test_zeros_give_the_least_scale(backend, draw):
    fw.clamped_swiglu(draw.normal(3, 8).half() * 0, actual_scale=(actual := number(0, draw)))
    assert actual.item() == pytest.approx(1e-30, rel=1e-6, abs=0)


def test_checksum_adds_each_runs_xor(backend, draw):
    checksum = number(5, draw, torch.int32)
    bits = fw.clamped_swiglu(draw.normal(19, 600), checksum=checksum).view(torch.int32).tolist()
    wanted = 5
    for run in (row[start : start + 128] for row in bits for start in range(0, 300, 128)):
        folded = 0
        for value in run:
            folded ^= value
        wanted += folded
    assert (checksum.item() - wanted) % 2**32 == 0


@pytest.mark.parametrize("count", [-3, 0, 11, 40, 2**40])
def test_rows_past_the_live_count_reach_nothing(backend, draw, count):
    x, live = draw.normal(40, 64).half(), min(max(count, 0), 40)
    x[live:] = torch.nan
    x.requires_grad_()

    def run(x, **options):
        statistics = {"actual_scale": number(0, draw), "checksum": number(0, draw, torch.int32)}
        y = fw.clamped_swiglu(x, **statistics, **options)
        return y[:live], *statistics.values(), *torch.autograd.grad(y, x, torch.ones_like(y))

    *found, dx = run(x, live_rows=number(count, draw, torch.int64))
    torch.testing.assert_close((*found, dx[:live]), run(x[:live]), rtol=0, atol=0)
    assert not dx[live:].any()


def test_compiled_statistics(backend, draw):
    torch.compiler.reset()
    x, results = draw.leaf(9, 40, dtype=torch.float16), []
    for function in (fw.clamped_swiglu, torch.compile(fw.clamped_swiglu, backend="aot_eager", fullgraph=True)):
        statistics = {"actual_scale": number(0, draw), "checksum": number(0, draw, torch.int32)}
        y = function(x, **statistics, live_rows=number(9, draw, torch.int32))
        results.append((y, statistics, grads(y.sum(), x)))
    torch.testing.assert_close(*results)


@pytest.mark.gpu
def test_cuda_graph_reads_the_live_count_on_each_replay(triton_backend, draw):
    x, live, actual = draw.normal(64, 256).to(torch.float8_e4m3fn), number(64, draw, torch.int32), number(0, draw)
    skip_if_refused(x)
    whole, graph = fw.clamped_swiglu(x, live_rows=live, actual_scale=actual).view(torch.uint8), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = fw.clamped_swiglu(x, live_rows=live, actual_scale=actual).view(torch.uint8)
    y.fill_(77)
    live.fill_(10)
    graph.replay()
    assert torch.equal(y[:10], whole[:10]) and (y[10:] == 77).all()
