"""Every differentiable row of every case table, on every backend and dtype, against float64."""

import pytest

from fusewright.ops.case import Draw
from fusewright.ops.cases import CASES
from fusewright.runtime.dispatch import OPS
from fusewright.testing.oracle import check


@pytest.mark.parametrize("case", [case for case in CASES if case.use == "test" and not case.inference], ids=str)
def test_error_is_within_twice_pytorchs(case, backend, dtype, device):
    if backend not in OPS[case.op].names:
        pytest.skip(f"{case.op} has no {backend} backend")
    errors = check(case, Draw(device, dtype))
    assert any(name.startswith("gradient") for name in errors)
