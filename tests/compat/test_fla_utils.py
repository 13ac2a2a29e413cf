"""FLA's utilities. Devices other than this machine's are described by stand-in facts."""

import os
import warnings
from unittest import mock

import pytest
import torch

import fusewright as fw
from fusewright.compat.fla import utils
from fusewright.compat.fla.utils import _environment, _flags, _hardware
from fusewright.compat.liger.utils import infer_device
from tests.compat.oracle import agree, close, randn
from tests.support.processes import run_python

IMPORT = """
import sys, torch
def refuse(*args, **kwargs):
    raise AssertionError("the device was read")
torch.accelerator.current_accelerator = torch.cuda._lazy_init = torch.cuda.is_available = refuse
sys.modules["triton"] = None
import fusewright.compat.liger
from fusewright.compat.fla import utils
assert "transformers" not in sys.modules
assert (utils.FLA_CI_ENV, utils.FLA_CACHE_RESULTS, utils.FLA_TENSOR_CACHE_SIZE) == (True, False, 4)
assert not (utils.TRITON_ABOVE_3_4_0 or utils.is_gather_supported or utils.autotune_cache_kwargs)
utils.check_environments(), utils.check_environments()
"""


def test_import_needs_no_device_triton_or_transformers():
    changes = {"FLA_CI_ENV": "1", "FLA_CACHE_RESULTS": "0", "FLA_TENSOR_CACHE_SIZE": "many"}
    assert run_python("-c", IMPORT, **changes).stderr.count("3.3 or later") == 1


def test_a_third_party_kernel_runs(triton_backend, device):
    from tests.compat.third_party import Product

    agree(Product.apply, torch.mul, randn(9, 11), randn(9, 11), device=device)


@pytest.mark.filterwarnings("ignore:there is no device")
def test_this_machine(device):
    values = {name: getattr(utils, name) for name in utils.__all__}
    assert all(values[name] is values[name.lower()] for name in values if name.startswith("IS_"))
    assert utils.device == utils.device_name == infer_device() == device.type
    assert utils.device_torch_lib is getattr(torch, device.type)
    assert utils.check_pytorch_version() and not utils.check_pytorch_version("10.0")
    assert utils.find_spec_cached("torch") and utils.find_spec_cached("absent.child") is None
    assert not utils.check_shared_mem(tensor_idx=99) and not hasattr(utils, "IS_QUANTUM")
    with utils.custom_device_ctx(0), utils.custom_device_ctx(None):
        if device.type == "cpu":
            assert (utils.get_all_max_shared_mem(), utils.get_multiprocessor_count()) == ([-1], 1)


@pytest.mark.parametrize(
    ("vendor", "capability", "memory", "flags", "fits"),
    [
        ("nvidia", (7, 5), 65536, "NVIDIA", ""),
        ("nvidia", (8, 0), 166912, "NVIDIA TF32_SUPPORTED", "ada unknown ampere"),
        ("nvidia", (9, 0), 232448, "NVIDIA TF32_SUPPORTED NVIDIA_HOPPER", "ada unknown ampere hopper"),
        ("nvidia", (10, 0), 232448, "NVIDIA TF32_SUPPORTED NVIDIA_SM100 NVIDIA_BLACKWELL", "ada unknown ampere hopper"),
        ("nvidia", (12, 0), 101376, "NVIDIA TF32_SUPPORTED NVIDIA_SM120 NVIDIA_BLACKWELL", "ada"),
        ("nvidia", (12, 1), 101376, "NVIDIA TF32_SUPPORTED NVIDIA_BLACKWELL", "ada"),
        ("amd", None, 65536, "AMD", ""),
        ("intel", None, 65536, "INTEL INTEL_ALCHEMIST", ""),
    ],
)
@pytest.mark.parametrize("tma", [False, True])
def test_other_devices(vendor, capability, memory, flags, fits, tma, monkeypatch):
    triton = pytest.importorskip("triton")
    device, major = torch.device("xpu" if vendor == "intel" else "cuda", 0), (capability or (0,))[0]
    facts = fw.DeviceFacts(
        device, vendor, "Intel(R) Arc(TM) A770", "", capability, shared_memory=memory, tf32=major >= 8, tma=major >= 9
    )
    monkeypatch.setattr(torch.version, "hip", "7.0" if vendor == "amd" else None)
    monkeypatch.setattr(_environment, "FLA_USE_TMA", tma)
    monkeypatch.setattr("fusewright.compat._device.default_device", lambda: device)
    monkeypatch.setattr(_hardware, "visible_devices", lambda: [device, torch.device("cpu")])
    monkeypatch.setattr(_hardware, "device_facts", lambda _: facts)
    monkeypatch.setattr(_hardware, "prepare_triton", _hardware.prepare_triton.__wrapped__)
    with mock.patch.dict(os.environ), mock.patch.object(triton, "set_allocator") as set_allocator:
        found = {name[3:] for name, read in _flags.READERS.items() if name.startswith("IS_") and read()}
        assert (os.environ.get("TRITON_F32_DEFAULT") == "ieee") == (major == 7)
    assert found - {"ARM", "GATHER_SUPPORTED"} == {*flags.split(), *["TMA_SUPPORTED"] * (tma and major >= 9)}
    assert set_allocator.called == (major >= 10 or (tma and major == 9))
    assert list(filter(utils.check_shared_mem.__wrapped__, ["ada", "unknown", "ampere", "hopper"])) == fits.split()


