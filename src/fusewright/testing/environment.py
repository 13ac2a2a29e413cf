"""Versions, devices, toolchain and backends, as plain data. A part that fails is reported, and the rest goes on."""

import dataclasses
import platform
import shlex
import shutil
import warnings
from collections.abc import Callable
from typing import Any

import torch

import fusewright
from fusewright.extensions import Extension
from fusewright.ops.extensions import BUILT_IN, HOPPER_ONLY, known_extensions
from fusewright.runtime import settings, toolchain
from fusewright.runtime.device import device_facts, is_hopper, visible_devices
from fusewright.runtime.errors import ExtensionError
from fusewright.testing.backends import explain_ops

FORMAT = 1
_PACKAGES = (
    "transformers",
    "accelerate",
    "peft",
    "liger-kernel",
    "cut-cross-entropy",
    "fla-core",
    "unsloth",
    "torchao",
)


def versions() -> dict[str, str | None]:
    return {
        "fusewright": fusewright.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": toolchain.triton_version(),
        **{name: toolchain.package_version(name) for name in _PACKAGES},
    }


def _toolchain() -> dict[str, str | None]:
    nvcc = toolchain.find_nvcc()
    return {
        "system": platform.platform(),
        "torch's CUDA": torch.version.cuda,
        "torch's ROCm": torch.version.hip,
        "torch's XPU": torch.version.xpu,
        "nvcc": f"{nvcc.version} at {nvcc.path}" if nvcc else None,
        "C compiler": shutil.which("gcc") or shutil.which("clang") or shutil.which("cl"),
        "C++ compiler": shutil.which(shlex.split(settings.current.cxx)[0]),
    }


def _extension(extension: Extension) -> dict[str, str]:
    """Its `state`, and in `detail` its file or what to do about it. Nothing is built."""
    if extension in HOPPER_ONLY and not (extension.is_available() and any(map(is_hopper, visible_devices()))):
        return {"state": "unavailable", "detail": f"{extension.name} needs a Hopper GPU (sm_90)"}
    if not extension.is_available():
        return {"state": "unavailable", "detail": extension.absence()}
    try:
        extension.load(build=False)
        return {"state": "built", "detail": str(extension.find())}
    except ExtensionError as error:
        notes = [str(error), *([f"Then {BUILT_IN[extension]}"] if extension in BUILT_IN else [])]
    try:
        with warnings.catch_warnings(action="ignore"):
            extension.assert_compatible()
    except ExtensionError as error:
        notes.append(f"It cannot be built yet: {error}")
    return {"state": "not built", "detail": ". ".join(notes)}


def diagnose() -> dict[str, Any]:
    """What `fusewright doctor --json` prints. A device's `ops` include the internal ones that `patch` uses."""
    problems: list[str] = []

    def attempt(what: str, read: Callable[..., Any], *args: Any) -> Any:
        try:
            return read(*args)
        except Exception as error:
            problems.append(f"{what}: {type(error).__name__}: {error}")
            return None

    devices = []
    for device in attempt("listing devices", visible_devices) or [torch.device("cpu")]:
        if facts := attempt(f"reading {device}", device_facts, device):
            dtype = torch.bfloat16 if facts.bf16 else torch.float32
            explanations = attempt(f"choosing backends on {device}", explain_ops, device, dtype) or []
            ops = {e.op: {"backend": e.backend, "reasons": e.reasons} for e in explanations}
            devices.append({**dataclasses.asdict(facts), "device": str(device), "ops": ops})
    extensions = {
        extension.name: state
        for extension in attempt("listing extensions", known_extensions) or []
        if (state := attempt(f"reading {extension.name}", _extension, extension))
    }
    current = settings.current
    return {
        "format": FORMAT,
        "versions": attempt("reading versions", versions) or {},
        "toolchain": attempt("reading the toolchain", _toolchain) or {},
        "settings": {
            "FUSEWRIGHT_BACKEND": current.backend,
            "FUSEWRIGHT_CACHE": current.cache,
            "FUSEWRIGHT_CUDA_ARCH": current.architectures,
            "FUSEWRIGHT_JIT": None if current.jit is None else str(int(current.jit)),
            "TRITON_INTERPRET": current.interpret,
        },
        "extensions": extensions,
        "devices": devices,
        "problems": problems,
    }
