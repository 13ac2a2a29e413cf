"""The promises that every op makes, as they apply to ops without gradients."""

import pytest
import torch

import fusewright as fw
from fusewright.ops.case import Draw
from fusewright.ops.cases import CASES
from fusewright.testing.oracle import check_inference, outputs_of
from tests.ops.test_promises import in_wider_rows, reversed_dimensions, spread_out

NAMES = [
    "int8_linear 2x7x272x72 has=bias activation=silu",
    "int8_linear 70x144x24 x=int8 per_tensor has=bias+output_scale activation=silu",
    "int8_quantize 2x3x1031 scale=tensor",
    "int8_layer_norm 37x96 has=weight+bias",
    "int8_swiglu 37x96 has=up",
    "int8_rope 2x3x9x16 width=16 table=2",
    "int8_ternary_matmul 5x96x40",
    "int8_attention 3x6x2x9x70x24 has=ragged causal",
]
each_op = pytest.mark.parametrize("case", [case for case in CASES if str(case) in NAMES], ids=str)


@pytest.fixture
def draw(device):
    return Draw(device, torch.float32)


def first_row_repeated(x):
    return x[:1].expand_as(x) if x.dim() else x


def with_tokens(case, inputs, count):
    per_token = {"x": 2, "cos": 1, "sin": 1} if case.function is fw.int8_rope else {"x": 0, "gate": 0, "up": 0, "q": 2}

    def resize(value, dim):
        return value.index_select(dim, torch.arange(count, device=value.device) % value.shape[dim])

    return {name: resize(value, per_token[name]) if name in per_token else value for name, value in inputs.items()}


def test_every_name_is_a_case():
    assert set(NAMES) <= set(map(str, CASES))


@each_op
@pytest.mark.parametrize("layout", [spread_out, in_wider_rows, reversed_dimensions, first_row_repeated])
def test_any_layout(case, backend, draw, layout):
    assert check_inference(case, draw, inputs={name: layout(x) for name, x in case.inputs(draw).items()}) <= 1


@each_op
def test_inputs_are_not_written_and_bits_repeat(case, backend, draw):
    inputs = case.inputs(draw)
    before = {name: value.clone() for name, value in inputs.items()}
    first = outputs_of(case.function(**inputs, **case.options))
    with torch.inference_mode():
        second = outputs_of(case.function(**inputs, **case.options))
    assert all(torch.equal(inputs[name], value) for name, value in before.items())
    assert all(torch.equal(a, b) for a, b in zip(first, second, strict=True))


@each_op
@pytest.mark.parametrize("count", [0, 1])
def test_no_tokens_or_one(case, backend, draw, count):
    assert check_inference(case, draw, inputs=with_tokens(case, case.inputs(draw), count)) <= 1


@each_op
def test_autocast_changes_only_the_float_results_dtype(case, backend, draw):
    with torch.autocast(draw.device.type, torch.float16):
        result = case.function(**case.inputs(Draw(draw.device, draw.dtype)), **case.options)
    assert check_inference(case, draw, function=lambda **_: result) <= 1
    assert str(case) != NAMES[0] or result.dtype is torch.float16


@each_op
def test_compiles_as_one_graph_for_all_token_counts(case, backend, draw):
    torch.compiler.reset()
    graphs = []

    def counting(graph, example_inputs):
        graphs.append(graph)
        name = "inductor" if draw.device.type == "cuda" else "aot_eager"
        return torch._dynamo.lookup_backend(name)(graph, example_inputs)

    compiled = torch.compile(lambda **inputs: case.function(**inputs, **case.options), backend=counting, fullgraph=True)
    for count in (2, 4, 11):
        inputs = with_tokens(case, case.inputs(draw), count)
        eager = outputs_of(case.function(**inputs, **case.options))
        assert all(torch.equal(a, b) for a, b in zip(outputs_of(compiled(**inputs)), eager, strict=True))
    assert len(graphs) == 2 and repr(backend) in graphs[0].code


@pytest.mark.parametrize("compiled", [False, True])
def test_backward_raises_rather_than_leaving_a_path_out(compiled, backend, draw, full):
    def block(x):
        values, scale = fw.int8_rms_norm(x)
        return fw.int8_linear(values, full(1, 16, 16), 0.1, input_scale=scale).add_(x)

    torch.compiler.reset()
    x = draw.leaf(4, 16)
    y = (torch.compile(block, backend="aot_eager", fullgraph=True) if compiled else block)(x)
    assert torch.equal(y, block(x.detach()))
    with pytest.raises(NotImplementedError, match="no gradient"):
        y.sum().backward()
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        block(x)


@pytest.mark.gpu
@each_op
def test_cuda_graph_replays_on_new_values(case, backend, draw):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        inputs = case.inputs(draw)
        case.function(**inputs, **case.options)
        with torch.cuda.graph(graph, stream=stream):  # capture fails on any host synchronisation
            captured = case.function(**inputs, **case.options)
        for name, value in case.inputs(draw).items():
            inputs[name].copy_(value)
        graph.replay()
        assert check_inference(case, draw, inputs=inputs, function=lambda **_: captured) <= 1