@pytest.mark.parametrize(
    ("guard", "wanted"),
    [
        (utils.input_guard, [True] * 4),
        (utils.contiguous, [True] * 4),
        (utils.require_version("torch>=2", None), [True] * 4),
        (utils.input_guard(no_guard_contiguous=["b", "c"]), [True, False, True, False]),
        (utils.input_guard(no_guard_contiguous=True), [False] * 4),
    ],
)
def test_guards(guard, wanted):
    @guard
    def layouts(a, b, *rest, c, other=None):
        return [x.is_contiguous() for x in (a, b, rest[-1], c)]

    x = randn(3, 4)
    assert layouts(x, x, None, 1, 2, x, c=x, other="text") == wanted and layouts.__name__ == "layouts"


def test_a_requirement_is_checked_at_the_call():
    function = utils.require_version("torch>=99", "upgrade it")(lambda: None)
    with pytest.raises(ImportError, match="upgrade it"):
        function()


def test_tensor_cache(monkeypatch):
    cached, x = utils.tensor_cache(lambda x, step=1: x + step), torch.zeros(4)
    first = cached(x)
    assert cached(x) is first and cached(x.clone()) is not first and cached(x, step=2)[0] == 2
    x[1:].add_(1)
    second = cached(x)
    assert second.tolist() == [1, 2, 2, 2] and cached(x) is second
    assert [cached(torch.tensor(n)).item() for n in range(4)] == [1, 2, 3, 4]
    assert cached(x) is not second
    with torch.inference_mode():
        y = torch.zeros(1)
        assert (cached(y).item(), cached(y.add_(1)).item()) == (1, 2)
    close(torch.compile(lambda x: cached(x), backend="eager", fullgraph=True)(x), x + 1)
    monkeypatch.setattr(utils, "FLA_DISABLE_TENSOR_CACHE", True)
    assert cached(x) is not cached(x)


def test_checkpoint_recomputes():
    calls, x = [], torch.randn(3, requires_grad=True)

    @utils.checkpoint
    def wave(x, scale):
        calls.append(scale)
        return (x * scale).sin()

    wave(x, scale=2).sum().backward()
    assert calls == [2, 2]
    close(x.grad, 2 * (2 * x).cos())


@pytest.mark.parametrize(
    ("version", "options", "given", "outcome"),
    [
        ("0.10", {}, {"new": 1}, "silent"),
        ("0.10", {}, {"old": 1}, "warns"),
        ("0.10", {"raise_if_greater_or_equal_version": True}, {"old": 1}, "warns"),
        ("0.6.2", {}, {"old": 1}, "silent"),
        ("0.6.2", {"warn_if_greater_or_equal_version": True}, {"old": 1}, "warns"),
        ("0.6.2", {"raise_if_greater_or_equal_version": True}, {"old": 1}, "raises"),
        ("0.6.2", {}, {"old": 2, "new": 1}, "warns"),
        ("0.10", {"raise_if_both_names": True}, {"old": 2, "new": 1}, "raises"),
    ],
)
def test_deprecate_kwarg(version, options, given, outcome):
    function = utils.deprecate_kwarg("old", version, "new", additional_message="Sorry.", **options)(lambda new: new)
    expected = {
        "silent": warnings.catch_warnings(action="error"),
        "warns": pytest.warns(FutureWarning, match="`old`.*`new`.*Sorry"),
        "raises": pytest.raises(ValueError, match="`old`"),
    }
    with expected[outcome]:
        assert function(**given) == 1


def test_assert_close(monkeypatch):
    ref = torch.full((4,), 2.0)
    assert (utils.get_abs_err(ref, ref + 0.25), utils.get_err_ratio(ref, ref + 0.25)) == pytest.approx((0.25, 0.125))
    utils.assert_close("o", ref, ref + 0.25, 0.13)
    utils.assert_close("o", 0 * ref, 1e-7 * ref, 0.0)
    monkeypatch.setattr(utils, "FLA_CI_ENV", False)
    small = torch.full((4,), 1e-4).half()
    for wanted, found in ((ref, ref + 0.25), (ref, ref * torch.inf), (small, 2 * small)):
        with pytest.raises(AssertionError, match="o: the error ratio"):
            utils.assert_close("o", wanted, found, 0.12)
    with pytest.raises(AssertionError, match="tri holds NaN"):
        utils.assert_close("o", ref, ref * torch.nan, 0.1, warning=True)
    with pytest.warns(UserWarning, match="error ratio"):
        utils.assert_close("o", ref, ref + 1, 0.1, warning=True)
    monkeypatch.setattr(utils, "FLA_CI_ENV", True)
    with pytest.warns(UserWarning, match="error ratio"):
        utils.assert_close("o", ref, ref + 0.25, 0.1)
    with pytest.raises(AssertionError):
        utils.assert_close("o", ref, ref + 1, 0.1)
