"""The gated MLP's own refusals, and the native products around the gated activation."""

from unittest import mock

import pytest
import torch

import fusewright as fw
from fusewright.ops.block.cases import gated_mlp, mlp_case
from fusewright.ops.case import Draw
from fusewright.testing.oracle import check, evaluate


@pytest.mark.parametrize("name", ["gate_weight", "up_weight", "down_weight", "x"])
def test_shapes_that_do_not_fit(name, device):
    case = mlp_case(5, 24, inner=40)
    inputs = case.inputs(Draw(device, torch.float32))
    with pytest.raises(ValueError, match="cannot take an input of"):
        gated_mlp(**inputs | {name: inputs[name][:, :-1]}, **case.options)


@pytest.mark.parametrize("has", ["", "bias", "lora"])
def test_weights_copied_into_one_product(has, triton_backend, device):
    with mock.patch("fusewright.ops.projection.products._LEAST_ROWS", 0):
        check(mlp_case(9, 24, inner=40, has=has), Draw(device, torch.float32))


@pytest.fixture
def native(on_hopper, device):
    from fusewright.ops.block import gated_products as products

    with (
        fw.use_backend("native"),
        mock.patch.object(products, "_native", side_effect=products._native) as run,
    ):
        yield Draw(device, torch.bfloat16)
    assert run.called


@pytest.mark.gpu
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
@pytest.mark.parametrize(
    ("tokens", "width", "inner", "has"),
    [
        (1, 16, 16, ""),
        (130, 80, 304, ""),
        (257, 64, 144, "packed"),
        (4500, 208, 2064, ""),  # more tiles than blocks, in two bands
        (300, 1024, 512, "bias"),
    ],
)
def test_native_against_float64(native, tokens, width, inner, has, activation):
    check(mlp_case(tokens, width, inner=inner, has=has, activation=activation), native)


@pytest.mark.gpu
def test_native_with_frozen_weights_without_gradients_and_twice(native):
    case = mlp_case(3000, 512, inner=1536, has="")
    inputs = {name: tensor.requires_grad_(name == "x") for name, tensor in case.inputs(native).items()}
    check(case, native, inputs=inputs)
    first, second = (evaluate(case.function, inputs, case.options, [inputs["x"].detach()]) for _ in "12")
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    with torch.no_grad():
        assert torch.equal(case.function(**inputs, **case.options), first["output 0"])


@pytest.mark.gpu
def test_native_with_large_gates(native):
    case = mlp_case(200, 64, inner=128)
    inputs = case.inputs(native)
    inputs["gate_weight"].detach().mul_(300)
    check(case, native, inputs=inputs)
