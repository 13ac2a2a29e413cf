"""A PEFT adapter's folder, where a command takes a model."""

import warnings
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fusewright.quant.checkpoint.layout import CONFIG, RUN_RECORD
from fusewright.quant.checkpoint.manifest import digest
from fusewright.quant.checkpoint.shards import open_file, read_json
from fusewright.train.stored_model import is_run_without_model

if TYPE_CHECKING:
    from transformers import PreTrainedModel

ADAPTER = "adapter"
"""Its folder within a run's."""
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_IN_A_TEXT_MODEL = tuple(f"base_model.model.model.{child}." for child in ("layers", "embed_tokens", "norm"))


@dataclass(frozen=True)
class AdapterFolder:
    path: Path
    base: str
    shapes: dict[str, list[int]]
    """Of its tensors."""
    tokens: list[int]
    """Those whose rows it trains whole."""

    @property
    def adapts_the_whole(self) -> bool:
        """Of a vision-language model. `train`'s own are of the text model alone, where that loads by itself."""
        return not any(key.startswith(_IN_A_TEXT_MODEL) for key in self.shapes)

    def holder_of(self, file: str) -> str:
        """The adapter's own folder, or the run that wrote it, which may have added a stop token. Else the base."""
        run = self.path.resolve().parent
        folders = [self.path, *([run] if (run / RUN_RECORD).is_file() else [])]
        return next((str(folder) for folder in folders if (folder / file).is_file()), self.base)

    def identity(self) -> str:
        """What `--resume` compares."""
        return "".join(str(digest(path))[:16] for path in sorted(self.path.glob("adapter_*")))

    def embedding_rows(self, model: "PreTrainedModel") -> int:
        """Of the embedding or head that it holds whole. 0 if it holds neither."""
        ends = model.get_input_embeddings(), model.get_output_embeddings()
        names = [name for name, module in model.named_modules() if module in ends]
        keys = tuple(f".{name}.{layer}weight" for name in names for layer in ("", "base_layer."))
        return next((shape[0] for key, shape in self.shapes.items() if key.endswith(keys)), 0)

    def vocabulary(self, model: "PreTrainedModel") -> int:
        """The rows that the embedding has once the adapter is added."""
        needed = self.embedding_rows(model) or max(self.tokens, default=0) + 1
        return max(needed, len(model.get_input_embeddings().weight))

    def add_to(self, model: "PreTrainedModel", is_trainable: bool = False) -> Any:
        """Changes `model` in place, and returns PEFT's wrapper of it."""
        from peft import PeftModel

        if (size := self.vocabulary(model)) > len(model.get_input_embeddings().weight):
            model.resize_token_embeddings(size)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")
            warnings.filterwarnings("error", "Found (missing|unexpected) adapter keys")  # only a part would be loaded
            return PeftModel.from_pretrained(model, self.path, is_trainable=is_trainable, torch_device="cpu")


def adapter_folder(name: str) -> AdapterFolder | None:
    """None if `name` is anything else."""
    if is_run_without_model(path := Path(name).expanduser()):
        path /= ADAPTER
    if (path / CONFIG).exists() or not (path / ADAPTER_CONFIG).is_file():
        return None
    if not (path / ADAPTER_WEIGHTS).is_file():
        raise FileNotFoundError(
            f"{path} has no {ADAPTER_WEIGHTS}; pickles are not read, so save the adapter as safetensors"
        )
    config = read_json(path / ADAPTER_CONFIG)
    if not (isinstance(base := config.get("base_model_name_or_path"), str) and base):
        raise ValueError(f"{path / ADAPTER_CONFIG} names no base model; write it in as base_model_name_or_path")
    with open_file(path / ADAPTER_WEIGHTS) as file:
        shapes = {key: file.get_slice(key).get_shape() for key in file.keys()}
    tokens = config.get("trainable_token_indices") or []
    return AdapterFolder(path, base, shapes, list(chain(*tokens.values())) if isinstance(tokens, dict) else tokens)
