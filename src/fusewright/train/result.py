"""The model folder that a run leaves. All of it that does not depend on training is made before the first step."""

import copy
import shutil
import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from fusewright.quant.checkpoint.companions import copy_companions
from fusewright.quant.checkpoint.folder import rehearsing, replacing
from fusewright.quant.checkpoint.layout import CONFIG, GENERATION_CONFIG
from fusewright.quant.checkpoint.manifest import MANIFEST
from fusewright.quant.checkpoint.shards import Tensors, open_file, read_json
from fusewright.runtime.errors import first_line
from fusewright.train.adapter_folder import ADAPTER, ADAPTER_CONFIG, ADAPTER_WEIGHTS
from fusewright.train.adapters import merge
from fusewright.train.narrowing import narrow
from fusewright.train.parking import Park, ParkingCopies, parking
from fusewright.train.recipe import Recipe
from fusewright.train.records import verify
from fusewright.train.shares import while_loading
from fusewright.train.subject import Subject
from fusewright.train.whole import put_back

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Files = dict[str, str | None]
"""By path in the folder. Weights have a checksum. The rest have none, since users edit settings."""


def _write_generation_config(model: "PreTrainedModel", stops: list[int | None], folder: Path) -> None:
    config = copy.deepcopy(model.generation_config)
    known = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    if new := [token for token in dict.fromkeys(stops) if token not in (None, *known)]:
        config.eos_token_id = [token for token in (*known, *new) if token is not None]
    # Its own `save_pretrained` refuses settings that it loads, such as a temperature without `do_sample`.
    config.to_json_file(folder / GENERATION_CONFIG, use_diff=True, keys_to_pop=["compile_config"])


class Result:
    def __init__(self, subject: Subject, stop_tokens: list[int]) -> None:
        self.subject, recipe, tokenizer = subject, subject.recipe, copy.deepcopy(subject.tokenizer)
        if recipe.preset and not (recipe.sft or stop_tokens):
            tokenizer.chat_template = None  # it has not learned to chat, so `generate` must continue text
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            try:
                (subject.whole_config or subject.model.config).save_pretrained(folder)
                (folder / CONFIG).unlink()  # only a trial: the model writes its own
                _write_generation_config(subject.model, [tokenizer.eos_token_id, *stop_tokens], folder)
                tokenizer.save_pretrained(folder)
            except Exception as error:  # each config and tokenizer checks itself in its own way
                raise ValueError(
                    f"the result could not be saved, so nothing is trained: {first_line(error)}"
                ) from error
            if recipe.model:
                copy_companions(recipe.model, folder)
            self.prepared_files = {
                path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()
            }

    def _write_prepared(self, draft: Path) -> None:
        for name, content in self.prepared_files.items():
            (draft / name).parent.mkdir(exist_ok=True)
            (draft / name).write_bytes(content)

    def rehearse(self, folder: Path) -> None:
        """Raises if files of the user's are in the way."""
        with rehearsing(folder) as draft:
            self._write_prepared(draft)
            if self.subject.adapters:
                (draft / ADAPTER).mkdir()
                for name in (ADAPTER_WEIGHTS, ADAPTER_CONFIG, "README.md"):
                    (draft / ADAPTER / name).touch()

    def _write_weights(self, draft: Path, checkpoints: Path, park: Park | None) -> None:
        from transformers import GenerationConfig

        subject, recipe = self.subject, self.subject.recipe
        model, adapters = subject.model, subject.adapters
        if park:
            model, adapters = subject.unsharded(checkpoints, park) if recipe.fsdp else subject.in_float(park)
        if adapters:
            adapters.save(draft / ADAPTER)
            if recipe.adapter_only:
                return
            merge(adapters.peft, recipe.seed, park)
        if not recipe.four_bit and subject.stored_dtype is not torch.float32:
            narrow(model, subject.stored_dtype, recipe.seed, recipe.lora, park)
        if subject.whole_config:
            with while_loading(lambda _, weight: park(weight.data)) if park and recipe.fsdp else nullcontext():
                whole = subject.stored(True, park) if park and recipe.four_bit else subject.load(model.dtype, True)
            model = put_back(model, whole)
        model.generation_config = GenerationConfig()  # the real one is among the prepared files
        with ParkingCopies(park) if park else nullcontext():
            model.save_pretrained(draft)

    @torch.no_grad()
    def write(self, folder: Path, checkpoints: Path) -> Files:
        """With LoRA it holds the adapter in a folder of its own, and unless `adapter_only` the merged model."""
        recipe = self.subject.recipe
        # A GPU holds frozen weights in bfloat16, so for another dtype the adapters go onto the checkpoint's own.
        is_rounded = self.subject.model.dtype not in (torch.float32, self.subject.stored_dtype)
        reloads = (recipe.four_bit or is_rounded) and not recipe.adapter_only
        with replacing(folder) as draft:
            with parking(draft) if recipe.fsdp or reloads else nullcontext() as park:
                self._write_weights(draft, checkpoints, park)
            self._write_prepared(draft)
            for weights in draft.rglob("*.safetensors"):
                shutil.copymode(draft / GENERATION_CONFIG, weights)  # safetensors lets only the owner read them
        listed = read_json(folder / MANIFEST)["files"].items()
        return {
            name: sha if name.endswith(".safetensors") else None for name, sha in listed if not name.endswith(".md")
        }


def check_result(folder: Path, files: Files, recipe: Recipe) -> None:
    """Raises unless the model is whole. A run of format 1 lists no `files`, so its weights can only be opened."""
    for name, recorded in (files if recipe.adapter_only else {CONFIG: None} | files).items():
        verify(folder / name, recorded)
        if name.endswith(".json"):
            read_json(folder / name)
    if not recipe.adapter_only:
        Tensors(folder)
    if recipe.lora:
        open_file(folder / ADAPTER / ADAPTER_WEIGHTS)
