import sys

from tests.support.processes import run_python
from tests.support.two_ranks import WRAPPERS


def test_ddp_and_fsdp2_on_two_ranks_match_one_stock_process():
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    output = run_python("-m", "tests.support.two_ranks", CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME=loopback).stdout
    assert [line[4:] for line in output.splitlines() if line.startswith("ok: ")] == list(WRAPPERS)
