"""The files that a `--data` path stands for."""

import re
from pathlib import Path

from fusewright.runtime.errors import DataError

_NOT_DATA = re.compile(
    r"(readme|licen[cs]e)(\.\w+)?|dataset_infos?\.json|_success|"
    r"desktop\.ini|(eh)?thumbs\.db|~\$.*|.*zone\.identifier|.*\.lnk|icon\r",  # what Windows, Office and macOS leave
    re.IGNORECASE,
)
_HIDDEN = re.compile(r"\..*|__MACOSX|\$RECYCLE\.BIN|System Volume Information", re.IGNORECASE | re.DOTALL)
SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing", "tests"), "test"),
    **dict.fromkeys("valid validation validate val dev eval evaluation holdout heldout held".split(), "validation"),
}
_TABLES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv")
_FILLERS = frozenset("set data dataset split part shard of out sft gen prefs raw all full clean final".split())
_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_]+")
_GLUED = re.compile(rf"({'|'.join(SPLITS)})(set|data)")


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def format_of(path: Path) -> str:
    """Its suffix, without the `.txt` that Notepad adds to any name."""
    inner = Path(path.name.lower().removesuffix(".gz").removesuffix(".txt")).suffix
    return inner if inner in _TABLES else suffix_of(path)


def data_files(path: Path) -> list[Path]:
    """The file itself, or those under a folder in the order of their names.

    Hidden files, `README`, `LICENSE`, `dataset_info.json`, and what Windows and Office leave behind are passed over.
    """
    if not path.is_dir():
        return [path]
    names = [file.relative_to(path) for file in path.rglob("*") if not file.is_dir()]
    names = [name for name in names if not any(map(_HIDDEN.fullmatch, name.parts))]
    names = sorted((name for name in names if not _NOT_DATA.fullmatch(name.name)), key=Path.as_posix)
    if not names:
        raise FileNotFoundError(f"{path}: this folder holds no data files; pass a data file or a folder of them")
    if other := next((name for name in names if format_of(name) != format_of(names[0])), None):
        raise DataError(
            f"{path}: this folder holds several kinds of file, such as {names[0]} and {other}; "
            "pass one file, or a folder that holds only the data"
        )
    if len(splits := _splits(names)) > 1:
        first, second, *_ = splits.values()
        raise DataError(
            f"{path}: this folder holds several splits, such as {first} and {second}; "
            "pass one file, or a folder that holds one split"
        )
    return [path / name for name in names]


def _words(part: str) -> list[str]:
    words = _WORDS.findall(re.sub(r"(?<![^\W_])(?=[a-f]*\d)[0-9a-f]{8,}", "", part))  # without a shard's hash
    return [word for word in (_GLUED.sub(r"\1", word.lower()) for word in words) if word not in _FILLERS]


def _splits(names: list[Path]) -> dict[str, Path]:
    """A file of each. A word such as "test" names a split where it stands alone, where another file differs only in
    that word, beside a file that is plainly for training, or at the end of a table's name. Elsewhere it is part of
    a title."""
    paths = [
        [_words(part) for part in (*name.parent.parts, name.name.lower().partition(format_of(name) or "/")[0])]
        for name in names
    ]
    words = [[word for part in parts for word in part] for parts in paths]
    named = [next((SPLITS[word] for word in found if word in SPLITS), None) for found in words]
    rests = [tuple(word for word in found if word not in SPLITS) for found in words]
    alone = [any(len(part) == 1 and part[0] in SPLITS for part in parts) for parts in paths]
    if format_of(names[0]) in (*_TABLES, ".parquet"):
        alone = [is_alone or bool(SPLITS.keys() & found[-1:]) for is_alone, found in zip(alone, words, strict=True)]
    variants: dict[tuple[str, ...], set[str | None]] = {}
    for rest, split in zip(rests, named, strict=True):
        variants.setdefault(rest, set()).add(split)
    has_train = any(is_alone and split == "train" for is_alone, split in zip(alone, named, strict=True))
    found: dict[str, Path] = {}
    for name, split, rest, is_alone in zip(names, named, rests, alone, strict=True):
        found.setdefault(split if split and (is_alone or has_train or len(variants[rest]) > 1) else "train", name)
    return found
