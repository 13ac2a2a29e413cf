"""Every kernel and launch that a shape can choose, at shapes that leave its tiles ragged."""

from unittest import mock

import pytest
import torch

import fusewright as fw
from fusewright.ops.case import Draw
from fusewright.ops.int8 import extensions, native, tuning, tuning_table
from fusewright.ops.int8.cases import linear_case, row_case
from fusewright.ops.int8.tiles import Native, Plan, Tile
from fusewright.testing.oracle import check_inference

TILES = sorted({row[2].triton for row in [*tuning_table.HOPPER, *tuning.ELSEWHERE]})
EPILOGUES = [
    (torch.bfloat16, {}),
    (torch.float32, {"has": "bias", "activation": "silu"}),
    (torch.float16, {"x": "int8 rows", "has": "bias", "per_tensor": True}),
    (torch.float16, {"x": "static", "has": "bias+output_scale", "activation": "silu"}),
    (torch.float16, {"x": "tensor"}),
]


def planned(launch=None, tile=None):
    return mock.patch.object(tuning, "plan", return_value=Plan("native", launch, tile))


def needs_hopper(device):
    if device.type == "cuda" and fw.device_facts(device).capability != (9, 0):
        pytest.skip("needs sm_90")


@pytest.mark.parametrize("path", range(3), ids=native.PATHS)
@pytest.mark.parametrize("shape", [(1, 64, 1), (7, 79, 5), (61, 200, 49), (125, 4177, 99), (4, 8192, 7)], ids=str)
def test_each_cpu_instruction_set(path, shape, compiler):
    if extensions.CPU.load().best_path() < path:
        pytest.skip(f"this CPU has no {native.PATHS[path]}")
    with fw.use_backend("native"), mock.patch.object(native, "highest_path", return_value=path):
        for dtype, options in EPILOGUES:
            assert check_inference(linear_case(*shape, **options), Draw(torch.device("cpu"), dtype)) <= 1


@pytest.mark.parametrize("function", [fw.int8_quantize, fw.int8_rms_norm, fw.int8_layer_norm, fw.int8_swiglu])
def test_every_instruction_set_emits_the_same_integers(function, compiler):
    cpu, found = torch.device("cpu"), []
    x = torch.randn(37, 2094, generator=torch.Generator().manual_seed(0))
    for path in range(extensions.CPU.load().best_path() + 1):
        with fw.use_backend("native"), mock.patch.object(native, "highest_path", return_value=path):
            assert check_inference(row_case(function, 37, 2094), Draw(cpu, torch.bfloat16)) <= 1
            found.append(function(x))
    assert all(torch.equal(a, b) for other in found for a, b in zip(found[0], other, strict=True))


def test_forcing_native_leaves_the_emitters_alone_on_other_devices():
    with fw.use_backend("native"):
        assert fw.explain(fw.int8_quantize, torch.ones(2, 8, device="meta")).backend == "torch"


@pytest.mark.parametrize("large", [0, 1, 3, 100], ids="{} large pairs".format)
@pytest.mark.parametrize("width", [202, 203])
@pytest.mark.parametrize("copies", [6, 7])
def test_avx2s_saturating_instruction_never_saturates(large, width, copies, compiler):
    x = torch.tensor([[64], [-64], [1]], dtype=torch.int8).repeat(copies, width)
    x[:, width - 2 * large :] = torch.tensor([[65], [-128], [127]], dtype=torch.int8).repeat(copies, 1)
    weight = torch.tensor([[127], [-128], [126], [0]], dtype=torch.int8).repeat(1, width)
    with fw.use_backend("native"), mock.patch.object(native, "highest_path", return_value=1):
        assert torch.equal(fw.int8_linear(x, weight, 1.0, input_scale=1.0), (x.long() @ weight.long().T).float())


@pytest.mark.parametrize("threads", [2, 3, 7])
def test_cpu_threads_change_no_bit(threads, compiler):
    inputs, before = (
        linear_case(190, 256, 250).inputs(Draw(torch.device("cpu"), torch.float32)),
        torch.get_num_threads(),
    )
    with fw.use_backend("native"):
        try:
            torch.set_num_threads(threads)
            found = fw.int8_linear(**inputs)
        finally:
            torch.set_num_threads(before)
    with fw.use_backend("torch"):
        assert torch.equal(found, fw.int8_linear(**inputs))


@pytest.mark.parametrize("tile", [*TILES, Tile(64, 64, 64, 4, 2, "persistent")], ids=lambda t: "-".join(map(str, t)))
def test_each_triton_tile(tile, triton_backend, device):
    needs_hopper(device)
    case = linear_case(tile.tokens + 3, 2 * tile.depth + 16, tile.outputs + 8, has="bias", activation="silu")
    with planned(tile=tile):
        assert check_inference(case, Draw(device, torch.float32)) <= 1


@pytest.mark.gpu
@pytest.mark.parametrize("launch", [Native(0, 1, 8, 512), Native(0, 2, 4, 0), Native(0, 2, 7, 4096)], ids=str)
def test_streaming_kernel(launch, native_backend, device):
    shapes = [(1, 16, 1), (8, 2064, 33), (13, 1040, 17), (32, 4096, 70), (70, 528, 40), (19, 131, 50), (2, 40000, 3)]
    with planned(launch):
        for shape in shapes:
            for dtype, options in EPILOGUES:
                assert check_inference(linear_case(*shape, **options), Draw(device, dtype)) <= 1


@pytest.mark.gpu
@pytest.mark.parametrize("cluster", [1, 2])
def test_hopper_kernel(cluster, native_backend, device):
    needs_hopper(device)
    # The last has several tiles for each block, and a short last band. The one before must go to the other kernel.
    shapes = [(1, 16, 8), (129, 656, 264), (300, 128, 520), (70, 100, 30), (2400, 400, 4104)]
    with planned(Native(cluster)):
        for shape in shapes:
            for dtype, options in EPILOGUES:
                assert check_inference(linear_case(*shape, **options), Draw(device, dtype)) <= 1


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 32, 200, 4096])
def test_the_backend_follows_the_table(tokens, native_backend, device):
    case, draw = linear_case(tokens, 256, 512), Draw(device, torch.bfloat16)
    extensions.CUDA.load()
    with fw.use_backend(None):
        assert fw.explain(fw.int8_linear, **case.inputs(draw)).backend == tuning.plan(tokens, 512, device).faster
        assert check_inference(case, draw) <= 1


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [16, 1024])
def test_a_chain_of_overlapping_launches_waits_for_its_inputs(tokens, native_backend, device):
    draw = Draw(device, torch.bfloat16)
    x, weight = draw.normal(tokens, 2048), fw.int8_quantize(draw.normal(2048, 2048, std=2048**-0.5))

    def chain(between):
        y = x
        for _ in range(40):
            y = fw.int8_linear(y, *weight)
            between()
        return y

    torch.cuda._sleep(20_000_000)  # so that the launches queue up
    assert torch.equal(chain(lambda: None), chain(torch.cuda.synchronize))
