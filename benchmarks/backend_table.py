"""The table in docs/backends.md: each op's backends, and how far each is tested on each device.

The rows come from the registry. An op that no record here names is never shown as run on a GPU, and a backend that
`_DEVICES` does not know is an error.
"""

import importlib
import re
from pathlib import Path

import fusewright
from fusewright.extensions.compilers import DEFAULT_ARCHITECTURES
from fusewright.ops.cases import CASES
from fusewright.runtime.dispatch import BACKEND_NAMES, OPS, Backend

RUN, COMPILED, STAND_IN, UNTESTED, ABSENT = "**run**", "compiled", "stand-in", "untested", "–"
COLUMNS = ("x86-64", "sm_90", "sm_80", "sm_100", "sm_120", "gfx942", "XPU", "NPU", "MPS")
_NVIDIA = tuple(column for column in COLUMNS if column.startswith("sm_"))

TRITON_TARGETS = ("sm_80", "sm_90", "sm_100", "gfx942")
"""What tests/ops/test_cross_compile.py compiles every kernel for."""
NATIVE_TARGETS = tuple(f"sm_{architecture}" for architecture in DEFAULT_ARCHITECTURES)
"""What tests/extensions/test_wheels.py compiles every CUDA extension for."""

_TRITON_ON_H100 = """
    add_rms_norm attention attention_residual causal_conv1d chunk_gated_delta_rule chunk_kda clamped_swiglu
    cross_entropy embedding fp8_experts fp8_linear fused_recurrent_gated_delta_rule fused_recurrent_kda gated_mlp geglu
    group_norm
    int8_attention int8_cache_append int8_layer_norm int8_linear int8_quantize int8_rms_norm int8_rope int8_swiglu
    int8_ternary_matmul jsd kl_div layer_norm linear_cross_entropy linear_jsd linear_log_probs mrope narrow_linear
    norm_rope rms_norm rope routed_experts situ_glu swiglu
""".split()
RAN_ON_H100 = {
    "native": [
        "attention",
        "chunk_gated_delta_rule",
        "chunk_kda",
        "fp8_experts",
        "gated_mlp",
        "int8_attention",
        "int8_linear",
        "narrow_linear",
    ],
    "triton": _TRITON_ON_H100,
    "torch": _TRITON_ON_H100,
    "sdpa": ["attention"],
}
"""Add an op once its tests have passed there."""

_DEVICES = {
    "fusewright.ops.int8.native:linear": ("x86-64", *_NVIDIA),
    "fusewright.ops.int8.native:rows": ("x86-64",),
    "fusewright.ops.int8.attention.prefill:attention": ("sm_90",),
    "fusewright.ops.narrow.native:linear": _NVIDIA,
    "fusewright.ops.kda.native:delta_rule": ("sm_90",),
    "fusewright.ops.block.mlp:in_native": ("sm_90",),
    "fusewright.ops.attention.kernels:in_native": ("sm_90",),
    "fusewright.ops.fp8.linear:in_triton": ("sm_90", "sm_100", "sm_120"),
    "fusewright.ops.moe.fp8_pipeline:in_native": ("sm_90",),
    "fusewright.ops.moe.fp8_pipeline:in_triton": ("sm_90",),
    "triton": (*_NVIDIA, "gfx942", "XPU"),
    "torch": COLUMNS,
    "sdpa": COLUMNS,
    "npu": ("NPU",),
}
"""Where a backend takes calls, by its target or else its name."""
_STOOD_IN = ("npu",)
_TESTED = {case.op for case in CASES if case.use == "test"} | {
    "int8_cache_append",
    "fp8_experts",
    "fp8_linear",
    "narrow_linear",
}
"""The suite runs and compiles these. The last four have tests of their own in place of a case."""


def _state(op: str, backend: Backend, device: str) -> str:
    devices = _DEVICES.get(backend.target) or _DEVICES.get(backend.name)
    if devices is None:
        raise LookupError(f"add the devices of {op}'s {backend.name} backend to _DEVICES in {Path(__file__).name}")
    if device not in devices:
        return ABSENT
    if device == "sm_90" and op in RAN_ON_H100.get(backend.name, ()):
        return RUN
    if backend.name in _STOOD_IN:
        return STAND_IN
    if backend.name == "native" and device in NATIVE_TARGETS:
        return COMPILED
    if op in _TESTED and backend.name == "triton" and device in TRITON_TARGETS:
        return COMPILED
    return RUN if op in _TESTED and device == "x86-64" else UNTESTED


def _register_every_op() -> None:
    """Importing the package reaches only the ops that something in it uses."""
    package = Path(fusewright.__file__).parent
    for path in sorted(package.glob("ops/**/*.py")):
        if re.search(r"\bOp\(", path.read_text("utf-8")):
            importlib.import_module(".".join(path.relative_to(package.parent).with_suffix("").parts))


def markdown() -> str:
    """Ops share a row where a backend of theirs has the same state on every device."""
    _register_every_op()
    groups: dict[tuple[str, tuple[str, ...]], list[str]] = {}
    for name, op in sorted(OPS.items()):
        for backend in op.backends:
            states = tuple(_state(name, backend, device) for device in COLUMNS)
            groups.setdefault((backend.name, states), []).append(name)
    lines = [("Backend", "Ops", *COLUMNS), ("---",) * (2 + len(COLUMNS))]
    ordered = sorted(groups.items(), key=lambda group: (BACKEND_NAMES.index(group[0][0]), -len(group[1])))
    for (backend_name, states), names in ordered:
        sizes = [len(group) for (other, _), group in groups.items() if other == backend_name]
        if sum(sizes) == len(OPS) and 2 * len(names) > len(OPS):
            ops = "all" if len(sizes) == 1 else f"all without a `{backend_name}` row below"
        else:
            ops = ", ".join(f"`{name}`" for name in names)
        lines.append((f"`{backend_name}`", ops, *states))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
