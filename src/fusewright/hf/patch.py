"""`patch` and `unpatch`."""

from collections.abc import Iterator
from typing import Literal

from torch import nn

from fusewright.hf import activations as offloading
from fusewright.hf import compiled_loss, parallel, sharded, trl_head
from fusewright.hf.experts import ExpertsRecipe
from fusewright.hf.fused_forward import FusedForward, installed, patches_in
from fusewright.hf.heads import HeadRecipe, find_heads
from fusewright.hf.precision import Fp8Recipe, mark, to_mark
from fusewright.hf.prologue import PrologueRecipe
from fusewright.hf.recipe import FP8, Recipe, free_slot, is_linear
from fusewright.hf.recognise import KINDS, Recogniser
from fusewright.hf.report import PatchReport
from fusewright.ops.common import check_choice
from fusewright.runtime.errors import PatchError

_LEFT_OFF = "_left_unfused"
_REPLACED = "other code has already replaced this instance's forward"


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model is a {type(model).__name__}; pass a torch.nn.Module, such as a loaded transformers model"
        )


def survey(model: nn.Module, kinds: frozenset[str]) -> tuple[PatchReport, dict[str, tuple[nn.Module, Recipe, str]]]:
    """What `patch` would report, and for each path that it would change the module, its recipe and its slot."""
    recognise, heads = Recogniser(kinds), {id(head) for head in find_heads(model)}
    report, plan = PatchReport({}, {}), {}
    with sharded.whole_shapes(model):
        for path, module in model.named_modules():
            if fused := installed(module):
                fused.recognise_again()
            verdict, slot = fused.recipe if fused else recognise(module, id(module) in heads), free_slot(module)
            if not slot and isinstance(verdict, (HeadRecipe, ExpertsRecipe)):
                slot = parallel.slot_for(module, isinstance(verdict, HeadRecipe))
            if isinstance(verdict, str):
                report.skipped[path] = verdict
            elif verdict is not None and (slot or fused):
                report.patched[path] = str(verdict)
                if slot:  # with `fused`, other code has put the stock forward back
                    plan[path] = module, verdict, slot
            elif verdict is not None and not verdict.is_minor:
                report.skipped[path] = _REPLACED
    return report, plan


def _stacks(model: nn.Module, plan: dict[str, tuple[nn.Module, Recipe, str]]) -> list[nn.Module]:
    recipes = {module: fused.recipe for module, fused in patches_in(model).items()}
    recipes |= {module: recipe for module, recipe, _ in plan.values()}
    return [one for one in model.modules() if type(recipes.get(one)) is PrologueRecipe or hasattr(one, "_can_offload")]


def _leave_fp8(model: nn.Module, report: PatchReport) -> None:
    for path, module in model.named_modules():
        if module.__dict__.pop(FP8, None) and is_linear(module) and (fused := installed(module)):
            fused.remove(module)
            del report.patched[path]


def _wrappers(model: nn.Module) -> Iterator[nn.Module]:
    """It, and what it only wraps, as PEFT's and DDP's models do."""
    yield model
    if len(children := list(model.children())) == 1:
        yield from _wrappers(children[0])


def _earlier_kinds(model: nn.Module) -> frozenset[str]:
    """Those of the last call on this model. One on a part of it does not count."""
    return KINDS.difference(*(module.__dict__.get(_LEFT_OFF, ()) for module in _wrappers(model)))


