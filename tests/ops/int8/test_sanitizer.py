import shutil

import pytest

from tests.support.processes import assert_sanitized

pytestmark = [pytest.mark.gpu, pytest.mark.builds]


@pytest.mark.skipif(shutil.which("compute-sanitizer") is None, reason="needs compute-sanitizer")
@pytest.mark.parametrize(
    ("backend", "tool"),
    [("native", "memcheck"), ("native", "racecheck"), ("native", "synccheck"), ("triton", "memcheck")],
    indirect=["backend"],
)
def test_compute_sanitizer_is_clean(backend, tool):
    assert_sanitized(tool, "int8", backend)
