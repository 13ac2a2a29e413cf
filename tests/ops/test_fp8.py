"""`fp8_linear` and the kernels around FP8 products, against exact products of operands that are rounded apart."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import fusewright as fw
from fusewright.ops.case import Draw
from fusewright.runtime.dispatch import forced_backend
from fusewright.testing.oracle import evaluate, relative_error, widened
from tests.support import fp8

GPU = torch.cuda.is_available()
CLOSE = 0.005 if GPU else 0.0005
"""A GPU's results are rounded to 16 bits, and a few values underflow when they are turned. E4M3 itself errs by 0.04."""


@pytest.fixture(params=["torch", "triton"])
def draw(request, device):
    if request.param == "triton":
        request.getfixturevalue("fp8_kernels")
    with fw.use_backend(request.param):
        yield Draw(device, torch.bfloat16 if GPU else torch.float32)


def layer(draw, tokens=(37,), inputs=64, outputs=48):
    return {"x": draw.leaf(*tokens, inputs), "weight": draw.leaf(outputs, inputs, std=0.02), "bias": draw.leaf(outputs)}


def check(inputs, upstream, function=fw.fp8_linear):
    assert fw.explain(fw.fp8_linear, **inputs).backend == forced_backend()
    found = evaluate(function, inputs, {}, [upstream])
    for name, wanted in evaluate(fp8.linear, widened(inputs, torch.float64), {}, [upstream]).items():
        assert relative_error(found[name], wanted) < CLOSE, name
    return found


@given(st.sampled_from([(1,), (3, 43), (2, 1, 150)]), st.sampled_from([16, 144, 400]), st.sampled_from([16, 272]))
def test_any_shape(draw, tokens, inputs, outputs):
    check(layer(draw, tokens, inputs, outputs), draw.normal(*tokens, outputs))


def test_rows_wider_than_a_program_holds(draw):
    check(layer(draw, (3,), 16400, 16), draw.normal(3, 16))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("tokens", [4099, 40001])
def test_large_products_in_each_dtype(fp8_kernels, device, dtype, tokens):
    check(layer(draw := Draw(device, dtype), (tokens,), 1024, 1040), draw.normal(tokens, 1040))


@pytest.mark.gpu
def test_like_terms_add_up_over_many_tokens(fp8_kernels, device):
    inputs = layer(draw := Draw(device, torch.bfloat16), (16384,))
    inputs["x"].detach().add_(3)
    check(inputs, draw.normal(16384, 48) + 3)


def test_it_rounds_and_is_near_the_float_result(draw):
    inputs, upstream = layer(draw, (300,)) | {"bias": None}, draw.normal(300, 48)
    found = check(inputs, upstream)
    for name, exact in evaluate(lambda x, **rest: F.linear(x, **rest), inputs, {}, [upstream]).items():
        assert 0.02 < relative_error(found[name], exact.double()) < 0.05, name


def test_outlier_channels_and_tokens_of_any_size(draw):
    inputs, upstream = layer(draw, (200,)), draw.normal(200, 48)
    inputs["x"].detach()[:, 5] *= 100
    inputs["x"].detach()[0, 9], upstream[0] = 3e4, upstream[0] / 1e3
    upstream[50:100] *= 2**-10
    found = check(inputs, upstream)
    wanted = evaluate(fp8.linear, widened(inputs, torch.float64), {}, [upstream])
    assert relative_error(found["gradient of x"][50:100], wanted["gradient of x"][50:100]) < CLOSE
    assert relative_error(found["gradient of weight"][:, 10:], wanted["gradient of weight"][:, 10:]) < 0.02


@pytest.mark.parametrize("size", [2.0**-90, 2.0**90])
def test_a_tiny_or_huge_gradient_loses_nothing(draw, size):
    inputs, upstream = layer(draw), draw.normal(37, 48)
    usual, found = (evaluate(fw.fp8_linear, inputs, {}, [upstream * factor]) for factor in (1, size))
    for name in ("gradient of x", "gradient of weight"):
        assert torch.equal(found[name] / size, usual[name])


