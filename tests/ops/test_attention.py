"""`attention` on each backend."""

import sys
from itertools import accumulate
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import fusewright as fw
from fusewright.ops.attention import bounds, choice, reference
from fusewright.ops.attention.api import ATTENTION
from fusewright.ops.attention.cases import CASES, attention_case, masked_sdpa
from fusewright.ops.case import Draw
from fusewright.runtime.dispatch import forced_backend
from fusewright.testing.oracle import check, evaluate, relative_error, widened
from tests.support.blocks import largest_tensor

TESTED = [case for case in CASES if case.use == "test"]
RAGGED = [
    attention_case(3, 4, 2, 9, 9, 16, causal=True, padding="right"),
    attention_case(3, 4, 2, 9, 9, 16, causal=True, padding="holes"),
    attention_case(1, 2, 2, 12, 12, 16, causal=True, cu_seqlens=(2, 6, 6, 9)),
]
EVERYTHING = attention_case(2, 4, 2, 40, 40, 16, causal=True, padding="left", window=9, sinks=True, softcap=2.0)
GPU = torch.cuda.is_available()


@pytest.fixture(params=["native", "triton", "sdpa", "torch", "torch in tiles"])
def draw(request, device, monkeypatch):
    if needed := {"native": "native_attention", "triton": "triton_backend"}.get(request.param):
        request.getfixturevalue(needed)
    if request.param == "torch in tiles":
        monkeypatch.setattr(reference, "MOST_SCORES", 1)
        monkeypatch.setattr(reference, "_LEAST_QUERIES", 4)
    with fw.use_backend(request.param.split()[0]):
        yield Draw(device, torch.bfloat16 if GPU else torch.float32)


@pytest.mark.parametrize("case", TESTED, ids=str)
def test_against_float64(case, draw):
    check(case, draw)
    lacking = {"native": ["mask=", "softcap", "v="], "triton": ["mask="], "sdpa": ["sinks", "softcap"], "torch": []}
    lacks = lacking[forced_backend()]
    found = fw.explain(case.function, **case.inputs(draw), **case.options).backend
    assert (found == forced_backend()) != any(word in str(case) for word in lacks)


@pytest.mark.parametrize("name", ["varlen", "flash_attn"])
def test_the_names_of_former_backends_leave_the_choice_open(name, device):
    with fw.use_backend(name):
        check(RAGGED[0], Draw(device, torch.bfloat16))


@pytest.mark.parametrize("case", TESTED, ids=str)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_the_automatic_choice_in_each_dtype(case, device, dtype):
    check(case, Draw(device, dtype))


@given(
    st.integers(1, 4),
    st.integers(2, 12),
    st.integers(2, 12),
    st.booleans(),
    st.sampled_from(["left", "right", "holes"]),
    st.integers(1, 14),
)
def test_any_padding(draw, batch, queries, keys, causal, padding, window):
    case = attention_case(batch, 2, 1, queries, keys, 16, causal=causal, padding=padding, real=0.7, window=window)
    inputs = case.inputs(draw)
    found, wanted = (function(**inputs, **case.options) for function in (fw.attention, masked_sdpa))
    torch.testing.assert_close(found, wanted, **({"rtol": 0.02, "atol": 0.02} if draw.dtype is torch.bfloat16 else {}))


@given(
    st.lists(st.sampled_from([0, 1, 5, 70, 140]), min_size=1, max_size=4), st.booleans(), st.sampled_from([1, 66, 999])
)
def test_any_documents(triton_backend, device, lengths, causal, window):
    edges = tuple(accumulate(lengths, initial=3))
    shape = 1, 2, 1, edges[-1] + 2, edges[-1] + 2, 16
    case = attention_case(*shape, causal=causal, cu_seqlens=edges, window=window, sinks=True)
    assert_near_float64(
        case.inputs(draw := Draw(device, torch.float32)), case.options, draw.normal(*shape[:2], *shape[4:])
    )


