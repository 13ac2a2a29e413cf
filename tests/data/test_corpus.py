import pickle
import random
import tracemalloc

import numpy as np
import pytest
from tokenizers import Tokenizer, models, normalizers
from transformers import PreTrainedTokenizerFast

from fusewright.data import encode_text, split
from fusewright.data.corpus import Layout, prepare_corpus


def pieces(rows):
    """The ids of each piece, once its positions and labels are checked."""
    found = []
    for row in rows:
        assert all(value.dtype == np.int64 and value.shape == row["labels"].shape for value in row.values())
        assert (row["labels"] >= 0).any()
        starts = np.flatnonzero(row["position_ids"] == 0)
        assert starts[0] == 0
        for ids, positions, labels in zip(*(np.split(value, starts[1:]) for value in row.values()), strict=True):
            assert positions.tolist() == list(range(len(ids))) and labels[0] == -100
            if len(ids) == 1 or (labels >= 0).any():
                assert labels[1:].tolist() == ids[1:].tolist()
                found.append(ids.tolist())
    return found


def joined(rows):
    return [token for piece in pieces(rows) for token in piece]


def texts(count, longest=60):
    draw = random.Random(0)
    words = ["the", "cat", "sat", "é中", "\n\n", " "]
    return [f"{n} " + " ".join(draw.choices(words, k=draw.randrange(longest))) for n in range(count)]


def test_every_token_appears_once_in_full_rows(prepare, tokenizer):
    corpus = prepare(texts(200), 32)
    expected = [token for text in texts(200) for token in [*tokenizer(text)["input_ids"], 1]]
    assert joined(corpus.train) == expected and len(corpus.train) == -(-len(expected) // 32)
    assert all(0 not in piece[1:] and 1 not in piece[:-1] for piece in pieces(corpus.train))
    labels = sum((row["labels"] >= 0).sum() for row in corpus.train)
    assert f"{len(expected):,} tokens, {labels:,} trained on" in corpus.describe()[1] and not len(corpus.held_out)


def test_without_packing_a_row_holds_one_piece(prepare):
    corpus = prepare(["xyz", "", "qqqqq", "z" * 8], 6, pack=False)
    assert list(map(len, pieces(corpus.train))) == [5, 1, 6, 6, 4] and len(corpus.train) == 4  # The 1 is padding.
    report = "\n".join(corpus.describe())
    assert "left out 1 token" in report and "dropped 1 record: empty" in report and "a.jsonl, line 2" in report


@pytest.mark.parametrize("text", [" ".join(texts(100)), "中文\n" * 500, "中" * 1000], ids=["words", "lines", "solid"])
def test_a_text_cut_into_passages_gives_the_tokens_of_the_whole(prepare, tokenizer, monkeypatch, text):
    monkeypatch.setattr(encode_text, "PASSAGE", 100)
    assert joined(prepare(text, 2**15).train) == [*tokenizer(text)["input_ids"], 1]


def test_passages_gain_no_space_from_a_tokenizer_that_starts_with_one(prepare, monkeypatch):
    monkeypatch.setattr(encode_text, "PASSAGE", 20)
    inner = Tokenizer(models.BPE({"?": 0, "▁": 1, "a": 2, "▁a": 3}, [("▁", "a")]))
    inner.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    assert (
        joined(prepare("a " * 99 + "a", tokenizer=PreTrainedTokenizerFast(tokenizer_object=inner)).train) == [3] * 100
    )


def test_text_that_spells_a_special_token_stays_text(prepare, tokenizer):
    corpus = prepare("a</s>b")
    ids = joined(corpus.train)
    assert ids.count(1) == 1 and tokenizer.decode(ids) == "<s>a</s>b</s>" and "plain text" in corpus.describe()[-1]
    assert not tokenizer.backend_tokenizer.encode_special_tokens


def test_a_conversation_is_trained_on_whole_without_sft(prepare, tokenizer):
    ids = joined(prepare([[{"role": "system", "content": "Hi"}]]).train)
    assert tokenizer.decode(ids) == "<s><|start|>system\nHi<|end|>\n</s>" and ids[1] == 2


def test_held_out_documents_are_whole_and_have_no_copy_in_training(prepare, tokenizer):
    data = texts(500) * 2
    corpus = prepare(data, 64, held_out=0.1)
    train, held = (tokenizer.decode(joined(rows)).split("</s>")[:-1] for rows in (corpus.train, corpus.held_out))
    assert not set(train) & set(held) and sorted(train + held) == sorted(f"<s>{text}" for text in data)
    assert len(corpus.held_out) / len(corpus.train) == pytest.approx(1 / 9, rel=0.1)
    other = prepare(data[::-1], 64, held_out=0.1)
    assert sorted(joined(other.held_out)) == sorted(joined(corpus.held_out))


@pytest.mark.parametrize(
    ("share", "size", "held"), [(0.1, 2000, 200), (0.001, 2000, 50), (0.5, 2000, 300), (0.1, 9, 0)]
)
def test_the_end_of_a_long_text_is_held_out(prepare, tokenizer, monkeypatch, share, size, held):
    monkeypatch.setattr(split, "MOST_HELD_OUT", 300)
    text = "".join(random.Random(0).choices("0123456789", k=size - 2))
    corpus = prepare(text, 50, held_out=share)
    assert joined(corpus.train) + joined(corpus.held_out) == [*tokenizer(text)["input_ids"], 1]
    assert len(joined(corpus.held_out)) == held


def test_rows_pickle_without_their_data(prepare):
    rows = prepare(texts(500)).train
    last = rows[-1]
    assert len(saved := pickle.dumps(rows)) < 1000
    assert all((pickle.loads(saved)[len(rows) - 1][name] == last[name]).all() for name in last)


def test_memory_does_not_grow_with_the_text(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(encode_text, "BATCH", 1 << 15)
    (tmp_path / "a.txt").write_text("assistant system " * 300_000)
    shares = []
    tracemalloc.start()
    try:
        corpus = prepare_corpus(tmp_path / "a.txt", tokenizer, tmp_path / "out", Layout(512), shares.append)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(corpus.train) > 1000 and peak < 3_000_000
    assert shares == sorted(shares) and len(shares) > 10 and shares[-1] == 1


@pytest.mark.parametrize(("layout", "message"), [({"tokens": 1}, "at least 2"), ({"held_out": 1}, "less than 1")])
def test_a_senseless_layout(prepare, layout, message):
    with pytest.raises(ValueError, match=message):
        prepare("a", **layout)
