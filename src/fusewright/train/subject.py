"""The model that a run trains: building it, and placing it on the ranks."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import torch

from fusewright.data.corpus import Corpus
from fusewright.hf.patch import patch
from fusewright.train import four_bit
from fusewright.train.adapters import Adapters
from fusewright.train.checkpoint import last_weights, trained_tensors
from fusewright.train.parking import Park
from fusewright.train.ranks import Ranks
from fusewright.train.recipe import Recipe
from fusewright.train.shapes import training_dtype
from fusewright.train.shares import hollow, keeping_own_rows, shard, while_initialising, while_loading
from fusewright.train.stored_model import stored_config, stored_dtype
from fusewright.train.targets import Targets, find_targets, never_reached
from fusewright.train.whole import whole_config

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


class Loader(Protocol):
    def __call__(self, dtype: torch.dtype | None, whole: bool, /, **options: Any) -> "PreTrainedModel":
        """Loads `--model`, on the CPU unless the `options` for `from_pretrained` say otherwise.

        No `dtype` is the checkpoint's. `whole` includes the parts that its causal class leaves out.
        """


def enable_checkpointing(model: "PreTrainedModel") -> None:
    if not model.supports_gradient_checkpointing:
        raise ValueError(f"{type(model).__name__} has no gradient checkpointing; raise --accumulate instead")
    # transformers renamed it after 5.17.
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})


class Subject:
    def __init__(self, recipe: Recipe, tokenizer: "PreTrainedTokenizerBase", load: Loader, ranks: Ranks) -> None:
        self.recipe, self.tokenizer, self.load, self.ranks = recipe, tokenizer, load, ranks
        self._trains_the_whole = bool(recipe.adapter and recipe.adapter.adapts_the_whole)
        self._while_building = while_initialising if recipe.preset else while_loading
        with keeping_own_rows(ranks, self._while_building) if recipe.fsdp else nullcontext():
            self.model = self.build()
        self.whole_config = whole_config(recipe.model, self.model) if recipe.model else None
        self.additions: dict[str, Any] = {}
        self.adapters: Adapters | None = None

    def build(self) -> "PreTrainedModel":
        """On the CPU, so that a seed gives the same weights on every device. A 4-bit one is made on its device."""
        recipe = self.recipe
        torch.manual_seed(recipe.seed)
        if recipe.preset:
            from fusewright.models import KdaHybridForCausalLM
            from fusewright.models.presets import preset_config

            return KdaHybridForCausalLM(preset_config(recipe.preset, self.tokenizer, recipe.experts))
        device = self.ranks.device
        dtype = training_dtype(device) if recipe.lora else torch.float32
        options = four_bit.loading_options(recipe.model or "", device, dtype) if recipe.four_bit else {}
        return self.load(dtype, self._trains_the_whole, **options)

    def plan_additions(self, read: Callable[[], list[Corpus]]) -> dict[str, Any]:
        """What the model needs to learn this data: a larger `vocabulary`, and with LoRA the adapters' `targets`."""
        tokenizer, rows = self.tokenizer, len(self.model.get_input_embeddings().weight)
        beyond = {token for token in tokenizer.get_vocab().values() if token >= rows}
        # Ordinary tokens beyond the embedding are the mark of another model's tokenizer, which is refused.
        may_grow = bool(beyond) and beyond <= set(tokenizer.get_added_vocab().values())
        corpora = read() if may_grow or self.recipe.lora else []
        used = {tokenizer.eos_token_id, *(token for corpus in corpora for token in corpus.template_tokens)}
        size = max(beyond) + 1 if may_grow and used & beyond else rows
        additions: dict[str, Any] = {"vocabulary": size} if size > rows else {}
        if (adapter := self.recipe.adapter) and size > adapter.vocabulary(self.model):
            raise ValueError(
                f"the data has added tokens for which {adapter.path} has no rows; "
                "train a new adapter, on the merged model or on the base"
            )
        if self.recipe.lora:
            tokens = {*corpora[0].template_tokens, *corpora[0].stop_tokens}
            if not (self.recipe.sft or corpora[0].stop_tokens):
                tokens -= {tokenizer.bos_token_id, tokenizer.eos_token_id}  # around plain text, as in pretraining
            # All the new rows, so that the adapter does not depend on how its user fills them.
            trained = sorted(token for token in {*tokens, *range(rows, size)} if token < size)
            additions["targets"] = asdict(targets := find_targets(self.model, trained))
            towers = never_reached(self.model, targets)
            if adapter and all(any(f".{name}." in key for name in towers) for key in adapter.shapes):
                raise ValueError(
                    f"{adapter.path} adapts only layers that text never reaches, so it would learn nothing; "
                    "train a new adapter on its base"
                )
        return additions

    def _add_to(self, model: "PreTrainedModel") -> Adapters | None:
        if size := self.additions.get("vocabulary"):
            model.resize_token_embeddings(size)
        return Adapters(model, self.recipe, Targets(**self.additions.get("targets", {}))) if self.recipe.lora else None

    def prepare(self, additions: dict[str, Any]) -> None:
        """Makes the additions, patches the model, and puts it on the device."""
        self.additions = additions
        self.adapters = self._add_to(self.model)
        if self.recipe.gradient_checkpointing:
            enable_checkpointing(self.model)
        if self.recipe.model or self.recipe.precision == "fp8" or self.recipe.offload:
            patch(self.model, precision=self.recipe.precision, activations="offload" if self.recipe.offload else None)
        if self.recipe.fsdp:
            shard(self.model, self.ranks)
        else:
            self.model.to(self.ranks.device)

    def describe(self) -> Iterator[str]:
        total = sum(map(four_bit.count, self.model.parameters()))
        trained = sum(parameter.numel() for parameter in self.model.parameters() if parameter.requires_grad)
        text = f"{self.recipe.model or f'Preset {self.recipe.preset}'}: {total:,} parameters"
        yield text if trained == total else f"{text}, of which {trained:,} are trained"
        if self.recipe.four_bit:
            packed = sum(four_bit.count(layer.weight) for layer in four_bit.layers_of(self.model).values())
            stacks = self.additions["targets"]["stacks"]
            yield f"{packed:,} are held in 4 bits." + " bitsandbytes cannot quantise the experts." * bool(stacks)
        if size := self.additions.get("vocabulary"):
            yield f"The embedding grows to {size:,} rows, to hold the tokenizer's added tokens."
        if missed := self.additions.get("targets", {}).get("missed"):
            yield f"PEFT cannot adapt this model's {' or '.join(missed)}; to train all of it, leave out --lora."

    @property
    def stored_dtype(self) -> torch.dtype:
        """That of `--model`'s checkpoint, by its config, in which the result is saved."""
        if not self.recipe.model or self.recipe.save_float32:
            return torch.float32
        return stored_dtype(stored_config(self.recipe.model)) or torch.float32

    def result_bytes(self) -> int:
        """The least disk space that writing the result takes."""
        if self.recipe.adapter_only:
            return sum(parameter.nbytes for parameter in self.model.parameters() if parameter.requires_grad)
        if not self.recipe.four_bit:
            size = sum(parameter.numel() * parameter.element_size() for parameter in self.model.parameters())
            return size * (1 + self.recipe.fsdp)  # the shards are joined on disk
        width = four_bit.stored_width(self.recipe.model or "")
        parked = [layer.weight for layer in four_bit.layers_of(self.model).values()]
        return width * sum(map(four_bit.count, [*self.model.parameters(), *parked]))

    def unsharded(self, checkpoints: Path, park: Park) -> tuple["PreTrainedModel", Adapters | None]:
        """The whole model, from the ranks' files of the last step. Its tensors are mapped from disk."""

        def put_aside(module: torch.nn.Module, parameter: torch.nn.Parameter) -> torch.Tensor:
            is_replaced = parameter.requires_grad and not (self.recipe.lora or self.additions)
            return hollow(parameter.data) if is_replaced else park(parameter.data)

        with self._while_building(put_aside):
            model = self.build()
        adapters = self._add_to(model)
        for tensor, whole in last_weights(checkpoints, model):
            tensor.data = park(whole)
        return model, adapters

    def stored(self, whole: bool, park: Park) -> "PreTrainedModel":
        """`--model` in float, in the checkpoint's dtype. Weights that need no converting stay mapped from its files."""
        model = self.load(None, whole, device_map={"": "cpu"})
        four_bit.dequantise(model, park)
        return model

    def in_float(self, park: Park) -> tuple["PreTrainedModel", Adapters | None]:
        """The trained adapters, on the best weights that the checkpoint has: a float one's were never quantised."""
        trained = trained_tensors(self.model)
        adapters = self._add_to(model := self.stored(self._trains_the_whole, park))
        for name, tensor in trained_tensors(model).items():
            tensor.detach().copy_(trained[name])
        return model, adapters
