"""What only a GPU can show: the shapes of real models, sizes past 32 bits, and CUDA graphs."""

import shutil

import pytest
import torch

import fusewright as fw
from fusewright.ops.case import Draw
from fusewright.ops.kda.cases import delta_case
from fusewright.testing.oracle import check, evaluate, outputs_of, upstream_for
from tests.ops.test_promises import assert_same, prepared
from tests.support.processes import assert_sanitized

pytestmark = pytest.mark.gpu
KDA, GATED = fw.chunk_kda, fw.chunk_gated_delta_rule

WIDE = [
    delta_case(KDA, 2, 200, 2, 128, values=(4, 128), gate="bounded", state=True, allow_neg_eigval=True),
    delta_case(KDA, 1, 200, 2, 128, state=True, state_v_first=True, bounds=(3, 3, 20, 150, 197)),
    delta_case(KDA, 10, 130, 8, 128, gate="softplus", state=True),  # enough heads for the wider scan
    delta_case(GATED, 10, 130, 4, 128, values=(8, 128), gate="softplus", state=True, state_v_first=True),
]
OTHERS = [
    (torch.bfloat16, delta_case(KDA, 2, 130, 2, 64, gate="softplus")),
    (torch.bfloat16, delta_case(KDA, 2, 130, 2, 256, gate="bounded", state=True)),
    (torch.bfloat16, delta_case(GATED, 2, 130, 2, 96, values=(2, 192), state=True)),
    (torch.float16, delta_case(KDA, 2, 130, 2, 128, values=(2, 256), gate="softplus", state=True)),
    (torch.float16, delta_case(KDA, 2, 130, 2, 100, values=(2, 60))),
    (torch.float32, delta_case(KDA, 2, 130, 2, 128, gate="softplus", state=True)),
    (torch.float32, delta_case(KDA, 1, 70, 2, 256, state=True)),
]


@pytest.mark.parametrize("case", WIDE, ids=str)
def test_heads_of_128(case, gpu_kit):
    check(case, gpu_kit.draw)


@pytest.mark.parametrize(("dtype", "case"), OTHERS, ids=str)
def test_other_sizes_and_dtypes(dtype, case, device, triton_backend):
    check(case, Draw(device, dtype))


@pytest.mark.parametrize(
    ("rule", "gate", "wide"),
    [(KDA, "softplus", "g beta"), (KDA, "softplus", "q k"), (KDA, "given", "g beta"), (GATED, "given", "g")],
)
def test_some_inputs_in_float32(rule, gate, wide, gpu_kit):
    wide = wide.split()
    if gpu_kit.backend == "native" and "q" in wide:
        pytest.skip("the native kernels take only bfloat16 q and k")
    case = gpu_kit.case(rule, 2, 130, gate=gate, state=True)
    inputs = case.inputs(gpu_kit.draw)
    check(case, gpu_kit.draw, inputs=inputs | {name: inputs[name].detach().float().requires_grad_() for name in wide})


@pytest.mark.xdist_group("large")
@pytest.mark.parametrize(("copies", "tokens"), [(33000, 3), (2000, 4200)], ids=["heads", "elements"])
def test_the_last_sequence_of_a_huge_call_has_the_bits_that_it_has_alone(copies, tokens, gpu_kit):
    """More than 65535 heads, or more than 2^31 elements in each tensor."""
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < (72 if tokens > 3 else 16) * 2**30:
        pytest.skip("needs more free memory")
    case = gpu_kit.case(KDA, 1, tokens, heads=2, gate="softplus")
    alone = case.inputs(gpu_kit.draw)
    do = gpu_kit.draw.normal(*alone["v"].shape)
    many = do.repeat(copies, 1, 1, 1)  # one buffer serves as every large input, to save memory
    wanted = evaluate(KDA, alone | dict.fromkeys("qkvg", do) | {"k": do.clone().requires_grad_()}, case.options, [do])
    inputs = dict.fromkeys("qkvg", many) | {"k": many.detach().requires_grad_()}
    found = evaluate(KDA, alone | inputs | {"beta": alone["beta"].detach().repeat(copies, 1, 1)}, case.options, [many])
    assert all(torch.equal(found[name][-1:], wanted[name]) for name in ("output 0", "gradient of k"))


@pytest.mark.parametrize("bounds", [None, (0, 70, 70, 190)])
def test_a_cuda_graph_replays_training_on_new_values_and_boundaries(bounds, gpu_kit):
    case, stream = gpu_kit.case(KDA, 1, 200, gate="softplus", state=True, bounds=bounds), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        inputs, upstream = prepared(case, gpu_kit.draw)
        evaluate(KDA, inputs, case.options, upstream)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):  # capture fails on any host synchronisation
            captured = evaluate(KDA, inputs, case.options, upstream)
        other = gpu_kit.case(KDA, 1, 200, gate="softplus", state=True, bounds=bounds and (5, 6, 140, 200))
        for name, value in other.inputs(gpu_kit.draw).items():
            inputs[name].detach().copy_(value)
        graph.replay()
        assert_same(captured, evaluate(KDA, inputs, case.options, upstream))


@pytest.mark.parametrize("masked", [False, True])
@torch.no_grad()
def test_a_cuda_graph_decodes_the_layer(masked, device):
    layer = fw.nn.KimiDeltaAttention(256, num_heads=2, device=device, dtype=torch.bfloat16)
    x, mask = Draw(device, torch.bfloat16).normal(3, 80, 256), torch.ones(3, 1, device=device) if masked else None
    eager, cache, token = fw.nn.KDACache(), fw.nn.KDACache(), x[:, 70:71].clone()
    for each in (eager, cache):
        layer(x[:, :69], cache=each)
        layer(x[:, 69:70], mask, cache=each)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(token, mask, cache=cache)
    for position in range(70, 80):
        token.copy_(x[:, position : position + 1])
        graph.replay()
        assert torch.equal(y, layer(token, mask, cache=eager))
    torch.testing.assert_close(y, layer(x)[:, -1:], atol=0.01 * float(y.abs().max()), rtol=0.02)


def test_the_same_bits_on_every_run_of_a_long_batch(gpu_kit):
    case = gpu_kit.case(KDA, 9, 2000, gate="softplus", state=True)
    inputs = case.inputs(gpu_kit.draw)
    upstream = upstream_for(outputs_of(KDA(**inputs, **case.options)), gpu_kit.draw)
    first = evaluate(KDA, inputs, case.options, upstream)
    for _ in range(10):
        assert_same(evaluate(KDA, inputs, case.options, upstream), first)


@pytest.mark.builds
@pytest.mark.skipif(shutil.which("compute-sanitizer") is None, reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_compute_sanitizer_is_clean(tool, gpu_kit):
    if (gpu_kit.backend, tool) == ("triton", "racecheck"):
        pytest.skip("Triton places its own barriers")
    assert_sanitized(tool, "delta", gpu_kit.backend)
