"""Runs the suite on the GPU when there is one. Otherwise the Triton kernels run in Triton's interpreter."""

import os
import sys
from pathlib import Path

import pytest
import torch

GPU = torch.cuda.is_available()
if not GPU:
    os.environ["TRITON_INTERPRET"] = "1"
for name in ("FUSEWRIGHT_BACKEND", "FUSEWRIGHT_JIT", "FUSEWRIGHT_CUDA_ARCH", "TORCH_CUDA_ARCH_LIST"):
    os.environ.pop(name, None)
os.environ["FUSEWRIGHT_CACHE"] = str(Path(__file__).parents[1] / ".extension_cache")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL's trainers report their use
# With FLA importable, transformers sends CPU tensors to Triton.
sys.modules.setdefault("fla", None)
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
torch.backends.cudnn.allow_tf32 = False

from hypothesis import HealthCheck, settings  # noqa: E402

import fusewright as fw  # noqa: E402
from fusewright.extensions.compilers import probe  # noqa: E402
from fusewright.runtime.toolchain import triton_version  # noqa: E402

settings.register_profile(
    "quick", max_examples=12, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture
def device():
    return torch.device("cuda", 0) if GPU else torch.device("cpu")


@pytest.fixture
def triton_backend():
    if triton_version() is None:
        pytest.skip("Triton is not installed")
    with fw.use_backend("triton"):
        yield


@pytest.fixture
def on_hopper(device):
    if fw.device_facts(device).capability != (9, 0):
        pytest.skip("needs a Hopper GPU")


@pytest.fixture
def native_attention(triton_backend, on_hopper):
    with fw.use_backend("native"):
        yield


@pytest.fixture
def fp8_kernels(triton_backend, device, monkeypatch):
    """Triton's interpreter misrounds to FP8, so PyTorch converts for it, saturating as the hardware does."""
    if GPU:
        if not fw.device_facts(device).fp8:
            pytest.skip("needs a GPU with FP8")
        return
    import triton.language as tl
    from triton.runtime import interpreter

    def convert(data, source, target, mode, stock=interpreter._convert_float):
        if source == tl.float8e4nv:
            floats = torch.tensor(data).view(torch.float8_e4m3fn).float().numpy()
            return floats.astype(f"float{target.primitive_bitwidth}")
        if target == tl.float8e4nv:
            return torch.tensor(data).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
        return stock(data, source, target, mode)

    monkeypatch.setattr(interpreter, "_convert_float", convert)


@pytest.fixture
def unread_logits(monkeypatch):
    """Padding is left out from the first call, and not only once a step has left its logits unread."""
    monkeypatch.setattr("fusewright.hf.logits_readers.Readers.are_absent", True)


@pytest.fixture
def compiler():
    """Skips where no extension can be built."""
    try:
        probe(cuda=False)
    except fw.ExtensionError as error:
        pytest.skip(str(error))


@pytest.fixture(params=["torch", "triton"])
def backend(request):
    if request.param == "triton":
        request.getfixturevalue("triton_backend")
    with fw.use_backend(request.param):
        yield request.param


@pytest.fixture
def bf16(backend):
    if backend == "triton" and not GPU:
        pytest.skip("Triton's interpreter rounds bfloat16 differently")
    return torch.bfloat16


@pytest.fixture(params=["float32", "bfloat16", "float16"])
def dtype(request):
    return request.getfixturevalue("bf16") if request.param == "bfloat16" else getattr(torch, request.param)
