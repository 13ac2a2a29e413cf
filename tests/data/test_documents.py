import gzip
import json
import pickle

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fusewright.data.documents import read_documents
from fusewright.data.records import read_records

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
SHAREGPT = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]
TEXTS = ['Café, "au"; lait', "two\n\nlines\u2028😀"]
SAMPLES = {
    "a.jsonl": "\n\n".join(json.dumps({"id": 1, " Text": text}, ensure_ascii=False) for text in TEXTS),
    "a.JSON": json.dumps([{"TEXT": text} for text in TEXTS], indent=1),
    "a.csv": '\nid, Text \n1,"Café, ""au""; lait"\n,\n\n2,"two\n\nlines\u2028😀"\n',
    "b.csv": ';\nid;text\n1;"Café, ""au""; lait"\n2;"two\n\nlines\u2028😀"',
    "c.csv": 'sep=|\nid|text\n1|Café, "au"; lait\n2|"two\n\nlines\u2028😀"\n',
    "a.tsv": 'id\ttext\n1\tCafé, "au"; lait\n2\t"two\n\nlines\u2028😀"\n',
}


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        if not isinstance(content, str | bytes):
            content = json.dumps(content)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    ("mark", "encoding", "newline"),
    [
        ("", "utf-8", "\n"),
        ("\ufeff", "utf-8", "\r\n"),
        ("\ufeff", "utf-16-le", "\r\n"),
        ("\ufeff", "utf-16-be", "\r"),
        ("\ufeff", "utf-32-le", "\n"),
    ],
)
def test_every_format_reads_the_same_however_it_was_saved(save, mark, encoding, newline):
    for name, text in SAMPLES.items():
        data = (mark + text.replace("\n", newline)).encode(encoding)
        assert read_documents(save(name, data)) == TEXTS, name
        assert read_documents(save(name + ".GZ", gzip.compress(data))) == TEXTS, name
        assert read_documents(save("plain.md", data)) == [text]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.json", ["a", "", None, "b"], ["a", "b"]),
        ("a.json", '{"text": "a"}\n\ufeff{"Text": "b"}\n{"id": 1, "text": NaN}\n{}', ["a", "b"]),
        ("a.json", {"version": "1", "data": [{"text": "a"}, {"text": "b"}]}, ["a", "b"]),
        ("a.json", {"id": {"0": 1, "1": 2}, "body": {"0": "a", "1": "b"}}, ["a", "b"]),
        ("a.json", {"id": [1, 2], "text": ["a", "b"]}, ["a", "b"]),
        ("a.json", {"text": "a b", "spans": [{"text": "a"}]}, ["a b"]),
        ("a.json", [{"text": "a b", "data": [{"text": "a"}]}], ["a b"]),
        ("a.ndjson", {"body": "a b", "spans": [{"text": "a"}]}, ["a b"]),
        ("a.jsonl", [{"text": "a"}, {"text": "b"}], ["a", "b"]),
        ("a.jsonl", {"content": "b", "text": "a"}, ["a"]),
        ("a.json", {"text": None, "messages": CHAT}, [CHAT]),
        ("a.json", [{"id": "x", "conversations": SHAREGPT}, {"id": "y", "conversations": []}], [CHAT]),
        ("a.json", CHAT, [CHAT]),
        ("a.json", [CHAT, SHAREGPT], [CHAT, CHAT]),
        ("a.json", [{"Role": "User", "Content": [{"type": "text", "text": "Hi"}]}], [CHAT[:1]]),
        ("a.csv", 'messages\n"' + json.dumps(CHAT).replace('"', '""') + '"', [CHAT]),
        ("a.csv", ",review\n0,good\n1,\n2,007\n", ["good", "007"]),
        ("a.csv", "id;text\n1;a, b, c, d\n", ["a, b, c, d"]),
        ("a.json", {"name": "My set", "texts": ["a", "b"]}, ["a", "b"]),
        ("a.json", {"k7": {"body": "a"}, "k9": {"body": "b"}}, ["a", "b"]),
        ("a.json", '[{"text": "a", "score": NaN},\n"b"]', ["a", "b"]),
        ("a.jsonl", {"id": "row 7", "url": "https://a.b/c", "body": "a"}, ["a"]),
        ("a.jsonl", '{"text": "a"}{"text": "b"}', ["a", "b"]),
        ("a.jsonl", '{\n"text": "a"\n}\n{\n"text": "b"\n}', ["a", "b"]),
        ("a.jsonl.txt", '"a"\n"b"', ["a", "b"]),
        ("a.csv.txt", "id,text\n1,a", ["a"]),
        ("a.txt", '{"text": "a"}\n{"text": "b"}', ["a", "b"]),
        ("data", '[\n {"text": "a"}]', ["a"]),
        ("a.txt", '[1] "Quoted", {braces}', ['[1] "Quoted", {braces}']),
        ("a.csv", "Kitchen notes\n\nid,text\n1,a\n", ["a"]),
        ("a.csv", "Notes, 2024;\nBy Ann;\nid;text\n1;a\n", ["a"]),
        ("a.csv", "Kitchen notes\n\ntext\na\n", ["a"]),
        ("a.tsv", 'id\ttext\n1\t"No," he said\n2\t15"\n', ['"No," he said', '15"']),
        ("a.csv", "text\nNA\nnull\n a; b \n", ["NA", "null", " a; b "]),
    ],
)
def test_layouts(save, name, content, expected):
    assert read_documents(save(name, content)) == expected