def test_zero_rows_give_zeros(draw):
    inputs, upstream = layer(draw) | {"bias": None}, draw.normal(37, 48)
    inputs["x"].detach()[3], inputs["weight"].detach()[7], upstream[5] = 0, 0, 0
    found = check(inputs, upstream)
    assert not (found["output 0"][3].any() or found["output 0"][:, 7].any() or found["gradient of x"][5].any())
    assert not any(x.any() for name, x in evaluate(fw.fp8_linear, inputs, {}, [0 * upstream]).items() if "of" in name)


@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize("where", ["x", "weight", "upstream"])
def test_what_is_not_finite_stays_so_and_keeps_to_its_token(draw, where, value):
    inputs, upstream = layer(draw), draw.normal(37, 48)
    (inputs | {"upstream": upstream})[where].detach()[2, 3] = value
    found = evaluate(fw.fp8_linear, inputs, {}, [upstream])
    for name, stock in evaluate(lambda x, **rest: F.linear(x, **rest), inputs, {}, [upstream]).items():
        assert found[name].isfinite().all() == stock.isfinite().all(), name
        assert not (found[name].isfinite() & ~stock.isfinite()).any(), name
    assert where == "weight" or all(found[name][3:].isfinite().all() for name in ("output 0", "gradient of x"))


def test_other_layouts_frozen_inputs_and_checkpointing(draw):
    inputs = layer(draw)
    inputs["x"] = draw.normal(37, 70)[:, 3:67].requires_grad_()
    inputs["weight"] = inputs["weight"].detach().t().contiguous().t().requires_grad_()
    upstream = draw.normal(48).expand(37, 48)
    check(inputs, upstream, lambda **given: checkpoint(fw.fp8_linear, use_reentrant=False, **given))
    for name in inputs:
        check(inputs | {name: inputs[name].detach()}, upstream)


def test_it_keeps_a_byte_for_each_input_and_no_copy_of_the_weight(draw):
    inputs, saved = layer(draw, (500,)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        fw.fp8_linear(**inputs)
    own = [x for x in saved if x is not inputs["weight"] and x is not inputs["bias"]]
    assert sum(x.nbytes for x in own) == 500 * 64 + 4 * (500 + 48)
    check(inputs, draw.normal(500, 48), partial(fw.fp8_linear, keep_input=True))


def test_a_write_through_data_is_seen(draw):
    first = fw.fp8_linear(**(inputs := layer(draw) | {"bias": None}))
    inputs["weight"].data.mul_(2)
    assert torch.equal(fw.fp8_linear(**inputs), 2 * first)


def test_autocast_keeps_float32_gradients(draw):
    inputs, upstream = layer(Draw(draw.device, torch.float32)), draw.normal(37, 48).bfloat16()
    with torch.autocast(draw.device.type, torch.bfloat16):
        found = evaluate(fw.fp8_linear, inputs, {}, [upstream])
    for name, wanted in evaluate(fp8.linear, widened(inputs, torch.float64), {}, [upstream]).items():
        assert found[name].dtype is (torch.bfloat16 if name == "output 0" else torch.float32)
        assert relative_error(found[name], wanted) < 0.005


def test_compiles_as_one_graph(draw):
    torch.compiler.reset()
    compiled = torch.compile(fw.fp8_linear, backend="inductor" if GPU else "aot_eager", fullgraph=True, dynamic=True)
    for tokens in (37, 50):
        check(layer(draw, (tokens,)), draw.normal(tokens, 48), compiled)


@pytest.mark.parametrize("shape", [((5,), 24, 48), ((5,), 64, 7), ((0,), 64, 48)], ids=str)
def test_sizes_that_fp8_cannot_take_are_the_float_product(draw, shape):
    inputs = layer(draw, *shape)
    assert torch.equal(fw.fp8_linear(**inputs), F.linear(*inputs.values()))
    with fw.use_backend(None):
        assert "multiples of 16" in fw.explain(fw.fp8_linear, **inputs).reasons["triton"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "reason"),
    [(((16384,), 2048, 2048), None), (((256,), 4096, 4096), "few tokens"), (((65536,), 512, 2048), "too small")],
)
def test_a_gpu_uses_fp8_only_where_it_pays(fp8_kernels, device, shape, reason):
    inputs = layer(Draw(device, torch.bfloat16), *shape)
    with fw.use_backend(None):
        found = fw.explain(fw.fp8_linear, **inputs)
        assert reason in found.reasons["triton"] if reason else found.backend == "triton"
        assert torch.equal(fw.fp8_linear(**inputs), F.linear(*inputs.values())) == bool(reason)


