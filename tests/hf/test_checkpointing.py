"""transformers' gradient checkpointing, switched on before `patch`, and with hooks that change between its two runs."""

import copy
import pickle
from contextlib import suppress

import pytest
import torch
from torch.utils.checkpoint import CheckpointError

import fusewright as fw
from tests.support.models import assert_same_step, make_batch, step, tiny, twins

CHILDREN = [name for name, _ in tiny("qwen3").model.layers[0].named_modules() if name]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("model_type", ["llama", "qwen3", "gemma3_text", "qwen3_moe"])
def test_the_order_of_patching_and_checkpointing_does_not_matter(model_type, reentrant, backend, device):
    stock = tiny(model_type, device, num_hidden_layers=1)
    wanted, patched = fw.patch(copy.deepcopy(stock)), copy.deepcopy(stock)
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert fw.patch(patched) == wanted and "model.layers.0" in wanted.patched
    assert patched.model.layers[0].gradient_checkpointing
    assert_same_step(step(patched, make_batch(device)), step(stock, make_batch(device)))


def test_a_pickle_of_a_checkpointed_model_is_fused_as_before():
    wanted = fw.patch(model := tiny())
    model.gradient_checkpointing_enable()
    model.disable_input_require_grads()  # its hook cannot be pickled
    assert fw.patch(pickle.loads(pickle.dumps(model))) == wanted


@pytest.mark.parametrize("removed", [False, True])
@pytest.mark.parametrize("child", CHILDREN)
def test_a_hook_in_one_run_alone_never_gives_a_wrong_gradient(child, removed, backend, device):
    (stock, patched), batch = twins("qwen3", device, num_hidden_layers=1), make_batch(device)
    patched.gradient_checkpointing_enable({"use_reentrant": False})
    register = patched.model.layers[0].get_submodule(child).register_forward_hook
    handle = register(lambda *args: None) if removed else None

    def change_hooks(outputs):
        handle.remove() if removed else register(lambda *args: None)
        return outputs.loss

    with suppress(CheckpointError):
        assert_same_step(step(patched, batch, change_hooks), step(stock, batch))


@pytest.mark.parametrize("reentrant", [False, True])
def test_asking_for_hidden_states_between_the_two_runs(reentrant, backend, device):
    (stock, patched), batch = twins("llama", device, num_hidden_layers=1), make_batch(device)
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})

    def ask(outputs=None):
        with torch.no_grad():
            patched(batch["input_ids"], output_hidden_states=True)
        return outputs and outputs.loss

    if not reentrant:
        ask()  # transformers adds its hooks in the first such call
    assert_same_step(step(patched, batch, ask), step(stock, batch))
