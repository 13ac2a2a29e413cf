"""`patch` touches one instance, says what it did, and can be undone."""

import copy
import functools
import gc
import inspect
import io
import pickle
import pickletools
import weakref

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.models.llama import modeling_llama

import fusewright as fw
from fusewright.hf import probe
from fusewright.hf.fused_forward import installed, load_pickled, patches_in
from tests.support.models import assert_same_step, make_batch, step, tiny, twins, watch_logits


def attributes(model):
    return {path: (type(module), set(vars(module))) for path, module in model.named_modules()}


def fused_losses(model):
    with watch_logits() as counts:
        step(model, make_batch())
    return counts.fused


def test_other_instances_and_the_library_are_untouched():
    before = dict(vars(modeling_llama)), dict(vars(modeling_llama.LlamaAttention))
    stock, patched = twins()
    assert (fused_losses(patched), fused_losses(stock), fused_losses(tiny())) == (1, 0, 0)
    assert (dict(vars(modeling_llama)), dict(vars(modeling_llama.LlamaAttention))) == before


def test_idempotent_and_exactly_reversible():
    model, batch = tiny(), make_batch()
    before, wanted, parameters = attributes(model), step(model, batch), list(model.parameters())
    random_state = torch.get_rng_state()
    report = fw.patch(model)
    assert torch.equal(torch.get_rng_state(), random_state)
    forward = model.lm_head.forward
    assert fw.patch(model) == report and model.lm_head.forward is forward
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    for _ in range(2):
        fw.unpatch(model)
        assert attributes(model) == before
    assert_same_step(step(model, batch), wanted, tolerance=0)


def test_report_and_switches():
    model = tiny(num_hidden_layers=3)
    assert set(fw.patch(model, norms=False, mlps=False, rope=False, attention=False).patched) == {"lm_head"}
    lines = [" ".join(line.split()) for line in str(fw.patch(model)).splitlines()]
    assert lines[0] == "fusewright patched 19 modules and skipped 0"
    assert "patched model.layers.*.mlp 3 swiglu" in lines
    assert str(fw.patch(nn.Linear(2, 2))) == "fusewright patched 0 modules and skipped 0"
    with pytest.raises(TypeError, match="model is a str"):
        fw.patch("gpt2")


@pytest.mark.parametrize(
    "switch",
    [{"precision": "bf16"}, {"precision": "fp8"}, {"activations": "offload"}, {"activations": "keep"}],
    ids=str,
)
@pytest.mark.parametrize("pickled", [False, True])
def test_a_switch_keeps_the_options_that_were_off(switch, pickled):
    fw.patch(model := tiny(num_hidden_layers=1), loss=False, mlps=False, graphs=False)
    model = pickle.loads(pickle.dumps(model)) if pickled else model
    assert not {"lm_head", "model.layers.0.mlp"} & set(fw.patch(model, **switch).patched)
    assert fused_losses(model) == 0
    assert not any("graphs" in fused.kinds for fused in patches_in(model).values())
    assert {"lm_head", "model.layers.0.mlp"} & set(fw.patch(model, loss=True, **switch).patched) == {"lm_head"}
    assert "model.layers.0.mlp" in fw.patch(model).patched


def test_a_switch_patches_a_new_model_whole():
    assert fw.patch(tiny(num_hidden_layers=1), precision="bf16") == fw.patch(tiny(num_hidden_layers=1))


def test_a_switch_follows_the_options_of_a_wrapped_model_and_not_those_of_a_part():
    fw.patch((model := tiny(num_hidden_layers=1)).model.layers[0].mlp, loss=False)
    assert "lm_head" in fw.patch(model, precision="bf16").patched
    fw.patch(model := tiny(num_hidden_layers=1), loss=False)
    assert "0.lm_head" not in fw.patch(torch.nn.Sequential(model), precision="bf16").patched
    fw.unpatch(model)
    assert "lm_head" in fw.patch(model, precision="bf16").patched


def test_strict_raises_and_changes_nothing():
    model = tiny("bloom")
    before = attributes(model)
    with pytest.raises(fw.PatchError, match=r"self_attention.*does not call transformers"):
        fw.patch(model, strict=True)
    assert attributes(model) == before


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_recognition_ignores_the_callers_modes(context):
    wanted, model = fw.patch(tiny()), tiny()
    with context():
        assert fw.patch(model) == wanted
    assert fused_losses(model) == 1


