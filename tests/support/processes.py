import os
import subprocess
import sys
from pathlib import Path

import numpy
import pytest

from fusewright.runtime.toolchain import triton_version

ROOT = Path(__file__).parents[2]


def environment(**changes):
    """This process's, without the interpreter switch that conftest sets."""
    return {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | changes


def run_python(*args, check=True, timeout=600, prefix=(), cwd=ROOT, **changes):
    command = [*prefix, sys.executable, *args]
    result = subprocess.run(
        command, cwd=cwd, env=environment(**changes), capture_output=True, text=True, timeout=timeout
    )
    assert not check or result.returncode == 0, result.stdout[-3000:] + result.stderr[-6000:]
    return result


def assert_sanitized(tool, family, backend):
    """Runs a family's kernels from sanitized.py under one of compute-sanitizer's tools."""
    options = "--target-processes application-only --report-api-errors no --print-limit 5 --error-exitcode 1"
    prefix = ["compute-sanitizer", "--tool", tool, "--launch-timeout", "300", *options.split()]
    # With PyTorch's cache, an access past a tensor's end would land in memory that the process owns.
    changes = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    result = run_python("-m", "tests.support.sanitized", family, backend, prefix=prefix, **changes)
    print(result.stdout)
    assert "every result is right" in result.stdout and " 0 " in result.stdout.splitlines()[-1]


def passed_on_ranks(module, *args, on_gpu=False, **environment):
    has_new_numpy = numpy.lib.NumpyVersion(numpy.__version__) >= "2.4.0"
    if "TRITON_INTERPRET" in environment and has_new_numpy and str(triton_version()).startswith("3.6"):
        pytest.skip("Triton 3.6's interpreter needs NumPy below 2.4")
    environment["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    environment |= {} if on_gpu else {"CUDA_VISIBLE_DEVICES": ""}
    output = run_python("-m", f"tests.support.{module}", *args, **environment).stdout
    return [line[4:] for line in output.splitlines() if line.startswith("ok: ")]
