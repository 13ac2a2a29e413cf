"""From a model to answers: a file of prompts, a chat, and an OpenAI-style endpoint on loopback."""

import json
import socket
import subprocess
import sys
import time

import pytest
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

from fusewright.cli import app
from fusewright.cli.prompts import read
from tests.support.processes import ROOT, environment
from tests.train.support import chat, invoke, save_chat_model, write_records

GREEDY = ("--temperature", 0, "--max-new-tokens", 6)
PROMPTS = ["Jam?", "A much longer question, with a comma", "é"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("serving") / "model", num_hidden_layers=2, vocab_size=262)


def stock_answer(folder, messages):
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    return tokenizer.decode(
        model.generate(ids, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :], skip_special_tokens=True
    )


def asked(text):
    return [{"role": "user", "content": text}]


@pytest.mark.parametrize("form", ["text", "as Windows saves text", "records", "chats"])
def test_a_file_of_prompts_is_answered_in_order(form, folder, tmp_path):
    path, prompts = tmp_path / "prompts.txt", PROMPTS
    if "text" in form:
        path.write_bytes("\n\n".join(PROMPTS).encode() if form == "text" else "\r\n".join(PROMPTS).encode("utf-8-sig"))
    elif form == "records":
        path = write_records(tmp_path / "prompts.jsonl", ({"id": 1, "prompt": text} for text in PROMPTS))
    else:
        prompts = [chat("Hi", "Hello") + asked(text) for text in PROMPTS]
        path = write_records(tmp_path / "prompts.jsonl", ({"messages": turns} for turns in prompts))
    lines = invoke("generate", folder, "--prompts", path, "--batch", 2, *GREEDY, notices=False).splitlines()
    wanted = [stock_answer(folder, one if form == "chats" else asked(one)) for one in prompts]
    assert [(one["prompt"], one["answer"]) for one in map(json.loads, lines)] == list(zip(prompts, wanted, strict=True))


@pytest.mark.parametrize(
    ("name", "text", "wanted"),
    [
        ("a.csv", "question\nJam?\n", "Jam?"),
        ("a.csv", "id,instruction,input,output\n1,Find,jam,SECRET\n", "Find\n\njam"),
        ("a.jsonl", json.dumps({"messages": chat("Jam?", "SECRET")}), asked("Jam?")),
        ("a.jsonl", '{"system": "Hm", "prompt": "Jam?"}', [{"role": "system", "content": "Hm"}, *asked("Jam?")]),
    ],
)
def test_a_prompt_has_all_of_a_record_but_its_answer(name, text, wanted, tmp_path):
    (path := tmp_path / name).write_text(text)
    assert [prompt for _, prompt in read(path, None, print)] == [wanted]


def test_no_record_or_field_is_left_out_in_silence(tmp_path):
    path, notices = write_records(tmp_path / "a.jsonl", [{"prompt": "", "context": "a"}, {"prompt": "b"}]), []
    with pytest.raises(ValueError, match="--column context,prompt"):
        list(read(path, None, print))
    assert list(read(path, "prompt", notices.append)) == [(f"{path}, line 2", "b")] and "line 1" in notices[0]


def test_a_long_prompt_does_not_cut_the_others_answers_short(folder, tmp_path):
    limit = AutoConfig.from_pretrained(folder).max_position_embeddings
    (path := tmp_path / "prompts.txt").write_text("Jam?\n" + "x" * (limit - 20))
    lines = invoke("generate", folder, "--prompts", path, *GREEDY, notices=False).splitlines()
    assert json.loads(lines[0])["answer"] == stock_answer(folder, asked("Jam?"))


def test_a_long_chat_forgets_its_oldest_turns(folder):
    line = "x" * (AutoConfig.from_pretrained(folder).max_position_embeddings // 2) + "\n"
    result = CliRunner().invoke(app, ["generate", str(folder), *map(str, GREEDY)], 2 * line, catch_exceptions=False)
    assert result.exit_code == 0 and "oldest turn is forgotten" in result.output


def test_a_prompt_that_is_too_long_is_named_before_any_is_answered(folder, tmp_path):
    (path := tmp_path / "prompts.txt").write_text("short\n" + "x" * 10**4)
    with pytest.raises(ValueError, match=r"line 2.*shorten it"):
        invoke("generate", folder, "--prompts", path)


def test_a_chat_remembers_its_turns(folder):
    result = CliRunner().invoke(
        app, ["generate", str(folder), *map(str, GREEDY)], "Jam?\n\nWhere?\n", catch_exceptions=False
    )
    first = stock_answer(folder, asked("Jam?"))
    assert result.stdout == f"{first}\n{stock_answer(folder, chat('Jam?', first) + asked('Where?'))}\n"


_COUNTING = """
from fusewright.cli import main
from fusewright.nn.narrow import NarrowLinear
stock = NarrowLinear.multiply
NarrowLinear.multiply = staticmethod(lambda *a, **k: print("OUR PRODUCT", flush=True) or stock(*a, **k))
if __name__ == "__main__":
    main()
"""


def test_the_openai_client_gets_a_quantised_models_answer(folder, tmp_path):
    openai = pytest.importorskip("openai")
    pytest.importorskip("uvicorn")
    (text := tmp_path / "a.txt").write_text("The jam is on the top shelf. " * 20)
    options = ("--scheme", "w4a16", "--tokens", 32, "--windows", 4, "--eval-windows", 1)
    out = tmp_path / "int4"
    assert "in int4" in invoke("quantize", folder, "--data", text, "--out", out, *options)
    wanted = invoke("generate", out, "--prompt", "Jam?", *GREEDY, notices=False)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    (script := tmp_path / "counting.py").write_text(_COUNTING)  # the server's own processes import it too
    command = [sys.executable, str(script), "serve", str(out), "--host", "127.0.0.1", "--port", str(port)]
    with (log := tmp_path / "log").open("w") as file:
        process = subprocess.Popen(command, cwd=ROOT, env=environment(), stdout=file, stderr=file)
    try:
        while "Uvicorn running" not in log.read_text():
            assert process.poll() is None, log.read_text()
            time.sleep(0.2)
        before = log.read_text().count("OUR PRODUCT")
        http = openai.DefaultHttpxClient(trust_env=False)
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", http_client=http, max_retries=0)
        request = {"model": str(out), "messages": asked("Jam?"), "max_tokens": 6, "temperature": 0}
        assert client.chat.completions.create(**request).choices[0].message.content == wanted.removesuffix("\n")
        chunks = list(client.chat.completions.create(**request, stream=True))
        assert chunks and log.read_text().count("OUR PRODUCT") > before
    finally:
        process.terminate()
        process.wait()
