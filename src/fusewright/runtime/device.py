"""Facts about one device, read on first use. Only CUDA and CPU have run on hardware; the other readers are untested."""

import platform
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from fusewright.runtime import toolchain
from fusewright.runtime.dispatch import trace_constant


@dataclass(frozen=True)
class DeviceFacts:
    """What kernels need to know about a device. A fact that the device does not report keeps its modest default."""

    device: torch.device
    vendor: str
    """"nvidia", "amd", "intel", "huawei", "apple", "cpu" or "unknown"."""
    name: str
    architecture: str
    """For example "sm_90", "gfx942" or "x86_64"."""
    capability: tuple[int, int] | None = None
    """NVIDIA's compute capability."""
    multiprocessors: int = 1
    """A CPU gives its threads."""
    shared_memory: int = 0
    """Bytes that one block may use."""
    warp_size: int = 32
    bf16: bool = True
    tf32: bool = False
    tma: bool = False
    fp8: bool = False

    @property
    def triton_version(self) -> str | None:
        return toolchain.triton_version()

    @property
    def nvcc(self) -> str | None:
        """The path of an nvcc that runs, for an NVIDIA device."""
        found = toolchain.find_nvcc() if self.vendor == "nvidia" else None
        return found.path if found else None


def _cuda(device: torch.device) -> DeviceFacts:
    props: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        architecture = props.gcnArchName.split(":")[0]
        return DeviceFacts(
            device,
            "amd",
            props.name,
            architecture,
            multiprocessors=props.multi_processor_count,
            shared_memory=getattr(props, "shared_memory_per_block", 65536),
            warp_size=props.warp_size,
            tf32=architecture == "gfx942",
            fp8=architecture.startswith(("gfx942", "gfx95", "gfx12")),
        )
    capability = (props.major, props.minor)
    return DeviceFacts(
        device,
        "nvidia",
        props.name,
        f"sm_{props.major}{props.minor}",
        capability,
        multiprocessors=props.multi_processor_count,
        shared_memory=props.shared_memory_per_block_optin,
        bf16=capability >= (8, 0),
        tf32=capability >= (8, 0),
        tma=capability >= (9, 0),
        fp8=capability >= (8, 9),
    )


def _xpu(device: torch.device) -> DeviceFacts:
    props = torch.xpu.get_device_properties(device)
    return DeviceFacts(
        device,
        "intel",
        props.name,
        str(getattr(props, "architecture", "xe")),
        multiprocessors=props.gpu_subslice_count,
        shared_memory=getattr(props, "local_mem_size", 0),
    )


def _npu(device: torch.device) -> DeviceFacts:
    props = torch.get_device_module(device).get_device_properties(device)
    return DeviceFacts(device, "huawei", props.name, props.name, multiprocessors=getattr(props, "vector_core_num", 1))


def _mps(device: torch.device) -> DeviceFacts:
    return DeviceFacts(device, "apple", "Apple GPU", platform.machine())


def _cpu(device: torch.device) -> DeviceFacts:
    name = f"CPU ({torch.backends.cpu.get_cpu_capability()})"
    return DeviceFacts(device, "cpu", name, platform.machine(), multiprocessors=torch.get_num_threads())


_READERS: dict[str, Callable[[torch.device], DeviceFacts]] = {
    "cuda": _cuda,
    "xpu": _xpu,
    "npu": _npu,
    "mps": _mps,
    "cpu": _cpu,
}


@cache
def read_facts(device: torch.device) -> DeviceFacts:
    """`device_facts` for a tensor's own device, whose index is explicit."""
    reader = _READERS.get(device.type)
    return reader(device) if reader else DeviceFacts(device, "unknown", device.type, "unknown")


def device_facts(device: torch.device | str | None = None) -> DeviceFacts:
    """The facts of `device`, read once: by default the current accelerator, or the CPU when there is none."""
    device = default_device() if device is None else torch.device(device)
    if device.index is None and device.type in ("cuda", "xpu", "npu"):
        device = torch.device(device.type, torch.get_device_module(device).current_device())
    return read_facts(device)


def default_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def visible_devices() -> list[torch.device]:
    """Every accelerator, then the CPU."""
    kind = default_device().type
    count = 0 if kind == "cpu" else torch.accelerator.device_count()
    return [*(torch.device(kind, index) for index in range(count)), torch.device("cpu")]


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


@trace_constant
def is_hopper(device: torch.device) -> bool:
    return read_facts(device).capability == (9, 0)


def autocast_dtype(tensor: torch.Tensor) -> torch.dtype | None:
    """The dtype of the autocast region that is active on the tensor's device, if any."""
    kind = "cuda" if tensor.is_cuda else "cpu" if tensor.is_cpu else tensor.device.type  # builds no device object
    if kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return None


def is_capturing(tensor: torch.Tensor) -> bool:
    """Whether a CUDA graph is being recorded, so that the host must not wait for the device."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def may_wait(tensor: torch.Tensor) -> bool:
    """Whether the host may read a value from the tensor's device."""
    return not (torch.compiler.is_compiling() or tensor.is_meta or is_capturing(tensor))
