import gzip
import json
import os
import random
import threading
import tracemalloc
from contextlib import nullcontext

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fusewright.data import files, json_rows, records
from fusewright.data.documents import read_documents, stream_documents

RANDOM = random.Random(0)
TEXTS = ["é" + "".join(RANDOM.choices('ab ,"\\\n😀中', k=RANDOM.randrange(40))) for _ in range(3000)]


def saved_as(suffix, texts):
    items = [{"id": number * 1.5e-7, "ok": True, "text": text} for number, text in enumerate(texts)]
    if suffix == "csv":
        return "text\n" + "".join('"' + text.replace('"', '""') + '"\n' for text in texts)
    if suffix == "wrapper.json":
        return json.dumps({"data": items, "version": 1})
    if suffix == "columns.json":
        return json.dumps({key: [item[key] for item in items] for key in items[0]})
    if suffix == "jsonl":
        return "\n".join(json.dumps(item, ensure_ascii=False) for item in items)
    return json.dumps(items, indent=1) if suffix == "json" else "".join(texts)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(files, "BLOCK", 7)
    monkeypatch.setattr(records, "BLOCK", 7)
    monkeypatch.setattr(json_rows, "_FIRST_LINE", 100)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("suffix", ["txt", "csv", "jsonl", "json"])
def test_a_block_may_end_anywhere(tmp_path, small_blocks, suffix, encoding):
    path = tmp_path / f"a.{suffix}"
    path.write_text(saved_as(suffix, TEXTS), encoding, newline="\r\n")
    assert read_documents(path) == (["".join(TEXTS)] if suffix == "txt" else TEXTS)


@pytest.mark.parametrize("shift", range(7))
@pytest.mark.parametrize(
    ("name", "start", "end", "message"),
    [
        ("a.txt", b"", b"\xc3\xa9\r\xe4\xb8 \n\n", "line 102: byte 0xe4"),
        ("a.txt", b"", b"\0", "line 101: a NUL"),
        ("a.jsonl", b"", b'"a" "long enough to be dropped" {"text": x}', r"line 101: invalid JSON \(.*: column 42\)"),
        ("a.json", b"[", b'"a" "b"]', "line 101: invalid JSON .Expecting ','"),
        ("a.json", b"[", b'"a",]', "line 101: invalid JSON"),
        ("a.json", b"[", b'"a"', "line 101: invalid JSON .Unterminated list"),
        ("a.json", b"[", b'"a"]\n]', "line 102: invalid JSON"),
        ("a.json", b"[", b'"caf\xe9"]', "line 101: byte 0xe9"),
    ],
)
def test_errors_far_into_a_file_keep_their_place(tmp_path, small_blocks, name, start, end, message, shift):
    (tmp_path / name).write_bytes(b" " * shift + start + (b'"a",\r\n' if start else b'"a"\r\n') * 100 + end)
    with pytest.raises(ValueError, match=message):
        read_documents(tmp_path / name)


def test_a_long_conversation_is_not_a_list_of_records(tmp_path, small_blocks):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}] * 20
    (tmp_path / "a.jsonl").write_text(f"{json.dumps(chat)}\n" * 2)
    assert read_documents(tmp_path / "a.jsonl") == [chat, chat]


@pytest.mark.parametrize(
    "name", ["a.txt", "a.csv", "a.jsonl.gz", "a.json", "a.wrapper.json", "a.columns.json", "a.parquet", "a.parquet.gz"]
)
def test_memory_does_not_grow_with_the_file(tmp_path, name):
    path, texts, suffix = tmp_path / name, [f"{n:05} " * 500 for n in range(10_000)], name[2:].removesuffix(".gz")
    if suffix == "parquet":
        pq.write_table(pa.table({"text": texts}), path)
    else:
        path.write_text(saved_as(suffix, texts))
    if name.endswith(".gz"):
        path.write_bytes(gzip.compress(path.read_bytes(), 1))
    shares = []
    tracemalloc.start()
    try:
        documents = stream_documents(path, progress=shares.append)
        size = sum(len(text) + sum(map(len, record.rest or ())) for record, text in documents)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert size == 30_000_000 and peak < 12_000_000 and shares[-1] == 1


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="no named pipes")
def test_a_pipe(tmp_path):
    os.mkfifo(path := tmp_path / "a.jsonl")
    threading.Thread(target=path.write_bytes, args=[b'"a"\n"b"'], daemon=True).start()
    assert read_documents(path) == ["a", "b"]


def test_a_folder_of_shards(tmp_path):
    (tmp_path / "more").mkdir()
    (tmp_path / "more/train-0.jsonl").write_text('"c"')
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(b'"b"'))
    for name in ("a.jsonl", "README.md", ".hidden"):
        (tmp_path / name).write_text('"a"')
    assert read_documents(tmp_path) == ["a", "b", "c"]
    (tmp_path / "test-0.jsonl").write_text('"d"')
    with pytest.raises(ValueError, match="several splits"):
        read_documents(tmp_path)
    (tmp_path / "notes.txt").write_text("e")
    with pytest.raises(ValueError, match="several kinds of file"):
        read_documents(tmp_path)


@pytest.mark.parametrize(
    ("names", "refused"),
    [
        ("train.txt eval.txt", True),
        ("training.txt testing.txt", True),
        ("data.txt test.txt", True),
        ("reviews.txt reviews_val.txt", True),
        ("wiki.train.txt wiki.valid.txt", True),
        ("TrainSet.txt DevSet.txt", True),
        ("train/a.txt test/b.txt", True),
        ("train.txt my-holdout.txt", True),
        ("train_sft-00000-of-00002-a1b2c3d4e5f6.txt test_sft-00000-of-00001-0f9e8d7c6b5a.txt", True),
        ("test-0.txt test-1.txt", False),
        ("the-night-train.txt the-acid-test.txt", False),
        ("a_valid_reason.txt contest.txt latest.txt", False),
    ],
)
def test_splits_are_told_from_titles(tmp_path, names, refused):
    for name in names.split():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("a")
    with pytest.raises(ValueError, match="several splits") if refused else nullcontext():
        assert len(read_documents(tmp_path)) == len(names.split())


def test_what_windows_and_macos_leave_in_a_folder_is_passed_over(tmp_path):
    (tmp_path / "__MACOSX").mkdir()
    for name in ("a.txt", "desktop.ini", "Thumbs.db", "~$notes.docx", "a.txt.Zone.Identifier", "__MACOSX/a.bin"):
        (tmp_path / name).write_text(name)
    assert read_documents(tmp_path) == ["a.txt"]
