import threading
import warnings
from dataclasses import replace
from unittest import mock

import pytest
import torch

import fusewright as fw
from fusewright.runtime import dispatch, settings, triton_support
from fusewright.runtime.device import DeviceFacts
from fusewright.runtime.dispatch import Backend, Op
from tests.support.processes import run_python


@pytest.fixture
def make_op():
    yield lambda *backends: Op("example", *backends)
    del dispatch.OPS["example"]


def floor_and_ceil(refusal=dispatch.accept_all):
    return Backend("torch", 0, "math:floor"), Backend("triton", 20, "math:ceil", refusal)


def test_highest_priority_that_accepts_runs(make_op):
    op = make_op(*floor_and_ceil(lambda x: "negative" if x < 0 else None))
    assert (op(1.5), op(-1.5)) == (2, -2)
    assert fw.explain(op, -1.5) == fw.Explanation("example", "torch", {"triton": "negative"})
    assert (
        str(fw.explain(op, 1.5)) == "example: runs on the triton backend\n  not torch: triton has the higher priority"
    )


def test_forcing_nests_and_spares_ops_without_that_backend(make_op):
    op = make_op(*floor_and_ceil())
    with fw.use_backend("torch"):
        assert op(1.5) == 1
        for other in (None, "native"):
            with fw.use_backend(other):
                assert op(1.5) == 2
        assert op(1.5) == 1
    assert op(1.5) == 2


def test_forcing_stays_in_its_thread(make_op):
    op, seen = make_op(*floor_and_ceil()), []
    with fw.use_backend("torch"):
        thread = threading.Thread(target=lambda: seen.append(op(1.5)))
        thread.start()
        thread.join()
    assert seen == [2]


def test_forced_backend_that_refuses_raises(triton_backend, device):
    with pytest.raises(fw.BackendError, match=r"not triton: it takes float32.*not torch\.float64"):
        fw.swiglu(torch.ones(2, dtype=torch.float64, device=device))


def test_an_option_that_a_backend_lacks_is_a_refusal(device):
    q, table = torch.ones(1, 1, 2, 4, device=device), torch.ones(2, 4, device=device, requires_grad=True)
    assert fw.explain(fw.rope, q, q, table, table).reasons["triton"] == "it has no gradient for cos and sin"
    fw.rope(q, q, table, table)[0].sum().backward()
    assert table.grad.abs().sum() > 0


def test_forward_mode_is_refused_not_dropped(device):
    x = torch.ones(2, 4, device=device)
    with torch.autograd.forward_ad.dual_level():
        assert "forward-mode" in fw.explain(fw.rms_norm, x).reasons["triton"]
        with pytest.raises(NotImplementedError, match="forward mode"):
            fw.linear_cross_entropy(x, x, torch.arange(2, device=device))


def test_backend_that_fails_to_load_warns_once_and_yields(make_op):
    op = make_op(Backend("torch", 0, "math:floor"), Backend("triton", 20, "no_such_module:run"))
    with pytest.warns(UserWarning, match="No module named 'no_such_module'"):
        assert op(1.5) == 1
    with warnings.catch_warnings(action="error"):
        assert op(1.5) == 1
    with fw.use_backend("triton"), pytest.raises(fw.BackendError, match="failed to load"):
        op(1.5)


def test_error_inside_a_backend_propagates(make_op):
    with pytest.raises(OverflowError):
        make_op(*floor_and_ceil())(float("inf"))


def test_explain_takes_modules_and_rejects_other_callables():
    assert fw.explain(fw.nn.RMSNorm(4), torch.ones(4)).backend == "torch"
    with pytest.raises(TypeError, match="called no fusewright op"):
        fw.explain(torch.relu, torch.ones(4))
    with pytest.raises(ValueError, match="'cuda'; use one of"), fw.use_backend("cuda"):
        pass


def test_compiled_code_follows_the_override(triton_backend, device):
    torch.compiler.reset()
    graphs = []
    compiled = torch.compile(fw.swiglu, backend=lambda graph, _: graphs.append(graph.code) or graph, fullgraph=True)
    compiled(torch.ones(4, device=device))
    with fw.use_backend("torch"):
        compiled(torch.ones(4, device=device))
    assert ["fusewright" in code for code in graphs] == [True, False]


def test_first_call_may_be_a_compiled_one():
    code = """
import torch, fusewright as fw
device = "cuda" if torch.cuda.is_available() else "cpu"
x, head, target = torch.randn(4, 8, device=device), torch.randn(5, 8, device=device), torch.arange(4, device=device)
def loss(x): return fw.linear_cross_entropy(fw.rms_norm(x), head, target)
x.requires_grad_()
found = torch.autograd.grad(torch.compile(loss, fullgraph=True)(x), x)
torch.testing.assert_close(found, torch.autograd.grad(loss(x), x))
"""
    run_python("-c", code)


def test_import_loads_neither_triton_nor_transformers_nor_cuda():
    code = """
import sys, torch, fusewright
print({"triton", "transformers"} & set(sys.modules), torch.cuda.is_initialized())
"""
    assert run_python("-c", code).stdout.strip() == "set() False"


def test_without_triton_everything_runs_on_torch():
    code = """
import sys; sys.modules["triton"] = None
import torch, fusewright as fw
x = torch.ones(2, 4, device="cuda" if torch.cuda.is_available() else "cpu")
print(fw.explain(fw.rms_norm, x), fw.rms_norm(x).sum().round().item())
"""
    assert "Triton is not installed 8.0" in run_python("-c", code).stdout


def test_environment_forces_a_backend():
    code = "import torch, fusewright as fw; fw.swiglu(torch.ones(2))"
    assert "BackendError" in run_python("-c", code, check=False, FUSEWRIGHT_BACKEND="triton").stderr
    assert "FUSEWRIGHT_BACKEND is 'fast'" in run_python("-c", code, check=False, FUSEWRIGHT_BACKEND="fast").stderr


@pytest.mark.parametrize(
    ("kind", "facts", "version", "reason"),
    [
        ("cuda", {"capability": (7, 5)}, "3.6.0", "sm_80 or later"),
        ("xpu", {"bf16": False}, "3.6.0", "no bfloat16"),
        ("cuda", {}, "3.2.0", "Triton 3.6 or later"),
        ("mps", {}, "3.6.0", "these are on mps"),
    ],
)
def test_capability_is_checked_before_any_kernel(kind, facts, version, reason):
    device = torch.device(kind, 0)
    with (
        mock.patch.object(triton_support, "read_facts", return_value=DeviceFacts(device, "x", "card", "old", **facts)),
        mock.patch.object(triton_support.toolchain, "triton_version", return_value=version),
        mock.patch.object(settings, "current", replace(settings.current, interpret=False)),
    ):
        assert reason in triton_support._cached_device_refusal.__wrapped__(device, True, False)
