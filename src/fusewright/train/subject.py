"""The model that a run trains: building it, and writing the result."""

import hashlib
import shutil
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from fusewright.hf.patch import patch
from fusewright.quant.checkpoint.folder import CONFIG, replacing
from fusewright.runtime.errors import first_line
from fusewright.train.checkpoint import trained_tensors
from fusewright.train.ranks import Ranks, shard
from fusewright.train.recipe import Recipe
from fusewright.train.shapes import training_dtype

ADAPTER = "adapter"
Loader = Callable[[torch.dtype], Any]
"""Loads `--model` on the CPU."""


def _fingerprint(model: Any) -> str:
    """Of a sample of each weight, in bfloat16 so that it is the same whatever the model was loaded in."""
    digest = hashlib.sha256()
    for parameter in model.parameters():
        sample = parameter.detach().flatten()[:: parameter.numel() // 256 + 1]
        digest.update(sample.bfloat16().float().numpy().tobytes())
    return digest.hexdigest()[:16]


def _add_adapters(model: Any, rank: int) -> Any:
    """Changes `model` in place, and returns PEFT's handle on it."""
    from peft import LoraConfig, get_peft_model

    # Mamba's layers read these weights without calling the modules, so PEFT refuses to adapt them.
    config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
    if "mamba" in " ".join(type(module).__name__ for module in model.modules()).lower():
        config.exclude_modules = ["out_proj", "dt_proj"]
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # PEFT sets it for GPT-2's layers, and says so
            return get_peft_model(model, config)
    except ValueError as error:
        raise ValueError(f"PEFT cannot adapt this model: {first_line(error)}; train it without --lora") from error


def _rounded_at_random(weight: torch.Tensor) -> torch.Tensor:
    """float32 to one of its two neighbours in bfloat16, with no error on average."""
    bits = weight.view(torch.int32)
    return ((bits + torch.randint_like(bits, 1 << 16)) & -(1 << 16)).view(torch.float32).bfloat16()


def _merged(adapters: Any, seed: int) -> Any:
    """Much of an update is under half a step of a bfloat16 weight, so rounding to the nearest would drop it."""
    from peft.tuners.lora import LoraLayer

    torch.manual_seed(seed)
    for layer in adapters.modules():
        if isinstance(layer, LoraLayer):
            narrow = [weight for weight in layer.get_base_layer().parameters() if weight.dtype is torch.bfloat16]
            for weight in narrow:
                weight.data = weight.data.float()
            layer.merge()
            for weight in narrow:
                weight.data = _rounded_at_random(weight.data)
    return adapters.unload()


def _enable_checkpointing(model: Any) -> None:
    if not model.supports_gradient_checkpointing:
        raise ValueError(f"{type(model).__name__} has no gradient checkpointing; raise --accumulate instead")
    # transformers renamed it after 5.17.
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})


class Subject:
    def __init__(self, recipe: Recipe, tokenizer: Any, load: Loader, ranks: Ranks) -> None:
        self.recipe, self.tokenizer, self.load, self.ranks = recipe, tokenizer, load, ranks
        self.fingerprint: str | None = None
        self.model, self.adapters = self._build()

    def _build(self) -> tuple[Any, Any]:
        """On the CPU, so that a seed gives the same weights on every device."""
        recipe = self.recipe
        torch.manual_seed(recipe.seed)
        if recipe.preset:
            from fusewright.models import KdaHybridForCausalLM
            from fusewright.models.presets import preset_config

            return KdaHybridForCausalLM(preset_config(recipe.preset, self.tokenizer, recipe.experts)), None
        model = self.load(training_dtype(self.ranks.device) if recipe.lora else torch.float32)
        self.fingerprint = _fingerprint(model)
        return model, _add_adapters(model, recipe.adapter_rank) if recipe.adapter_rank else None

    def prepare(self) -> None:
        """Patches the model, and puts it on the device."""
        if self.recipe.gradient_checkpointing:
            _enable_checkpointing(self.model)
        if self.recipe.model:
            patch(self.model)
        if self.recipe.fsdp:
            shard(self.model, self.ranks)
        else:
            self.model.to(self.ranks.device)

    def describe(self) -> str:
        total = sum(parameter.numel() for parameter in self.model.parameters())
        trained = sum(parameter.numel() for parameter in self.model.parameters() if parameter.requires_grad)
        text = f"{self.recipe.model or f'Preset {self.recipe.preset}'}: {total:,} parameters"
        return text if trained == total else f"{text}, of which {trained:,} are trained"

    def write(self, folder: Path) -> None:
        """A model folder. With LoRA it holds the merged model, and the adapter in a folder of its own."""
        gathered = {}
        for name, tensor in trained_tensors(self.model).items() if self.recipe.fsdp else ():
            whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            if self.ranks.first:
                gathered[name] = whole.detach().cpu()
        self.ranks.on_first(lambda: self._write(folder, gathered))

    @torch.no_grad()
    def _write(self, folder: Path, gathered: dict[str, torch.Tensor]) -> None:
        model, adapters = self._build() if gathered else (self.model, self.adapters)
        for name, tensor in trained_tensors(model).items() if gathered else ():
            tensor.copy_(gathered.pop(name))
        if self.recipe.preset and not self.recipe.sft:
            self.tokenizer.chat_template = None  # it has not learned to chat, so `generate` must continue text
        if self.recipe.sft:
            self._stop_at_the_end_token(model.generation_config)
        with replacing(folder) as draft:
            if adapters is not None:
                adapters.save_pretrained(draft / ADAPTER, save_embedding_layers=False)
                model = _merged(adapters, self.recipe.seed)
            model.save_pretrained(draft)
            self.tokenizer.save_pretrained(draft)
            for weights in draft.rglob("*.safetensors"):
                shutil.copymode(draft / CONFIG, weights)  # safetensors lets only the owner read them

    def _stop_at_the_end_token(self, generation: Any) -> None:
        known = generation.eos_token_id
        known = [] if known is None else [known] if isinstance(known, int) else list(known)
        if self.tokenizer.eos_token_id not in (None, *known):
            generation.eos_token_id = [*known, self.tokenizer.eos_token_id]
