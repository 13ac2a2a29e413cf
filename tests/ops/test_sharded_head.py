from tests.support.processes import passed_on_ranks
from tests.support.sharded_head import CHECKS


def test_a_head_sharded_over_two_ranks_matches_one():
    assert passed_on_ranks("sharded_head", TRITON_INTERPRET="1") == [each.__name__ for each in CHECKS]
