"""What the adapters lack fails with advice, in the kind of error that Python would raise."""

import importlib
import importlib.util
import inspect
import pickle
import pkgutil
import re
from unittest import mock

import pytest

import fusewright as fw
from fusewright.compat import fla, liger

LIGER, FLA = liger.__name__, fla.__name__
PUBLIC = [LIGER, FLA] + [
    found.name
    for root in (liger, fla)
    for found in pkgutil.walk_packages(root.__path__, f"{root.__name__}.")
    if "._" not in found.name
]


@pytest.mark.parametrize(
    ("statement", "kind", "message"),
    [
        (f"from {LIGER}.ops.backends.registry import register_impl", ImportError, "use_backend"),
        (f"import {LIGER}.backends", ModuleNotFoundError, "use_backend"),
        (f"from {LIGER}.ops.rms_norm import LigerRMSNormFunction", ModuleNotFoundError, "transformers.functional"),
        (f"from {LIGER}.ops.grpo_loss import GrpoLossFunction", ImportError, "chunked_loss.functional"),
        (f"from {LIGER}.ops.utils import element_mul_kernel", ImportError, "has calculate_settings, "),
        (f"from {LIGER}.transformers import LigerDyT", ImportError, "'transformers.LigerDyT'. If liger_kernel has"),
        (f"from {LIGER}.transformers import apply_liger_kernel_to_new", ImportError, "fusewright.patch"),
        (f"from {LIGER}.transformers.trainer import LigerORPOTrainer", ImportError, "TRL's own trainer"),
        (f"import {FLA}.ops.gla.chunk", ModuleNotFoundError, "lacks 'ops.gla'.*If fla has"),
        (f"import {FLA}.ops.gated_delta_rule.naive", ModuleNotFoundError, "has chunk_gated_delta_rule, "),
        (f"from {FLA}.modules import causal_conv1d_update", ImportError, f"from {FLA}.modules.causal_conv1d"),
        (f"from {FLA}.modules import RMSNorm", ImportError, "fusewright.rms_norm"),
        ("fla.models.GLAConfig", AttributeError, "lacks 'models'.*fusewright.patch"),
    ],
)
def test_the_error_says_what_to_use(statement, kind, message):
    with pytest.raises(kind, match=rf"^fusewright\.compat\.\w+ (?=lacks ).*{message}") as caught:
        exec(statement, {"fla": fla})
    assert caught.type is kind


@pytest.mark.parametrize("name", PUBLIC)
def test_every_module_explains_and_still_behaves(name):
    module, absent = importlib.import_module(name), f"{name}.absent"
    with pytest.raises(ImportError, match=r"lacks '.*absent'"):
        exec(f"from {name} import absent")
    with pytest.raises(AttributeError, match=r"lacks '.*absent'"):
        _ = module.absent
    with pytest.raises(ModuleNotFoundError, match=r"lacks '.*absent'") as caught:
        importlib.import_module(absent)
    assert caught.value.name == absent and str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    assert not hasattr(module, "absent") and getattr(module, "absent", 1) == 1
    assert importlib.util.find_spec(absent) is None and importlib.util.find_spec(name) is module.__spec__
    assert __import__(name, fromlist=["absent"]) is module
    assert inspect.unwrap(module) is module and inspect.getsource(module) and inspect.getmembers(module)
    for _, value in inspect.getmembers(module, inspect.isclass):
        if value.__module__ == name:
            assert pickle.loads(pickle.dumps(value)) is value


def test_mock_finds_its_target_and_other_packages_keep_their_errors():
    with mock.patch(f"{LIGER}.transformers.rms_norm.LigerRMSNorm.forward") as forward:
        assert liger.LigerRMSNorm(2)(None) is forward.return_value
    with pytest.raises(ModuleNotFoundError, match=r"^No module named 'fusewright\.absent'"):
        importlib.import_module("fusewright.absent")


def test_the_advice_names_only_what_exists():
    named = re.findall(r"fusewright(?:\.\w+)+", " ".join([*liger.ADVICE.values(), *fla.ADVICE.values()]))
    assert fw.use_backend in [pkgutil.resolve_name(name) for name in named]
