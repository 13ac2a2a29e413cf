"""The native FP8 products, which round in their epilogues and read operands as they lie, against float64."""

import pytest
import torch
import torch.nn.functional as F

import fusewright as fw
from fusewright.ops.block.api import gated_mlp, native_refusal
from fusewright.ops.case import Draw
from fusewright.ops.projection.description import Dense, Projection
from fusewright.testing.oracle import evaluate, relative_error, widened
from tests.support import fp8

pytest.importorskip("triton")

from fusewright.ops.block import span_products
from fusewright.ops.fp8 import products, spans
from fusewright.ops.fp8.kernels import STEPS

ACTIVATIONS = {"silu": F.silu, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh")}
SHAPES = [(1, 16, 128), (130, 144, 384), (257, 272, 256), (4500, 528, 2176)]
"""Tokens, width, inner width. The last has more tiles than blocks, in two bands."""


@pytest.fixture
def draw(on_hopper, device):
    torch.manual_seed(1)  # not the stream that Draw has
    with fw.use_backend("native"):
        yield Draw(device, torch.bfloat16)


def floats(x):
    if x.scales.dim() == 1:
        return x.values.double() * x.scales[:, None]
    scales = x.scales[:, : len(x.values)].T.double().repeat_interleave(64, 1)
    return x.values.double() * scales.repeat(1, x.values.shape[1] // scales.shape[1])


def by_spans(x):
    return fp8.rounded(x.reshape(-1, 64)).view(x.shape)


def powers(device, *shape):
    return torch.exp2(torch.randint(-3, 2, shape)).to(device)


def in_spans(device, tokens, width, scaled_width=None):
    x = spans.empty(torch.empty(0, device=device), tokens, width, scaled_width)
    x.values.copy_((100 * torch.randn(tokens, width, device=device)).clamp(-448, 448))
    x.scales.fill_(torch.nan)[:, :tokens] = powers(device, len(x.scales), tokens)
    return x


def whole_numbers(device, rows, width, scales):
    """Their products are exact, even in bfloat16."""
    return products.Scaled(torch.randint(-1, 2, (rows, width), device=device).to(products.E4M3), scales)


@pytest.mark.parametrize(("tokens", "width"), [(1, 128), (130, 8320), (8200, 128)])
def test_levelling_leaves_one_scale_along_either_sum(fp8_kernels, device, tokens, width):
    x, others = in_spans(device, tokens, width), powers(device, tokens) * 2.0**-70
    scales = x.scales[:, :tokens].double()
    for (factors, tops, *_), wanted, axis in (
        (spans.level_rows(x), scales, 0),
        (spans.level_tokens(x.scales, others), scales * others, 1),
    ):
        assert torch.equal(tops.double(), wanted.amax(axis)) and not factors[:, tokens:].any()
        assert torch.equal(factors[:, :tokens].double(), wanted / wanted.amax(axis, keepdim=True))
    x.scales[1, 0] = torch.nan
    found = spans.level_rows(x)[1], spans.level_tokens(x.scales, others).tops
    assert [tops.isnan().nonzero().tolist() for tops in found] == [[[0]], [[1]]]


@pytest.mark.parametrize("is_floats", [False, True])
def test_rows_share_what_they_give_up_and_each_expert_is_levelled_by_itself(fp8_kernels, device, is_floats):
    scales, others = powers(device, 380).square().square(), torch.tensor([1] * 128 + [2**-30] * 252, device=device)
    starts = torch.tensor([0, 1, 1, 3], dtype=torch.int32, device=device)
    (factors,), tops, rest = spans.level_tokens(scales, others, is_floats, starts)
    rest = rest * others if is_floats else rest
    assert tops[::2].tolist() == [16, 2**-26] and tops[1].isfinite() and not factors[380:].any()
    assert torch.equal(factors[:380] * rest, scales / 16) and factors[:380].min() == rest.min() == 2**-8


@pytest.mark.gpu
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("tokens", "width", "inner"), SHAPES)
def test_the_first_product_emits_the_activation_and_its_slopes(draw, tokens, width, inner, activation):
    x = whole_numbers(draw.device, tokens, width, powers(draw.device, tokens))
    weights = whole_numbers(draw.device, 2 * inner, width, powers(draw.device, 2 * inner) / 8)
    parts = (floats(x) @ floats(weights).T).requires_grad_()
    exact = ACTIVATIONS[activation](parts[:, :inner]) * parts[:, inner:]
    (steepness,) = torch.autograd.grad(exact.sum(), parts)
    hidden, slopes = span_products.activate(activation, x, weights, True)
    for found, wanted in ((hidden, exact), (slopes, steepness)):
        scales = floats(found._replace(values=torch.ones_like(wanted)))
        half_steps = torch.exp2(wanted.abs().log2().floor() - 4)
        assert ((floats(found) - wanted).abs() <= 1.001 * half_steps + scales / 256).all()
    peaks = hidden.values.float().view(-1, 64).abs().amax(1)
    assert (peaks >= 224).all() and (slopes.values.float().view(tokens, 2, -1, 64).abs().amax((1, 3)) >= 224).all()
    assert torch.equal(floats(span_products.activate(activation, x, weights, False)[0]), floats(hidden))


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "width", "inner"), SHAPES)
def test_the_last_product_emits_the_gradient_of_gate_and_up(draw, tokens, width, inner):
    grad = whole_numbers(draw.device, tokens, width, powers(draw.device, tokens))
    turned = whole_numbers(draw.device, inner, width, torch.full((inner,), 2.0**-9, device=draw.device))
    slopes = in_spans(draw.device, tokens, 2 * inner, inner)
    exact = (floats(grad) @ floats(turned).T).repeat(1, 2) * floats(slopes)
    assert relative_error(floats(span_products.chain(grad, turned, slopes)), by_spans(exact)) < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "width", "inner"), SHAPES)
