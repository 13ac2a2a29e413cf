import json
import multiprocessing
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from filelock import FileLock
from transformers import AutoTokenizer

from fusewright.data import corpus, fingerprint, store
from fusewright.data.corpus import Layout, prepare_corpus

TEXT = "the cat sat on a mat " * 50


@pytest.fixture
def builds():
    with mock.patch.object(corpus, "_build", wraps=corpus._build) as build:
        yield build


def test_data_is_tokenised_once_wherever_it_lies(prepare, builds):
    first, moved = prepare([TEXT, ""]), prepare([TEXT, ""], name="b.jsonl")
    assert first.fingerprint == moved.fingerprint and builds.call_count == 1
    assert [line.replace("a.jsonl", "b.jsonl") for line in first.describe()] == moved.describe()


def test_the_fingerprint_follows_what_decides_the_rows(prepare, tokenizer, tmp_path):
    names = [prepare(TEXT).fingerprint]
    tokenizer.save_pretrained(tmp_path / "saved")
    assert prepare(TEXT, tokenizer=AutoTokenizer.from_pretrained(tmp_path / "saved")).fingerprint == names[0]
    names += [c.fingerprint for c in (prepare(TEXT + "a"), prepare(TEXT, 64), prepare(TEXT, held_out=0.1))]
    tokenizer.chat_template += " "
    names.append(prepare(TEXT).fingerprint)
    tokenizer.add_tokens(["dog"])
    assert len({*names, prepare(TEXT).fingerprint}) == 6


def test_large_data_is_hashed_again_only_when_it_changes(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(fingerprint, "REMEMBER_FROM", 0)
    (path := tmp_path / "a.txt").write_text(TEXT)
    with mock.patch.object(fingerprint, "_read", wraps=fingerprint._read) as read:
        names = [prepare_corpus(path, tokenizer, tmp_path / "out", Layout(8)).fingerprint for _ in range(2)]
        path.write_text(TEXT + "a")
        assert prepare_corpus(path, tokenizer, tmp_path / "out", Layout(8)).fingerprint != names[0] == names[1]
    assert read.call_count == 2


@pytest.mark.parametrize("name", ["tokens", "train.rows", "train.pieces", "corpus.json"])
@pytest.mark.parametrize("end", [b"", b"\x07" * 8], ids=["truncated", "overwritten"])
def test_a_damaged_folder_is_built_again(prepare, tmp_path, builds, name, end):
    file = tmp_path / "out" / prepare(TEXT).fingerprint / name
    whole = file.read_bytes()
    file.write_bytes(whole[:-8] + end)
    prepare(TEXT)
    assert builds.call_count == 2 and len(file.read_bytes()) == len(whole)


def test_a_newer_format_is_refused(prepare, tmp_path):
    (tmp_path / "out" / prepare(TEXT).fingerprint / "corpus.json").write_text(
        json.dumps({"version": store.VERSION + 1})
    )
    with pytest.raises(ValueError, match="newer fusewright"):
        prepare(TEXT)


def test_data_that_changes_while_it_is_read_is_not_kept(tmp_path, tokenizer):
    (path := tmp_path / "a.txt").write_text(TEXT)
    with pytest.raises(ValueError, match="changed while it was read"):
        prepare_corpus(path, tokenizer, tmp_path / "out", Layout(8), lambda _: path.write_text("a"))
    assert not list(tmp_path.glob("out/*/"))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_killed_build_is_cleared_away_and_a_running_one_is_not(tmp_path):
    def die(folder):
        (folder / "tokens").write_bytes(b"half")
        os.kill(os.getpid(), signal.SIGKILL)

    killed, other = tmp_path / ("a" * 32), tmp_path / ("b" * 32)
    child = multiprocessing.get_context("fork").Process(target=store.load_or_build, args=(killed, die))
    child.start()
    child.join()
    (leftover,) = tmp_path.glob("*/")
    assert child.exitcode == -signal.SIGKILL and not killed.exists()
    with FileLock(killed.with_suffix(".lock")):
        store.load_or_build(other, lambda _: {})
    assert leftover.exists()
    store.load_or_build(other, lambda _: {})
    assert not leftover.exists() and store.load_or_build(killed, lambda _: {"a": 1}) == {"a": 1}


def test_ranks_that_start_together_build_once(tmp_path, tokenizer, builds):
    (tmp_path / "a.txt").write_text(TEXT * 100)
    tokenizer.save_pretrained(tmp_path / "saved")
    copies = [AutoTokenizer.from_pretrained(tmp_path / "saved") for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        made = list(pool.map(lambda own: prepare_corpus(tmp_path / "a.txt", own, tmp_path / "out", Layout(8)), copies))
    assert builds.call_count == 1 and len({tuple(one.train[-1]["input_ids"]) for one in made}) == 1
