"""Recognises a layer that calls a delta rule, and rebinds that function and its convolutions for one instance."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fusewright.hf import probe, rebind
from fusewright.hf.delta import documents, gate
from fusewright.hf.delta.convolution import FusedConvolution, is_convolution
from fusewright.hf.delta.function import FusedFunction, definition
from fusewright.hf.delta.rule import FusedRule, is_rule
from fusewright.hf.recipe import Declined, Recipe, is_exporting, stock_forward
from fusewright.runtime.dispatch import use_backend
from fusewright.runtime.errors import PatchError

_CONSUMED = (documents.KEYWORD, documents.INDEX_KEYWORD, *documents.BOUNDS_KEYWORDS)


class _Spread(nn.Module):
    """Stands for a linear layer. It treats each token alone, and needs no matrix."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.sources, self.factors = torch.randint(inputs, (outputs,)), torch.randn(outputs).float()

    def forward(self, x: Tensor) -> Tensor:
        return x[..., self.sources] * self.factors


def _without_matrices(name: str, child: nn.Module) -> nn.Module:
    widths = probe.linear_widths(child)
    return _Spread(*widths) if widths else probe.stand_in(child, _without_matrices)


@dataclass(frozen=True, eq=False)
class DeltaRecipe(Recipe):
    forward: Callable[..., Any]
    """The class's own forward code, seeing fused functions among its globals."""
    traceable: Callable[..., Any]
    """The same, for `torch.compile`. The stock functions would unroll their loops there, and mix documents."""
    input_name: str
    description: str

    def __str__(self) -> str:
        return self.description

    def _keywords(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """`kwargs`, with one description of the documents in place of transformers' several."""
        x = args[0] if args else kwargs.get(self.input_name)
        if documents.KEYWORD in kwargs:
            found = kwargs[documents.KEYWORD]
        elif isinstance(x, Tensor) and x.dim() == 3:
            found = documents.from_keywords(kwargs, x.shape[0], x.shape[1])
        else:
            return kwargs
        rest = {name: value for name, value in kwargs.items() if name not in _CONSUMED}
        return rest if found is None else {**rest, documents.KEYWORD: found}

    def run(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        outer, gate.local.layer = gate.local.layer, module
        try:
            return self.forward(module, *args, **self._keywords(args, kwargs))
        finally:
            gate.local.layer = outer

    def trace(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if is_exporting():
            return stock_forward(module, *args, **kwargs)
        return self.traceable(module, *args, **self._keywords(args, kwargs))

    def confirm(self, module: nn.Module) -> "DeltaRecipe":
        """Declines an instance unless two packed documents give what each gives alone. That shows that the fused
        functions take its calls, that they learn of the documents, and that nothing else in it mixes tokens."""
        widths = [inputs for inputs, _ in probe.linear_children(module).values()]
        if not widths:
            raise Declined("it has no linear layer to tell the width of its input")
        # Several projections read the input, and one the heads.
        copy, x = (
            probe.stand_in(module, _without_matrices).eval(),
            torch.randn(1, 7, max(widths, key=widths.count)).float(),
        )

        def output(x: Tensor, **kwargs: Any) -> Any:
            result = self.run(copy, x, **kwargs)
            return result[0] if isinstance(result, tuple) else result

        with torch.no_grad(), use_backend("torch"):
            try:
                packed = output(x, cu_seq_lens_q=torch.tensor([0, 3, 7]))
            except PatchError as error:
                raise Declined(str(error)) from None
            alone = torch.cat([output(x[:, :3]), output(x[:, 3:])], 1)
        if not probe.close(packed, alone, 1e-3):
            raise Declined("packed documents would reach each other through a step that is not fused")
        return self


def _replacements(function: Callable[..., Any]) -> dict[str, FusedFunction]:
    used = rebind.globals_used(function)
    rules = {name: FusedRule(value) for name, value in used.items() if is_rule(value)}
    return {**rules, **{name: FusedConvolution(value) for name, value in used.items() if is_convolution(value)}}


def recognise(module: nn.Module) -> DeltaRecipe | None:
    """The answer depends on the module's class alone; `confirm` then checks each instance."""
    forward = type(module).forward
    used = rebind.globals_used(forward)
    if not any(map(is_rule, used.values())):
        return None
    if not probe.takes_keywords(forward):
        raise Declined("its forward takes no **kwargs, so it cannot be told where packed documents begin")
    with use_backend("torch"):
        direct = _replacements(forward)
        # A helper may stand between the layer and its convolutions, to look after the cache.
        others = {name: helper for name, value in used.items() if name not in direct and (helper := definition(value))}
        helpers = {name: fused for name, helper in others.items() if (fused := _replacements(helper))}

    def build(traceable: bool) -> Callable[..., Any]:
        rebound = {name: rebind.rebind(others[name], fused, traceable=traceable) for name, fused in helpers.items()}
        return rebind.rebind(forward, {**direct, **rebound}, traceable=traceable)

    ops = dict.fromkeys(str(function) for fused in (direct, *helpers.values()) for function in fused.values())
    return DeltaRecipe(build(False), build(True), probe.parameter_names(forward)[0][1], " and ".join(ops))


def decline_own_functions(module: nn.Module) -> None:
    if any(is_rule(value) for name, value in vars(module).items() if "forward" not in name):
        raise Declined("it holds its delta rule as an attribute, and only a global function can be replaced")
