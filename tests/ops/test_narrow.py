"""Products with 4-bit and FP8 weights, and quantised experts, against float64."""

import pytest
import torch
import torch.nn.functional as F

import fusewright as fw
from fusewright.nn.narrow import NarrowLinear
from fusewright.ops.int8 import extensions
from fusewright.ops.narrow.api import narrow_linear
from fusewright.ops.narrow.reference import Before
from fusewright.quant import formats
from fusewright.quant.experts import QuantizedExperts
from fusewright.runtime import decisions

E4M3 = torch.float8_e4m3fn


def drawn(format, outputs, width, device, dtype=torch.float32):
    """A layer with every level in it, and its weight in float64. It is packed here as compressed-tensors describes."""
    torch.manual_seed(0)
    layer = formats.new_layer(format, width, outputs, device, dtype)
    scales = (0.5 + torch.rand(layer.weight_scale.shape)).bfloat16().float() / 64
    if format == "fp8":
        levels = (torch.randn(outputs, width) * 3 ** torch.randint(-5, 4, (outputs, width)).float()).to(E4M3)
        stored = levels.view(torch.uint8)
    elif formats.group_of(format):
        levels = torch.randint(-8, 8, (outputs, width))
        stored = ((levels + 8).view(outputs, -1, 8) << 4 * torch.arange(8)).sum(2).to(torch.int32)
    else:
        stored = levels = torch.randint(-128, 128, (outputs, width), dtype=torch.int8)
    layer.weight.copy_(stored)
    layer.weight_scale.copy_(scales)
    return layer, (levels.double() * scales.repeat_interleave(width // scales.shape[1], 1)).to(device)


def in_fp8(x):
    scales = (x.double().abs().amax(-1, keepdim=True) / 448).log2().ceil().exp2()
    return (x / scales).float().to(E4M3).double() * scales


def check(layer, weight, x, backend):
    bias, record = torch.randn(len(weight), device=x.device, dtype=x.dtype), {}
    found = decisions.recorded(record, narrow_linear, x, layer.weight, layer.weight_scale, bias)
    assert found.dtype is x.dtype and backend in " ".join(record).lower()
    wanted = F.linear(in_fp8(x) if layer.format == "fp8" else x.double(), weight, bias.double())
    rough = 2e-3 if layer.format == "fp8" and x.is_cuda else 1e-5  # Hopper adds FP8 products in fewer bits
    assert (found - wanted).norm() <= max(rough, torch.finfo(x.dtype).eps) * wanted.norm()
    assert torch.equal(found, narrow_linear(x, layer.weight, layer.weight_scale, bias))


@pytest.mark.parametrize("tokens", [(1,), (2,), (3, 7), (130,)], ids=str)
@pytest.mark.parametrize(
    ("format", "outputs", "width"), [("int4/128", 70, 384), ("int4/32", 16, 96), ("int4/40", 5, 40), ("fp8", 48, 80)]
)
def test_against_float64(format, outputs, width, tokens, backend, dtype, device, request):
    if format == "fp8" and backend == "triton":
        request.getfixturevalue("fp8_kernels")
    x = torch.randn(*tokens, 2 * width, device=device, dtype=dtype)[..., :width]
    check(*drawn(format, outputs, width, device, dtype), x, backend)


def check_with_a_step_before(layer, weight, dtype, tokens):
    x, other = (3 * torch.randn(2, tokens, weight.shape[1], device=weight.device)).to(dtype)
    normed = F.rms_norm(x.double(), x.shape[1:], other[0].double() + 1, 0.5)
    for before, rows in (
        (Before("rms_norm", other[0], 0.5, 1.0), normed),
        (Before("swiglu", other), F.silu(x.double()) * other),
    ):
        rows = in_fp8(rows.to(dtype)) if layer.format == "fp8" else rows
        found, wanted = narrow_linear(x, layer.weight, layer.weight_scale, None, before), rows @ weight.T
        assert (found - wanted).norm() <= max(1e-5, 2 * torch.finfo(dtype).eps) * wanted.norm()


@pytest.mark.parametrize("tokens", [1, 3])
def test_a_step_before_the_product(tokens, backend, dtype, device):
    check_with_a_step_before(*drawn("int4/128", 70, 384, device, dtype), dtype, tokens)


@pytest.fixture
def native(device):
    if not extensions.CUDA.is_available():
        pytest.skip("needs an NVIDIA GPU from sm_80")
    with fw.use_backend("native"):
        yield


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("outputs", "width"), [(70, 384), (1, 128), (4096, 14336), (8200, 1152), (40, 28672)])
def test_the_native_kernel(outputs, width, dtype, native, device):
    layer, weight = drawn("int4/128", outputs, width, device, dtype)
    for tokens in (1, 8, 9, 17, 33, 96):
        check(layer, weight, torch.randn(tokens * width + 1, device=device, dtype=dtype)[1:].view(tokens, -1), "native")
    for tokens in (1, 2) if outputs > 1 else ():
        check_with_a_step_before(layer, weight, dtype, tokens)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("outputs", "width"), [(70, 400), (1, 16), (4096, 14336), (8200, 1152), (40, 28672)])
