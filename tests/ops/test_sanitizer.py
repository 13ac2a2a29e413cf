import shutil

import pytest

import fusewright as fw
from tests.support.processes import assert_sanitized

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.builds,
    pytest.mark.skipif(shutil.which("compute-sanitizer") is None, reason="needs compute-sanitizer"),
]


def test_losses_experts_and_lookups_stay_in_bounds():
    assert_sanitized("memcheck", "others", "triton")


def test_native_fp8_products_stay_in_bounds(device):
    if fw.device_facts(device).capability != (9, 0):
        pytest.skip("needs a Hopper GPU")
    assert_sanitized("memcheck", "fp8", "native")
