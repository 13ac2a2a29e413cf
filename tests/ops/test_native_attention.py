"""Attention's Hopper kernels, on calls of many tiles. test_attention.py has the edge cases, for every backend."""

import random
import shutil
from itertools import accumulate

import pytest
import torch

import fusewright as fw
from fusewright.ops.attention.cases import attention_case
from fusewright.ops.case import Draw
from fusewright.ops.int8 import oracle as int8_oracle
from fusewright.ops.int8.attention.cases import attention_case as int8_case
from fusewright.testing.oracle import check, check_inference, evaluate
from tests.support.processes import assert_sanitized

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("native_attention")]


def check_native(case, draw, **changes):
    inputs = case.inputs(draw)
    inputs |= {name: change(inputs[name].detach()).requires_grad_() for name, change in changes.items()}
    assert fw.explain(fw.attention, **inputs, **case.options).backend == "native"
    check(case, draw, inputs=inputs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("size", "v"), [(64, 64), (128, 128), (40, 8), (80, 80), (96, 64), (64, 128)])
@pytest.mark.parametrize(("heads", "shared"), [(12, 12), (14, 2), (12, 2), (16, 4), (16, 1)])
def test_each_head_size_and_group(heads, shared, size, v, dtype, device):
    bounds = tuple(accumulate([300, 1, 0, 77, 700, 5, 130], initial=2))
    options = {"causal": True, "cu_seqlens": bounds, "sinks": True, "v": v}
    check_native(attention_case(1, heads, shared, 1220, 1220, size, **options), Draw(device, dtype))


@pytest.mark.parametrize("seed", range(24))
def test_any_mask(seed, device):
    pick = random.Random(seed).choice
    shape = pick([1, 3]), *pick([(8, 8), (8, 2), (24, 3)]), pick([17, 256, 777]), pick([65, 256, 777]), pick([64, 128])
    options = {"causal": pick([True, False]), "padding": pick(["left", "right", "holes"]), "real": 0.7}
    check_native(attention_case(*shape, window=pick([3, 100, 9999]), **options), Draw(device, torch.bfloat16))


@pytest.mark.parametrize("size", [64, 128])
def test_many_items_for_each_block_give_the_same_bits_each_time(size, device):
    case = attention_case(1, 32, 8, 4100, 4100, size, causal=True, documents=9)
    check_native(case, draw := Draw(device, torch.bfloat16))
    call = fw.attention, case.inputs(draw), case.options, [draw.normal(1, 32, 4100, size)]
    first = evaluate(*call)
    for _ in range(20):
        torch.testing.assert_close(evaluate(*call), first, rtol=0, atol=0)


def test_layouts_that_the_copy_engine_cannot_address(device):
    def shifted(x):
        flat = torch.cat([x.new_zeros(1), x.transpose(1, 2).flatten()])
        return flat[1:].view(x.transpose(1, 2).shape).transpose(1, 2)

    case = attention_case(1, 4, 2, 200, 200, 64, causal=True)
    check_native(case, Draw(device, torch.bfloat16), q=shifted, v=shifted)
    check_native(case, Draw(device, torch.bfloat16), k=lambda k: k[:, :, :1].expand_as(k))


@pytest.mark.parametrize(
    ("tokens", "size", "options", "wanted"),
    [
        (4096, 128, {}, "native"),
        (2048, 128, {}, "sdpa"),
        (32768, 128, {}, "sdpa"),
        (32768, 128, {"documents": 9}, "native"),
        (2048, 128, {"documents": 9, "softcap": 9.0}, "triton"),
        (2048, 256, {"documents": 9}, "triton"),
    ],
)
def test_the_choice_once_it_is_built(tokens, size, options, wanted, device):
    check_native(attention_case(1, 1, 1, 9, 9, 64), draw := Draw(device, torch.bfloat16))
    case = attention_case(1, 32, 8, tokens, tokens, size, causal=True, **options)
    with fw.use_backend(None):
        assert fw.explain(fw.attention, **case.inputs(draw), **case.options).backend == wanted


def test_compiles_as_one_graph_and_replays(device):
    case, draw = attention_case(1, 8, 2, 300, 300, 64, causal=True, documents=3), Draw(device, torch.bfloat16)
    torch.compiler.reset()
    check(case, draw, function=torch.compile(fw.attention, backend="aot_eager", fullgraph=True))
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        call = fw.attention, case.inputs(draw), case.options, [draw.normal(1, 8, 300, 64)]
        evaluate(*call)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            captured = evaluate(*call)
        for edge in (7, 150):
            call[1]["cu_seqlens"][1] = edge
            graph.replay()
            torch.testing.assert_close(captured, evaluate(*call), rtol=0, atol=0)


@pytest.mark.builds
@pytest.mark.skipif(shutil.which("compute-sanitizer") is None, reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_under_the_sanitizer(tool):
    assert_sanitized(tool, "attention", "native")


@pytest.mark.parametrize(
    ("shape", "causal"),
    [((3, 8, 2, 515, 515, 128), True), ((2, 6, 2, 512, 701, 64), True), ((2, 4, 4, 600, 77, 64), False)],
)
def test_a_prefill_over_an_int8_cache(shape, causal, device):
    case, draw = int8_case(*shape, causal=causal), Draw(device, torch.bfloat16)
    assert fw.explain(fw.int8_attention, **case.inputs(draw), causal=causal).backend == "native"
    check_inference(case, draw)


@pytest.mark.parametrize(("q", "k", "v"), [(1e20, 1e-20, 1e25), (1e-20, 1e20, 1e-25), (0.0, 1e-30, 1.0), (1, 1, 1)])
def test_a_prefill_whose_scales_are_beyond_float16(q, k, v, device):
    case = int8_case(3, 4, 2, 515, 515, 128, causal=True)
    inputs = case.inputs(Draw(device, torch.bfloat16))
    rising = torch.logspace(-2, 0.15, 515, device=device)  # so that later tiles pass the earlier ones' highest score
    apart = torch.tensor([1e-6, 1, 1e6], device=device)[:, None, None]
    inputs["q"] = (inputs["q"] * q * apart[..., None]).bfloat16()
    inputs["k_scale"], inputs["v_scale"] = inputs["k_scale"] * k * rising / apart, inputs["v_scale"] * v * apart
    assert int8_oracle.attention(fw.int8_attention(**inputs, causal=True), **inputs, causal=True) <= 1
