"""Sizes past 32-bit offsets and past a grid's 65535, which only a GPU can run."""

import pytest
import torch
import torch.nn.functional as F

import fusewright as fw
from fusewright.ops.case import Draw
from fusewright.ops.cases import CASES
from fusewright.testing.oracle import check, evaluate, relative_error

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("triton_backend"), pytest.mark.xdist_group("large")]
ROWS, WIDTH = 524289, 4096  # one row past 2^31 elements


@pytest.fixture(autouse=True)
def room():
    if torch.cuda.get_device_properties(0).total_memory < 48 * 2**30:
        pytest.skip("needs 48 GiB")
    yield
    torch.cuda.empty_cache()


def big(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16).requires_grad_()


def labels(count, classes):
    return torch.randint(classes, (count,), device="cuda")


def vector(width):
    return big(width).detach()


BUILDERS = {
    "rms_norm": lambda: (fw.rms_norm, {"x": big(ROWS, WIDTH)}, {"weight": vector(WIDTH)}),
    "wide rms_norm": lambda: (fw.rms_norm, {"x": big(32769, 65536)}, {}),
    "layer_norm": lambda: (fw.layer_norm, {"x": big(ROWS, WIDTH)}, {"weight": vector(WIDTH), "bias": vector(WIDTH)}),
    "swiglu": lambda: (fw.swiglu, {"gate": big(ROWS, WIDTH), "up": big(ROWS, WIDTH)}, {}),
    "situ_glu": lambda: (fw.situ_glu, {"gate": big(ROWS, WIDTH), "up": big(ROWS, WIDTH)}, {}),
    "attention_residual": lambda: (
        lambda first, **others: fw.attention_residual(first[None], **others),
        {"first": big(ROWS, WIDTH), "partial": big(ROWS, WIDTH)},
        {"query": vector(WIDTH) / 64, "norm_weight": vector(WIDTH)},
    ),
    "wide attention_residual": lambda: (
        lambda first, **others: fw.attention_residual(first[None], **others),
        {"first": big(262145, 8192), "partial": big(262145, 8192)},
        {"query": vector(8192) / 64},
    ),
    "rope": lambda: (
        lambda q, **tables: fw.rope(q, None, **tables)[0],
        {"q": big(ROWS, 32, 1, 128)},
        {"cos": big(1, 128).detach(), "sin": big(1, 128).detach()},
    ),
    "cross_entropy": lambda: (
        fw.cross_entropy,
        {"input": big(ROWS, WIDTH), "target": labels(ROWS, WIDTH)},
        {"reduction": "none"},
    ),
    "linear_cross_entropy": lambda: (
        fw.linear_cross_entropy,
        {"input": big(ROWS, 16), "target": labels(ROWS, WIDTH)},
        {"linear_weight": big(WIDTH, 16).detach(), "reduction": "none", "memory_budget": 2**34},
    ),
    "linear_log_probs, inside the product": lambda: (
        lambda **arguments: fw.linear_log_probs(**arguments).log_probs,
        {"input": big(ROWS, 512), "target": labels(ROWS, WIDTH)},
        {"linear_weight": big(WIDTH, 512).detach() / 16, "memory_budget": 2**34},
    ),
    "attention": lambda: (
        fw.attention,
        {name: big(4097, 128, heads, 128).transpose(1, 2) for name, heads in (("q", 32), ("k", 8), ("v", 8))},
        {"causal": True, "window": 100, "sinks": vector(32)},
    ),
    "clamped_swiglu": lambda: (fw.clamped_swiglu, {"x": big(ROWS, WIDTH)}, {}),
    "group_norm": lambda: (fw.group_norm, {"x": big(ROWS, 4, 1024)}, {"num_groups": 2}),
    "routed_experts": lambda: (
        fw.routed_experts,
        {"x": big(ROWS, WIDTH), "indices": labels(ROWS, 4)[:, None], "weights": big(ROWS, 1).detach()},
        {"up_weight": big(4, 128, WIDTH).detach() / 64, "down_weight": big(4, WIDTH, 64).detach()},
    ),
    "jsd": lambda: (fw.jsd, {"input": big(ROWS, WIDTH), "target": big(ROWS, WIDTH).detach()}, {"reduction": "none"}),
    "linear_jsd": lambda: (
        fw.linear_jsd,
        {"student_input": big(ROWS, 16), "teacher_input": big(ROWS, 16).detach()},
        {f"{side}_weight": big(WIDTH, 16).detach() / 4 for side in ("student", "teacher")}
        | {"reduction": "none", "memory_budget": 2**35},
    ),
}


@pytest.mark.parametrize("name", BUILDERS)
def test_last_rows_past_two_to_the_31(name):
    function, inputs, options = BUILDERS[name]()
    upstream = torch.randn_like(function(**inputs, **options))
    found = evaluate(function, inputs, options, [upstream])
    tail = {key: value[-3:].detach().requires_grad_(value.requires_grad) for key, value in inputs.items()}
    with fw.use_backend("torch"):
        wanted = evaluate(function, tail, options, [upstream[-3:]])
    for key, value in wanted.items():
        assert relative_error(found[key][-3:], value.float()) < 0.01, key


def test_embedding_past_two_to_the_31():
    weight, ids = big(ROWS, WIDTH), torch.arange(ROWS, device="cuda").flip(0)
    upstream = torch.randn_like(weight)
    (grad,) = torch.autograd.grad(fw.embedding(ids, weight), weight, upstream)
    assert torch.equal(grad[[0, -1]], upstream[[-1, 0]])


def test_weight_gradient_sums_every_row_past_two_to_the_31():
    x, weight = big(ROWS, WIDTH).detach(), big(WIDTH)
    upstream = torch.zeros_like(x)
    upstream[-1] = 1
    (grad,) = torch.autograd.grad(fw.rms_norm(x, weight), weight, upstream)
    assert relative_error(grad, F.rms_norm(x[-1].float(), (WIDTH,), eps=1e-6)) < 0.005


@pytest.mark.parametrize("name", ["rms_norm 8192x1024", "rope 8x4096 heads=32+8 size=128"])
def test_many_rows_for_each_program(name, device):
    check(next(case for case in CASES if str(case) == name), Draw(device, torch.bfloat16))


def test_loss_gradients_stay_as_accurate_as_stock_over_many_chunks(device):
    """Ten times the benchmark's tokens. The reference is float32, in slices that are summed in float32."""
    draw = Draw(device, torch.bfloat16)
    x, weight, target = draw.leaf(81920, 1024), draw.leaf(32768, 1024, std=1 / 32), draw.labels(81920, 32768)
    wide = [tensor.detach().float().requires_grad_() for tensor in (x, weight)]
    for rows in torch.arange(81920, device=device).split(8192):
        (F.cross_entropy(wide[0][rows] @ wide[1].T, target[rows], reduction="sum") / 81920).backward()
    stock = torch.autograd.grad(F.cross_entropy((x @ weight.T).float(), target), (x, weight))
    ours = torch.autograd.grad(fw.linear_cross_entropy(x, weight, target), (x, weight))
    tiled = torch.autograd.grad(-fw.linear_log_probs(x, weight, target).log_probs.mean(), (x, weight))
    for mine, theirs, exact in zip(ours + tiled, 2 * stock, 2 * wide, strict=True):
        assert relative_error(mine, exact.grad) <= 1.25 * relative_error(theirs, exact.grad)
