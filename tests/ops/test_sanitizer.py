import shutil

import pytest

from tests.support.processes import assert_sanitized

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.builds,
    pytest.mark.skipif(shutil.which("compute-sanitizer") is None, reason="needs compute-sanitizer"),
]


def test_losses_experts_and_lookups_stay_in_bounds():
    assert_sanitized("memcheck", "others", "triton")


def test_native_fp8_products_stay_in_bounds(on_hopper):
    assert_sanitized("memcheck", "fp8", "native")
