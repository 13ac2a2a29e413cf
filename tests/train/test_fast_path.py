"""The command's batches run each layer as one block, without their padding."""

import pytest
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

import fusewright as fw
from fusewright.train.objective import Objective
from tests.support.blocks import paths
from tests.train.support import ROUNDING, chat, curves, save_chat_model, train, write_chats, write_records


@pytest.fixture
def taken():
    """The layers' paths in each step, and `explain`'s account. Neither hook is on a module."""
    models, steps = [], []

    def on_child(parent, name, child):
        if isinstance(parent, Objective):
            models.append(child)

    def on_step(*_):
        steps.append((paths(models[-1]), fw.explain(models[-1])))

    with register_module_module_registration_hook(on_child), register_optimizer_step_pre_hook(on_step):
        yield steps


@pytest.mark.parametrize(
    "options", ["", "--sft", "--sft --lora", "--lora --4bit", "--sft --lora --4bit --gradient-checkpointing"]
)
def test_each_layer_is_one_block(options, taken, triton_backend, tmp_path):
    if "--4bit" in options:
        pytest.importorskip("bitsandbytes")
    base, data = save_chat_model(tmp_path / "base", num_hidden_layers=1), tmp_path / "data.jsonl"
    if "--sft" in options:
        write_chats(data, chat("a?", "b"), chat("c?", "dede"))
    else:
        write_records(data, [{"text": "Jam is on"}, {"text": "the top shelf."}])
    args = ("--model", base, "--data", data, "--tokens", 64, "--steps", 2, "--learning-rate", 1e-3, *options.split())
    train(*args, "--out", tmp_path / "fast")
    assert [found for found, _ in taken] == [["whole flat"]] * 2, taken[-1][1]
    with fw.use_backend("torch"):
        train(*args, "--out", tmp_path / "plain")
    assert curves(tmp_path / "fast") == pytest.approx(curves(tmp_path / "plain"), rel=ROUNDING)
