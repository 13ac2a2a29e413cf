"""The int8 ops against float64, and at the edges of their arithmetic."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fusewright as fw
from fusewright.ops.case import Draw
from fusewright.ops.int8 import cases, oracle
from fusewright.ops.int8.attention import cases as attention_cases
from fusewright.testing.oracle import check_inference

TESTED = [case for case in [*cases.CASES, *attention_cases.CASES] if case.use == "test"]


@pytest.mark.parametrize("case", TESTED, ids=str)
def test_every_element_against_float64(case, backend, dtype, device):
    assert check_inference(case, Draw(device, dtype)) <= 1


@pytest.mark.parametrize("case", [case for case in TESTED if "1x1" not in str(case)][::3], ids=str)
def test_the_oracle_sees_one_wrong_element(case, device):
    def spoiled(**arguments):
        result = case.function(**arguments)
        values = result if isinstance(result, torch.Tensor) else result[0]
        last = values[(-1,) * values.dim()]
        last += (0.01 if values.is_floating_point() else 2) * (-1 if last > 0 else 1)
        return result

    with fw.use_backend("torch"), pytest.raises(AssertionError, match="wrong at 1 of"):
        check_inference(case, Draw(device, torch.float32), function=spoiled)


@given(
    m=st.integers(0, 70),
    k=st.integers(0, 300),
    n=st.integers(0, 70),
    x=st.sampled_from(["token", "tensor", "static", "int8", "int8 rows"]),
    has=st.sampled_from(["", "bias", "bias+output_scale"]),
    activation=st.sampled_from([None, "silu"]),
)
def test_linear_of_any_shape(backend, device, m, k, n, x, has, activation):
    case = cases.linear_case(m, k, n, x=x, has=has, activation=activation)
    assert check_inference(case, Draw(device, torch.float32)) <= 1


@pytest.mark.parametrize("shape", [(0, 16, 8), (3, 0, 8), (3, 16, 0), (2, 0, 16, 8)])
def test_linear_with_an_empty_dimension(shape, backend, device):
    for x in ("token", "tensor"):
        assert check_inference(cases.linear_case(*shape, x=x, has="bias"), Draw(device, torch.float32)) <= 1


@pytest.mark.parametrize(("a", "b"), [(-128, -128), (127, 127), (-128, 127), (127, -128)])
def test_sums_are_exact_where_float32_and_int16_are_not(a, b, backend, full):
    """Two halves, each far past 2^24, cancel to leave the last product."""
    x, weight = full(a, 2, 8208), full(b, 8, 8208)
    x[:, 4096:8192], weight[:, 4096:8192] = -64 if a > 0 else 64, b
    x[:, 8192:] = 1
    offset = 4096 * b * (a + (-64 if a > 0 else 64))
    bias = torch.full((8,), -float(offset), device=x.device)
    assert fw.int8_linear(x, weight, 1.0, input_scale=1.0, bias=bias).unique().tolist() == [16 * b]
    x[:, :8192], weight[:, :8192] = 127, 127
    x[:, 4096:8192], x[:, 8193:] = -127, 0
    assert fw.int8_linear(x, weight, 1.0, input_scale=1.0).unique().tolist() == [b]


def test_sums_past_int32_do_not_wrap(backend, full):
    deepest = full(-128, 1, 2**17 - 1)
    assert fw.int8_linear(deepest, deepest, 1.0, input_scale=1.0).item() == 2**31 - 2**14
    deeper = full(-128, 1, 2**17 + 16)
    with fw.use_backend(None):
        assert fw.int8_linear(deeper, deeper, 1.0, input_scale=1.0).item() == 2**31 + 2**18
        assert "int32" in fw.explain(fw.int8_linear, deeper, deeper, 1.0, input_scale=1.0).reasons["native"]


def test_rounding_is_to_even_and_saturates(backend, device):
    steps = [0.5, 1.5, 2.5, -0.5, -1.5, 0.7, -0.7, 126.5, 127.5, -127.5, -128.5, 300, -300, 1e30, math.inf, -math.inf]
    wanted = [0, 2, 2, 0, -2, 1, -1, 126, 127, -128, -128, 127, -128, 127, 127, -128]
    x, eye = 3 * torch.tensor([steps], device=device), torch.eye(16, dtype=torch.int8, device=device)
    assert fw.int8_quantize(x, scale=3.0)[0].tolist() == [wanted]
    assert fw.int8_linear(x, eye, 1.0, input_scale=3.0).div(3).tolist() == [wanted]
    assert fw.int8_linear(torch.zeros_like(x), eye, 1.0, bias=x[0], output_scale=3.0).tolist() == [wanted]


def test_quantisation_is_a_true_division_at_near_ties(backend, device):
    """Multiplying by the reciprocal gives another integer for some of these."""
    scale = Draw(device, torch.float32).normal(48, 1).exp()
    x = (torch.arange(-128, 128, device=device) + 0.5) * scale
    wanted = (x.double() / scale.double()).float().round().clamp(-128, 127)
    assert not torch.equal((x * (1 / scale)).round().clamp(-128, 127), wanted)
    assert torch.equal(fw.int8_quantize(x, scale=scale)[0], wanted.to(torch.int8))
    eye = torch.eye(256, dtype=torch.int8, device=device)
    assert torch.equal(fw.int8_linear(x, eye, 1.0, input_scale=scale), wanted * scale)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_bad_token_spoils_its_own_row_and_zeros_are_fine(bad, backend, device, full):
    x = torch.ones(3, 80, device=device)
    x[0, 70], x[1] = bad, 0
    y = fw.int8_linear(x, full(1, 8, 80), 0.5)
    assert y[0].isnan().all() and (y[1] == 0).all() and torch.allclose(y[2], torch.tensor(40.0))
    assert fw.int8_linear(x, full(1, 8, 80), 0.5, input_scale="tensor").isnan().all()
    for producer in (fw.int8_quantize, fw.int8_rms_norm, fw.int8_layer_norm, fw.int8_swiglu):
        values, scale = producer(x)
        assert scale.isfinite().tolist() == [False, True, True] and not values[:2].any()


@pytest.mark.parametrize("rows", [1, 2])
def test_a_given_scale_comes_back_in_its_shape(rows):
    with fw.use_backend("torch"):
        for scale in (torch.ones(rows), torch.ones(())):
            assert fw.int8_quantize(torch.ones(rows, 4), scale=scale)[1].shape == scale.shape


def test_silu_of_extreme_sums(backend, device, full):
    bias = torch.tensor([-1e30, -200, -88, -86, -20, -1e-20, 0, 1e-3, 20, 88, 200, 1e30], device=device)
    arguments = {"x": full(0, 1, 16), "weight": full(1, 12, 16), "weight_scale": 1.0, "input_scale": 1.0, "bias": bias}
    assert oracle.linear(fw.int8_linear(**arguments, activation="silu"), **arguments, activation="silu") <= 1


def test_a_quantised_mlp_follows_the_float_one(backend, device):
    draw = Draw(device, torch.float32)
    x, norm, gate_up, down = draw.normal(2, 9, 64), draw.normal(64), draw.normal(256, 64), draw.normal(64, 128)
    values, scale = fw.int8_rms_norm(x, norm)
    values, scale = fw.int8_swiglu(fw.int8_linear(values, *fw.int8_quantize(gate_up), input_scale=scale))
    found = fw.int8_linear(values, *fw.int8_quantize(down), input_scale=scale)
    gate, up = (torch.nn.functional.rms_norm(x, (64,), norm, 1e-6) @ gate_up.T).chunk(2, -1)
    wanted = (torch.nn.functional.silu(gate) * up) @ down.T
    assert 0 < (found - wanted).norm() < 0.04 * wanted.norm()


def test_ternary_layout_is_quarters():
    weight = torch.tensor([[-1], [0], [1], [1], [0], [-1], [-1], [1]])
    assert fw.pack_ternary(weight).tolist() == [[0b00_01_10_00], [0b10_00_10_01]]
    assert fw.unpack_ternary(torch.tensor([[0b11_10_01_00]], dtype=torch.uint8)).flatten().tolist() == [-1, 0, 1, 2]


@pytest.mark.parametrize("shape", [(3, 0, 5), (0, 8, 5), (3, 5, 0), (3, 6, 5), (3, 64, 16)])
def test_ternary_round_trip_and_product(shape, backend, device):
    m, k, n = shape
    draw = Draw(device, torch.float32)
    x, weight = cases.integers(draw, m, k), draw.normal(k, n).round().clamp(-1, 1)
    packed = fw.pack_ternary(weight)
    assert torch.equal(fw.unpack_ternary(packed, rows=k), weight.to(torch.int8))
    assert torch.equal(fw.int8_ternary_matmul(x, packed), (x.double() @ weight.double()).int())


@pytest.mark.gpu
@pytest.mark.xdist_group("large")
@pytest.mark.parametrize("shape", [(2**19 + 1, 4096, 16), (2**19 + 1, 16, 4096), (1, 4096, 2**19 + 8)], ids=str)
@pytest.mark.parametrize("backend", ["triton", "native"], indirect=True)
def test_past_two_to_the_31_elements(shape, backend, device):
    m, k, n = shape
    draw = Draw(device, torch.bfloat16)
    x, weight = torch.empty(m, k, dtype=torch.bfloat16, device=device).normal_(), cases.integers(draw, n, k)
    found = fw.int8_linear(x, weight, 0.01)
    assert oracle.linear(found[-200:, -200:], x[-200:], weight[-200:], 0.01) <= 1
