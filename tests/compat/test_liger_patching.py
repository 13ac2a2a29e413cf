"""`apply_liger_kernel_to_*` and `AutoLigerKernelForCausalLM`, against stock models."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from accelerate import init_empty_weights
from transformers import AutoModelForCausalLM, LlamaForCausalLM

import fusewright as fw
from fusewright.compat import liger
from fusewright.compat.liger.transformers import _new_models
from fusewright.compat.liger.transformers.model.loss_utils import LigerForCausalLMLoss
from fusewright.compat.liger.transformers.monkey_patch import MODEL_TYPE_TO_APPLY_LIGER_FN
from fusewright.hf.fused_forward import installed
from tests.support.models import assert_same_step, make_batch, step, tiny, watch_logits

LAYER = "model.layers.0"
KINDS = {"norm": "model.norm", "mlp": f"{LAYER}.mlp", "head": "lm_head"}


@pytest.fixture(autouse=True)
def nothing_applied(monkeypatch):
    monkeypatch.setattr(_new_models, "_actions", {})


@pytest.fixture(scope="module")
def stock():
    return tiny(num_hidden_layers=1)


@pytest.fixture(scope="module")
def folder(stock, tmp_path_factory):
    path = tmp_path_factory.mktemp("llama")
    stock.save_pretrained(path)
    return path


def patched(model):
    return {path: str(fused.recipe) for path, module in model.named_modules() if (fused := installed(module))}


def kinds(model):
    found = patched(model)
    rope = {"rope"} if "rope" in found.get(f"{LAYER}.self_attn", "").split(",") else set()
    return {kind for kind, path in KINDS.items() if path in found} | rope


def assert_trains_alike(model, stock):
    with watch_logits() as logits:
        found = step(model.train(), make_batch())
    assert (logits.fused, logits.built) == (1, 0)
    assert_same_step(found, step(stock, make_batch()))


@pytest.mark.parametrize("route", ["constructor", "from_config", "from_pretrained", "thread", "meta"])
def test_models_built_later_are_patched(route, stock, folder):
    liger.apply_liger_kernel_to_llama()
    config = copy.deepcopy(stock.config)
    if route == "constructor":
        model = LlamaForCausalLM(config)
    elif route == "from_config":
        model = AutoModelForCausalLM.from_config(config)
    elif route == "from_pretrained":
        model = AutoModelForCausalLM.from_pretrained(folder)
    elif route == "thread":
        with ThreadPoolExecutor(1) as pool:
            model = pool.submit(LlamaForCausalLM.from_pretrained, folder).result()
    else:
        with init_empty_weights():
            model = AutoModelForCausalLM.from_config(config)
        model.load_state_dict(copy.deepcopy(stock.state_dict()), assign=True)
    model.load_state_dict(stock.state_dict())
    assert patched(model) == fw.patch(copy.deepcopy(stock)).patched
    assert_trains_alike(model, stock)


def test_other_models_and_initial_weights_are_left_alone():
    earlier = tiny(num_hidden_layers=1)
    liger.apply_liger_kernel_to_llama()
    later = tiny(num_hidden_layers=1)
    assert patched(later) and not patched(earlier) and not patched(tiny("mistral", num_hidden_layers=1))
    torch.testing.assert_close(later.state_dict(), earlier.state_dict(), atol=0, rtol=0)


def test_the_last_call_decides_and_a_failed_load_changes_nothing(stock, tmp_path):
    liger.apply_liger_kernel_to_llama()
    liger._apply_liger_kernel("llama", rms_norm=False)
    stock.config.save_pretrained(tmp_path)
    with pytest.raises(OSError):
        LlamaForCausalLM.from_pretrained(tmp_path)
    assert kinds(LlamaForCausalLM(stock.config)) == {"mlp", "rope", "head"}
    liger.apply_liger_kernel_to_llama(False, False, False, False, False)
    assert not patched(LlamaForCausalLM(stock.config))


@pytest.mark.parametrize(
    ("flag", "kind"),
    [("rope", "rope"), ("rms_norm", "norm"), ("swiglu", "mlp"), ("fused_linear_cross_entropy", "head")],
)
def test_each_flag_leaves_out_its_kind(flag, kind, stock):
    model = copy.deepcopy(stock)
    liger.apply_liger_kernel_to_llama(model=model, **{flag: False})
    assert kinds(model) == {"norm", "mlp", "rope", "head"} - {kind}
    assert_same_step(step(model, make_batch()), step(stock, make_batch()))
    assert not patched(LlamaForCausalLM(stock.config))


@pytest.mark.parametrize("off", ["rms_norm", "layer_norm"])
def test_the_two_norm_flags_are_separate(off):
    model = torch.nn.ModuleDict({"rms_norm": tiny(num_hidden_layers=1).model.norm, "layer_norm": torch.nn.LayerNorm(8)})
    liger._apply_liger_kernel_to_instance(model, **{off: False})
    assert set(patched(model)) == set(model) - {off}


@pytest.mark.parametrize(
    ("function", "model_type"),
    [("gemma3", "gemma3_text"), ("qwen3_moe", "qwen3_moe"), ("granite", "granite"), ("qwen3_5", "qwen3_5_text")],
)
def test_other_families(function, model_type):
    stock = tiny(model_type, num_hidden_layers=2)
    getattr(liger, f"apply_liger_kernel_to_{function}")()
    assert_trains_alike(tiny(model_type, num_hidden_layers=2), stock)


def test_the_auto_class(stock, folder):
    auto = liger.AutoLigerKernelForCausalLM
    model, info = auto.from_pretrained(folder, swiglu=False, dtype=torch.float32, output_loading_info=True)
    assert kinds(model) == {"norm", "rope", "head"} and not info["missing_keys"]
    assert_trains_alike(model, stock)
    assert kinds(auto.from_config(stock.config, rope=False)) == {"norm", "mlp", "head"}
    assert not patched(AutoModelForCausalLM.from_pretrained(folder))


def test_the_table_of_functions():
    table = MODEL_TYPE_TO_APPLY_LIGER_FN
    assert table["qwen3_vl_text"] is liger.apply_liger_kernel_to_qwen3_vl
    for model_type, function in table.items():
        assert model_type.startswith(function.__name__.removeprefix("apply_liger_kernel_to_"))
        assert pickle.loads(pickle.dumps(function)) is function


@pytest.mark.parametrize(
    ("call", "error", "named"),
    [
        (lambda: liger.apply_liger_kernel_to_llama(cross_entropy=True), ValueError, "both True"),
        (lambda: liger.apply_liger_kernel_to_llama(geglu=True), TypeError, "geglu"),
        (lambda: liger.apply_liger_kernel_to_llava(rmsnorm=False), TypeError, "rmsnorm"),
        (lambda: liger.apply_liger_kernel_to_llama(model="llama"), TypeError, "model is a str"),
    ],
)
def test_refusals(call, error, named, stock):
    with pytest.raises(error, match=named):
        call()
    assert not patched(LlamaForCausalLM(stock.config))


def test_a_replaced_loss_is_used_or_refused(stock, monkeypatch):
    """Axolotl switches token scaling on in this way."""
    functional, ids = liger.transformers.functional, torch.randint(100, (1, 9))
    scaled = partial(functional.liger_fused_linear_cross_entropy, use_token_scaling=True)
    monkeypatch.setattr(functional, "liger_fused_linear_cross_entropy", scaled)
    hidden, head = stock.model(ids).last_hidden_state, stock.lm_head.weight
    found = LigerForCausalLMLoss(hidden, head, ids, head.shape[1])
    torch.testing.assert_close(found, scaled(hidden[0, :-1], head, ids[0, 1:]))
    with pytest.raises(NotImplementedError, match="liger_use_token_scaling"):
        MODEL_TYPE_TO_APPLY_LIGER_FN["llama"](model=stock)
    assert not any(map(installed, stock.modules()))
