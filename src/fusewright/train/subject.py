"""The model that a run trains: building it, and placing it on the ranks."""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from fusewright.data.corpus import Corpus
from fusewright.hf.patch import patch
from fusewright.train.adapters import Adapters
from fusewright.train.checkpoint import trained_tensors
from fusewright.train.ranks import Ranks, shard
from fusewright.train.recipe import Recipe
from fusewright.train.shapes import training_dtype
from fusewright.train.targets import Targets, find_targets
from fusewright.train.whole import whole_config

Loader = Callable[[torch.dtype, bool], Any]
"""Loads `--model` on the CPU. If told to, whole: with the parts that its causal class leaves out."""


def _enable_checkpointing(model: Any) -> None:
    if not model.supports_gradient_checkpointing:
        raise ValueError(f"{type(model).__name__} has no gradient checkpointing; raise --accumulate instead")
    # transformers renamed it after 5.17.
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})


class Subject:
    def __init__(self, recipe: Recipe, tokenizer: Any, load: Loader, ranks: Ranks) -> None:
        self.recipe, self.tokenizer, self.load, self.ranks = recipe, tokenizer, load, ranks
        self.model = self._build()
        self.whole_config = whole_config(recipe.model, self.model) if recipe.model else None
        self.additions: dict[str, Any] = {}
        self.adapters: Adapters | None = None

    def _build(self) -> Any:
        """On the CPU, so that a seed gives the same weights on every device."""
        recipe = self.recipe
        torch.manual_seed(recipe.seed)
        if recipe.preset:
            from fusewright.models import KdaHybridForCausalLM
            from fusewright.models.presets import preset_config

            return KdaHybridForCausalLM(preset_config(recipe.preset, self.tokenizer, recipe.experts))
        return self.load(training_dtype(self.ranks.device) if recipe.lora else torch.float32, False)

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
        if self.recipe.lora:
            tokens = {*corpora[0].template_tokens, *corpora[0].stop_tokens}
            if not (self.recipe.sft or corpora[0].stop_tokens):
                tokens -= {tokenizer.bos_token_id, tokenizer.eos_token_id}  # around plain text, as in pretraining
            # All the new rows, so that the adapter does not depend on how its user fills them.
            trained = sorted(token for token in {*tokens, *range(rows, size)} if token < size)
            additions["targets"] = asdict(find_targets(self.model, trained))
        return additions

    def _add_to(self, model: Any) -> Adapters | None:
        if size := self.additions.get("vocabulary"):
            model.resize_token_embeddings(size)
        rank = self.recipe.adapter_rank
        return Adapters(model, rank, Targets(**self.additions.get("targets", {}))) if rank else None

    def prepare(self, additions: dict[str, Any]) -> None:
        """Makes the additions, patches the model, and puts it on the device."""
        self.additions = additions
        self.adapters = self._add_to(self.model)
        if self.recipe.gradient_checkpointing:
            _enable_checkpointing(self.model)
        if self.recipe.model:
            patch(self.model)
        if self.recipe.fsdp:
            shard(self.model, self.ranks)
        else:
            self.model.to(self.ranks.device)

    def describe(self) -> Iterator[str]:
        total = sum(parameter.numel() for parameter in self.model.parameters())
        trained = sum(parameter.numel() for parameter in self.model.parameters() if parameter.requires_grad)
        text = f"{self.recipe.model or f'Preset {self.recipe.preset}'}: {total:,} parameters"
        yield text if trained == total else f"{text}, of which {trained:,} are trained"
        if size := self.additions.get("vocabulary"):
            yield f"The embedding grows to {size:,} rows, to hold the tokenizer's added tokens."
        if missed := self.additions.get("targets", {}).get("missed"):
            yield f"PEFT cannot adapt this model's {' or '.join(missed)}; to train all of it, leave out --lora."

    def gather(self) -> dict[str, torch.Tensor]:
        """Under FSDP2, the trained tensors, whole and on the first rank. Every rank must call it."""
        gathered = {}
        for name, tensor in trained_tensors(self.model).items() if self.recipe.fsdp else ():
            whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            if self.ranks.first:
                gathered[name] = whole.detach().cpu()
        return gathered

    def unsharded(self, gathered: dict[str, torch.Tensor]) -> tuple[Any, Adapters | None]:
        if not gathered:
            return self.model, self.adapters
        adapters = self._add_to(model := self._build())
        for name, tensor in trained_tensors(model).items():
            tensor.detach().copy_(gathered.pop(name))
        return model, adapters