def patch(
    model: nn.Module,
    *,
    strict: bool = False,
    norms: bool | None = None,
    mlps: bool | None = None,
    rope: bool | None = None,
    attention: bool | None = None,
    experts: bool | None = None,
    embeddings: bool | None = None,
    delta: bool | None = None,
    loss: bool | None = None,
    graphs: bool | None = None,
    precision: Literal["bf16", "fp8"] | None = None,
    activations: Literal["keep", "offload"] | None = None,
) -> PatchReport:
    """Makes this one model use fused ops, wherever a module is found to compute what one of them does.

    It sets `forward` on module instances. Classes, parameters, `state_dict` and the random state stay as they are.
    Patching again changes only what is new, so to fuse more in a patched module call `unpatch` first.

    A module is probed again when a setting of its own, such as a norm's epsilon, changes. One that is added later needs
    another call, except a linear layer that replaces a patched head, as in `resize_token_embeddings`.

    Gradient checkpointing may be switched on before or after. Hooks decide what is fused, so adding or removing one
    inside a layer between a forward pass and its backward pass can raise PyTorch's `CheckpointError`. In a CUDA graph
    of your own, read lazy logits inside the capture or not at all.

    - With LoRA on the head, or `fullgraph=True` on the whole model, the logits are built. Under FSDP, the head copies
      its gathered weight, which is freed before the loss runs.
    - The compiler fuses the model's own norms, MLPs and rotary code, while experts and delta rules keep our ops.
    - `sequence_group=` needs `attention=True`, and otherwise raises `PatchError`. That check may not run in a model
      that is compiled whole.
    - It replaces kernels from the Hugging Face hub, and `unpatch` gives them back. fusewright's commands fetch none.
    - `nn.DataParallel` is untested on several GPUs.
    - `create_graph=True` needs `loss=False, delta=False, experts=False` and `use_backend("torch")`.
    - Copies are patched. A pickle (patch format 1) records only the patched modules and their options, and they are
      recognised again on first use. Compiled code cannot do that, so call `patch` again before compiling. Loading it
      needs fusewright, unless `unpatch` came first.

    These changes last for the process, and pass unpatched modules through: hooks on the registration of modules and
    parameters, to follow a replaced head and let go of replaced weights; a wrapper on the step in which the `kernels`
    library sets a module's `forward`; one on TRL's head; and, once rows are split, one on the routers' balancing loss.

    Args:
        model: any module, on any device, the meta device too: a transformers model, or a wrapper around one such as
            PEFT's or DDP's.
        strict: raise `PatchError`, and change nothing, if a module that looks fusable has to be skipped.
        norms, mlps, rope, attention, experts, embeddings, delta, loss: False leaves that kind of module out. `delta` is
            KDA and gated-delta layers. These and `graphs` are on by default, but a call that gives `precision` or
            `activations` leaves off those that an earlier call switched off.
        graphs: False never replays a small step's layers from CUDA graphs.
        precision: "fp8" trains with the layers' large products in FP8, and "bf16" returns to the model's own dtype.
            By default it stays as it is.
        activations: "offload" switches gradient checkpointing on, and keeps each layer's input in host memory. "keep"
            undoes that. By default it stays as it is.
    """
    check_model(model)
    options = {"norms": norms, "mlps": mlps, "rope": rope, "delta": delta, "loss": loss}
    options |= {"attention": attention, "experts": experts, "embeddings": embeddings, "graphs": graphs}
    check_choice("activations", activations, offloading.CHOICES)
    defaults = KINDS if precision is None and activations is None else _earlier_kinds(model)
    kinds = frozenset(kind for kind, wanted in options.items() if (kind in defaults if wanted is None else wanted))
    marked = to_mark(model, precision)
    report, plan = survey(model, kinds)
    for path, module in marked.items():
        if is_linear(module) and (slot := free_slot(module)):
            report.patched[path], plan[path] = str(Fp8Recipe()), (module, Fp8Recipe(), slot)
        elif is_linear(module) and not installed(module):
            report.skipped[path] = _REPLACED
    if activations == "offload":
        offloading.check(stacks := _stacks(model, plan))
    if strict and report.skipped:
        raise PatchError(f"strict=True, and nothing was changed, because\n{PatchReport({}, report.skipped).table()}")
    for module, recipe, slot in plan.values():
        (installed(module) or FusedForward(module, recipe, kinds)).install(slot)
    mark(marked)
    if precision == "bf16":
        _leave_fp8(model, report)
    if activations == "offload":
        for stack in stacks:
            offloading.switch_on(stack)
    elif activations == "keep":
        for module in model.modules():
            offloading.switch_off(module)
    for module in _wrappers(model):
        module.__dict__.pop(_LEFT_OFF, None)
        module.__dict__.update({_LEFT_OFF: KINDS - kinds} if kinds != KINDS else {})
    if "loss" in kinds:
        trl_head.follow()
    return report


def unpatch(model: nn.Module) -> None:
    """Undoes `patch` exactly. It does nothing to a model that is not patched.

    A shallow copy shares its children with the original, so it reaches those of both.
    """
    check_model(model)
    for module in model.modules():
        compiled_loss.restore(module)
        module.__dict__.pop(FP8, None)
        module.__dict__.pop(_LEFT_OFF, None)
        offloading.switch_off(module)
        if fused := installed(module):
            fused.remove(module)
