"""The causal convolution at the seams of its kernels: between runs, between sequences, and around the tensors."""

import itertools
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fusewright as fw
from fusewright.ops import packing
from fusewright.ops.case import Draw
from fusewright.ops.convolution.cases import convolution_case
from fusewright.testing.oracle import check, evaluate, leaves_of, relative_error
from tests.ops.test_promises import assert_same, in_wider_rows, prepared, reversed_dimensions, spread_out


def full_case(*shape, **options):
    return convolution_case(*shape, has="bias+state", activation="silu", **options)


@pytest.fixture
def draw(device):
    return Draw(device, torch.float32)


@pytest.fixture(autouse=True)
def short_runs():
    """Runs of 16 tokens on every device, so that small inputs have seams, and a run takes several steps."""
    try:
        from fusewright.ops.convolution import tuning
    except ImportError:  # no Triton
        yield
        return
    with mock.patch.object(tuning, "run_length", return_value=16):
        yield


KINDS = {
    "batched": full_case(2, 19, 6),
    "packed": full_case(1, 35, 6, bounds=(1, 1, 3, 17, 33)),
    "step": full_case(3, 1, 6),
}
each_kind = pytest.mark.parametrize("case", KINDS.values(), ids=KINDS)


@pytest.mark.parametrize("taps", [1, 2, 3, 5, 16])
@pytest.mark.parametrize(
    ("shape", "bounds"), [((2, 1, 5), None), ((1, 37, 5), (2, 3, 18, 18, 35))], ids=["step", "packed"]
)
def test_any_number_of_taps(backend, draw, taps, shape, bounds):
    check(full_case(*shape, taps=taps, bounds=bounds), draw)


def test_too_many_taps_are_refused(triton_backend, draw):
    with pytest.raises(fw.BackendError, match="up to 16"):
        fw.causal_conv1d(draw.normal(1, 4, 2), draw.normal(2, 17))


@pytest.mark.parametrize("shape", [(2, 18, 1040), (9, 2, 6), (2, 1, 1040)], ids=str)
def test_many_channels_or_many_sequences(backend, device, dtype, shape):
    check(full_case(*shape), Draw(device, dtype))


@pytest.mark.parametrize("shape", [(0, 5, 6), (0, 1, 6), (2, 0, 6), (2, 5, 0)], ids=str)
def test_nothing_to_convolve(backend, draw, shape):
    case = full_case(*shape)
    inputs = case.inputs(draw)
    y, final = case.function(**inputs, **case.options)
    dweight, dinitial = torch.autograd.grad(y.sum() + final.sum(), [inputs["weight"], inputs["initial_state"]])
    assert y.shape == shape and torch.equal(final, inputs["initial_state"])
    assert not dweight.any() and (dinitial == 1).all()


@given(lengths=st.lists(st.sampled_from([0, 1, 2, 3, 13, 16, 17]), min_size=3, max_size=7), state=st.booleans())
def test_any_packing_with_nan_in_the_padding(backend, draw, lengths, state):
    *bounds, tokens = itertools.accumulate([*lengths[:-2], lengths[-2] + 1, lengths[-1]])
    case = convolution_case(1, tokens, 6, has="bias+state" if state else "", bounds=tuple(bounds), activation="silu")
    inputs, upstream = prepared(case, draw)
    inputs["cu_seqlens"] = inputs["cu_seqlens"].int()
    for tensor in (inputs["x"].detach(), upstream[0]):
        tensor[:, : bounds[0]] = tensor[:, bounds[-1] :] = torch.nan
    check(case, draw, inputs=inputs, upstream=upstream)


def test_a_sequence_of_nan_spoils_no_other(backend, draw):
    case = full_case(1, 30, 6, bounds=(0, 14, 17, 30))
    inputs, upstream = prepared(case, draw)
    clean = evaluate(case.function, inputs, case.options, upstream)
    inputs["x"].detach()[:, 14:17] = upstream[0][:, 14:17] = torch.nan
    found, others = evaluate(case.function, inputs, case.options, upstream), [*range(14), *range(17, 30)]
    assert all(torch.equal(found[name][:, others], clean[name][:, others]) for name in ("output 0", "gradient of x"))


@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_silu_saturates(backend, draw):
    x = torch.tensor([-3e38, -1e4, -90.0, 0.0, 90.0, 1e4, 3e38], device=draw.device).view(1, 7, 1).requires_grad_()
    y, _ = fw.causal_conv1d(x, x.new_ones(1, 1), activation="silu")
    torch.testing.assert_close(y, x.relu())
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], (x.sign() + 1) / 2)


@torch.no_grad()
def test_decoding_repeats_the_bits_of_one_pass(triton_backend, draw):
    case = full_case(2, 7, 6)
    inputs = case.inputs(draw)
    y, final = case.function(**inputs, **case.options)
    x, state = inputs.pop("x"), inputs.pop("initial_state")
    for start, end in itertools.pairwise([0, 1, 3, 4, 5, 7]):
        part, state = case.function(x[:, start:end], **inputs, initial_state=state, **case.options)
        assert torch.equal(part, y[:, start:end])
    assert torch.equal(state, final)


def token_major(x):
    return x.transpose(0, 1).contiguous().transpose(0, 1) if x.dim() > 1 else x


def broadcast(x):
    return x[:1, :1].expand_as(x) if x.dim() == 3 else x


@each_kind
@pytest.mark.parametrize("layout", [spread_out, in_wider_rows, reversed_dimensions, token_major, broadcast])
def test_any_layout(backend, draw, case, layout):
    inputs, upstream = prepared(case, draw)
    moved = {name: layout(x.detach()).requires_grad_(x.requires_grad) for name, x in inputs.items()}
    check(case, draw, inputs=moved, upstream=[layout(grad) for grad in upstream])