x, weight, scales, table = torch.ones(4, 8), torch.ones(5, 8, dtype=torch.int8), torch.ones(5), torch.ones(4, 8)
heads, packed = torch.ones(1, 2, 4, 8, dtype=torch.int8), torch.ones(2, 3, dtype=torch.uint8)
queries = torch.ones(1, 4, 3, 8)
CALLS = [
    (lambda: fw.int8_linear(x.double(), weight, scales), TypeError, "x has dtype torch.float64"),
    (lambda: fw.int8_linear(x, weight.float(), scales), TypeError, "weight has dtype.*int8_quantize"),
    (lambda: fw.int8_linear(x, weight.T, scales), ValueError, r"weight has shape \(8, 5\).*\[out, 8\]"),
    (lambda: fw.int8_linear(x, weight.to("meta"), scales), ValueError, "weight is on meta"),
    (lambda: fw.int8_linear(x, weight, torch.ones(8)), ValueError, r"weight_scale has shape \(8,\).*or \(5,\)"),
    (lambda: fw.int8_linear(x, weight, scales.to("meta")), ValueError, "weight_scale is on meta"),
    (lambda: fw.int8_linear(x, weight, scales.long()), TypeError, "weight_scale has dtype"),
    (lambda: fw.int8_linear(x, weight, None), TypeError, "weight_scale is None"),
    (lambda: fw.int8_linear(x, weight, 0.0), ValueError, "weight_scale is 0.0"),
    (lambda: fw.int8_linear(x, weight, scales, bias=torch.ones(4)), ValueError, "bias has shape"),
    (lambda: fw.int8_linear(x, weight, scales, activation="relu"), ValueError, "activation is 'relu'"),
    (lambda: fw.int8_linear(x, weight, scales, input_scale="row"), ValueError, "input_scale is 'row'"),
    (lambda: fw.int8_linear(x, weight, scales, input_scale=torch.ones(8)), ValueError, "input_scale has shape"),
    (lambda: fw.int8_linear(weight, weight, scales), ValueError, "x is int8.*pass the scale"),
    (lambda: fw.int8_linear(x, weight, scales, output_scale=scales), ValueError, "output_scale has shape"),
    (lambda: fw.int8_linear(x, weight, scales, out_dtype=torch.int8), ValueError, "pass output_scale"),
    (lambda: fw.int8_linear(x, weight, 1, output_scale=1, out_dtype=torch.half), ValueError, "only one of them"),
    (lambda: fw.int8_quantize(weight), TypeError, "x has dtype torch.int8"),
    (lambda: fw.int8_quantize(torch.ones(())), ValueError, "at least 1 dimension"),
    (lambda: fw.int8_quantize(x, scale=float("nan")), ValueError, "scale is nan"),
    (lambda: fw.int8_quantize(x, scale=1e-60), ValueError, "scale is 1e-60"),
    (lambda: fw.int8_rms_norm(x, scale="tensor"), ValueError, "then int8_quantize"),
    (lambda: fw.int8_rms_norm(x, offset=1.0), ValueError, "no weight"),
    (lambda: fw.int8_layer_norm(x, scales), ValueError, "weight has shape"),
    (lambda: fw.int8_swiglu(torch.ones(2, 7)), ValueError, "even width"),
    (lambda: fw.int8_rope(heads.float(), table, table, 1, 1), TypeError, "x has dtype"),
    (lambda: fw.int8_rope(weight, table, table, 1, 1), ValueError, r"x has shape \(5, 8\)"),
    (lambda: fw.int8_rope(heads, table, table, scales, 1), ValueError, "input_scale has shape"),
    (lambda: fw.int8_attention(queries, queries, heads, 1, 1), TypeError, r"k has dtype.*int8_quantize\(k\)"),
    (lambda: fw.int8_attention(x, heads, heads, 1, 1), ValueError, r"q has shape \(4, 8\)"),
    (lambda: fw.int8_attention(queries[:, :3], heads, heads, 1, 1), ValueError, "a divisor of 3"),
    (lambda: fw.int8_attention(queries, heads, heads[:, :1], 1, 1), ValueError, "v has shape"),
    (lambda: fw.int8_attention(heads, heads, heads, 1, 1), ValueError, "pass a scale for int8 q"),
    (lambda: fw.int8_attention(queries, heads, heads, scales, 1), ValueError, r"k_scale has shape.*\(1, 2, 4\)"),
    (lambda: fw.int8_attention(queries, heads, heads, 1, 1, mask=x), ValueError, "mask has shape.*broadcast"),
    (lambda: fw.int8_attention(queries, heads, heads, 1, 1, lengths=scales), TypeError, "lengths has dtype"),
    (lambda: fw.int8_attention(queries, heads, heads, 1, 1, starts=scales.int()), ValueError, "starts has shape"),
    (lambda: fw.int8_attention(queries, heads, heads, 1, 1, scale=x), ValueError, "pass a finite number"),
    (lambda: fw.int8_ternary_matmul(weight, packed.T), ValueError, r"packed has shape \(3, 2\).*\[2, out\]"),
    (lambda: fw.int8_ternary_matmul(weight, weight), TypeError, "pack_ternary"),
    (lambda: fw.pack_ternary(x / 2), ValueError, "weight holds 0.5"),
    (lambda: fw.pack_ternary(packed * 255), ValueError, "weight holds 255"),
    (lambda: fw.unpack_ternary(packed, rows=4), ValueError, "rows is 4"),
]


@pytest.mark.parametrize(("call", "kind", "message"), CALLS, ids=[row[2] for row in CALLS])
def test_bad_input_names_the_argument(call, kind, message):
    with pytest.raises(kind, match=message):
        call()