def test_column_overrides_the_convention(save):
    assert read_documents(save("a.csv", "text, My Body\na,b\n"), "my body ") == ["b"]
    assert read_documents(save("a.csv", "review\na\n"), "review") == ["a"]
    with pytest.raises(ValueError, match="no column 'body'; the columns are 'id', 'text'; choose one with --column"):
        read_documents(save("a.csv", "id,text\n1,a\n"), "body")


def test_very_long_field(save):
    assert read_documents(save("a.csv", "id;text\n1;" + "a" * 300_000)) == ["a" * 300_000]


def test_records_keep_their_fields_and_first_line(save):
    for path, lines in [
        (save("a.csv", 'sep=,\nid,text\n1,"a\nb"\n\n2,c\n'), (3, 6)),
        (save("a.json", '{"data": [\n{"id": "1",\n"text": "a\\nb"},\n\n{"id": "2", "text": "c"}]}'), (2, 5)),
    ]:
        assert [(record.where, record.fields) for record in read_records(path)] == [
            (f"{path}, line {lines[0]}", {"id": "1", "text": "a\nb"}),
            (f"{path}, line {lines[1]}", {"id": "2", "text": "c"}),
        ]


def test_parquet(tmp_path):
    path = tmp_path / "shard-0"
    times = pa.array([1, 2, 3], pa.timestamp("ns"))
    table = pa.table({"Text": ["a", None, "b"], "chat": [CHAT, [], None], "stars": [None, 5, 4], "at": times})
    pq.write_table(table, path, row_group_size=2)
    assert read_documents(path) == ["a", "b"] and read_documents(path, "chat") == [CHAT]
    with pytest.raises(ValueError, match="shard-0, row 2: 'stars' is 5, neither text"):
        read_documents(path, "stars")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="shard-0: unreadable Parquet"):
        read_documents(path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"\xef\xbb\xbfa\r\nb\rcaf\xe9 ", ", line 3: byte 0xe9 is not valid UTF-8; save the file as UTF-8"),
        ("a.txt", "a\nb".encode("utf-16")[:-1], ", line 2: byte 0x62 is not valid UTF-16"),
        ("a.txt", "a".encode("utf-16-le"), ", line 1: a NUL byte"),
        ("a.txt", " \n", ": no text"),
        ("a.txt", "version https://git-lfs.github.com/spec/v1\n", ": this is a Git LFS pointer"),
        ("a.xlsx", b"PK\x03\x04", ": this is a zip archive or an Office file"),
        ("a.bin", pickle.dumps(["a"]), ": this is a pickle"),
        ("a.pkl", pickle.dumps(["a"], 0), ": this is a pickle"),
        ("a.txt.gz", gzip.compress(b"a", mtime=0)[:-3], ": broken gzip"),
        ("a.csv", "text\n", ": no text"),
        ("a.csv", "id,text\n1,\n", ": no text, column 'text' is empty"),
        ("a.csv", "id,text\n1,a\n2,b, c\n", ", line 3: 3 ','-separated field(s), but the header on line 1 has 2"),
        ("a.csv", "id,text\n1,a\nb\n", ", line 3: 1 ','-separated"),
        ("a.csv", 'id,text\n1,"a\n2,b\n', ", line 2: an unclosed or stray quote"),
        ("a.csv", 'id,text\n1,"a\n2,"b"\n', ", line 2: an unclosed or stray quote"),
        ("a.csv", "text,text\na,b\n", ", line 1: the header repeats 'text'"),
        ("a.csv", "text\na\ntext\nb\n", ", line 3: the header again"),
        ("a.csv", "first\nsecond\n", ", line 2: the row above may be data"),
        ("a.csv", "1,first\n2,second\n", ", line 2: the row above may be data"),
        ("a.csv", "q,a\nx,y\n", ", line 2: several columns hold text; the columns are 'q', 'a'; choose one with --col"),
        ("a.csv", "\ufeffid,text\n1,a\n\ufeffid,text\n2,b\n", ", line 3: the header again"),
        ("a.csv", "row-1,first\nrow-2,second\n", ", line 2: the row above may be data"),
        ("a.tsv", 'id\ttext\n1\t"Never\n2\ta\n3\t15"\n', ", line 2: a quote that opens here joins 3 lines"),
        ("a.jsonl", {"id": "row-7", "translation": {"en": "a", "de": "b"}}, ", line 1: no column holds whole texts"),
        ("a.jsonl", {"page": "https://a.b/c", "stars": 5}, ", line 1: no column holds whole texts"),
        ("a.jsonl", {"title": "A tale", "stars": 5}, ", line 1: no column holds whole texts"),
        ("a.jsonl", {"about": "My set", "reviews": ["Good tea", "Bad tea"]}, ", line 1: several columns hold text"),
        ("a.jsonl", {"prompt": "q", "chosen": CHAT, "rejected": CHAT}, ", line 1: this is preference data"),
        ("a.jsonl", {"messages": CHAT, "images": ["a.png"]}, ", line 1: this record has 'images'"),
        ("a.csv", "text,split\na,train\nb,test\n", ", line 3: its 'split' is for test"),
        ("a.json", ["a", "\ud83d"], ", line 1: invalid JSON (Unpaired UTF-16 surrogate"),
        ("a.json", '["a", {"text": "a", "text": "b"}]', ", line 1: invalid JSON (an object repeats the key 'text')"),
        ("a.jsonl", '"a"\n\n{"text": "b\n', ", line 3: invalid JSON"),
        ("a.jsonl", '"a"\n]\n"b"', ", line 2: invalid JSON"),
        ("a.jsonl", '"a"\n{"text": "a", "text": "b"}', ", line 2: invalid JSON (an object repeats the key 'text')"),
        ("a.jsonl", '{"text": "a"}\n{"txet": "b"}', ", line 2: this record has ['txet'], so no field named 'text'"),
        ("a.jsonl", '"a"\n"\\ud83d"', ", line 2: '\\ud83d' is half of a character"),
        ("a.json", '[\n"a",\n5]', ", line 3: 'text' is 5, neither text"),
        ("a.json", {"text": "My set", "data": [{"text": "a"}]}, ", line 1: this may be one record, or a wrapper"),
        ("a.jsonl", {"data": ["a", "b"], "summary": "My set"}, ", line 1: this may be one record, or a wrapper"),
        ("a.json", {"train": [{"text": "a"}], "test": [{"text": "b"}]}, ", line 1: several lists of records"),
        ("a.json", {"messages": [*CHAT, {"role": "user"}]}, ", line 1: message 3 is"),
        ("a.json", [{"role": "user", "content": [{"type": "image"}]}], ", line 1: message 1 has a part of type"),
        ("a.json", [{"role": "assistant", "content": "", "tool_calls": [{}]}], ", line 1: message 1 is"),
        ("a.csv", f'messages\n"{CHAT}"', ", line 2: 'messages' is not JSON"),
    ],
)
def test_errors_name_the_file_the_line_and_the_cause(save, name, content, message):
    path = save(name, content)
    with pytest.raises(ValueError) as raised:
        read_documents(path)
    assert str(raised.value).startswith(f"{path}{message}")


