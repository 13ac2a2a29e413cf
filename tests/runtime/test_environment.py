from unittest import mock

import pytest

from fusewright.extensions import Extension
from fusewright.ops.extensions import HOPPER_ONLY
from fusewright.testing import environment


@pytest.mark.parametrize("gpus", [[], [80], [90], [100]], ids=str)
def test_doctor_asks_for_hopper_where_the_kernels_need_it(gpus):
    with (
        mock.patch.object(Extension, "is_available", return_value=bool(gpus)),
        mock.patch.object(Extension, "load"),
        mock.patch.object(Extension, "find"),
        mock.patch.object(environment, "is_hopper", return_value=gpus == [90]),
        mock.patch.object(environment, "explain_ops", return_value=[]),
    ):
        found = environment.diagnose()["extensions"]
    assert found["fusewright_int8_cuda"]["state"] == ("built" if gpus else "unavailable")
    for name in (extension.name for extension in HOPPER_ONLY):
        if gpus == [90]:
            assert found[name]["state"] == "built"
        else:
            assert found[name] == {"state": "unavailable", "detail": f"{name} needs a Hopper GPU (sm_90)"}
