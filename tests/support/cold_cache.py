"""One of several processes that compile the same kernels at once: `python -m tests.support.cold_cache`.

It says "ready", and starts on a line of input. On a GPU it launches the kernels and checks their results. Elsewhere it
compiles them for sm_90. Either way it prints each binary's digest. TRITON_INTERPRET must be unset.
"""

import hashlib
from contextlib import ExitStack
from unittest import mock

import torch
from triton.backends.compiler import GPUTarget

import fusewright as fw
from fusewright.ops.case import Draw
from fusewright.ops.cases import CASES
from fusewright.runtime import launch, triton_support
from fusewright.testing.oracle import check, evaluate, outputs_of

OPS = ("rms_norm", "rope", "swiglu")
_compile = launch.Kernel.compile


def compile_and_print(kernel, *args):
    binary = _compile(kernel, *args)
    print(kernel.name, hashlib.sha256(binary.kernel).hexdigest())
    return binary


def compile_instead(kernel, warps, constants, launch, loaded, key, programs, args):
    kernel.compile(GPUTarget("cuda", 90, 32), args, warps, constants)


def main():
    gpu = torch.cuda.is_available()
    draw = Draw(torch.device("cuda", 0) if gpu else torch.device("cpu"), torch.bfloat16)
    cases = [next(case for case in CASES if case.op == op and case.use == "test") for op in OPS]
    with ExitStack() as stack:
        stack.enter_context(fw.use_backend("triton"))
        stack.enter_context(mock.patch.object(launch.Kernel, "compile", compile_and_print))
        if not gpu:
            stack.enter_context(mock.patch.object(launch.Kernel, "_launch_slowly", compile_instead))
            stack.enter_context(mock.patch.object(triton_support, "_cached_device_refusal", return_value=None))
        input("ready\n")
        for case in cases:
            if gpu:
                check(case, draw)
            else:
                inputs = case.inputs(draw)
                upstream = [torch.empty_like(output) for output in outputs_of(case.baseline(**inputs, **case.options))]
                evaluate(case.function, inputs, case.options, upstream)


if __name__ == "__main__":
    main()