def test_the_native_fp8_kernel(outputs, width, dtype, native, device):
    layer, weight = drawn("fp8", outputs, width, device, dtype)
    for tokens in (1, 8, 9, 16):
        check(layer, weight, torch.randn(tokens * width + 1, device=device, dtype=dtype)[1:].view(tokens, -1), "native")
    for tokens in (1, 3) if outputs > 1 else ():
        check_with_a_step_before(layer, weight, dtype, tokens)
    x = torch.ones(4, width, device=device, dtype=dtype)
    x[0], x[1, -1], x[2, 0] = 0, torch.inf, torch.nan
    found = narrow_linear(x, layer.weight, layer.weight_scale)
    assert not found[0].any() and found[1:3].isnan().all() and found[3].isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["int4/128", "fp8"])
@pytest.mark.parametrize("tokens", [1, 16, 100, 2000])
def test_published_shapes(format, tokens, fp8_kernels, device):
    x = torch.randn(tokens, 4096, device=device, dtype=torch.bfloat16)
    check(*drawn(format, 14336, 4096, device, x.dtype), x, "triton")


def test_nothing_to_multiply_a_wrong_width_and_no_gradient(backend, device):
    layer = NarrowLinear(128, 8, 128, device, torch.float32)
    assert layer(torch.empty(2, 0, 128, device=device)).shape == (2, 0, 8)
    with pytest.raises(ValueError, match="takes 128 features"):
        layer(torch.empty(1, 64, device=device))
    with pytest.raises(NotImplementedError):
        layer(torch.ones(1, 128, device=device, requires_grad=True)).sum().backward()


@pytest.mark.parametrize("tokens", [1, 5, 40])
@pytest.mark.parametrize("format", ["token", "fp8", "int4/32"])
def test_experts_run_together(format, tokens, triton_backend, device):
    (up, first), (down, second) = drawn(format, 4 * 64, 96, device), drawn(format, 4 * 96, 32, device)
    x, weights = torch.randn(tokens, 96, device=device) / 8, torch.rand(tokens, 2, device=device)
    chosen = torch.rand(tokens, 5, device=device).argsort(1)[:, :2]  # 4 drops a choice
    first, second = (F.pad(one.unflatten(0, (4, -1)), (0, 0, 0, 0, 0, 1))[chosen] for one in (first, second))
    gate, value = torch.einsum("tkoi,ti->tko", first, x.double()).chunk(2, 2)
    wanted = torch.einsum("tkoi,tki,tk->to", second, F.silu(gate) * value, weights.double())
    experts = QuantizedExperts(4, "silu", up, down)
    assert (experts(x, chosen, weights) - wanted).norm() <= 1e-5 * wanted.norm()
    if x.is_cuda:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            found = experts(x, chosen, weights)
        graph.replay()
        assert (found - wanted).norm() <= 1e-5 * wanted.norm()
