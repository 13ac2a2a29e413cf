"""The table of ops, backends and devices in docs/backends.md claims no more than its evidence."""

from unittest import mock

import pytest

from benchmarks import backend_table
from fusewright.runtime.dispatch import OPS, Backend, Op


def table_with(*backends):
    backend_table.markdown()  # so that the real ops are registered for good
    with mock.patch.dict(OPS):
        Op("new_op", *backends)
        return backend_table.markdown().splitlines()


def test_a_new_op_is_listed_and_not_called_tested():
    table = table_with(Backend("triton", 20, "new:kernel"), Backend("torch", 0, "new:reference"))
    rows = [row for row in table if "`new_op`" in row]
    assert len(rows) == 2 and all("untested" in row and "run" not in row and "compiled" not in row for row in rows)


@pytest.mark.parametrize("name", ["native", "metal"])
def test_a_new_backend_must_name_its_devices(name):
    with pytest.raises(LookupError, match=f"new_op's {name} backend"):
        table_with(Backend(name, 30, "new:kernel"))


def test_every_record_is_of_a_backend_that_exists():
    backend_table.markdown()
    assert all(backend in OPS[op].names for backend, ops in backend_table.RAN_ON_H100.items() for op in ops)


def test_the_compiled_targets_are_those_of_the_suite():
    pytest.importorskip("triton")
    from tests.support.cross_compile import TARGETS

    assert set(backend_table.TRITON_TARGETS) == set(TARGETS)
    assert {*backend_table.TRITON_TARGETS, *backend_table.NATIVE_TARGETS} <= set(backend_table.COLUMNS)
