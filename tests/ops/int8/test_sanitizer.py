import shutil

import pytest

from tests.support.processes import run_python

pytestmark = [pytest.mark.gpu, pytest.mark.builds]


@pytest.mark.skipif(shutil.which("compute-sanitizer") is None, reason="needs compute-sanitizer")
@pytest.mark.parametrize(
    ("backend", "tool"),
    [("native", "memcheck"), ("native", "racecheck"), ("native", "synccheck"), ("triton", "memcheck")],
    indirect=["backend"],
)
def test_compute_sanitizer_is_clean(backend, tool):
    options = "--target-processes application-only --report-api-errors no --print-limit 5 --error-exitcode 1"
    prefix = ["compute-sanitizer", "--tool", tool, *options.split()]
    # With PyTorch's cache, an access past a tensor's end would land in memory that the process owns.
    result = run_python("-m", "tests.support.sanitized", backend, prefix=prefix, PYTORCH_NO_CUDA_MEMORY_CACHING="1")
    print(result.stdout)
    assert "every result is right" in result.stdout and " 0 " in result.stdout.splitlines()[-1]
