"""Work grows no faster than the data, and what is past a limit is refused before it is held."""

import json
import sys
from unittest import mock

import pytest

from fusewright.data import files, limits
from fusewright.data.documents import read_documents


def turns(count, text="the cat"):
    return [{"role": role, "content": text} for _ in range(count) for role in ("user", "assistant")]


def test_a_chat_is_rendered_as_often_whatever_its_length(prepare, tokenizer):
    counts = []
    for count in (2, 500):
        with mock.patch.object(tokenizer, "apply_chat_template", wraps=tokenizer.apply_chat_template) as render:
            rows = prepare([turns(count)], 2**14, sft=True).train
        counts.append(render.call_count)
        assert (rows[0]["labels"] == tokenizer.convert_tokens_to_ids("<|end|>")).sum() == count
    assert counts[0] == counts[1]


@pytest.mark.parametrize("sft", [False, True])
def test_the_tokenizer_never_gets_a_long_chat_whole(prepare, tokenizer, sft):
    sizes, call = [], type(tokenizer).__call__

    def measured(self, texts, **options):
        sizes.extend(map(len, [texts] if isinstance(texts, str) else texts))
        return call(self, texts, **options)

    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "the cat " * 100_000}]
    with mock.patch.object(type(tokenizer), "__call__", measured):
        corpus = prepare([chat], sft=sft)
    assert max(sizes) < 20_000 and (len(corpus.train) == 1 if sft else len(corpus.train) > 1000)


GROWING = {
    "keys": lambda n: ("a.json", json.dumps({f"k{i}": [i] for i in range(n)} | {"text": ["a"]})),
    "a repeated key": lambda n: ("a.jsonl", json.dumps({f"k{i}": 1 for i in range(n)})[:-1] + ', "k1": 2}\n"a"'),
    "records named by ids": lambda n: ("a.json", json.dumps({f"k{i}": {"text": "a"} for i in range(n)})),
    "blank lines": lambda n: ("a.csv", "\n" * 20 * n + "text\na"),
}


@pytest.mark.parametrize("case", GROWING)
def test_python_does_twice_the_work_for_twice_the_data(tmp_path, monkeypatch, case):
    monkeypatch.setattr(files, "BLOCK", 64)
    steps = []
    for size in (500, 500, 1000):  # the first may import
        name, text = GROWING[case](size)
        (tmp_path / name).write_text(text)
        steps.append(0)
        sys.setprofile(lambda *event: steps.append(steps.pop() + 1))
        try:
            outcome = read_documents(tmp_path / name)[0]
        except ValueError as error:
            outcome = str(error)
        finally:
            sys.setprofile(None)
        assert outcome == "a" or "repeats the key 'k1'" in outcome
    assert steps[2] < 2.2 * steps[1]


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("a.jsonl", '"a"\n{"text": "'),
        ("a.json", '["a",\n{"text": "'),
        ("a.json", '{"data": [\n"'),
        ("a.csv", 'text\n"'),
    ],
)
def test_a_record_past_the_limit_is_refused_without_reading_on(tmp_path, monkeypatch, name, start):
    monkeypatch.setattr(limits, "LONGEST_RECORD", 1000)
    (tmp_path / name).write_bytes(start.encode() + b"a" * (3 << 20) + b"\xff")
    with pytest.raises(ValueError, match=r"line \d: this record has more than 1,000 characters"):
        read_documents(tmp_path / name)


def test_only_so_many_texts_are_looked_for_in_a_prompt(prepare):
    def record(count):
        words = {f"w{n}": f"word{n}" for n in range(count)}
        return {"question": " ".join(words.values()), "answer": "a", **words}

    assert "1 document" in prepare([record(limits.MOST_SEARCHES)], 2**14, sft=True).describe()[0]
    with pytest.raises(ValueError, match=f"'w{limits.MOST_SEARCHES}' may bear"):
        prepare([record(20 * limits.MOST_SEARCHES)], sft=True)


def test_deep_nesting_is_refused(tmp_path):
    for name in ("a.json", "a.jsonl"):
        (tmp_path / name).write_text('"a"\n' * (name == "a.jsonl") + "[" * 100_000)
        with pytest.raises(ValueError, match="invalid JSON"):
            read_documents(tmp_path / name)
