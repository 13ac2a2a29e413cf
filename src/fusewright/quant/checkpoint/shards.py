"""The safetensors files of a folder, as one table of tensors."""

import json
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from fusewright.quant.checkpoint.layout import CONFIG, INDEX, WEIGHTS


def read_json(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is truncated, or is not JSON ({error}); fetch or save it again") from error
    if not isinstance(found, dict):
        raise ValueError(f"{path} holds a {type(found).__name__}, where a JSON object belongs")
    return found


def is_utf_8(name: str) -> bool:
    """safetensors and tokenizers take no other path."""
    return not re.search("[\ud800-\udfff]", name)


def open_file(path: Path) -> Any:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing; fetch or save the checkpoint again")
    try:
        if is_utf_8(str(path)):
            return safe_open(path, "pt")
        with tempfile.TemporaryDirectory() as folder:  # safetensors opens no path that is not UTF-8
            (link := Path(folder, WEIGHTS)).symlink_to(path.resolve())
            return safe_open(link, "pt")
    except (SafetensorError, OSError) as error:
        raise ValueError(f"{path} is truncated or damaged ({error}); fetch or save it again") from error


def shard_names(folder: Path) -> dict[str, list[str]]:
    """Each file, with the tensors that it must hold."""
    if (folder / WEIGHTS).is_file():
        return {WEIGHTS: []}
    if not (folder / INDEX).is_file():
        pickles = ", and fusewright does not unpickle .bin files" if any(folder.glob("pytorch_model*.bin")) else ""
        raise FileNotFoundError(f"{folder} has no {WEIGHTS} or {INDEX}{pickles}")
    names = read_json(folder / INDEX).get("weight_map")
    found: dict[str, list[str]] = {}
    if not isinstance(names, dict) or not all(isinstance(n, str) and Path(n).name == n for n in names.values()):
        raise ValueError(f"{folder / INDEX} needs a weight_map that names a file of that folder for each tensor")
    for key, name in names.items():
        found.setdefault(name, []).append(key)
    return found


class Tensors:
    """Each tensor can be taken once."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.files: dict[str, tuple[Path, Any]] = {}
        for name, keys in shard_names(folder).items():
            self.add(folder / name)
            if missing := [key for key in keys if key not in self.files]:
                raise ValueError(f"{folder / name} lacks {missing[0]}, which {INDEX} puts there")

    def add(self, path: Path) -> dict[str, str]:
        """Returns the file's metadata."""
        file = open_file(path)
        self.files |= dict.fromkeys(file.keys(), (path, file))
        return file.metadata() or {}

    def has_8_bits(self, key: str) -> bool:
        return key in self.files and self.files[key][1].get_slice(key).get_dtype() in ("I8", "F8_E4M3")

    def take(self, key: str, *shapes: tuple[int, ...]) -> Tensor:
        """It may still be mapped from the file."""
        if key not in self.files:
            raise ValueError(f"the checkpoint in {self.folder} lacks the tensor {key}")
        path, file = self.files.pop(key)
        tensor = file.get_tensor(key)
        if shapes and tensor.shape not in shapes:
            raise ValueError(f"{path}: {key} has shape {tuple(tensor.shape)}, but {CONFIG} makes it {shapes[0]}")
        return tensor


def write_file(path: Path, tensors: dict[str, Tensor], **metadata: str) -> None:
    try:
        save_file(tensors, path, metadata={"format": "pt", **metadata})
    except SafetensorError as error:
        raise OSError(f"cannot write {path.name}: {error}") from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes it private, whatever the umask


def write_shards(folder: Path, tensors: Iterable[tuple[str, Tensor]], limit: int) -> None:
    """Holds one shard at a time."""
    shard: dict[str, Tensor] = {}
    written: list[list[str]] = []
    size = total = 0

    def flush() -> None:
        write_file(folder / str(len(written)), shard)
        written.append(list(shard))
        shard.clear()

    for key, tensor in tensors:
        if shard and size + tensor.nbytes > limit:
            flush()
            size = 0
        shard[key] = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        size, total = size + tensor.nbytes, total + tensor.nbytes
    flush()
    count = len(written)
    names = [f"model-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)] if count > 1 else [WEIGHTS]
    for number, name in enumerate(names):
        (folder / str(number)).rename(folder / name)
    if count > 1:
        weight_map = {key: name for name, keys in zip(names, written, strict=True) for key in keys}
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n", "utf-8")
