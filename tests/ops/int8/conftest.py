import pytest
import torch

import fusewright as fw
from fusewright.ops.int8 import extensions
from fusewright.runtime.dispatch import OPS


@pytest.fixture
def native_backend(device):
    extension = extensions.CUDA if device.type == "cuda" else extensions.CPU
    if extension.find() is None:
        try:
            extension.assert_compatible()
        except fw.ExtensionError as error:
            pytest.skip(str(error))
    with fw.use_backend("native"):
        yield


@pytest.fixture(params=["torch", "triton", "native"])
def backend(request):
    """As for the other ops, plus `native` for the cases of the ops that have it."""
    case = request.node.callspec.params.get("case")
    if request.param == "native" and case is not None and "native" not in OPS[case.op].names:
        pytest.skip(f"{case.op} has no native backend")
    if request.param != "torch":
        request.getfixturevalue(f"{request.param}_backend")
    with fw.use_backend(request.param):
        yield request.param


@pytest.fixture
def full(device):
    return lambda value, *shape: torch.full(shape, value, dtype=torch.int8, device=device)
