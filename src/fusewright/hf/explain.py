"""`explain`: what each module of a patched model ran, and why nothing faster did."""

import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, overload

from torch import nn

from fusewright.hf import hub, probe
from fusewright.hf.block.projections import weights_of
from fusewright.hf.fused_forward import installed, kinds_in
from fusewright.hf.patch import survey
from fusewright.hf.precision import Fp8Recipe, left_out
from fusewright.hf.recipe import OWN_CODE
from fusewright.hf.recognise import is_ours
from fusewright.hf.report import without_numbers
from fusewright.runtime import dispatch
from fusewright.runtime.decisions import Record

_WIDTH = 100
_NOT_CALLED, _ABSORBED = "no call yet", "inside its layer's block"


@dataclass(frozen=True, repr=False)
class ModelExplanation:
    """Prints with like modules together, and each reason once."""

    ran: dict[str, Record]
    """Module path: each thing that its last call ran, with why nothing faster did, or "" if nothing is faster."""
    weights: dict[str, str]
    """Module path: what its linear layers hold, unless those are all plain."""
    remarks: tuple[str, ...] = ()

    def __repr__(self) -> str:
        groups: dict[tuple[Any, ...], list[str]] = defaultdict(list)
        for path, record in self.ran.items():
            groups[self.weights.get(path), *record.items()].append(path)
        parts = zip(*(path.split(".")[:-1] for path in self.ran), strict=False)
        shared = len(list(takewhile(lambda names: len(set(names)) == 1, parts)))  # such as PEFT's `base_model.model`
        lines = ["What each module ran in its last call. Those not listed ran their own code."] * bool(groups)
        reasons: dict[str, int] = {}
        for (weights, *steps), paths in groups.items():
            names = _names(map(without_numbers, paths) if len(paths) > 1 else paths, shared)
            lines += _wrapped(names + f" ({len(paths)} modules)" * (len(paths) > 1), "", 2)
            lines += _wrapped(weights, "    ", 6) if weights else []
            for what, why in steps:
                mark = f" [{reasons.setdefault(why, len(reasons) + 1)}]" if why else ""
                lines += _wrapped(what + mark, "  - ", 6)
        lines += ["", "Why not a faster path:"] * bool(reasons)
        for why, number in reasons.items():
            lines += _wrapped(why, f"[{number}] ", 4)
        return "\n".join([*lines, *(line for remark in self.remarks for line in _wrapped(remark, "", 0))])


def _wrapped(text: str, first: str, indent: int) -> list[str]:
    return textwrap.wrap(text, _WIDTH, initial_indent=first, subsequent_indent=" " * indent, break_long_words=False)


def _names(paths: Iterable[str], shared: int) -> str:
    """Without the first `shared` parts, and with siblings in braces."""
    siblings: dict[str, dict[str, None]] = defaultdict(dict)
    for path in paths:
        parent, dot, name = ".".join(path.split(".")[shared:]).rpartition(".")
        siblings[parent + dot][name or "(the model)"] = None
    return ", ".join(
        parent + (f"{{{', '.join(names)}}}" if parent and len(names) > 1 else ", ".join(names))
        for parent, names in siblings.items()
    )


def _weights(module: nn.Module) -> str | None:
    linears = {name: module.get_submodule(name) for name in probe.linear_children(module)}
    if all(type(child) is nn.Linear and type(child.weight) is nn.Parameter for child in linears.values()):
        return None
    kinds = defaultdict(list)
    for name, child in linears.items():
        kinds[weights_of(child)].append(name)
    return "; ".join(f"{', '.join(names)}: {kind}" for kind, names in kinds.items())


def _own_code(module: nn.Module, why: str) -> Record:
    return {
        "a kernel from the Hugging Face hub" if hub.kernel_in(module, vars(module).get("forward")) else OWN_CODE: why
    }


def _explain_model(model: nn.Module) -> ModelExplanation:
    modules = dict(model.named_modules())
    patches = {path: fused for path, module in modules.items() if (fused := installed(module))}
    remarks = []
    if any(map(is_ours, modules.values())):
        remarks.append("fusewright's own modules always call its ops. Pass one with its arguments to see the backend.")
    if not patches:
        return ModelExplanation({}, {}, (*remarks, "No module of this model is patched. Call fusewright.patch(model)."))
    report, plan = survey(model, kinds_in(model))
    ran = {}
    absorbed = {
        f"{path}.{name}".lstrip(".")
        for path, fused in patches.items()
        for name in (fused.recipe.absorbed(fused.record or {}) if fused.recipe else ())
    }
    for path, module in modules.items():
        if path in patches and type(patches[path].recipe) is Fp8Recipe and patches[path].record is None:
            continue  # a block or an MLP has multiplied by its weight, and says how
        if path in patches and absorbed.intersection((path, path.rpartition(".")[0])):
            ran[path] = {_ABSORBED: ""}
        elif path in plan:
            ran[path] = _own_code(module, "it is not patched, so call fusewright.patch again, on the whole model")
        elif path in report.skipped:
            ran[path] = _own_code(module, report.skipped[path])
        elif path in patches and (patches[path].recipe or patches[path].record):
            record = patches[path].record
            ran[path] = {_NOT_CALLED: ""} if record is None else dict(record) or {OWN_CODE: ""}
    if plain := left_out(model):
        names = _names(map(without_numbers, plain), 0)
        remarks.append(f"Routers, lopsided layers and layers with their own code are not set to FP8: {names}.")
    if any(module._compiled_call_impl or "_orig_mod" in module._modules for module in modules.values()):
        remarks.append("Calls inside torch.compile's graphs leave no record. It fuses the model's own code there.")
    elif all(fused.record is None for fused in patches.values()):
        remarks.append("Run a step first, then ask again.")
    weights = {path: text for path in ran if (text := _weights(modules[path]))}
    return ModelExplanation(ran, weights, tuple(remarks))


@overload
def explain(subject: nn.Module, /) -> ModelExplanation: ...  # type: ignore[overload-overlap]
@overload
def explain(subject: Callable[..., Any], /, *args: Any, **kwargs: Any) -> dispatch.Explanation: ...
def explain(subject: Callable[..., Any], /, *args: Any, **kwargs: Any) -> ModelExplanation | dispatch.Explanation:
    """Says what runs, and why not something faster.

    `explain(model)`, after a step, gives the path that each module of a patched model took in its last call.
    `explain(op, *args, **kwargs)` gives the backend that a fusewright function or module would use, without running it.
    """
    if isinstance(subject, nn.Module) and not args and not kwargs:
        return _explain_model(subject)
    return dispatch.explain(subject, *args, **kwargs)
