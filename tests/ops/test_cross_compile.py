import pytest

from tests.support.processes import run_python

pytest.importorskip("triton")


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100", "gfx942"])
def test_every_kernel_compiles_and_fits_shared_memory(target):
    assert f"kernels for {target}" in run_python("-m", "tests.support.cross_compile", target).stdout
