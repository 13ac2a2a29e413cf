"""`patch` and `unpatch`."""

from torch import nn

from fusewright.hf import compiled_loss, sharded, trl_head
from fusewright.hf.fused_forward import FusedForward, installed
from fusewright.hf.heads import find_heads
from fusewright.hf.recipe import Recipe, free_slot
from fusewright.hf.recognise import Recogniser
from fusewright.hf.report import PatchReport
from fusewright.runtime.errors import PatchError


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
            if isinstance(verdict, str):
                report.skipped[path] = verdict
            elif verdict is not None and (slot or fused):
                report.patched[path] = str(verdict)
                if slot:  # with `fused`, other code has put the stock forward back
                    plan[path] = module, verdict, slot
            elif verdict is not None and not verdict.is_minor:
                report.skipped[path] = "other code has already replaced this instance's forward"
    return report, plan


def patch(
    model: nn.Module,
    *,
    strict: bool = False,
    norms: bool = True,
    mlps: bool = True,
    rope: bool = True,
    attention: bool = True,
    experts: bool = True,
    embeddings: bool = True,
    delta: bool = True,
    loss: bool = True,
    graphs: bool = True,
) -> PatchReport:
    """Makes this one model use fused ops, wherever a module is found to compute what one of them does.

    Parameters and `state_dict` stay as they are. Patching again changes only what is new, and `unpatch` undoes it all.

    Args:
        model: any module, on any device: a transformers model, or a wrapper around one such as PEFT's or DDP's.
        strict: raise `PatchError`, and change nothing, if a module that looks fusable has to be skipped.
        norms, mlps, rope, attention, experts, embeddings, delta, loss: False leaves that kind of module out. `delta` is
            KDA and gated-delta layers.
        graphs: False never replays a small step's layers from CUDA graphs.
    """
    check_model(model)
    options = {"norms": norms, "mlps": mlps, "rope": rope, "delta": delta, "loss": loss}
    options |= {"attention": attention, "experts": experts, "embeddings": embeddings, "graphs": graphs}
    kinds = frozenset(kind for kind, wanted in options.items() if wanted)
    report, plan = survey(model, kinds)
    if strict and report.skipped:
        raise PatchError(f"strict=True, and nothing was changed, because\n{PatchReport({}, report.skipped).table()}")
    for module, recipe, slot in plan.values():
        (installed(module) or FusedForward(module, recipe, kinds)).install(slot)
    if loss:
        trl_head.follow()
    return report


def unpatch(model: nn.Module) -> None:
    """Undoes `patch` exactly. It does nothing to a model that is not patched."""
    check_model(model)
    for module in model.modules():
        compiled_loss.restore(module)
        if fused := installed(module):
            fused.remove(module)