@given(st.lists(st.integers(0, 4), min_size=2, max_size=6), st.integers(1, 3), st.booleans())
def test_the_bounds_of_documents_are_the_rows_and_columns_of_their_mask(lengths, after, causal):
    edges = torch.tensor(lengths).cumsum(0)
    token = torch.arange(int(edges[-1]) + after)
    document = torch.bucketize(token, edges, right=True)
    mask = (document == document[:, None]) & (document > 0) & (document < len(edges))
    mask = mask.tril() if causal else mask
    first, last = bounds.of_documents(edges, len(token), causal)[..., None].unbind(1)
    assert torch.equal((first <= token) & (token < last), torch.cat([mask, mask.T])) and (first <= last).all()


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=1, max_size=4))
def test_the_bounds_of_padded_rows_are_the_rows_and_columns_of_their_mask(spans):
    real = torch.tensor([[begin <= place < end for place in range(5)] for begin, end in spans])
    mask, token = torch.block_diag(*(real[:, None] & real[..., None]).int()).tril() > 0, torch.arange(real.numel())
    first, last = bounds.of_padded_rows(real, True)[..., None].unbind(1)
    assert torch.equal((first <= token) & (token < last), torch.cat([mask, mask.T])) and (first <= last).all()


@pytest.mark.parametrize(("size", "v"), [(64, 64), (80, 80), (96, 64), (192, 128), (256, 256), (72, 8)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16] if GPU else [torch.float32], ids=str)
def test_head_sizes_with_every_option(triton_backend, device, dtype, size, v):
    tokens = 700 if GPU else 20
    options = {"causal": True, "window": tokens // 2, "sinks": True, "softcap": 3.0, "v": v}
    check(attention_case(2, 4 if GPU else 1, 1, tokens, tokens, size, **options), Draw(device, dtype))


@pytest.mark.parametrize("sink", [-torch.inf, -1e4, 1e4])
@pytest.mark.parametrize("score", [-1e4, 1e4])
def test_very_large_and_very_negative_scores(draw, score, sink):
    inputs = attention_case(2, 2, 1, 70, 70, 16, padding="left", sinks=True).inputs(draw)
    inputs["q"].detach()[..., 0], inputs["k"].detach()[..., 0] = 128, score / 16
    inputs["sinks"].detach().fill_(sink)
    found = evaluate(fw.attention, inputs, {"causal": True}, [upstream := draw.normal(2, 2, 70, 16)])
    wanted = evaluate(masked_sdpa, widened(inputs, torch.float64), {"causal": True}, [upstream])
    assert all(value.isfinite().all() for value in found.values())
    assert all(relative_error(found[name], wanted[name]) < 0.02 for name in ("output 0", "gradient of v"))


def test_the_torch_backend_holds_no_whole_matrix_and_has_second_derivatives(monkeypatch):
    monkeypatch.setattr(reference, "MOST_SCORES", 2**14)
    case = attention_case(1, 2, 1, 512, 512, 4, causal=True, window=40, sinks=True, softcap=3.0)
    inputs, found = case.inputs(Draw(torch.device("cpu"), torch.float64)), []
    saved = []
    with (
        largest_tensor() as largest,
        torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x),
    ):
        fw.attention(**inputs, **case.options).sum().backward()
    assert largest.elements < 2**12 + 2**11 and sum(x.numel() for x in saved) < 2**15
    for function in (fw.attention, masked_sdpa):
        (grad,) = torch.autograd.grad(function(**inputs, **case.options).square().sum(), inputs["q"], create_graph=True)
        found.append(torch.autograd.grad(grad.square().sum(), list(inputs.values())))
    torch.testing.assert_close(*found)


def test_tiles_compile_and_refuse_a_mask_that_has_changed(monkeypatch):
    monkeypatch.setattr(reference, "MOST_SCORES", 1)
    case, draw = attention_case(1, 2, 1, 40, 40, 8, mask="bool", sinks=True), Draw(torch.device("cpu"), torch.float32)
    torch.compiler.reset()
    check(case, draw, function=torch.compile(fw.attention, backend="aot_eager", fullgraph=True))
    y = fw.attention(**(inputs := case.inputs(draw)))
    inputs["mask"].fill_(True)
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


