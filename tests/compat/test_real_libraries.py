import os
import sys

import pytest
import torch

from tests.support.processes import ROOT, run_python

PEERS = ROOT / ".venv/peers"


@pytest.mark.skipif(not PEERS.exists(), reason="`make suite` installs Liger and FLA")
@pytest.mark.parametrize("library", ["liger_kernel", "fla"])
def test_signatures_and_values(library):
    pytest.importorskip("triton")
    paths = os.pathsep.join(filter(None, [str(PEERS), os.environ.get("PYTHONPATH")]))
    changes = {"PYTHONPATH": paths} | ({} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"})
    changes["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    assert f"ok: {library}" in run_python("-m", "tests.support.real_peers", library, **changes).stdout
