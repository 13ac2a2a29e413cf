"""Data, models and launchers for the tests of `fusewright train`."""

import json
import os
import random
import signal
from contextlib import contextmanager
from pkgutil import resolve_name
from unittest import mock

import pytest
import torch
from typer.testing import CliRunner

from fusewright.cli import app
from fusewright.train.log import read_log
from fusewright.train.tokenizer import byte_tokenizer
from tests.support.models import tiny
from tests.support.words import make_tokenizer, words

GPU = torch.cuda.is_available()
ROUNDING = 2e-2 if GPU else 2e-5
"""Between runs that add in another order. A GPU trains in bfloat16."""
REPEAT = 5e-3 if GPU else 0
"""Between runs that do the same. Some GPU kernels add with atomics."""


def invoke(*args, code=0, notices=True):
    result = CliRunner().invoke(app, [str(arg) for arg in args], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output if notices else result.stdout


def train(*args, code=0):
    return invoke("train", *args, code=code)


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_documents(path, count=120, seed=0):
    """Runs of consecutive words, of many lengths, so that rows differ in their counts of labels."""
    chance = random.Random(seed)
    starts = [chance.randrange(10, 40) for _ in range(count)]
    return write_records(path, ({"text": words(range(start, start + chance.randint(2, 14)))} for start in starts))


def save_model(folder, model_type="llama", **overrides):
    tiny(model_type, **overrides).save_pretrained(folder)
    make_tokenizer(eos_token="w2").save_pretrained(folder)
    return folder


START, END = 260, 261
CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|stop|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def save_chat_tokenizer(folder):
    """Bytes, and the markers START and END, of which neither is its end token."""
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|unused|>", "<|start|>", "<|stop|>"]})
    tokenizer.chat_template = CHATML
    tokenizer.save_pretrained(folder)
    return folder


def save_chat_model(folder, model_type="llama", **overrides):
    tiny(model_type, **overrides).save_pretrained(folder)
    return save_chat_tokenizer(folder)


def chat(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def write_chats(path, *chats):
    return write_records(path, ({"messages": messages} for messages in chats or [chat("Jam?", "Top shelf.")]))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock"}


def curves(out):
    entries = read_log(out / "log.jsonl")
    found = {("training", entry.step): entry.loss for entry in entries}
    assert len(found) == len(entries), "a step is logged twice"
    found |= {("held out", entry.step): entry.held_out_loss for entry in entries}
    return {key: loss for key, loss in found.items() if loss is not None}


def assert_same_run(out, wanted, tolerance):
    from safetensors.torch import load_file

    assert curves(out) == pytest.approx(curves(wanted), rel=tolerance, abs=0)
    found, weights = (load_file(folder / "model.safetensors") for folder in (out, wanted))
    assert found.keys() == weights.keys()
    difference = sum((found[name] - weight).float().square().sum() for name, weight in weights.items())
    assert (
        difference.sqrt() <= 10 * tolerance * sum(weight.float().square().sum() for weight in weights.values()).sqrt()
    )


@contextmanager
def before_call(target, act, number=1, containing=""):
    """Acts before call `number` of the function `target`, among those with `containing` in their arguments."""
    real, calls = resolve_name(target), []

    def watched(*args, **options):
        if not containing or containing in str(args):
            calls.append(None)
            if len(calls) == number:
                act()
        return real(*args, **options)

    with mock.patch(target, watched):
        yield


@contextmanager
def in_bfloat16():
    """Trains in the dtypes of a GPU, on any device."""
    with (
        mock.patch("fusewright.train.objective.training_dtype", return_value=torch.bfloat16),
        mock.patch("fusewright.train.subject.training_dtype", return_value=torch.bfloat16),
    ):
        yield


STEP_END = "fusewright.train.monitor.Monitor.on_step_end"


def interrupted(step, *args, signals=(signal.SIGINT,)):
    """Trains until a Ctrl-C, or other `signals`, in `step`."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        with before_call(STEP_END, lambda: [signal.raise_signal(number) for number in signals], step):
            return train(*args, code=128 + signals[0])
    finally:
        signal.signal(signal.SIGINT, before)


def killed(moment, args, threads):
    """The body of a process that trains until SIGKILL."""
    torch.set_num_threads(threads)
    target, number, containing = moment
    with before_call(target, lambda: os.kill(os.getpid(), signal.SIGKILL), number, containing):
        train(*args)
