from importlib.util import find_spec

import pytest

from tests.support.engines import ENGINES
from tests.support.processes import passed_on_two_ranks
from tests.support.two_ranks import WRAPPERS


def test_ddp_and_fsdp2_on_two_ranks_match_one_stock_process():
    assert passed_on_two_ranks("two_ranks", TRITON_INTERPRET="1") == list(WRAPPERS)


@pytest.mark.parametrize("family", ENGINES)
def test_zero_and_fsdp1_on_two_ranks_match_one_stock_process(family):
    if family == "deepspeed" and not find_spec("deepspeed"):
        pytest.skip("DeepSpeed is not installed")
    passed = passed_on_two_ranks("engines", ENGINE_FAMILY=family, DS_ACCELERATOR="cpu", TRITON_INTERPRET="1")
    assert passed == list(ENGINES[family])
