"""Launches Triton kernels directly, which costs the host far less than `kernel[grid](...)` does.

A kernel's parameters come in a fixed order: pointers (in capitals; any but the first may be None), scalars, constants.
A scalar is a 64-bit integer, so that no offset computed from it wraps, unless it is annotated `tl.float32`. A binary is
chosen by the constants, by the dtypes, and by which pointers and integers are multiples of 16. Token counts go in
`do_not_specialize`, and so are in no key. A constant named NUM_STAGES is also Triton's `num_stages` option.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.runtime import driver

from fusewright.runtime import settings

MAX_PROGRAMS = 2**31 - 1
_MAX_THREADS = 1024
_POINTER_TYPES = {
    torch.float32: "*fp32",
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.float8_e4m3fn: "*fp8e4nv",
    torch.int64: "*i64",
    torch.int32: "*i32",
    torch.int8: "*i8",
    torch.uint8: "*u8",
}

KERNELS: list["Kernel"] = []


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def dense_like(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """An empty contiguous tensor of the same shape. Keyword arguments would double the cost of the usual case."""
    if tensor.is_contiguous() and (dtype is None or dtype is tensor.dtype):
        return torch.empty_like(tensor)
    return torch.empty_like(tensor, dtype=dtype, memory_format=torch.contiguous_format)


def contiguous(*tensors: Tensor | None) -> list[Any]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def as_rows(tensor: Tensor) -> tuple[Tensor, int]:
    """The tensor as equally spaced rows of adjacent elements, and their spacing. It copies only if it must."""
    width = tensor.shape[-1]
    if tensor.is_contiguous():
        return tensor, width
    rows = tensor.reshape(-1, width)
    if rows.stride(1) != 1:
        return rows.contiguous(), width
    return rows, rows.stride(0)


Launch = Callable[..., None]
"""`launch(programs, *pointers, *scalars)`. It runs on the first pointer's device, on that device's current stream."""

# The hot path is written out for each kernel's parameters, since loops over them were a third of an op's host time.
# Its own names start with an underscore, to keep clear of the kernel's.
_LAUNCH_SOURCE = """
def launch(_programs, {parameters}):
    {addresses}
    _index = {first}.get_device()
    _key = (_index, {dtypes}, ({low_bits}) & 15 and ({alignments}))
    _entry = loaded.get(_key)
    if _entry is None or _index != current_device() or not 0 < _programs <= {limit}:
        return launch_slowly(launch, loaded, _key, _programs, ({parameters},))
    _run, _stream, _function, _metadata, _ = _entry
    _run(_programs, 1, 1, _stream(_index), _function, _metadata, None, None, None, {arguments})
"""


class Kernel:
    """Decorates a `triton.jit` function. The grid has one axis, since only the first holds more than 65535 programs."""

    def __init__(self, function: Any) -> None:
        self.function = function
        self.name: str = function.__name__
        parameters = inspect.signature(function.fn).parameters
        self._names = [name for name, p in parameters.items() if p.annotation is not tl.constexpr]
        self._pointers = [name for name in self._names if name.isupper()]
        self._floats = [name for name in self._names if parameters[name].annotation is tl.float32]
        jit_options = function.kwargs if settings.current.interpret else vars(function)
        self._counts = jit_options.get("do_not_specialize") or ()
        self._launches: dict[tuple[Any, ...], Launch] = {}
        KERNELS.append(self)

    def configure(self, warps: int, **constants: Any) -> Launch:
        """The launch for these constants. An op that is called for every layer keeps the result."""
        key = (warps, *constants.items())
        if key not in self._launches:
            self._launches[key] = self._write_launch(warps, constants)
        return self._launches[key]

    def _write_launch(self, warps: int, constants: dict[str, Any]) -> Launch:
        pointers = self._pointers
        alignable = [name + "_" if name in pointers else name for name in self._names if self._is_alignable(name)]
        source = _LAUNCH_SOURCE.format(
            parameters=", ".join(self._names),
            addresses="; ".join(f"{name}_ = 0 if {name} is None else {name}.data_ptr()" for name in pointers),
            first=pointers[0],
            dtypes=", ".join(f"{name} is None or {name}.dtype" for name in pointers),
            low_bits=" | ".join(alignable),
            alignments=", ".join(f"{name} & 15 == 0" for name in alignable),
            limit=MAX_PROGRAMS,
            # Triton's launcher has a slot for each constant, and reads none of them.
            arguments=", ".join([*(n + "_" * (n in pointers) for n in self._names), *["None"] * len(constants)]),
        )
        namespace: dict[str, Any] = {
            "loaded": {},
            "current_device": torch._C._accelerator_getDeviceIndex,
            "launch_slowly": lambda *call: self._launch_slowly(warps, constants, *call),
        }
        exec(compile(source, f"<launch of {self.name}>", "exec"), namespace)
        return namespace["launch"]  # type: ignore[no-any-return]

    def _is_alignable(self, name: str) -> bool:
        return name not in self._floats and name not in self._counts

    def _launch_slowly(
        self,
        warps: int,
        constants: dict[str, Any],
        launch: Launch,
        loaded: dict[Any, Any],
        key: tuple[Any, ...],
        programs: int,
        args: tuple[Any, ...],
    ) -> None:
        """Whatever is not the usual: the interpreter, an empty or oversized grid, a new binary, another device."""
        if programs > MAX_PROGRAMS:
            raise ValueError(f"{self.name} would need {programs} programs, over {MAX_PROGRAMS}; split the batch")
        if programs <= 0:
            return
        if settings.current.interpret:
            self.function[(programs,)](*args, **constants)
            return
        with torch.accelerator.device_index(key[0]):
            if key not in loaded:
                binary = self.compile(driver.active.get_current_target(), args, warps, constants)
                run = binary.run  # loads the binary, which sets `binary.function`
                loaded[key] = run, driver.active.get_current_stream, binary.function, binary.packed_metadata, binary
            launch(programs, *args)

    def compile(self, target: GPUTarget, args: Sequence[Any], warps: int, constants: dict[str, Any]) -> CompiledKernel:
        """Builds the binary for such a launch on `target`, which need not be present."""
        signature, fixed, attributes = dict.fromkeys(self.function.arg_names, "constexpr"), dict(constants), {}
        for position, (name, value) in enumerate(zip(self._names, args, strict=True)):
            if value is None:
                fixed[name] = None
                continue
            if name in self._pointers:
                signature[name], value = _POINTER_TYPES[value.dtype], value.data_ptr()
            else:
                signature[name] = "fp32" if name in self._floats else "i64"
            if self._is_alignable(name) and value % 16 == 0:
                attributes[position,] = [["tt.divisibility", 16]]
        options = {"num_warps": min(warps, _MAX_THREADS // target.warp_size)}
        options |= {"num_stages": constants["NUM_STAGES"]} if "NUM_STAGES" in constants else {}
        return triton.compile(ASTSource(self.function, signature, fixed, attributes), target=target, options=options)
