"""Where LoRA's adapters go."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib.metadata import version
from itertools import accumulate
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from fusewright.quant.batches import run

if TYPE_CHECKING:
    from transformers import PreTrainedModel


@dataclass(frozen=True)
class Targets:
    """How the adapters differ from PEFT's "all-linear". A run records it, since its checkpoints depend on it."""

    excluded: list[str] = field(default_factory=list)
    """Linear layers."""
    stacks: list[str] = field(default_factory=list)
    """Parameters that hold a matrix for each expert."""
    rows: dict[str, list[int]] = field(default_factory=dict)
    """The tokens whose rows are trained whole, in the embedding and in the head."""
    missed: list[str] = field(default_factory=list)
    """What should be adapted, and PEFT cannot."""


def _unreached(model: "PreTrainedModel", linears: dict[str, nn.Linear]) -> list[str]:
    """By text: a vision tower, its projector, and layers that attend to an image."""
    if not (model.config.sub_configs or getattr(model.config, "cross_attention_layers", None)):
        return []
    # A few tokens reach few experts, so each stands for its siblings.
    kinds = {name: re.sub(r"(experts?[._])\d+", r"\1", name) for name in linears}
    called: set[str] = set()
    hooks = [linears[name].register_forward_pre_hook(lambda *_, k=kind: called.add(k)) for name, kind in kinds.items()]
    try:
        run(model, torch.arange(8)[None] + len(model.get_input_embeddings().weight) // 8)
    finally:
        for hook in hooks:
            hook.remove()
    return [name for name, kind in kinds.items() if kind not in called]


def never_reached(model: "PreTrainedModel", targets: Targets) -> set[str]:
    """The modules that hold linear layers, and only excluded ones."""

    def holders(names: Iterable[str]) -> set[str]:
        return {holder for name in names for holder in accumulate(name.split("."), "{}.{}".format)}

    linears = {name for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    return holders(targets.excluded) - holders(linears.difference(targets.excluded))


def _is_router(layer: nn.Linear) -> bool:
    """Llama 4's is an `nn.Linear` that returns its choices too, so no adapter's output can be added to it."""
    if type(layer).forward is nn.Linear.forward or "router" not in type(layer).__name__.lower():
        return False
    return not isinstance(layer(layer.weight.new_zeros(1, layer.in_features)), Tensor)


def keeps_bias_with_rows() -> bool:
    """Before 0.22, PEFT drops the bias of a head with trained rows. The saved adapter would then give wrong logits."""
    return tuple(map(int, version("peft").split(".")[:2])) >= (0, 22)


def _takes_rows(layer: nn.Module, name: str, names: list[str]) -> bool:
    """PEFT puts a plain look-up or product in the layer's place, and in that of any whose name ends alike."""
    plain = type(layer).forward in (nn.Embedding.forward, nn.Linear.forward) or hasattr(layer, "embed_scale")
    if getattr(layer, "bias", None) is not None and not keeps_bias_with_rows():
        return False
    return plain and sum(other.endswith(name) for other in names) == 1


@torch.no_grad()
def find_targets(model: "PreTrainedModel", tokens: list[int]) -> Targets:
    modules = dict(model.eval().named_modules())
    linears = {name: module for name, module in modules.items() if isinstance(module, nn.Linear)}
    excluded = _unreached(model, linears) + [name for name, layer in linears.items() if _is_router(layer)]

    stacks, missed = [], []
    for place, module in modules.items():
        kind = type(module).__name__.lower()
        for name, weight in module.named_parameters(recurse=False) if "expert" in place + kind else ():
            if weight.dim() == 3 and min(weight.shape) > 1:
                stacks.append(f"{place}.{name}")
            elif weight.dim() == 2 and "expert" in kind and not re.search("bias|weight", name):
                missed = ["experts"]  # DBRX's lie end to end, and are read from outside their module

    ends = {"embedding": model.get_input_embeddings(), "head": model.get_output_embeddings()} if tokens else {}
    names = {role: name for role, layer in ends.items() for name, module in modules.items() if module is layer}
    able = {role: name for role, name in names.items() if _takes_rows(ends[role], name, list(modules))}
    if len(able) == 1 and ends["embedding"].weight is ends["head"].weight:
        able = {}
    missed += [role for role in ends if role not in able]
    return Targets(excluded, stacks, dict.fromkeys(able.values(), tokens), missed)


def named(model: "PreTrainedModel", listed: str, targets: Targets) -> tuple[list[str], list[str]]:
    """The modules and the stacks of experts for `--lora-targets`. PEFT would pass over a name that matches nothing."""
    from transformers.pytorch_utils import Conv1D

    names, head = [name.strip() for name in listed.split(",") if name.strip()], model.get_output_embeddings()
    linears = [path for path, one in model.named_modules() if isinstance(one, nn.Linear | Conv1D) and one is not head]
    modules = [name for name in names if any(f".{path}".endswith(f".{name}") for path in linears)]
    stacks = {name: [stack for stack in targets.stacks if f".{stack}".endswith(f".{name}")] for name in names}
    if unknown := [name for name in names or [listed] if name not in modules and not stacks.get(name)]:
        known = dict.fromkeys(path.rpartition(".")[2] for path in [*linears, *targets.stacks])
        raise ValueError(f"its layers have no {unknown[0]!r}, only {', '.join(known)}")
    return modules, [stack for some in stacks.values() for stack in some]