def test_the_kernels_dropout_against_the_mask_that_was_drawn(triton_backend, device):
    draw, options = Draw(device, torch.float32), {"causal": True, "softcap": 2.0, "dropout": 0.3}
    inputs = attention_case(2, 2, 1, 16, 16, 16, sinks=True).inputs(draw)
    ones, upstream = torch.eye(16, device=device).expand(2, 1, 16, 16), [draw.normal(2, 2, 16, 16)]
    torch.manual_seed(0)
    kept = fw.attention(**inputs | {"v": ones}, **options) > 0
    torch.manual_seed(0)
    found = evaluate(fw.attention, inputs, options, upstream)

    def dropped(v, dropout, **others):
        return masked_sdpa(v=ones.double(), **others) * kept / (1 - dropout) @ v

    wanted = evaluate(dropped, widened(inputs, torch.float64), options, upstream)
    torch.testing.assert_close(found, wanted, check_dtype=False, atol=1e-4, rtol=1e-4)
    assert 0.6 < kept.sum() / (4 * 136) < 0.8 and not torch.equal(kept[0, 0], kept[0, 1])


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"window": 300, "sinks": True}, {"documents": 5}], ids=str)
def test_the_bits_repeat_in_deterministic_mode(device, options):
    case, draw = attention_case(1, 8, 2, 2048, 2048, 64, causal=True, **options), Draw(device, torch.bfloat16)
    call = fw.attention, case.inputs(draw), case.options, [draw.normal(1, 8, 2048, 64)]
    torch.use_deterministic_algorithms(True)
    try:
        torch.testing.assert_close(evaluate(*call), evaluate(*call), rtol=0, atol=0)
        assert fw.explain(fw.attention, **call[1], **case.options).backend in ("native", "triton")
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.gpu
def test_packed_documents_never_make_the_host_wait(device):
    case, draw = (
        attention_case(1, 8, 2, 512, 512, 64, causal=True, documents=5, window=30),
        Draw(device, torch.bfloat16),
    )
    call = fw.attention, case.inputs(draw), case.options, [draw.normal(1, 8, 512, 64)]
    wanted = evaluate(*call)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = evaluate(*call)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(found, wanted)


def test_two_queries_and_five_keys_align_with_the_last_keys(draw):
    zeros, values = draw.normal(1, 1, 5, 8) * 0, torch.eye(8, device=draw.device, dtype=draw.dtype)[None, None, :5]
    assert (fw.attention(zeros[:, :, :2], zeros, values, causal=True)[0, 0] > 0).sum(1).tolist() == [4, 5]


def test_a_row_of_padding_gives_zeros_and_zero_gradients(draw):
    inputs = attention_case(2, 2, 1, 6, 6, 16).inputs(draw)
    real = torch.tensor([[0] * 6, [0, 0, 1, 1, 1, 0]], device=draw.device)
    for causal in (False, True):
        found = evaluate(fw.attention, inputs, {"padding_mask": real, "causal": causal}, [draw.normal(2, 2, 6, 16)])
        assert all(not value[0].any() and value[1].any() and value.isfinite().all() for value in found.values())
        assert not found["gradient of k"][1, :, [0, 1, 5]].any()


def test_the_dtypes_minimum_hides_a_key_as_minus_infinity_does(device):
    inputs = attention_case(2, 2, 1, 6, 6, 16, mask="bool").inputs(Draw(device, torch.float32))
    floats = torch.where(inputs["mask"], 0, torch.finfo(torch.float32).min)
    torch.testing.assert_close(fw.attention(**inputs | {"mask": floats}), fw.attention(**inputs))


@pytest.mark.parametrize("case", RAGGED, ids=str)
def test_one_plan_serves_many_calls_without_waiting_again(case, draw):
    inputs = case.inputs(draw)
    heads = [inputs.pop(name) for name in "qkv"]
    plan = fw.prepare_attention(len(heads[0]), heads[0].shape[2], heads[1].shape[2], draw.device, causal=True, **inputs)
    with torch.inference_mode():
        first = fw.attention(*heads, plan=plan)
    with mock.patch("fusewright.ops.attention.pattern.Pattern._runs"):
        second = fw.attention(*heads, plan=plan)
    second.sum().backward()
    assert torch.equal(first, second) and torch.equal(first, fw.attention(*heads, causal=True, **inputs))


