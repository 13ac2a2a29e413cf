"""`routed_experts(precision="fp8")`, against a loop over experts whose linear layers round in float64."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import fusewright as fw
from fusewright.ops.case import Draw
from fusewright.runtime.dispatch import forced_backend
from fusewright.testing.oracle import evaluate, relative_error, widened
from tests.support import fp8

GPU = torch.cuda.is_available()


@pytest.fixture(params=["torch", "triton", pytest.param("native", marks=pytest.mark.gpu)])
def draw(request, device):
    if request.param != "torch":
        request.getfixturevalue("fp8_kernels")
        if GPU and fw.device_facts(device).capability != (9, 0):
            pytest.skip("needs a Hopper GPU")
    with fw.use_backend(request.param):
        yield Draw(device, torch.float32)


def gated(weight, gate, up=1):
    return F.silu(gate) * up * weight


def looped(x, indices, weights, up_weight, down_weight, up_bias=None, layout="halves"):
    y = x.new_zeros(len(x), down_weight.shape[1])
    for expert in range(len(up_weight)):
        token, choice = (indices == expert).nonzero(as_tuple=True)
        parts = fp8.linear(x[token], up_weight[expert], None if up_bias is None else up_bias[expert])
        parts = {"halves": parts.chunk(2, 1), "interleaved": (parts[:, ::2], parts[:, 1::2])}.get(layout, [parts])
        weight = weights[token, choice, None]
        hidden = gated(weight, *parts)
        if forced_backend() != "torch":  # the kernels keep the activation and its slopes in FP8
            factor = weight.detach().where(weight != 0, 1)
            hidden = fp8.Sloped.apply(partial(gated, weight.detach()), *parts)
            hidden = hidden + (weight - weight.detach()) * fp8.rounded(gated(factor, *parts)) / factor
        y = y.index_add(0, token, fp8.linear(hidden, down_weight[expert]))
    return y


def experts(draw, tokens, width, inner, count, layout="halves", bias=False, transposed=False):
    """The second expert has no token, and some choices are dropped."""
    indices = draw.normal(tokens, count + 1).argsort(1)[:, :2]
    shapes = {"up_weight": (inner * (1 + (layout != "ungated")), width), "down_weight": (width, inner)}
    found = {"x": draw.leaf(tokens, width), "indices": indices.where(indices != 1, 0), "weights": draw.leaf(tokens, 2)}
    for name, (rows, columns) in shapes.items():
        weight = draw.normal(count, rows, columns, std=columns**-0.5)
        found[name] = (weight.mT.contiguous().mT if transposed else weight).requires_grad_()
    return found | ({"up_bias": draw.leaf(count, shapes["up_weight"][0])} if bias else {})


def check(inputs, draw, tolerance=0.01, function=fw.routed_experts, **options):
    """E4M3 itself errs by 0.06 here. A value on the edge may round the other way, and so this cannot be tight."""
    upstream = [draw.normal(*inputs["x"].shape)]
    choice = fw.explain(fw.routed_experts, **inputs, **options, precision="fp8")
    assert (choice.op, choice.backend) == ("fp8_experts", forced_backend() or "native")
    found = evaluate(function, inputs, options | {"precision": "fp8"}, upstream)
    for name, wanted in evaluate(looped, widened(inputs, torch.float64), options, upstream).items():
        is_rounded_more = name in ("gradient of up_bias", "gradient of weights")
        assert relative_error(found[name], wanted) < (0.06 if is_rounded_more else tolerance), name
    return found


@pytest.mark.parametrize("layout", ["halves", "interleaved", "ungated"])
@pytest.mark.parametrize(("bias", "transposed"), [(False, False), (True, True)])
def test_each_layout(draw, layout, bias, transposed):
    torch.full([2**18], -1, device=draw.device)  # NaN in any dtype, for the rows of dropped choices to inherit
    found = check(experts(draw, 150, 48, 32, 3, layout, bias, transposed), draw, layout=layout)
    assert not found["gradient of up_weight"][1].any() and not found["gradient of down_weight"][1].any()


def test_widths_past_a_tile_and_frozen_inputs(draw):
    check(inputs := experts(draw, 5, 272, 144, 2), draw)
    check(inputs | {name: inputs[name].detach() for name in ("x", "down_weight")}, draw)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [20000, 300000])
def test_like_terms_add_up_over_an_experts_many_tokens(draw, tokens):
    inputs = experts(draw, tokens, 48, 32, 2)
    inputs["x"].detach().add_(1), inputs["weights"].detach().abs_()
    upstream = [draw.normal(tokens, 48) + 3]
    found = evaluate(fw.routed_experts, inputs, {"precision": "fp8"}, upstream)
    wanted = evaluate(looped, widened(inputs, torch.float64), {}, upstream)
    for name in ("gradient of up_weight", "gradient of down_weight"):
        assert relative_error(found[name], wanted[name]) < 0.02


def test_a_choice_with_no_weight_still_gets_its_gradient(draw):
    inputs = experts(draw, 20, 48, 32, 3)
    inputs["weights"].detach()[::2] = 0
    inputs["weights"].detach()[1] = 1e-20
    found = check(inputs, draw)
    assert not found["output 0"][::2].any()


def test_the_kernels_keep_no_activation_in_floats(fp8_kernels, device):
    if GPU and fw.device_facts(device).capability != (9, 0):
        pytest.skip("needs a Hopper GPU")
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda x: x):
        fw.routed_experts(**experts(Draw(device, torch.float32), 20, 48, 32, 3), precision="fp8")
    kept = [x for x in saved if x.dim() == 2 and x.shape[1] > 2]
    assert [(x.dtype, *x.shape) for x in kept] == [(torch.float8_e4m3fn, *s) for s in ((20, 48), (40, 32), (40, 64))]


def test_compiles_as_one_graph(draw):
    torch.compiler.reset()
    check(
        experts(draw, 9, 32, 16, 3),
        draw,
        function=torch.compile(fw.routed_experts, backend="aot_eager", fullgraph=True),
    )


def test_a_nan_keeps_to_its_token_and_reaches_the_gradients(draw):
    inputs = experts(draw, 9, 32, 16, 3)
    inputs["x"].detach()[2, 3] = torch.nan
    found = evaluate(fw.routed_experts, inputs, {"precision": "fp8"}, [draw.normal(9, 32)])
    assert found["output 0"].isnan().any(1).nonzero().tolist() == [[2]] and found["gradient of up_weight"].isnan().any()


def test_a_cpu_emulates_when_the_native_backend_is_forced():
    with fw.use_backend("native"):
        inputs = experts(Draw(torch.device("cpu"), torch.float32), 9, 32, 16, 3)
        choice = fw.explain(fw.routed_experts, **inputs, precision="fp8")
    assert (choice.op, choice.backend) == ("fp8_experts", "torch")


def test_sizes_that_fp8_cannot_take_run_as_without_it(draw):
    inputs = experts(draw, 9, 32, 24, 3)
    assert torch.equal(fw.routed_experts(**inputs, precision="fp8"), fw.routed_experts(**inputs))


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "inner", "transposed"), [(2048, 768, False), (2880, 2880, True)])
def test_published_shapes_with_default_settings(width, inner, transposed, on_hopper, device):
    draw = Draw(device, torch.bfloat16)
    check(experts(draw, 12001, width, inner, 16, bias=transposed, transposed=transposed), draw, 0.03)
    few = experts(draw, 1000, width, inner, 16)
    assert fw.explain(fw.routed_experts, **few, precision="fp8").op == "routed_experts"
