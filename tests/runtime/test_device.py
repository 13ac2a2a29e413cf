"""Device facts. Readers for hardware that is not present run against stand-ins for PyTorch's property objects."""

from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import fusewright as fw
from fusewright.runtime import device as devices
from fusewright.runtime import settings, toolchain


def test_facts_of_the_device_in_use(device):
    facts = fw.device_facts(device)
    assert facts == fw.device_facts() and facts.multiprocessors >= 1
    assert facts.triton_version == toolchain.triton_version()
    assert (facts.shared_memory > 0) == (device.type == "cuda")
    assert fw.device_facts("cpu").vendor == "cpu" and fw.device_facts("meta").vendor == "unknown"


@pytest.mark.parametrize(
    ("capability", "features"),
    [((7, 5), ""), ((8, 0), "bf16 tf32"), ((8, 9), "bf16 tf32 fp8"), ((9, 0), "bf16 tf32 tma fp8")],
)
def test_nvidia(capability, features):
    props = SimpleNamespace(
        name="card", major=capability[0], minor=capability[1], multi_processor_count=7, shared_memory_per_block_optin=9
    )
    with mock.patch("torch.cuda.get_device_properties", return_value=props), mock.patch("torch.version.hip", None):
        facts = devices._cuda(torch.device("cuda", 0))
    assert [name for name in ("bf16", "tf32", "tma", "fp8") if getattr(facts, name)] == features.split()
    assert (facts.vendor, facts.multiprocessors, facts.shared_memory) == ("nvidia", 7, 9)


def test_amd_intel_huawei_and_apple():
    props = SimpleNamespace(
        name="card",
        gcnArchName="gfx942:sramecc+",
        multi_processor_count=304,
        warp_size=64,
        gpu_subslice_count=56,
        vector_core_num=48,
    )
    module = SimpleNamespace(get_device_properties=lambda _: props)
    with (
        mock.patch("torch.cuda.get_device_properties", return_value=props),
        mock.patch("torch.xpu.get_device_properties", return_value=props),
        mock.patch("torch.get_device_module", return_value=module),
        mock.patch("torch.version.hip", "7.0"),
    ):
        found = [devices._READERS[kind](torch.device("meta")) for kind in ("cuda", "xpu", "npu", "mps")]
    assert [(f.vendor, f.multiprocessors) for f in found] == [("amd", 304), ("intel", 56), ("huawei", 48), ("apple", 1)]
    assert (found[0].architecture, found[0].warp_size, found[0].fp8, found[0].tma) == ("gfx942", 64, True, False)


def test_autocast_follows_the_tensors_device():
    with torch.autocast("cpu", torch.bfloat16):
        assert devices.autocast_dtype(torch.ones(1)) == torch.bfloat16
        assert devices.autocast_dtype(torch.ones(1, device="meta")) is None


def test_nvcc_must_really_run(tmp_path):
    for name, script in (("broken", "exit 1"), ("good", "echo 'Cuda compilation tools, release 12.8, V12.8.93'")):
        binary = tmp_path / name / "bin" / "nvcc"
        binary.parent.mkdir(parents=True)
        binary.write_text(f"#!/bin/sh\n{script}\n")
        binary.chmod(0o755)
    homes = tuple(str(tmp_path / name) for name in ("missing", "broken", "good"))
    with mock.patch.object(settings, "current", replace(settings.current, cuda_homes=homes)):
        assert toolchain.find_nvcc.__wrapped__() == toolchain.Nvcc(str(tmp_path / "good/bin/nvcc"), "12.8")


def test_a_grid_that_is_too_large_is_refused():
    pytest.importorskip("triton")
    from fusewright.ops.activation.kernels import glu_forward

    x = torch.ones(1)
    with pytest.raises(ValueError, match="split the batch"):
        glu_forward.configure(4, BLOCK=32, ROWS=1, ACTIVATION="silu")(2**31, x, x, x, 1, 1, 1, 1)
