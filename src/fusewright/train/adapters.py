"""LoRA's adapters: adding them to a model, and merging them into it."""

import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fusewright.runtime.errors import first_line
from fusewright.train.parking import Park
from fusewright.train.targets import Targets

_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}


class _PlainHead(nn.Linear):
    """PEFT's head with trained rows, as the plain layer that `patch` fuses with the loss, so no logits are built."""

    def __init__(self, adapted: Any) -> None:
        nn.Module.__init__(self)
        self.adapted = adapted
        self.in_features, self.out_features = adapted.original_module.in_features, adapted.original_module.out_features

    weight = property(lambda self: self.adapted.weight)  # type: ignore[assignment]
    bias = property(lambda self: self.adapted.original_module.bias)  # type: ignore[assignment]


def _rounded_at_random(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """float32 to one of its two neighbours in `dtype`, with no error on average."""
    bits, step = weight.view(torch.int32), 1 << _DROPPED_BITS[dtype]
    return ((bits + torch.randint_like(bits, step)) & -step).view(torch.float32).to(dtype)


class Adapters:
    """Changes `model` in place."""

    def __init__(self, model: Any, rank: int, targets: Targets) -> None:
        from peft import LoraConfig, get_peft_model

        self.model, excluded = model, list(targets.excluded)
        # Mamba's layers read these weights without calling the modules, so PEFT refuses to adapt them.
        if "mamba" in " ".join(name + type(module).__name__ for name, module in model.named_modules()).lower():
            excluded += ["out_proj", "dt_proj"]
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        names = {module: name for name, module in model.named_modules()}
        self.head = names[head] if names.get(head) in targets.rows else None
        if getattr(embedding, "padding_idx", None) in targets.rows.get(names[embedding], ()):
            embedding.padding_idx = None  # that row would get no gradient
        config = LoraConfig(
            r=rank,
            lora_alpha=2 * rank,
            target_modules="all-linear",
            exclude_modules=excluded or None,
            target_parameters=targets.stacks or None,
            trainable_token_indices=targets.rows or None,
            task_type="CAUSAL_LM",
        )
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "fan_in_fan_out")  # PEFT sets it for GPT-2's layers, and says so
                self.peft: Any = get_peft_model(model, config)
        except ValueError as error:
            raise ValueError(f"PEFT cannot adapt this model: {first_line(error)}; train it without --lora") from error
        if self.head:
            model.set_submodule(self.head, _PlainHead(model.get_submodule(self.head)))

    def save_and_merge(self, folder: Path, seed: int, park: Park | None = None) -> None:
        if self.head:
            self.model.set_submodule(self.head, self.model.get_submodule(self.head).adapted)
        self.peft.save_pretrained(folder, save_embedding_layers=False)
        merge(self.peft, seed, park)


def merge(adapted: Any, seed: int, park: Park | None = None) -> None:
    """In place. Much of an update is under half a step of a bfloat16 weight, so rounding to the nearest drops it."""
    from peft.tuners.lora import LoraLayer

    torch.manual_seed(seed)
    for layer in adapted.modules():
        if isinstance(layer, LoraLayer):
            dtypes = {weight: weight.dtype for weight in layer.get_base_layer().parameters()}
            for weight in dtypes:  # a copy, since a mapped page that is written to stays in memory
                weight.data = weight.data.to(torch.float32, copy=True)
            layer.merge()
            for weight, dtype in dtypes.items():
                merged = weight.data if dtype is torch.float32 else _rounded_at_random(weight.data, dtype)
                weight.data = park(merged) if park else merged
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All adapters are already merged")  # the tokens' rows are not
        adapted.merge_and_unload()