@pytest.mark.parametrize("case", RAGGED, ids=str)
def test_other_layouts_frozen_inputs_broadcast_gradients_and_checkpointing(case, draw):
    inputs = case.inputs(draw)
    inputs["q"] = inputs["q"].detach().mT.contiguous().mT.requires_grad_()
    inputs["k"] = torch.cat([inputs["k"].detach()] * 2, 3)[..., 1:17]
    upstream = [torch.full((), 0.5, device=draw.device).expand(inputs["q"].shape)]
    check(
        case,
        draw,
        inputs=inputs,
        upstream=upstream,
        function=lambda **kw: checkpoint(fw.attention, use_reentrant=False, **kw),
    )


def test_dropout_keeps_the_mean_and_the_backward_pass_drops_the_same_weights(draw):
    zeros, v = (
        draw.normal(2, 2, 256, 16) * 0,
        torch.ones(2, 2, 256, 16, device=draw.device, dtype=draw.dtype).requires_grad_(),
    )
    real = torch.arange(256, device=draw.device) < torch.tensor([[256], [100]], device=draw.device)
    y = fw.attention(zeros, zeros, v, padding_mask=real, dropout=0.5).float()
    assert abs(y.mean() - 1) < 0.02 and y.std() > 0.03
    torch.testing.assert_close(torch.autograd.grad(y.sum(), v)[0].float().sum(), y.sum(), rtol=1e-3, atol=0)


@pytest.mark.parametrize("shape", [(0, 2, 2, 3, 3, 8), (2, 2, 2, 0, 3, 8), (2, 2, 1, 3, 0, 8)])
def test_nothing_to_attend_to(device, shape):
    case = attention_case(*shape, causal=True, padding="right")
    found = evaluate(
        fw.attention,
        case.inputs(Draw(device, torch.float32)),
        case.options,
        [torch.ones(shape[0], 2, shape[3], 8).to(device)],
    )
    assert not any(value.any() for value in found.values())


def assert_near_float64(inputs, options, upstream):
    found = evaluate(fw.attention, inputs, options, [upstream])
    for name, wanted in evaluate(masked_sdpa, widened(inputs, torch.float64), options, [upstream]).items():
        assert relative_error(found[name], wanted) < 0.03, name


def test_one_shape_with_upstream_gradients_in_several_layouts(device):
    draw = Draw(device, torch.bfloat16)
    inputs = attention_case(2, 4, 2, 40, 40, 64).inputs(draw)
    for upstream in (
        draw.normal(2, 4, 40, 64),
        draw.normal(2, 40, 4, 64).transpose(1, 2),
        draw.normal(64).expand(2, 4, 40, 64),
    ):
        assert_near_float64(inputs, {"causal": True}, upstream)


def test_very_low_logits_under_a_mask_with_half_a_tile_of_keys(device):
    draw = Draw(device, torch.bfloat16)
    inputs = attention_case(1, 2, 2, 192, 192, 64, mask="bool").inputs(draw)
    inputs["q"].detach()[..., 0], inputs["k"].detach()[..., 0] = 32, -32
    assert all(
        value.isfinite().all() for value in evaluate(fw.attention, inputs, {}, [draw.normal(1, 2, 192, 64)]).values()
    )
    inputs["q"].detach()[..., 0], inputs["k"].detach()[..., 0] = 1, 1
    assert_near_float64(inputs, {}, draw.normal(1, 2, 192, 64))


def test_a_float32_bias_is_not_rounded_and_keeps_its_gradient_and_nan(device):
    q, k, v = attention_case(1, 2, 2, 300, 300, 16).inputs(Draw(device, torch.bfloat16)).values()
    bias = (0.7 * torch.arange(300, device=device)).requires_grad_()
    with torch.no_grad():
        plan = fw.prepare_attention(1, 300, 300, device, causal=True, mask=bias)
    found = fw.attention(q, k, v, plan=plan)
    assert relative_error(found, masked_sdpa(q.double(), k.double(), v.double(), True, mask=bias.double())) < 0.004
    assert torch.autograd.grad(found.sum(), bias)[0].any()
    assert fw.attention(q, k, v, mask=bias * torch.nan).isnan().all()