def test_a_product_along_rows(draw, tokens, width, inner):
    a, b = in_spans(draw.device, tokens, inner), draw.normal(width, inner) * powers(draw.device, width, 1)
    other = products.rounded(STEPS, draw.normal(tokens, width)).values
    found, turned = span_products.product(a, products.rounded(STEPS, b), other)
    assert relative_error(found, floats(a) @ fp8.rounded(b).T) < 0.005
    assert torch.equal(turned.float(), F.pad(other.float().T, (0, -tokens % 128)))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(("tokens", "width", "inner"), [*SHAPES, (70001, 48, 128)])
def test_a_product_over_tokens(draw, tokens, width, inner, dtype):
    sources = [draw.normal(tokens, size) * powers(draw.device, tokens, 1) / 16 for size in (width, inner + 16)]
    by_span, (narrow, wide) = in_spans(draw.device, tokens, inner), (products.rounded(STEPS, x) for x in sources)
    unrounded, powered = narrow._replace(values=sources[0]), narrow._replace(powers=powers(draw.device, width))
    for grad, x, kept in (
        (narrow, by_span, by_span),
        (by_span, narrow, unrounded),
        (by_span, narrow, powered),
        (wide, narrow, unrounded),
        (wide, narrow, powered),
    ):
        found, exact = span_products.grad_weight(grad, kept, dtype), floats(grad).T @ floats(x)
        assert (
            found.dtype is dtype and relative_error(found, exact * (1 if kept.powers is None else kept.powers)) < 0.01
        )


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [2**15, 2**19])
def test_like_terms_add_up_over_many_tokens(draw, tokens):
    grad, x = (products.rounded(STEPS, draw.normal(tokens, 128) + 1) for _ in range(2))
    assert relative_error(span_products.grad_weight(grad, x, torch.float32), floats(grad).T @ floats(x)) < 0.02


@pytest.mark.gpu
def test_one_tokens_outlier_leaves_the_other_channels_their_precision(draw):
    """As an attention sink's values do."""
    source = draw.normal(300, 64)
    source[0, 0] = 2**18
    grad, x = products.rounded(STEPS, source), products.rounded(STEPS, draw.normal(300, 48))
    found, exact = span_products.grad_weight(grad, x, torch.float32), floats(grad).T @ floats(x)
    assert relative_error(found[1:], exact[1:]) < 0.01


def mlp(x, **weights):
    projections = [Projection(Dense(weight), in_fp8=True) for weight in weights.values()]
    assert native_refusal(x, projections, x.dtype, "silu") is None
    return gated_mlp(x, projections)


def unrounded(x, gate, up, down):
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def defined(x, gate, up, down):
    parts = fp8.linear(x, torch.cat([gate, up])).chunk(2, -1)
    return fp8.linear(fp8.Sloped.apply(lambda gate, up: F.silu(gate) * up, *parts), down)


