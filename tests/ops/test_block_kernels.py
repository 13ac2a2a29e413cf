"""The block's own kernels, against float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fusewright.ops.block.batch import Batch
from fusewright.ops.projection.description import Dense, FourBit, Lora, Projection
from fusewright.ops.projection.tape import Gradients, Tape

intervals = pytest.importorskip("fusewright.ops.attention.intervals")
lora = pytest.importorskip("fusewright.ops.projection.lora")
products = pytest.importorskip("fusewright.ops.projection.products")
pytestmark = pytest.mark.usefixtures("triton_backend")
GPU = torch.cuda.is_available()
DTYPES = [torch.float32, *[torch.bfloat16, torch.float16] * GPU]
TOLERANCES = {torch.float32: 2e-5, torch.float16: 1.5e-3, torch.bfloat16: 1e-2}


def assert_near(found, wanted, dtype):
    for ours, exact in zip(found, wanted, strict=True):
        assert (ours.double() - exact).norm() <= TOLERANCES[dtype] * exact.norm() + 1e-6


def mask_of(kind, length, device):
    key = torch.arange(length, device=device)
    causal, real = key <= key[:, None], key < torch.tensor([[length], [1], [length // 3]], device=device)
    document = torch.bucketize(key, torch.tensor([1, 2, length // 2], device=device), right=True)
    return {
        "right": causal & real[:, None],
        "left": causal & real.flip(1)[:, None],
        "packed": (causal & (document == document[:, None]))[None],
        "a window of 1": torch.eye(length, dtype=torch.bool, device=device)[None],
        "window": causal & (key > key[:, None] - 37) & real[:, None],
        "both ways": real[:, None].expand(-1, length, -1),
    }[kind]


def check_attention(mask, heads, shared, size, dtype, std=1.0, causal=False, cudnn=False):
    torch.manual_seed(0)
    batch = Batch(*mask.shape[:2], mask.device) if causal else Batch.of_mask(mask, None, True)
    rows, scale = intervals.CausalRows(batch.rows, batch.length), size**-0.5
    joined = (std * torch.randn(batch.count, heads + 2 * shared, size, device=mask.device)).to(dtype)
    q, k, v = joined.split([heads, shared, shared], 1)
    grad = torch.randn_like(q).contiguous()
    assert batch.has_runs and (causal and rows.suit_cudnn(size, dtype, q.device)) == cudnn
    seen = rows if cudnn else batch.bounds
    call = intervals.Call(intervals.AttentionOptions(scale), seen, q, k, v)
    out, lse = call.forward()
    found = out, *call.backward(out, lse, grad)[:3]

    leaves = [x.double().requires_grad_() for x in (q, k, v)]
    q, k, v = (batch.padded(x[None]).transpose(1, 2).repeat_interleave(heads // x.shape[1], 1) for x in leaves)
    weights = (q @ k.mT * scale).masked_fill(~mask[:, None], -1e300).softmax(3) * mask[:, None]
    wanted = batch.flat((weights @ v).transpose(1, 2))[0]
    exact = wanted, *torch.autograd.grad(wanted, leaves, grad.double())
    for ours, right in zip(found, exact, strict=True):  # with one key, two of the gradients are zero but for rounding
        assert (ours - right).norm() <= TOLERANCES[dtype] * std**2 * max(right.norm(), exact[3].norm() / 4)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("kind", ["right", "left", "packed", "a window of 1", "window", "both ways"])
def test_attention_under_each_mask(kind, dtype, device):
    check_attention(mask_of(kind, 700 if GPU else 90, device), *((4, 2, 64) if GPU else (2, 1, 16)), dtype)


@pytest.mark.parametrize("dtype", DTYPES[-2:], ids=str)
@pytest.mark.parametrize(("heads", "shared", "size"), [(3, 1, 12), (2, 2, 80), (4, 1, 128), (2, 1, 256)])
def test_attention_at_each_head_size(heads, shared, size, dtype, device):
    check_attention(mask_of("right", 333 if GPU else 11, device), heads, shared, size, dtype)


def test_attention_with_very_large_scores(device):
    check_attention(mask_of("left", 40, device), 2, 1, 16, torch.float32, std=20.0)


@pytest.mark.parametrize("length", [33, pytest.param(1024, marks=pytest.mark.gpu)])
def test_causal_rows(length, device):
    mask, is_hopper = torch.ones(2, length, length, dtype=torch.bool, device=device).tril(), GPU
    is_hopper = is_hopper and torch.cuda.get_device_capability() == (9, 0)
    check_attention(mask, 4, 2, 64, DTYPES[GPU], causal=True, cudnn=is_hopper and length == 1024)


@given(st.integers(0, 2**31), st.integers(1, 9), st.booleans())
def test_a_batch_gives_its_mask_again(seed, window, reads_all):
    generator, key = torch.Generator().manual_seed(seed), torch.arange(9)
    real, read = torch.rand(2, 3, 9, generator=generator) < torch.tensor([0.7, 0.2])[:, None, None]
    mask = (key <= key[:, None]) & (key > key[:, None] - window) & real[:, None]
    batch = Batch.of_mask(
        mask.to("cuda" if GPU else "cpu"), None if reads_all else read.to("cuda" if GPU else "cpu"), True
    )
    order = torch.arange(27) if batch.order is None else batch.order.cpu().long()
    assert sorted(order.tolist()) == (real | read | reads_all).flatten().nonzero()[:, 0].tolist()
    if not batch.has_runs:  # padding that counts lies between real tokens
        assert (~real & (read | reads_all) & (real.cumsum(1) > 0) & (real.flip(1).cumsum(1).flip(1) > 0)).any()
        return
    wanted, token = torch.block_diag(*mask)[order][:, order], torch.arange(batch.count)
    (first, last), (earliest, latest) = batch.bounds.cpu().mT[..., None]
    assert torch.equal((token >= first) & (token < last), wanted)
    assert torch.equal((token >= earliest) & (token < latest) & wanted.any(1), wanted.T)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("rank", "widths"), [(16, (256, 64, 64)), (3, (130, 7)), (100, (48,)), (32, (16, 16))])
def test_products_with_float32_adapters(rank, widths, dtype, device):
    def random(*shape, dtype=torch.float32):
        return (torch.randn(shape, device=device) / shape[-1] ** 0.5).to(dtype).requires_grad_()

    torch.manual_seed(0)
    rows, inputs = 1100 if GPU else 70, 592 if rank % 16 == 0 else 67
    layers = [
        Projection(Dense(random(width, inputs, dtype=dtype)), random(width, dtype=dtype), Lora(*pair, 0.7))
        for width in widths
        for pair in [(random(rank, inputs), random(width, rank))]
    ]
    x, grad = 8 * random(rows, inputs, dtype=dtype).detach(), random(rows, sum(widths), dtype=dtype).detach()
    leaves = [tensor for layer in layers for tensor in (layer.weight.matrix, layer.bias, *layer.lora[:2])]
    group, tape, grads = products.Products("", layers, dtype), Tape({}, True), Gradients(set(map(id, leaves)))
    with torch.no_grad():
        found = [group.forward(x, tape), group.grad_input(grad, tape)]
        group.grad_weight(grad, x, tape, grads)
    x, *exact = (tensor.detach().double().requires_grad_() for tensor in (x, *leaves))
    parts = [exact[start : start + 4] for start in range(0, len(exact), 4)]
    y = torch.cat([x @ weight.T + bias + 0.7 * x @ down.T @ up.T for weight, bias, down, up in parts], 1)
    wanted = y, *torch.autograd.grad(y, [x, *exact], grad.double())
    assert_near([*found, *(grads.found[id(leaf)] for leaf in leaves)], wanted, dtype)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_dropout_is_independent_and_the_same_in_each_kernel(dtype, device):
    torch.manual_seed(0)
    rows, width, rate = 2000 if GPU else 200, 512, 0.25
    one = Lora(torch.ones(16, width, device=device), torch.ones(8, 16, device=device), 1.0, rate)
    adapters, x = lora.Adapters("", [one, one], [0, 8], dtype), torch.randn(rows, width, device=device).to(dtype)
    seeds, masks = adapters.draw(x), []
    for member in range(2):
        dlow = x.new_zeros(rows, 32)
        dlow[:, 16 * member] = 1
        masks.append((adapters.grad_input(dlow, seeds) != 0).double())
    dlow = torch.randn(rows, 32, device=device).to(dtype)
    dropped = [x * mask / (1 - rate) for mask in masks]
    assert_near(adapters.low(x, seeds)[:, ::16].T, [one.sum(1) for one in dropped], dtype)
    wanted = [part.T @ one for part, one in zip(dlow.double().chunk(2, 1), dropped, strict=True)]
    assert_near(adapters.grad_downs(x, dlow, seeds), wanted, dtype)

    a, b = ((mask - (1 - rate)) / (rate * (1 - rate)) ** 0.5 for mask in masks)
    for product in (a, a * b, a[1:] * a[:-1], a[:, 1:] * a[:, :-1], a[1:, 1:] * a[1:, :-1] * a[:-1, 1:] * a[:-1, :-1]):
        assert product.mean().abs() < 4 / product.numel() ** 0.5
    for axis in (0, 1):
        assert a.mean(axis).std().item() * a.shape[axis] ** 0.5 == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize(("kind", "block"), [("nf4", 64), ("fp4", 64), ("nf4", 256)])
def test_four_bit_weights_expand_as_bitsandbytes_does(kind, block, double, device):
    functional = pytest.importorskip("bitsandbytes.functional")
    weight = torch.randn(300, 72, device=device)
    packed, state = functional.quantize_4bit(weight, blocksize=block, quant_type=kind, compress_statistics=double)
    outer = (state.state2.code, state.state2.absmax, state.offset, state.state2.blocksize) if double else ()
    FourBit((300, 72), packed, state.code, state.absmax, block, *outer).write(weight)
    torch.testing.assert_close(weight, functional.dequantize_4bit(packed, state), rtol=1e-5, atol=1e-6)
