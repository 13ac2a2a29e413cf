"""LoRA's adapters: adding them to a model, and merging them into it."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from fusewright.runtime.errors import first_line
from fusewright.train.narrowing import rounded_at_random
from fusewright.train.parking import Park
from fusewright.train.recipe import Recipe
from fusewright.train.targets import Targets, named

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class _PlainHead(nn.Linear):
    """PEFT's head with trained rows, as the plain layer that `patch` fuses with the loss, so no logits are built."""

    def __init__(self, adapted: Any) -> None:
        nn.Module.__init__(self)
        self.adapted = adapted
        self.in_features, self.out_features = adapted.original_module.in_features, adapted.original_module.out_features

    weight = property(lambda self: self.adapted.weight)  # type: ignore[assignment]
    bias = property(lambda self: self.adapted.original_module.bias)  # type: ignore[assignment]


def _config(model: "PreTrainedModel", recipe: Recipe, targets: Targets) -> Any:
    from peft import LoraConfig

    excluded, rank = list(targets.excluded), recipe.adapter_rank or 0
    # Mamba's layers read these weights without calling the modules, so PEFT refuses to adapt them.
    if "mamba" in " ".join(name + type(module).__name__ for name, module in model.named_modules()).lower():
        excluded += ["out_proj", "dt_proj"]
    modules, stacks = (
        (None, targets.stacks) if recipe.lora_targets is None else named(model, recipe.lora_targets, targets)
    )
    return LoraConfig(
        r=rank,
        lora_alpha=recipe.lora_alpha or 2 * rank,  # type: ignore[arg-type]
        lora_dropout=recipe.lora_dropout or 0.0,
        target_modules="all-linear" if modules is None else modules,
        exclude_modules=excluded or None,
        target_parameters=stacks or None,
        trainable_token_indices=targets.rows or None,
        task_type="CAUSAL_LM",
    )


class Adapters:
    """Changes `model` in place."""

    def __init__(self, model: "PreTrainedModel", recipe: Recipe, targets: Targets) -> None:
        from peft import get_peft_model
        from peft.utils.other import TrainableTokensWrapper

        self.model, embedding = model, model.get_input_embeddings()
        names = {module: name for name, module in model.named_modules()}
        head = names.get(model.get_output_embeddings())
        self._has_embedding = bool(recipe.adapter and recipe.adapter.embedding_rows(model))
        if getattr(embedding, "padding_idx", None) in targets.rows.get(names[embedding], ()):
            embedding.padding_idx = None  # that row would get no gradient
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "fan_in_fan_out")  # PEFT sets it for GPT-2's layers, and says so
                warnings.filterwarnings("ignore", r"The following \w+_pattern keys")  # its own, for experts, in 0.21
                if recipe.adapter:
                    self.peft: Any = recipe.adapter.add_to(model, is_trainable=True)
                else:
                    self.peft = get_peft_model(model, _config(model, recipe, targets))
        except Exception as error:  # PEFT has no common base for its failures
            remedy = "check --lora-targets" if recipe.lora_targets else "train it without --lora"
            remedy = "leave out --lora-dropout" if "lora_dropout" in str(error) else remedy
            remedy = f"{recipe.adapter.path} must be a LoRA adapter of {recipe.model}" if recipe.adapter else remedy
            raise ValueError(f"PEFT cannot adapt this model: {first_line(error)}; {remedy}") from error
        if recipe.model and Path(recipe.model).is_dir():  # or another working folder would find another model
            self.peft.peft_config["default"].base_model_name_or_path = str(Path(recipe.model).resolve())
        self.head = head if head and isinstance(model.get_submodule(head), TrainableTokensWrapper) else None
        if self.head:
            model.set_submodule(self.head, _PlainHead(model.get_submodule(self.head)))

    def save(self, folder: Path) -> None:
        """After it, the model is PEFT's own again, ready to `merge`."""
        if self.head:
            self.model.set_submodule(self.head, self.model.get_submodule(self.head).adapted)
        self.peft.save_pretrained(folder, save_embedding_layers=self._has_embedding)


def merge(adapted: Any, seed: int, park: Park | None = None) -> None:
    """In place. Much of an update is under half a step of a bfloat16 weight, so rounding to the nearest drops it."""
    from peft.tuners.lora import LoraLayer

    model = adapted.get_base_model()
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if any(isinstance(end, LoraLayer) for end in (embedding, head)) and head and head.weight is embedding.weight:
        # Untied, since an update of one is not the other's.
        plain: Any = head.get_base_layer() if isinstance(head, LoraLayer) else head
        plain.weight, model.config.tie_word_embeddings = nn.Parameter(plain.weight.clone(), False), False
    torch.manual_seed(seed)
    for layer in adapted.modules():
        if isinstance(layer, LoraLayer):
            dtypes = {weight: weight.dtype for weight in layer.get_base_layer().parameters()}
            for weight in dtypes:  # a copy, since a mapped page that is written to stays in memory
                weight.data = weight.data.to(torch.float32, copy=True)
            layer.merge()
            for weight, dtype in dtypes.items():
                merged = rounded_at_random(weight.data, dtype)
                weight.data = park(merged) if park else merged
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All adapters are already merged")  # the tokens' rows are not
        adapted.merge_and_unload()
