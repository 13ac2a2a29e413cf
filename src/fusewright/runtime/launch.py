"""Launches Triton kernels directly, which costs the host two thirds of what `kernel[grid](...)` does.

A kernel's parameters come in a fixed order: pointers, scalars, constants. Integer scalars are always 64-bit, so no
offset computed from one wraps, and floats always 32-bit. A binary is chosen by the dtypes, by which pointers and
integers are multiples of 16, and by the constants. Token counts go in `do_not_specialize`, and so are in no key.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
from torch import Tensor
from triton.compiler import ASTSource
from triton.runtime import driver

from fusewright.runtime import settings

MAX_PROGRAMS = 2**31 - 1
_MAX_THREADS = 1024
_POINTER_TYPES = {
    torch.float32: "*fp32",
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.int64: "*i64",
    torch.int32: "*i32",
}

KERNELS: list["Kernel"] = []


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def as_rows(tensor: Tensor) -> tuple[Tensor, int]:
    """The tensor as equally spaced rows of adjacent elements, and their spacing. It copies only if it must."""
    width = tensor.shape[-1]
    if tensor.is_contiguous():
        return tensor, width
    rows = tensor.reshape(-1, width)
    if rows.stride(1) != 1:
        return rows.contiguous(), width
    return rows, rows.stride(0)


class Kernel:
    """Decorates a `triton.jit` function. The grid has one axis, since only the first holds more than 65535 programs."""

    def __init__(self, function: Any) -> None:
        self.function = function
        self.name: str = function.__name__
        self._launchers: dict[tuple[Any, ...], Callable[[int, list[Any]], None]] = {}
        self._counts = frozenset(i for i, p in enumerate(getattr(function, "params", ())) if p.do_not_specialize)
        KERNELS.append(self)

    def launch(
        self,
        programs: int,
        pointers: Sequence[Tensor | None],
        scalars: Sequence[int | float],
        warps: int,
        **constants: Any,
    ) -> None:
        """Runs on the device of the first pointer, on that device's current stream."""
        if not 0 < programs <= MAX_PROGRAMS:
            if programs == 0:
                return
            raise ValueError(f"{self.name} would need {programs} programs, over {MAX_PROGRAMS}; split the batch")
        if settings.current.interpret:
            self.function[(programs,)](*pointers, *scalars, **constants)
            return

        index = pointers[0].get_device()  # type: ignore[union-attr]
        key: list[Any] = [index, warps, *constants.items()]
        args: list[Any] = []
        for tensor in pointers:
            if tensor is None:
                args.append(None)
                key.append(None)
            else:
                address = tensor.data_ptr()
                args.append(address)
                key.append((tensor.dtype, address & 15 == 0))
        for position, scalar in enumerate(scalars, len(pointers)):
            key.append(None if type(scalar) is float else position in self._counts or scalar % 16 == 0)
        args += scalars

        launcher = self._launchers.get(tuple(key))
        if launcher is not None and index == torch._C._accelerator_getDeviceIndex():
            launcher(programs, args)
            return
        with torch.accelerator.device_index(index):
            if launcher is None:
                binary = self.compile(driver.active.get_current_target(), pointers, scalars, warps, constants)
                launcher = self._launchers[tuple(key)] = _bind(binary, index, len(constants))
            launcher(programs, args)

    def compile(
        self,
        target: Any,
        pointers: Sequence[Tensor | None],
        scalars: Sequence[int | float],
        warps: int,
        constants: dict[str, Any],
    ) -> Any:
        """Builds the binary for such a launch on `target`, which need not be present."""
        names = self.function.arg_names
        if len(pointers) + len(scalars) + len(constants) != len(names):
            raise TypeError(f"{self.name} takes {names}")
        signature, fixed, aligned = dict.fromkeys(names, "constexpr"), dict(constants), []
        for position, (name, value) in enumerate(zip(names, (*pointers, *scalars), strict=False)):
            if value is None:
                fixed[name] = None
            elif isinstance(value, Tensor):
                signature[name] = _POINTER_TYPES[value.dtype]
                if value.data_ptr() % 16 == 0:
                    aligned.append(position)
            elif type(value) is float:
                signature[name] = "fp32"
            else:
                signature[name] = "i64"
                if position not in self._counts and value % 16 == 0:
                    aligned.append(position)
        attributes = {(position,): [["tt.divisibility", 16]] for position in aligned}
        options = {"num_warps": min(warps, _MAX_THREADS // target.warp_size)}
        return triton.compile(ASTSource(self.function, signature, fixed, attributes), target=target, options=options)


def _bind(binary: Any, index: int, constants: int) -> Callable[[int, list[Any]], None]:
    run = binary.run  # loads the binary, which sets `binary.function`
    current_stream = driver.active.get_current_stream
    unused = (None,) * constants  # Triton's launcher has a slot for each constant, and reads none

    def launcher(programs: int, args: list[Any]) -> None:
        stream = current_stream(index)
        run(programs, 1, 1, stream, binary.function, binary.packed_metadata, None, None, None, *args, *unused)

    return launcher
