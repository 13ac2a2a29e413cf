import json
import math
import os
import re
import sys
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

import fusewright as fw
from fusewright.bench import results, serving
from fusewright.cli import app, main
from fusewright.data.tokens import token_windows
from fusewright.train import shapes
from tests.support.quantised import floats, text
from tests.support.words import make_tokenizer, words
from tests.train.support import chat, save_chat_model, write_records

IDS = text(shape=(400,)).tolist()


def invoke(command):
    result = CliRunner().invoke(app, command.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def loss_of(model, windows):
    with torch.no_grad():
        return math.exp(model(windows := windows.to(model.device), labels=windows).loss)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    floats().save_pretrained("float")
    make_tokenizer().save_pretrained("float")
    (tmp_path / "a.txt").write_text(words(IDS))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_folder_whose_name_is_not_utf_8():
    name, options = os.fsdecode(b"caf\xe9"), "--data a.txt --tokens 20 --windows 2"
    with pytest.raises(ValueError, match="is not UTF-8"):
        invoke(f"quantize float {options} --out {name}")
    os.rename("float", name)
    invoke(f"quantize {name} {options} --out int8")
    for folder in (name, "int8"):
        wanted = invoke(f"generate {folder} --prompt w10 --max-new-tokens 3 --temperature 0")
        os.rename(folder, other := "x" if folder == name else name)
        assert wanted.strip() and invoke(f"generate {other} --prompt w10 --max-new-tokens 3 --temperature 0") == wanted


def test_quantize_reports_the_saved_models_perplexity_on_held_out_text(tmp_path, device):
    rows = [f"{n};{words(IDS[n : n + 50])}" for n in range(0, 400, 50)]
    (tmp_path / "a.csv").write_text("\r\n".join(["ID;Text", *rows]), "utf-16")
    output = invoke("quantize float --data a.csv --out out --tokens 20 --windows 5 --eval-windows 3 --ignore o_proj")
    assert all(part in output for part in ("Calibrating", "Smoothing", "100 tokens of a.csv in 5 windows", "`ignore`"))
    windows, stock, saved = (
        torch.tensor(IDS).view(-1, 20),
        floats(device=device),
        fw.load_quantized("out", device=device),
    )
    found = map(float, re.search(r"Perplexity (\S+) in float and (\S+) in int8", output).groups())
    assert list(found) == pytest.approx([loss_of(stock, windows[5:8]), loss_of(saved, windows[5:8])], rel=1e-5)
    for folder, model in (("float", stock), ("out", saved)):
        output = invoke(f"perplexity {folder} --data a.txt --tokens 20 --windows 99")
        assert float(output.split()[1]) == pytest.approx(loss_of(model, windows), rel=1e-5) and "20 windows" in output


def test_sft_scores_answers_only(tmp_path):
    save_chat_model("chat", vocab_size=264, num_hidden_layers=1)
    pairs = [("Why?" * n, "So." * (7 - n)) for n in range(1, 6)]
    write_records(tmp_path / "a.jsonl", [{"question": q, "answer": a} for q, a in [("Why?" * 50, "a"), *pairs]])
    model, tokenizer = (auto.from_pretrained("chat") for auto in (AutoModelForCausalLM, AutoTokenizer))
    losses = []
    for question, answer in pairs:
        ids = tokenizer.apply_chat_template(chat(question, answer), return_tensors="pt")["input_ids"]
        each = torch.nn.functional.cross_entropy(model(ids).logits[0, :-1], ids[0, 1:], reduction="none")
        losses.append(each[-len(answer) - 1 :].detach())  # with the token that ends the turn
    options = "--data a.jsonl --sft --tokens 99 --device cpu"
    result = CliRunner().invoke(app, f"perplexity chat {options}".split(), catch_exceptions=False)
    assert float(result.stdout.split()[1]) == pytest.approx(torch.cat(losses).mean().exp().item(), rel=1e-4)
    assert "65 answer tokens of a.jsonl in 5 records" in result.stdout and "dropped 1 record" in result.stderr
    output = invoke(f"quantize chat {options} --out out")
    assert float(re.search(r"Perplexity (\S+) in float", output)[1]) == pytest.approx(
        losses[4].mean().exp().item(), rel=1e-4
    )


def test_a_16_bit_checkpoint_stays_16_bit_and_a_short_file_is_shared_out(tmp_path):
    floats().bfloat16().save_pretrained("float")
    output = invoke("quantize float --data a.txt --out out --level O3 --per-channel --alpha 0.6")
    assert "300 tokens of a.txt in 3 windows" in output and "100 tokens of a.txt in 1 window" in output
    assert "per-channel weights, per-tensor static" in output and "alpha 0.6" in output
    assert json.loads((tmp_path / "out/config.json").read_text())["dtype"] == "bfloat16"
    assert len(invoke("generate out --prompt w5 --max-new-tokens 4 --kv-cache int8-static").split()) == 4


def test_generate_prints_the_answer_alone(device):
    assert "Perplexity" not in invoke("quantize float --data a.txt --out out --eval-windows 0")
    model, command = fw.load_quantized("out", device=device), "generate out --prompt w9 --max-new-tokens 6"

    def answer(*prompt):
        return words(model.generate(torch.tensor([prompt], device=device), max_new_tokens=6)[0, -6:].tolist())

    assert invoke(command).strip() == answer(9)
    tokenizer = make_tokenizer()
    tokenizer.chat_template = "w4 {{ messages[0].content }}{% if add_generation_prompt %} w7{% endif %}"
    tokenizer.save_pretrained("out")
    assert invoke(command).strip() == answer(4, 9, 7) and invoke(f"{command} --no-chat").strip() == answer(9)
    first, again, other = (invoke(f"{command} --temperature 1.5 --seed {seed}") for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("quantize float --data a.txt --out float", "not quantised"),
        ("quantize float --data a.txt --out awq", "not quantised"),
        ("quantize float --data a.txt --out weights", "not quantised"),
        ("quantize float --data a.txt --out a.txt/b", "a.txt is a file"),
        ("quantize float --data a.txt --out out --alpha 2", "from 0 to 1"),
        ("quantize float --data a.txt --out out --tokens 513", "512 positions"),
        ("quantize float --data short.txt --out out", "short.txt holds 3 tokens"),
        ("quantize float --data broken.jsonl --out out", r"broken.jsonl.*line 2"),
        ("perplexity bare --data a.txt", "cannot load a tokenizer from bare"),
        ("perplexity . --data a.txt", "has no config.json"),
        ("perplexity ./no/such/folder --data a.txt", "is no folder"),
        ("generate float --prompt w3 --chat", "no chat template"),
        ("generate float --prompt w3 --kv-cache int8-static", "level 'O3'"),
    ],
)
def test_mistakes_get_a_message_and_write_nothing(command, message, tmp_path, capsys):
    (tmp_path / "short.txt").write_text("w3 w4 w5")
    (tmp_path / "broken.jsonl").write_text('{"text": "w3"}\n{"text": "w4\n{"text": "w3"}\n')
    floats().save_pretrained("bare")
    for name in ("awq/config.json", "weights/model.safetensors"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text('{"quantization_config": {"quant_method": "awq"}}')
    before = sorted(tmp_path.rglob("*"))
    with mock.patch("sys.argv", ["fusewright", *command.split()]), pytest.raises(SystemExit) as stopped:
        main()
    assert stopped.value.code and re.search(message, f"{stopped.value.code} {capsys.readouterr().err}")
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("bos", [False, True])
def test_windows_cut_the_joined_documents(bos):
    documents = [words(IDS[:7]), [{"role": "w8", "content": "w9"}], " " * 5000 + words(IDS)]
    tokenizer, wanted = make_tokenizer(bos), [*IDS[:7], 8, 9, *IDS]
    tokenizer.chat_template = "{{ messages[0].role }} {{ messages[0].content }}"
    for count in (1, 3, 1000):
        windows = [window[0].tolist() for window in token_windows(documents, tokenizer, count, 12)]
        assert all((window[0] == 1) == bos for window in windows) and {len(w) for w in windows[:-1]} <= {12}
        scored = wanted[: count * (12 - bos)] if count < 1000 or bos else wanted[:-1]  # one token alone predicts none
        assert [token for window in windows for token in window[bos:]] == scored


def test_a_start_token_is_not_doubled():
    assert token_windows(["<s> w5 w6"], make_tokenizer(bos=True), 1, 3)[0].tolist() == [[1, 5, 6]]


def test_a_backbone_is_refused():
    fw.quantize(model := floats().model, text())
    model.save_pretrained("base", tokenizer=make_tokenizer())
    with pytest.raises(ValueError, match="base is a LlamaModel"):
        invoke("perplexity base --data a.txt")


def test_bench_serve(tmp_path):
    small = {**shapes.SHAPES["SmolLM2-135M"], "num_hidden_layers": 1, "vocab_size": 256}
    row = serving.Row("small", 1, 16, 4, 6)
    with mock.patch.dict(shapes.SHAPES, small=small), mock.patch.multiple(serving, CPU_ROW=row, GPU_ROW=row):
        assert "small decode, one token" in invoke("bench serve")
    prefill, decode = results.load(tmp_path / "bench-results/serve.json")["rows"]
    assert prefill["errors"]["float"] < prefill["errors"]["fusewright"] < 0.1
    assert decode["results"].keys() == {"pytorch", "float", "fusewright", "fp8", "w4a16"} and decode["limit_ms"] > 0
