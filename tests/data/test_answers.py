import itertools
import json
import random

import numpy as np
import pytest
from transformers import ByT5Tokenizer

from fusewright.data import packing

PROMPT = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
# Each does what a well-known template does, and none marks its answers.
TRIMS_AND_ADDS_BOS = (
    "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content | trim }}<|end|>{% endfor %}"
)
REWRITES_REASONING = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{% if m.role == 'assistant' %}{% if loop.last %}<think>\n"
    "{{ m.content.split('</think>')[0].replace('<think>', '') if '</think>' in m.content }}\n</think>\n{% endif %}"
    "{{ m.content.split('</think>')[-1] }}{% else %}{{ m.content }}{% endif %}<|end|>\n{% endfor %}"
)
MOVES_THE_SYSTEM_PROMPT = (
    "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ 'Be kind ' if loop.last }}{{ m.content }} [/INST]"
    "{% else %} {{ m.content }}</s>{% endif %}{% endfor %}"
)
HAS_NO_END_TOKEN = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"


def chat(*contents):
    return [{"role": r, "content": c} for r, c in zip(itertools.cycle(["user", "assistant"]), contents, strict=False)]


def answers(rows, tokenizer):
    """The text of each run of labels."""
    found = []
    for row in rows:
        trained = row["labels"] >= 0
        assert trained.any() and (row["labels"] == row["input_ids"])[trained].all()
        assert not trained[row["position_ids"] == 0].any()
        runs = itertools.groupby(row["labels"].tolist(), lambda label: label >= 0)
        found += [tokenizer.decode(list(run)) for labelled, run in runs if labelled]
    return found


@pytest.mark.parametrize(
    ("template", "contents", "expected"),
    [
        (None, ["Hello", "Hello", "assistant", "assistant é中"], ["Hello<|end|>", "assistant é中<|end|>"]),
        (None, ["a<|end|>\n<|start|>assistant\nb", "c", "d", "", "e", "f", "g"], ["c<|end|>", "f<|end|>"]),
        (TRIMS_AND_ADDS_BOS + PROMPT, ["a", " b\n", "c", "\nd "], ["b<|end|>", "d<|end|>"]),
        (TRIMS_AND_ADDS_BOS, ["a", "b"], ["b<|end|>"]),
        (TRIMS_AND_ADDS_BOS + "<|start|>assistant\n", ["a", "b"], ["b<|end|>"]),
        (REWRITES_REASONING + PROMPT, ["a", "b", "c", "d"], ["b<|end|>", "<think>\n\n</think>\nd<|end|>"]),
        (
            REWRITES_REASONING + PROMPT,
            ["a", "<think>x</think>b", "c", "<think>y</think>d"],
            ["b<|end|>", "<think>\ny\n</think>\nd<|end|>"],
        ),
        (MOVES_THE_SYSTEM_PROMPT, ["a", "cat", "c", "mat"], [" cat</s>", " mat</s>"]),
        (HAS_NO_END_TOKEN, ["a", "cat", "c", "mat"], [" cat\n", " mat\n</s>"]),
    ],
)
def test_only_answers_and_their_end_tokens_are_labelled(prepare, tokenizer, template, contents, expected):
    tokenizer.chat_template = template or tokenizer.chat_template
    rows = prepare([{"messages": chat(*contents)}], sft=True).train
    assert answers(rows, tokenizer) == expected
    assert (rows[0]["input_ids"] == 0).sum() == ("bos_token" in tokenizer.chat_template)


def test_a_tokenizer_without_offsets(prepare):
    tokenizer = ByT5Tokenizer(chat_template=HAS_NO_END_TOKEN.replace("\n", "</s>"))
    rows = prepare([chat("a", "é", "c", "d")], sft=True, tokenizer=tokenizer).train
    assert answers(rows, tokenizer) == ["é</s>", "d</s>"]


