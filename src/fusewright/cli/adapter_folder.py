"""A PEFT adapter's folder, where a command takes a model."""

from pathlib import Path
from typing import Any, NamedTuple

from fusewright.quant.checkpoint.folder import READY
from fusewright.quant.checkpoint.layout import CONFIG, RUN_RECORD
from fusewright.quant.checkpoint.shards import open_file, read_json
from fusewright.runtime.errors import first_line
from fusewright.train.adapters import WEIGHTS, merge, with_stored
from fusewright.train.result import ADAPTER

_SETTINGS = "adapter_config.json"


class AdapterFolder(NamedTuple):
    path: Path
    base: str

    def holder_of(self, file: str) -> str:
        """The adapter's own folder, or the run that wrote it, which may have added a stop token. Else the base."""
        run = self.path.resolve().parent
        folders = [self.path, *([run] if (run / RUN_RECORD).is_file() else [])]
        return next((str(folder) for folder in folders if (folder / file).is_file()), self.base)

    def adapts_the_whole(self) -> bool:
        """Of a vision-language model. `train` adapts the text model alone, where that loads by itself."""
        with open_file(self.path / WEIGHTS) as file:
            return any(".language_model." in key or ".text_model." in key for key in file.keys())

    def merge_into(self, model: Any) -> None:
        from transformers import GenerationConfig

        try:
            merge(with_stored(model, self.path), seed=0)
        except Exception as error:  # PEFT has no common base for its failures
            raise ValueError(f"cannot merge the adapter {self.path} into {self.base}: {first_line(error)}") from error
        if (holder := self.holder_of("generation_config.json")) != self.base:
            model.generation_config = GenerationConfig.from_pretrained(holder)


def adapter_folder(name: str) -> AdapterFolder | None:
    path = Path(name).expanduser()
    if (path / RUN_RECORD).is_file() and not any((path / file).exists() for file in (CONFIG, READY)):
        path /= ADAPTER  # of a run with --adapter-only
    if (path / CONFIG).exists() or not (path / _SETTINGS).is_file():
        return None
    if not (path / WEIGHTS).is_file():
        raise FileNotFoundError(f"{path} has no {WEIGHTS}; pickles are not read, so save the adapter as safetensors")
    if not (isinstance(base := read_json(path / _SETTINGS).get("base_model_name_or_path"), str) and base):
        raise ValueError(f"{path / _SETTINGS} names no base model; write it in as base_model_name_or_path")
    return AdapterFolder(path, base)
