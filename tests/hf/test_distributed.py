from tests.support.processes import passed_on_two_ranks
from tests.support.two_ranks import WRAPPERS


def test_ddp_and_fsdp2_on_two_ranks_match_one_stock_process():
    assert passed_on_two_ranks("two_ranks", TRITON_INTERPRET="1") == list(WRAPPERS)