@pytest.mark.parametrize("tied", [False, True])
def test_gradients_switched_on_inside_inference_mode(tied, backend, device):
    stock, patched = twins("qwen3", device, tie_word_embeddings=tied)
    with torch.inference_mode(), torch.enable_grad():
        found, wanted = patched(**make_batch(device)), stock(**make_batch(device))
        torch.testing.assert_close((found.loss, found.logits + 0), (wanted.loss, wanted.logits), rtol=1e-4, atol=1e-4)
        assert torch.is_grad_enabled() and not found.loss.requires_grad


@pytest.mark.parametrize("original", ["patched", "unpatched", "deleted", "copied", "pickled"])
def test_a_shallow_copy_runs_its_own_weights_and_settings(original):
    stock, patched = (model.model.layers[0].input_layernorm for model in twins())
    if original == "pickled":
        patched = pickle.loads(pickle.dumps(patched))
    twin, x = copy.copy(patched), 0.01 * torch.randn(2, 3, len(stock.weight))
    twin.variance_epsilon = stock.variance_epsilon = 1e-4
    twin._parameters = stock._parameters = {"weight": nn.Parameter(2 * stock.weight.detach())}
    if original == "unpatched":
        fw.unpatch(patched)
    if original == "copied":
        twin = copy.deepcopy(twin)
    if original == "deleted":
        del patched
        gc.collect()
    torch.testing.assert_close(twin(x), stock(x))
    assert installed(twin).module is twin and installed(twin).recipe
    fw.unpatch(twin)
    assert attributes(twin) == attributes(stock) and torch.equal(twin(x), stock(x))
    assert original != "patched" or installed(patched).recipe


def test_model_on_the_meta_device():
    model = tiny().to("meta")
    assert fw.patch(model) == fw.patch(tiny())


def test_save_pretrained_writes_the_same_files(tmp_path):
    stock, patched = twins()
    assert stock.state_dict().keys() == patched.state_dict().keys()
    for name, model in (("stock", stock), ("patched", patched)):
        model.save_pretrained(tmp_path / name)
    for file in (tmp_path / "stock").iterdir():
        assert file.read_bytes() == (tmp_path / "patched" / file.name).read_bytes()
    assert fused_losses(AutoModelForCausalLM.from_pretrained(tmp_path / "patched")) == 0


def through_torch_save(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), through_torch_save])
def test_copies_are_patched_and_independent(duplicate):
    stock, patched = twins()
    twin = duplicate(patched)
    with torch.no_grad():
        for parameter in patched.parameters():
            parameter.zero_()
    del patched
    assert_same_step(step(twin, make_batch()), step(stock, make_batch()))
    assert fused_losses(twin) == 1 and fw.patch(twin) == fw.patch(tiny(num_hidden_layers=2))
    fw.unpatch(twin)
    assert attributes(twin) == attributes(stock)


@pytest.mark.parametrize("option", ["graphs", "attention", "norms", "mlps", "rope"])
def test_a_pickle_keeps_an_option_that_was_switched_off(option):
    def choices(model):
        fused = {path: installed(module) for path, module in model.named_modules() if installed(module)}
        for one in fused.values():
            one.recognise_again()
        return {path: (str(one.recipe), "graphs" in one.kinds) for path, one in fused.items()}

    whole, model = tiny("qwen3", num_hidden_layers=1), tiny("qwen3", num_hidden_layers=1)
    fw.patch(whole), fw.patch(model, **{option: False})
    twin = pickle.loads(pickle.dumps(copy.deepcopy(model)))
    assert choices(twin) == choices(model) != choices(whole)


def test_unpickled_model_whose_first_call_is_checkpointed():
    stock, patched = twins("qwen3", num_hidden_layers=1)
    twin = pickle.loads(pickle.dumps(patched))
    twin.gradient_checkpointing_enable({"use_reentrant": False})
    assert_same_step(step(twin, make_batch()), step(stock, make_batch()))


def test_pickle_format_one():
    """Stored pickles name one function and pass it these fields, so neither may change."""
    norm = nn.RMSNorm(4)
    fw.patch(norm, rope=False, graphs=False)
    strings = {argument for _, argument, _ in pickletools.genops(pickle.dumps(norm)) if isinstance(argument, str)}
    assert {text for text in strings if "fusewright" in text} == {"fusewright.hf.fused_forward"}
    assert {"load_pickled", "forward", "replicate"} <= strings
    assert installed(norm).__reduce__() == (load_pickled, (1, norm, False, False, ["graphs", "rope"]))
    with pytest.raises(fw.FusewrightError, match="patch format 2"):
        load_pickled(2)


