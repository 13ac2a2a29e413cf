"""LoRA: where the adapters go, and merging them into the model."""

import re
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fusewright.quant.batches import run
from fusewright.runtime.errors import first_line


@dataclass(frozen=True)
class Targets:
    """How the adapters differ from PEFT's "all-linear". A run records it, since its checkpoints depend on it."""

    excluded: list[str] = field(default_factory=list)
    """Linear layers that text never reaches."""
    stacks: list[str] = field(default_factory=list)
    """Parameters that hold a matrix for each expert."""
    tokens: list[int] = field(default_factory=list)
    """Their rows of the embedding and of the head are trained whole."""


@torch.no_grad()
def _unreached(model: Any) -> list[str]:
    """Such as a vision tower, its projector, and layers that attend to an image."""
    if not (model.config.sub_configs or getattr(model.config, "cross_attention_layers", None)):
        return []
    # A few tokens reach few experts, so each stands for its siblings.
    kinds = {
        name: re.sub(r"(experts?[._])\d+", r"\1", name)
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear)
    }
    called: set[str] = set()
    hooks = [
        model.get_submodule(name).register_forward_pre_hook(lambda *_, kind=kind: called.add(kind))
        for name, kind in kinds.items()
    ]
    try:
        run(model.eval(), torch.arange(8)[None] + len(model.get_input_embeddings().weight) // 8)
    finally:
        for hook in hooks:
            hook.remove()
    return [name for name, kind in kinds.items() if kind not in called]


def find_targets(model: Any, tokens: list[int]) -> Targets:
    stacks = [
        f"{place}.{name}"
        for place, module in model.named_modules()
        if "expert" in (place + type(module).__name__).lower()
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.dim() == 3 and min(parameter.shape) > 1
    ]
    return Targets(_unreached(model), stacks, tokens)


class _PlainHead(nn.Linear):
    """PEFT's head with trained rows, as the plain layer that `patch` fuses with the loss, so no logits are built."""

    def __init__(self, adapted: Any) -> None:
        nn.Module.__init__(self)
        self.adapted = adapted
        self.in_features, self.out_features = adapted.original_module.in_features, adapted.original_module.out_features

    weight = property(lambda self: self.adapted.weight)  # type: ignore[assignment]
    bias = property(lambda self: self.adapted.original_module.bias)  # type: ignore[assignment]


def _rounded_at_random(weight: Tensor) -> Tensor:
    """float32 to one of its two neighbours in bfloat16, with no error on average."""
    bits = weight.view(torch.int32)
    return ((bits + torch.randint_like(bits, 1 << 16)) & -(1 << 16)).view(torch.float32).bfloat16()


class Adapters:
    """Changes `model` in place."""

    def __init__(self, model: Any, rank: int, targets: Targets) -> None:
        from peft import LoraConfig, get_peft_model

        self.model, excluded = model, list(targets.excluded)
        # Mamba's layers read these weights without calling the modules, so PEFT refuses to adapt them.
        if "mamba" in " ".join(type(module).__name__ for module in model.modules()).lower():
            excluded += ["out_proj", "dt_proj"]
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        names = {module: name for name, module in model.named_modules()}
        self.head = names[head] if targets.tokens else None
        rows = {names[embedding]: targets.tokens, names[head]: targets.tokens} if targets.tokens else None
        if getattr(embedding, "padding_idx", None) in targets.tokens:
            embedding.padding_idx = None  # that row would get no gradient
        config = LoraConfig(
            r=rank,
            lora_alpha=2 * rank,
            target_modules="all-linear",
            exclude_modules=excluded or None,
            target_parameters=targets.stacks or None,
            trainable_token_indices=rows,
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

    def save_and_merge(self, folder: Path, seed: int) -> None:
        """Much of an update is under half a step of a bfloat16 weight, so rounding to the nearest would drop it."""
        from peft.tuners.lora import LoraLayer

        if self.head:
            self.model.set_submodule(self.head, self.model.get_submodule(self.head).adapted)
        self.peft.save_pretrained(folder, save_embedding_layers=False)
        torch.manual_seed(seed)
        for layer in self.model.modules():
            if isinstance(layer, LoraLayer):
                narrow = [weight for weight in layer.get_base_layer().parameters() if weight.dtype is torch.bfloat16]
                for weight in narrow:
                    weight.data = weight.data.float()
                layer.merge()
                for weight in narrow:
                    weight.data = _rounded_at_random(weight.data)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "All adapters are already merged")  # the tokens' rows are not
            self.peft.merge_and_unload()