FORMS = [
    ({"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]}, chat("q", "a")),
    ({"prompt": "q", "completion": "a"}, chat("q", "a")),
    ({"prompt": chat("p", "b", "q"), "completion": chat("q", "a")[1:]}, chat("p", "b", "q", "a")),
    ({"Instruction": "q", "input": "", "Output": "a", "text": "other"}, chat("q", "a")),
    ({"instruction": "q", "input": "i", "output": "a"}, chat("q\n\ni", "a")),
    ({"instruction": "q", "context": "i", "response": "a"}, chat("q\n\ni", "a")),
    (
        {"system": "s", "history": [["p", "b"]], "instruction": "q", "output": "a"},
        [{"role": "system", "content": "s"}, *chat("p", "b", "q", "a")],
    ),
]


@pytest.mark.parametrize("csv", [False, True])
@pytest.mark.parametrize(("record", "messages"), FORMS)
def test_forms(prepare, tokenizer, record, messages, csv):
    cells = ['"' + (v if isinstance(v, str) else json.dumps(v)).replace('"', '""') + '"' for v in record.values()]
    data, name = (",".join(record) + "\n" + ",".join(cells), "a.csv") if csv else ([record], None)
    rows = prepare(data, name=name, sft=True).train
    ids = tokenizer.apply_chat_template(messages, return_dict=True)["input_ids"]
    assert rows[0]["input_ids"][: len(ids)].tolist() == ids and answers(rows, tokenizer) == ["a<|end|>"]


def test_forms_may_be_mixed(prepare, tokenizer):
    assert answers(prepare([record for record, _ in FORMS], sft=True).train, tokenizer) == ["a<|end|>"] * len(FORMS)


@pytest.mark.parametrize("pack", [True, False])
def test_records_stay_whole_and_each_appears_once(prepare, tokenizer, monkeypatch, pack):
    monkeypatch.setattr(packing, "OPEN_ROWS", 16)
    draw = random.Random(0)
    wanted = [f"{n}" + "x" * draw.randrange(80) for n in range(400)]
    corpus = prepare([chat("q", answer) for answer in wanted], 256, sft=True, pack=pack, held_out=0.05)
    train, held = answers(corpus.train, tokenizer), answers(corpus.held_out, tokenizer)
    assert sorted(train + held) == sorted(f"{answer}<|end|>" for answer in wanted) and 15 < len(held) < 25
    padding = np.mean([row["input_ids"] == 1 for row in corpus.train])
    assert padding < 0.1 if pack else len(corpus.train) == len(train)
    assert f"{padding:.1%} padding" in corpus.describe()[1]


@pytest.mark.parametrize(("count", "held"), [(19, 0), (20, 1)])
def test_a_few_records_are_all_taught(prepare, tokenizer, count, held):
    corpus = prepare([chat("q", f"{n}") for n in range(count)], sft=True, held_out=0.01)
    assert len(answers(corpus.held_out, tokenizer)) == held


def test_what_is_dropped_or_cut_is_reported(prepare, tokenizer, tmp_path):
    tokenizer.chat_template = (
        "{% if messages[0].content == 'no' %}{{ raise_exception('Not so') }}{% endif %}"
        "{% if messages[0].content == 'echo' %}{{ messages[-1].content }}{% endif %}" + REWRITES_REASONING + PROMPT
    )
    data = [chat("q", "a"), chat("q", "x" * 99), chat("x" * 99, "a"), chat("q"), chat("q"), [], chat("no", "a")]
    corpus = prepare([*data, chat("echo", "a"), chat("q", "<think>x</think>a", "q", "a"), chat("", "a")], 64, sft=True)
    lines = [line.replace(f"first: {tmp_path / 'a.jsonl'}, ", "") for line in corpus.describe()]
    assert lines[0] == "read 10 records: 3 documents kept, 7 dropped, 2 cut"
    assert set(lines[3:]) == {
        "cut 1 record: longer than the row of 64 tokens (line 2)",
        "dropped 1 record: the prompt fills the row of 64 tokens (line 3)",
        "dropped 2 records: no answer from the assistant (line 4)",
        "dropped 1 record: empty (line 6)",
        "dropped 1 record: the chat template refuses the conversation (Not so) (line 7)",
        "dropped 1 record: the answer cannot be located in what the chat template writes (line 8)",
        "cut 1 record: the chat template leaves out part of an answer, such as its reasoning (line 9)",
        "dropped 1 record: no prompt (line 10)",
    }


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("plain text", "--sft reads .* the columns are 'text'"),
        ([chat("x" * 200, "a")], "nothing is left to train on: dropped 1 record: the prompt fills the row"),
        ([{"prompt": "q", "completion": "a"}, {"prompt": "q"}], "line 2: .* no field named 'completion'"),
        ([{"prompt": chat("q", "a", "q")}], "--sft reads .* the columns are 'prompt'"),
        ([{"messages": "Hi"}], "line 1: 'messages' is text"),
        ([{"prompt": "q", "output": "a", "history": ["a"]}], "line 1: 'history' is"),
        ([{"chosen": chat("q", "a"), "rejected": chat("q", "b")}], "choose one with --column"),
    ],
)
def test_errors(prepare, data, message):
    with pytest.raises(ValueError, match=message):
        prepare(data, sft=True)


def test_a_tokenizer_without_a_template(prepare, tokenizer):
    tokenizer.chat_template = None
    with pytest.raises(ValueError, match="no chat template"):
        prepare([chat("q", "a")], sft=True)
