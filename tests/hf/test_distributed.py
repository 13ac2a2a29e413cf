from importlib import import_module
from importlib.util import find_spec

import pytest

from tests.support.engines import ENGINES
from tests.support.processes import passed_on_ranks
from tests.support.two_ranks import WRAPPERS


def test_ddp_and_fsdp2_on_two_ranks_match_one_stock_process():
    assert passed_on_ranks("two_ranks", TRITON_INTERPRET="1") == list(WRAPPERS)


@pytest.mark.parametrize("family", ENGINES)
def test_zero_and_fsdp1_on_two_ranks_match_one_stock_process(family):
    if family == "deepspeed" and not find_spec("deepspeed"):
        pytest.skip("DeepSpeed is not installed")
    passed = passed_on_ranks("engines", ENGINE_FAMILY=family, DS_ACCELERATOR="cpu", TRITON_INTERPRET="1")
    assert passed == list(ENGINES[family])


def assert_checks_pass(module, ranks, **options):
    if module == "split_engines" and not find_spec("deepspeed"):
        pytest.skip("DeepSpeed is not installed")
    names = [check.__name__ for check in import_module(f"tests.support.{module}").CHECKS]
    assert passed_on_ranks("many_ranks", module, str(ranks), *names, **options) == names


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("module", ["split_ops", "split_models", "split_engines", "parallel_weights"])
def test_split_rows_and_weights_match_one_rank(module, ranks):
    assert_checks_pass(module, ranks, DS_ACCELERATOR="cpu", TRITON_INTERPRET="1")


@pytest.mark.gpu
@pytest.mark.parametrize("module", ["split_ops", "split_models", "split_engines"])
def test_two_ranks_that_share_the_gpu_match_one(module):
    assert_checks_pass(module, 2, on_gpu=True)
