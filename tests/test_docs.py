"""The docs' examples run as written, offline, in a folder where the hub's model is a toy and the data files exist."""

import importlib
import os
import re
import shlex
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
import typer
from safetensors.torch import load_file

import fusewright as fw
from fusewright.cli import app
from fusewright.extensions import Extension, register_backend
from fusewright.train.demo import DEFAULT_MODEL
from fusewright.train.tokenizer import byte_tokenizer
from tests.support.models import tiny
from tests.support.processes import ROOT
from tests.train.support import invoke, write_records

PAGES = {page.stem: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
PYTHON, SHELL = ("python", "py"), ("sh", "bash")


def blocks(page):
    return re.findall(r"^ *```(\w*)\n(.*?)^ *```", PAGES[page].read_text("utf-8"), flags=re.S | re.M)


def examples(page, languages):
    return [code for language, code in blocks(page) if language in languages]


def test_no_example_hides_under_another_language():
    assert {language for page in PAGES for language, _ in blocks(page)} <= {*PYTHON, *SHELL, "json", "text", ""}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """transformers takes a folder before a hub model of the same name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    model, tokenizer = tiny(num_hidden_layers=1, vocab_size=259, max_position_embeddings=256), byte_tokenizer()
    for name in (DEFAULT_MODEL, "MODEL"):
        model.save_pretrained(name)
        tokenizer.save_pretrained(name)
    lines = [f"The square of {n} is {n * n}." for n in range(100)]
    for name in ("sample.txt", "other.txt", "book.txt", "notes.txt"):
        Path(name).write_text("\n".join(lines))
    Path("reviews.csv").write_text("title,review\n" + "".join(f"Squares,{line}\n" for line in lines))
    chats = [[{"role": "user", "content": "Go on."}, {"role": "assistant", "content": line}] for line in lines]
    write_records(Path("chats.jsonl"), ({"messages": chat} for chat in chats))
    write_records(Path("alpaca.json"), [[{"instruction": "Go on.", "output": line} for line in lines]])
    return tmp_path


PRINTED = {
    "README": "rms_norm",
    "alignment": r"loss 0\.693, margin -?0\.0",
    "attention": "True",
    "backends": "runs on the torch backend",
    "data": "held",
    "experts": r"\(10, 64\)\n448\.0",
    "fp8": r"(?s)FP8's rounding, emulated.*relative error 0\.04",
    "int8": r"relative error 0\.0[01]",
    "kda": "decoding equals one pass",
    "model": "generated 4 tokens",
    "ops": r"\d+\.\d+ \d\.\d+",
    "patching": "loss",
    "quantization": "quantised 14 layers",
    "recipes": r"(?s)4-bit weights and LoRA.*rewards/margins.*has_digits.*with an image, the loss is 4\.",
    "switching": "the losses agree\nthe two forms agree",
}


def _given_in_patching(request):
    ids = torch.randint(3, 250, (2, 16))
    fw.patch(packed := tiny("qwen3_next", num_hidden_layers=2))
    return {
        "model": packed,
        "ids": ids,
        "documents": [{"input_ids": ids[0].tolist()}, {"input_ids": ids[1, :9].tolist()}],
        "DataCollatorWithFlattening": transformers.DataCollatorWithFlattening,
    }


def _given_in_alignment(request):
    from tests.support.trainers import make_trainer, toy

    request.addfinalizer(fw.unpatch_trl)
    return {"model": toy(), "DPOTrainer": lambda model, _: make_trainer("DPO", model, "dpo", max_steps=1)}


def _given_in_attention(request):
    return {"name": DEFAULT_MODEL, "AutoModelForCausalLM": transformers.AutoModelForCausalLM}


def _given_in_extensions(request):
    return {
        "__file__": str(ROOT / "examples/rms_norm_backend/my_norm/__init__.py"),
        "Path": Path,
        "Extension": Extension,
        "refusal": lambda x, weight: None,
        "register_backend": lambda *args, **options: request.addfinalizer(register_backend(*args, **options)),
    }


GIVEN = {
    "patching": _given_in_patching,
    "alignment": _given_in_alignment,
    "attention": _given_in_attention,
    "extensions": _given_in_extensions,
}
"""The names that a page's excerpts take for granted. An example that imports fusewright is whole, and gets none."""


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page, PYTHON)])
def test_python_examples_run(page, folder, request, capsys):
    for example in examples(page, PYTHON):
        whole = re.search(r"^(import|from) fusewright", example, flags=re.M)
        given = {} if whole else {"fw": fw, "torch": torch, **(GIVEN[page](request) if page in GIVEN else {})}
        exec(compile(example, f"<an example in {PAGES[page].name}>", "exec"), given)
    printed = capsys.readouterr().out
    assert re.search(PRINTED.get(page, ""), printed), printed
    if page == "recipes":
        base, merged = (load_file(f"{name}/model.safetensors") for name in (DEFAULT_MODEL, "merged"))
        assert base.keys() == merged.keys()
        assert all(torch.equal(base[key], merged[key]) != ("_proj" in key) for key in base)


SHORTER = {
    "train": ["--steps", "2"],
    "generate": ["--max-new-tokens", "4"],
    "quantize": ["--windows", "2", "--eval-windows", "1"],
    "perplexity": ["--windows", "1"],
    "demo": ["--steps", "4", "--tokens", "16"],
}


def parse(name, *args):
    typer.main.get_command(app).commands[name].make_context(name, list(args))


def run(name, *args):
    """`bench` and `build` take minutes, so they stop once their arguments are checked."""
    module = importlib.import_module(f"fusewright.cli.{name}")
    if name == "bench":
        with (
            mock.patch.object(module, "installed_peers", return_value=["liger", "cce", "fla", "trl"]),
            mock.patch.object(module, "versions", side_effect=typer.Exit(42)),
        ):
            invoke(name, *args, code=42)
    elif name == "build":
        with mock.patch.object(module, "_build"):
            invoke(name, *args)
    else:
        # DIR stands for a new folder each time.
        args = [f"DIR{len(os.listdir())}" if arg == "DIR" else arg for arg in args]
        assert invoke(name, *args, *SHORTER.get(name, [])).strip()


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page, SHELL)])
def test_shell_examples_run(page, folder):
    """Under torchrun or docker, only the flags are checked. Of other programs, only that what they are given exists."""
    for line in "".join(examples(page, SHELL)).replace("\\\n", " ").splitlines():
        match shlex.split(re.sub(r"^(\w+=\S+ +)+", "", line), comments=True):
            case ["fusewright", *args]:
                run(*args)
            case ["torchrun", *args] | ["docker", "run", *args]:
                parse(*args[len(args) - args[::-1].index("fusewright") :])
            case ["make", target]:
                assert f"\n{target}:" in (ROOT / "Makefile").read_text()
            case ["python", script, *_]:
                assert (ROOT / script).is_file()
            case other:
                assert other[:2] in ([], ["pip", "install"], ["docker", "build"]), f"nothing checks `{line}`"


def test_links_between_pages_lead_somewhere():
    for page in PAGES.values():
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name} links to {name}"
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), flags=re.M) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], (
                page.name,
                anchor,
            )