@pytest.mark.parametrize("name", ["missing.txt", "."])
def test_a_missing_file_or_a_folder_is_an_os_error(tmp_path, name):
    with pytest.raises(OSError) as raised:
        read_documents(tmp_path / name)
    assert str(raised.value).startswith(f"{tmp_path / name}: ")


@pytest.mark.parametrize(
    "text",
    [
        "My export\n\nnum,review\n1,Good film\n",
        "My export\nnum;review\n1;Good film\n",
        "My export,\n,\nnum,review\n1,Good film\n",
        'num, review\n1, "Good film"\n',
    ],
)
def test_a_header_of_the_users_own_names(tmp_path, text):
    (path := tmp_path / "a.csv").write_text(text)
    assert read_documents(path) == ["Good film"]


@pytest.mark.parametrize("name", ["product_title", "pageTitle", "docId", "slug"])
def test_a_title_or_an_id_is_not_guessed_under_a_longer_name(tmp_path, name):
    (path := tmp_path / "a.jsonl").write_text(json.dumps({name: "Red kettle", "price": 1}))
    with pytest.raises(ValueError, match="ids, links or titles"):
        read_documents(path)


@pytest.mark.parametrize(
    "files",
    [
        {"math_train.jsonl": '"a"', "gsm_test.jsonl": '"b"'},
        {"corpus.jsonl": '"a"', "my_eval.jsonl": '"b"'},
        {"a.csv": "Split,text\ntrain_sft,a\ntest_sft,b\n"},
    ],
)
def test_splits_under_unlike_names(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match="split"):
        read_documents(tmp_path)