def layer(draw, tokens=300, width=144, inner=384):
    weights = {name: draw.leaf(inner, width, std=width**-0.5) for name in ("gate", "up")}
    return {"x": draw.leaf(tokens, width), **weights, "down": draw.leaf(width, inner, std=inner**-0.5)}


def check(inputs, upstream, part=slice(None)):
    """Gate and up pass through bfloat16, so a few values round the other way."""
    found = evaluate(mlp, inputs, {}, [upstream])
    wanted, exact = (evaluate(one, widened(inputs, torch.float64), {}, [upstream]) for one in (defined, unrounded))
    for name in exact:
        error, usual = (relative_error(one[name][part], exact[name][part]) for one in (found, wanted))
        assert error < 1.1 * usual and relative_error(found[name][part], wanted[name][part]) < 0.6 * usual, name
    return found


@pytest.mark.gpu
@pytest.mark.parametrize("shape", SHAPES[1:], ids=str)
def test_the_mlp_rounds_as_defined_and_repeats(draw, shape):
    inputs, upstream = layer(draw, *shape), draw.normal(*shape[:2])
    found = check(inputs, upstream)
    torch.testing.assert_close(evaluate(mlp, inputs, {}, [upstream]), found, rtol=0, atol=0)
    with torch.no_grad():
        assert torch.equal(mlp(**inputs), found["output 0"])
    for name in inputs:
        check(inputs | {name: inputs[name].detach()}, upstream)


@pytest.mark.gpu
def test_a_massive_activation_leaves_the_others_their_precision(draw):
    inputs, upstream = layer(draw), draw.normal(300, 144)
    for name in ("gate", "up"):
        inputs[name].detach()[:, 0], inputs[name].detach()[0, 0] = 0, 4
    inputs["x"].detach()[:, 0], inputs["x"].detach()[0, 0] = 0, 20
    found = check(inputs, upstream, slice(1, None))["gradient of down"][:, 1:]
    exact = evaluate(unrounded, widened(inputs, torch.float64), {}, [upstream])["gradient of down"][:, 1:]
    assert ((found - exact).norm(dim=0) < 0.15 * exact.norm(dim=0)).all()


@pytest.mark.gpu
@pytest.mark.parametrize("size", [2.0**-90, 2.0**90])
def test_zero_rows_and_a_tiny_or_huge_gradient(draw, size):
    inputs, upstream = layer(draw), draw.normal(300, 144)
    inputs["x"].detach()[3], inputs["up"].detach()[64:128], upstream[5] = 0, 0, 0
    usual, found = check(inputs, upstream), evaluate(mlp, inputs, {}, [upstream * size])
    assert not (found["output 0"][3].any() or found["gradient of x"][5].any())
    assert not found["gradient of gate"][64:128].any()
    assert all(torch.equal(found[name] / size, usual[name]) for name in found if "of" in name)
    assert not any(x.any() for name, x in evaluate(mlp, inputs, {}, [0 * upstream]).items() if "of" in name)


@pytest.mark.gpu
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
@pytest.mark.parametrize("where", ["x", "gate", "up", "down", "upstream"])
def test_what_is_not_finite_stays_so_and_keeps_to_its_token(draw, where, value):
    inputs, upstream = layer(draw), draw.normal(300, 144)
    (inputs | {"upstream": upstream})[where].detach()[2, 3] = value
    found = evaluate(mlp, inputs, {}, [upstream])
    for name, stock in evaluate(unrounded, inputs, {}, [upstream]).items():
        assert not (found[name].isfinite() & ~stock.isfinite()).any(), name
    if where in ("x", "upstream"):
        assert all(found[name][3:].isfinite().all() for name in ("output 0", "gradient of x"))


@pytest.mark.gpu
def test_what_the_epilogues_cannot_take_is_named(draw):
    x, *weights = layer(draw, inner=144).values()
    projections = [Projection(Dense(weight), in_fp8=True) for weight in weights]
    assert "multiples of 128" in native_refusal(x, projections, x.dtype, "silu")
    projections[0] = projections[0]._replace(bias=draw.normal(144))
    assert "no bias" in native_refusal(x, projections, x.dtype, "silu")