def test_autocast(device):
    inputs = RAGGED[0].inputs(Draw(device, torch.float32))
    with torch.autocast(device.type, torch.bfloat16):
        found = fw.attention(**inputs | {"v": inputs["v"].bfloat16()}, causal=True)
    assert found.dtype is torch.bfloat16
    torch.testing.assert_close(found.float(), masked_sdpa(**inputs, causal=True), rtol=0.03, atol=0.03)


@pytest.mark.parametrize("case", [TESTED[1], *RAGGED, TESTED[17], EVERYTHING], ids=str)
def test_compiles_as_one_graph(case, device):
    torch.compiler.reset()
    function = torch.compile(
        fw.attention, backend="inductor" if device.type == "cuda" else "aot_eager", fullgraph=True, dynamic=True
    )
    check(case, Draw(device, torch.bfloat16), function=function)


def test_the_choice_puts_no_guard_on_a_whole_rows_length():
    class Attend(torch.nn.Module):
        def forward(self, q):
            return fw.attention(q, q, q, causal=True)

    shapes = {"q": {2: torch.export.Dim("tokens", min=32)}}
    with mock.patch.object(choice, "triton_refusal", return_value=None):
        program = torch.export.export(Attend(), (torch.randn(1, 8, 64, 64).bfloat16(),), dynamic_shapes=shapes)
    assert program.module()(torch.randn(1, 8, 33, 64).bfloat16()).shape[2] == 33


@pytest.mark.gpu
@pytest.mark.parametrize("case", RAGGED[:2], ids=str)
def test_cuda_graph_replays_on_a_new_mask(case, device):
    draw, stream = Draw(device, torch.bfloat16), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        inputs, upstream = case.inputs(draw), [draw.normal(3, 4, 9, 16)]
        evaluate(fw.attention, inputs, case.options, upstream)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            captured = evaluate(fw.attention, inputs, case.options, upstream)
        inputs["padding_mask"].copy_(draw.normal(3, 9) > 0)
        graph.replay()
        wanted = evaluate(masked_sdpa, widened(inputs, torch.float64), case.options, upstream)
        torch.testing.assert_close(captured, wanted, rtol=0.03, atol=0.03, check_dtype=False)


@pytest.mark.parametrize(
    ("queries", "options", "wanted"),
    [
        (40, {}, "sdpa"),
        (40, {"window": 40}, "sdpa"),
        (40, {"mask": "bool"}, "sdpa"),
        (40, {"mask": "bool", "sinks": True}, "torch"),
        (1, {"padding": "left"}, "sdpa"),
        (1024, {"padding": "right", "real": 0.9}, "sdpa"),
        (1000, {"padding": "right", "real": 0.9}, "triton"),
        *((40, {name: value}, "triton") for name, value in {"padding": "right", "window": 8, "softcap": 9.0}.items()),
    ],
)
def test_the_choice_follows_the_call(queries, options, wanted):
    pytest.importorskip("triton")
    case = attention_case(4, 2, 2, queries, max(queries, 40), 16, causal=True, **options)
    with mock.patch.object(choice, "triton_refusal", return_value=None):
        inputs = case.inputs(Draw(torch.device("cpu"), torch.bfloat16))
        assert fw.explain(fw.attention, **inputs, **case.options).backend == wanted


@pytest.mark.parametrize("case", RAGGED, ids=str)
def test_npu_backend_against_a_stand_in(case):
    def fused(q, k, v, heads, layout, atten_mask, scale, keep_prob):
        assert (heads, layout, keep_prob) == (q.shape[1], "BNSD", 1) and not atten_mask.all(3).any()
        return masked_sdpa(q, k, v, scale=scale, mask=~atten_mask), None

    row = next(row for row in ATTENTION.backends if row.name == "npu")
    sys.modules["torch_npu"] = SimpleNamespace(npu_fusion_attention=fused)
    try:
        with mock.patch.object(row, "refusal", return_value=None), fw.use_backend("npu"):
            check(case, Draw(torch.device("cpu"), torch.float32))
    finally:
        del sys.modules["torch_npu"]