def test_deleting_the_model_frees_it_without_the_garbage_collector():
    _, model = twins()
    step(model, make_batch())
    weights = [weakref.ref(parameter) for parameter in model.parameters()]
    gc.disable()
    try:
        del model
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()


def test_signatures_are_the_stock_ones():
    stock, patched = twins()
    for a, b in zip(stock.modules(), patched.modules(), strict=True):
        assert inspect.signature(a.forward) == inspect.signature(b.forward)


@pytest.mark.parametrize("patch_first", [False, True])
def test_accelerates_device_hooks(patch_first):
    from accelerate.hooks import attach_align_device_hook, remove_hook_from_module

    stock, model = tiny(), tiny()
    if patch_first:
        fw.patch(model)
    attach_align_device_hook(model, execution_device="cpu")
    assert not fw.patch(model).skipped and fused_losses(model) == 1
    assert_same_step(step(model, make_batch()), step(stock, make_batch()))
    fw.unpatch(model)
    assert fused_losses(model) == 0
    remove_hook_from_module(model, recurse=True)
    assert_same_step(step(model, make_batch()), step(stock, make_batch()), tolerance=0)


def test_accelerates_mixed_precision_wrapper_on_a_patched_root():
    from types import MethodType

    from accelerate.utils import convert_outputs_to_fp32

    norm, x = modeling_llama.LlamaRMSNorm(8), torch.randn(2, 8)
    wanted = norm(x)
    fw.patch(norm)
    norm.forward = MethodType(convert_outputs_to_fp32(norm.forward.__func__), norm)  # as `Accelerator.prepare` does
    assert fw.explain(norm, x).op == "rms_norm"
    torch.testing.assert_close(norm(x), wanted)


def test_someone_elses_forward_is_left_alone():
    model = tiny()
    model.model.norm.forward = theirs = lambda x: x
    assert fw.patch(model).skipped == {"model.norm": "other code has already replaced this instance's forward"}
    model.lm_head.forward = wrapper = functools.partial(model.lm_head.forward)
    fw.unpatch(model)
    assert (model.model.norm.forward, model.lm_head.forward, fused_losses(model)) == (theirs, wrapper, 0)


def test_data_parallel_replica_uses_its_own_weights():
    norm = modeling_llama.LlamaRMSNorm(8)
    fw.patch(norm)
    replica, x = norm._replicate_for_data_parallel(), torch.randn(2, 8)
    replica.weight = 2 * norm.weight  # as `torch.nn.parallel.replicate` does
    assert installed(replica).recipe is installed(norm).recipe
    torch.testing.assert_close(replica(x), 2 * norm(x))


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text", "qwen3_next", "gpt2"])
def test_weights_that_are_absent_while_patching_are_probed_in_the_first_call(model_type):
    stock, model = tiny(model_type), tiny(model_type)
    whole = {weight: weight.data for weight in model.parameters()}
    for weight in whole:
        weight.data = torch.empty(0)
    fw.patch(model, strict=True)
    for weight, values in whole.items():
        weight.data = values
    assert_same_step(step(model, make_batch()), step(stock, make_batch()))
    assert fw.patch(model) == fw.patch(stock)


@pytest.mark.parametrize("result", [torch.empty(2, 0), torch.zeros(2, 3), torch.full((2, 3), torch.inf)])
def test_a_probe_that_compares_nothing_matches_nothing(result):
    leaf = torch.ones(result.shape, requires_grad=True)
    assert not probe.same_function(leaf * result, leaf * result, [leaf])


@pytest.mark.parametrize("tied", [False, True])
def test_the_loss_stays_fused_after_resizing_the_vocabulary(tied):
    stock, patched = twins(tie_word_embeddings=tied)
    for model in (stock, patched):
        torch.manual_seed(0)
        model.resize_token_embeddings(384, mean_resizing=False)
    assert_same_step(step(patched, make_batch()), step(stock, make_batch()))
    assert (fused_losses(stock), fused_losses(patched)) == (0, 1)
    fw.unpatch(patched)
    assert attributes(patched) == attributes(stock)
