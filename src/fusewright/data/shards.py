"""The files that a `--data` path stands for."""

import re
from pathlib import Path

ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?|dataset_infos?\.json|_success", re.IGNORECASE)
SPLIT = re.compile(r"(?<![a-z])(train|test|valid|validation|val|dev)(?![a-z])")


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def data_files(path: Path) -> list[Path]:
    """The file itself, or those under a folder in the order of their names."""
    if not path.is_dir():
        return [path]
    names = [file.relative_to(path) for file in path.rglob("*") if not file.is_dir()]
    names = [name for name in names if not any(part.startswith(".") for part in name.parts)]
    names = sorted((name for name in names if not ABOUT_THE_DATA.fullmatch(name.name)), key=Path.as_posix)
    if not names:
        raise FileNotFoundError(f"{path}: this folder holds no data files; pass a data file or a folder of them")
    if other := next((name for name in names if suffix_of(name) != suffix_of(names[0])), None):
        raise ValueError(
            f"{path}: this folder holds several kinds of file, such as {names[0]} and {other}; "
            "pass one file, or a folder that holds only the data"
        )
    splits = {split[1]: name for name in names if (split := SPLIT.search(name.as_posix().lower()))}
    if (train := splits.pop("train", None)) and splits:
        raise ValueError(
            f"{path}: this folder holds several splits, such as {train} and {min(splits.values())}; "
            "pass one file, or a folder that holds one split"
        )
    return [path / name for name in names]