@each_kind
def test_each_input_alone_gets_its_gradient(backend, draw, case):
    inputs, upstream = prepared(case, draw)
    for name in leaves_of(inputs):
        alone = {key: value.detach().requires_grad_(key == name) for key, value in inputs.items()}
        found, wanted = (evaluate(f, alone, case.options, upstream) for f in (case.function, case.baseline))
        assert_same(found, wanted, exact=False)


def test_parameters_and_state_may_be_wider_than_x(backend, draw):
    case = KINDS["batched"]
    inputs, upstream = prepared(case, draw)
    x, upstream = inputs["x"].detach().half(), [grad.half() for grad in upstream]
    found = evaluate(case.function, inputs | {"x": x.clone().requires_grad_()}, case.options, upstream)
    wanted = evaluate(case.baseline, inputs | {"x": x.float().requires_grad_()}, case.options, upstream)
    for name, value in found.items():
        assert value.dtype is (torch.float16 if name in ("output 0", "output 1", "gradient of x") else torch.float32)
        assert relative_error(value, wanted[name]) < (1e-3 if value.dtype is torch.float16 else 1e-5)


@each_kind
def test_compiled_equals_eager(triton_backend, draw, case):
    torch.compiler.reset()
    inputs, upstream = prepared(case, draw)
    compiled = torch.compile(case.function, backend="aot_eager", fullgraph=True)
    assert_same(*(evaluate(function, inputs, case.options, upstream) for function in (compiled, case.function)))


BAD_BOUNDS = [(0, 15, 4, 20), (-3, 2, 9, 20), (0, 5, 9, 21), (20, 10, 5, 0), (2**40, -(2**40), 2**62, 3)]


@pytest.mark.parametrize("bounds", BAD_BOUNDS, ids=str)
def test_bad_boundaries_raise_on_the_cpu(backend, device, bounds):
    if device.type != "cpu":
        pytest.skip("a device-side assertion would end the process")
    with pytest.raises(ValueError, match="cu_seqlens is"):
        fw.causal_conv1d(torch.ones(1, 20, 2), torch.ones(2, 4), cu_seqlens=torch.tensor(bounds))


@pytest.mark.parametrize("bounds", [*BAD_BOUNDS, (0, 0, 20, 20)], ids=str)
def test_the_kernels_report_bad_boundaries_and_stay_inside_their_tensors(triton_backend, draw, bounds):
    from fusewright.ops.convolution import launchers

    fences, verdicts, plan = [], [], launchers._walk_plan

    def fenced(like):
        """Zeros with NaN on either side, which a stray read would bring in and a stray write would replace."""
        whole = like.new_full((3, *like.shape), torch.nan)
        fences.append(whole[::2])
        return whole[1].zero_()

    def watched(*settings):
        launch, block = plan(*settings)
        return lambda programs, *args: (launch(programs, *args), verdicts.append(args[7])), block

    case = full_case(1, 20, 6, bounds=bounds)
    inputs = {
        name: fenced(x).copy_(x.detach()).requires_grad_() if x.requires_grad else x
        for name, x in case.inputs(draw).items()
    }
    upstream = [fenced(inputs[name]).fill_(1) for name in ("x", "initial_state")]
    with (
        mock.patch.multiple(packing, check_bounds=mock.DEFAULT, assert_valid=mock.DEFAULT),
        mock.patch.multiple(launchers, dense_like=fenced, _walk_plan=watched),
    ):
        found = evaluate(case.function, inputs, case.options, upstream)
    assert bool(verdicts[0]) == (bounds not in BAD_BOUNDS)
    assert all(value.isfinite().all() for value in found.values())
    assert all(fence.isnan().all() for fence in fences)


@pytest.mark.gpu
@each_kind
def test_cuda_graph_replays_with_new_inputs(triton_backend, draw, case):
    inputs, upstream = prepared(case, draw)
    inputs = {name: x.detach().requires_grad_(x.requires_grad) for name, x in inputs.items()}
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        evaluate(case.function, inputs, case.options, upstream)
    with torch.cuda.graph(graph, stream=stream):
        captured = evaluate(case.function, inputs, case.options, upstream)
    inputs["x"].detach().normal_()
    if "cu_seqlens" in inputs:
        inputs["cu_seqlens"].copy_(torch.tensor([0, 9, 9, 20, 30]))
    graph.replay()
    assert_same(captured, evaluate(case.function, inputs, case.options, upstream))


@pytest.mark.gpu
@pytest.mark.xdist_group("large")
def test_past_two_to_the_31_elements(triton_backend, device):
    if torch.cuda.get_device_properties(device).total_memory < 48 * 2**30:
        pytest.skip("needs 48 GiB")
    tokens, tail = 524288 + 40, 80
    x, dy = (torch.randn(1, tokens, 4096, device=device, dtype=torch.bfloat16) for _ in range(2))
    weight, results = torch.randn_like(x[0, :4]).T, []
    for first in (0, tokens - tail):
        bounds = torch.tensor([0, tokens - tail - first, tokens - first], device=device)
        inputs = {"x": x[:, first:].detach().requires_grad_(), "weight": weight, "cu_seqlens": bounds}
        found = evaluate(fw.causal_conv1d, inputs, {"activation": "silu"}, [dy[:, first:]])
        results.append({name: value[:, -tail:].clone() for name, value in found.items()})
    assert_same(*results)
    del x, dy, inputs, found
    torch.cuda.empty_cache()