def test_bad_input(device):
    inputs = layer(Draw(device, torch.float32))
    for change, error, message in (
        ({"weight": inputs["weight"][:, :16]}, ValueError, r"must be \[outputs, 64\]"),
        ({"bias": inputs["bias"][:3]}, ValueError, "bias has shape"),
        ({"weight": inputs["weight"].bfloat16()}, TypeError, "or use autocast"),
        ({"x": inputs["x"].to(torch.float8_e4m3fn)}, TypeError, "x has dtype"),
    ):
        with pytest.raises(error, match=message):
            fw.fp8_linear(**inputs | change)


@pytest.mark.parametrize("heights", [(256, 128, 128), (128, 128), (48, 16, 16)], ids=str)
def test_joined_weights_in_one_launch(fp8_kernels, device, heights):
    from fusewright.ops.fp8 import kernels, products

    draw = Draw(device, torch.bfloat16 if GPU else torch.float32)
    weights = [draw.normal(height, 144, std=3.0**-place) for place, height in enumerate(heights)]
    x, grad, exact = draw.normal(9, 144), draw.normal(9, sum(heights)), fp8.rounded(torch.cat(weights))
    matrix, scales = products.stacked(steps := kernels.STEPS, weights)
    y = products.product(steps, products.rounded(steps, x), matrix, x.dtype)
    dx = products.product(steps, products.rounded(steps, grad), products.turned(steps, weights, scales), x.dtype)
    assert relative_error(y, fp8.rounded(x) @ exact.T) < CLOSE > relative_error(dx, fp8.rounded(grad) @ exact)


@pytest.mark.parametrize("width", [48, 8192, 16400] if GPU else [48, 16400])
def test_the_activation_rounds_its_own_results(fp8_kernels, device, width):
    from fusewright.ops.fp8 import gated

    def floats(rows):
        return rows.values.double() * rows.scales[:, None]

    draw = Draw(device, torch.float32)
    parts, grad = draw.normal(3, 2 * width), draw.normal(3, width)
    exact = parts.double().requires_grad_()
    hidden = fp8.Sloped.apply(lambda gate, up: F.silu(gate) * up, *exact.chunk(2, 1))
    (dparts,) = torch.autograd.grad(hidden, exact, grad.double())
    forward, slopes = gated.forward("silu", parts, True, True)
    backward = gated.backward(grad, slopes, True, forward._replace(floats=(again := torch.empty_like(grad))))
    for found, wanted, tolerance in ((forward, hidden.detach(), 1e-5), (backward, dparts, CLOSE)):
        assert relative_error(found.floats, wanted) < tolerance
        assert torch.equal(floats(found), fp8.rounded(found.floats))
    assert torch.equal(again.double(), floats(forward))


@pytest.mark.parametrize("width", [48, 4096, 8192])
def test_the_backward_norm_rounds_its_own_result(fp8_kernels, device, width):
    from fusewright.ops.block.norm import Norm
    from fusewright.ops.projection.tape import Gradients

    draw = Draw(device, torch.bfloat16 if GPU else torch.float32)
    norm = Norm(draw.normal(width), None, 1e-6, True, 0.0, False)
    x, grad, added = (draw.normal(1037 if GPU else 5, width) for _ in range(3))
    grad[1], added[1], added[2, 7] = 0, 0, torch.inf
    call = x, norm.forward(x, x.dtype)[1], grad, Gradients([]), added
    (values, scales, floats, _), wanted = norm.backward(*call, rounds=True)[0], norm.backward(*call)[0]
    assert relative_error(floats[3:], wanted[3:].double()) < 1e-3 and scales.isnan().nonzero().tolist() == [[2]]
    assert torch.equal((values.double() * scales[:, None])[scales > 0], fp8.rounded(floats[scales > 0]))
