"""One traced forward pass says which layers can be quantised, and which modules' outputs can be scaled into them.

There is no table of models. A source is smoothed if its channels reach nothing but weights that can take the factor
back. That finds norms of the `1 + w` kind, fused QKV, parallel blocks, up to down, values to the output projection, and
a router with its experts. A norm that also feeds the residual stream, as in post-norm blocks, is left alone.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import MethodType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from fusewright.hf import probe
from fusewright.hf.norms import NormRecipe
from fusewright.hf.recipe import is_replaced
from fusewright.hf.recognise import Recogniser
from fusewright.quant import batches, experts
from fusewright.quant.channels import Tracer

_CHOICES = frozenset("_softmax _log_softmax topk sort argmax max".split())
_PINS = {"add": "a sum, such as the residual stream", "output": "the model's output"}


@dataclass(eq=False)
class Layer:
    """A linear layer or a stack of experts, which is to be quantised."""

    path: str
    module: Any
    transposed: bool = False
    """Whether the weight is `[in, out]`, as in GPT-2's Conv1D."""
    gating: str | None = None
    """Set for experts."""

    @property
    def weight(self) -> nn.Parameter:
        """The one that reads the layer's input."""
        return self.module.gate_up_proj if self.gating else self.module.weight

    def rows(self, weight: Tensor) -> Tensor:
        """A view of it as `[out, in]`."""
        return weight.T if self.transposed else weight.flatten(0, -2)

    @property
    def width(self) -> int:
        """What divides each of its matrices' inputs. Experts have one format for both."""
        return math.gcd(*(width for _, width in self.shapes))

    @property
    def shapes(self) -> list[torch.Size]:
        """Of each of its matrices, as `[out, in]`."""
        return [self.rows(weight).shape for weight in (self.weight, *([self.module.down_proj] if self.gating else []))]


class Reader(NamedTuple):
    parameter: nn.Parameter
    axis: int
    channels: Tensor
    """The source's channel for each index of that axis. Grouped heads read one several times."""
    layer: Layer | None
    """None if it stays float."""


@dataclass(eq=False)
class Group:
    """Dividing channel j of `(weight + offset)` and of `bias` by s_j divides the source's output channel j by it."""

    path: str
    weight: nn.Parameter
    axis: int
    bias: nn.Parameter | None
    offset: float = 0.0
    readers: list[Reader] = field(default_factory=list)

    @property
    def width(self) -> int:
        return self.weight.shape[self.axis]


class Survey(NamedTuple):
    layers: list[Layer]
    floats: dict[str, str]
    """Path: why the layer stays float."""
    groups: list[Group]
    unsmoothed: dict[str, str]
    """Path of a source: why it cannot be scaled into the int8 layers that read it."""


def is_matrix_layer(module: nn.Module) -> bool:
    """By its parameters alone: a matrix called `weight` that is no embedding table."""
    weight = module._parameters.get("weight")
    return weight is not None and weight.dim() == 2 and not isinstance(module, nn.Embedding)


def is_bare(module: nn.Module) -> bool:
    """Whether it holds a weight, perhaps a bias, and nothing else."""
    return {name for name, _ in module.named_parameters()} <= {"weight", "bias"} and not list(module.buffers())


@contextmanager
def hooked(
    modules: Iterable[nn.Module], before: Callable[..., Any] | None, after: Callable[..., Any] | None = None
) -> Iterator[None]:
    """`before(module, args, kwargs)` and `after(module, args, kwargs, output)` run around each module."""
    with ExitStack() as stack:
        for module in modules:
            if before:
                stack.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            if after:
                stack.enter_context(module.register_forward_hook(after, with_kwargs=True))
        yield


def _orientation(module: Any, args: Any, kwargs: Any, output: Any) -> bool | None:
    """Whether the call used the weight transposed, or None if it was no plain linear layer's."""
    if kwargs or len(args) != 1 or not isinstance(args[0], Tensor) or not isinstance(output, Tensor):
        return None
    x, bias = args[0], module._parameters.get("bias")
    tolerance = 1e-3 if x.dtype is torch.float32 else 0.02
    for transposed, weight in ((False, module.weight), (True, module.weight.T)):
        if x.shape[-1] == weight.shape[1] and x.dtype is weight.dtype is output.dtype:
            if type(module).forward is nn.Linear.forward:
                return transposed
            if probe.close(output.cpu(), F.linear(x, weight, bias).cpu(), tolerance):  # Apple's GPUs lack its float64
                return transposed
    return None


def _norm_sources(model: nn.Module) -> dict[nn.Module, Group]:
    recognise, found = Recogniser(frozenset({"norms"})), {}
    for path, module in model.named_modules():
        recipe = recognise(module, False)
        formula = (recipe.plain or recipe.gated) if isinstance(recipe, NormRecipe) else None
        if formula and (weight := module._parameters.get(formula.weight or "")) is not None:
            if formula.bias is None or formula.bias in module._parameters:
                found[module] = Group(path, weight, 0, module._parameters.get(formula.bias or ""), formula.offset)
    return found


class _DtypeReads(TorchFunctionMode):
    """Code that casts a layer's input to its weight's dtype would cast it to int8."""

    def __init__(self, running: list[nn.Module]) -> None:
        super().__init__()
        self.running = running
        self.readers: dict[Tensor, set[nn.Module]] = defaultdict(set)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__self__", None) is Tensor.dtype and type(args[0]) is nn.Parameter:
            self.readers[args[0]].update(self.running[-1:])
        return func(*args, **(kwargs or {}))


class _Surveyor:
    def __init__(self, model: Any, ids: Tensor) -> None:
        self.model, self.tracer = model, Tracer(model)
        self.paths = {module: path for path, module in model.named_modules()}
        self.owners = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
        self.sources = _norm_sources(model)
        self.called: set[nn.Module] = set()
        self.transposed: dict[nn.Module, bool | None] = {}
        self.dtype_reads = _DtypeReads(self.tracer.running)
        self.stacks = [module for module in self.paths if experts.is_stack(module)]
        self.gatings = experts.gatings(self.stacks)
        with ExitStack() as stack:
            for module in self.stacks:
                if "forward" not in module.__dict__:
                    module.__dict__["forward"] = MethodType(experts.eager_forward(module), module)
                    stack.callback(module.__dict__.pop, "forward")
            with hooked(self.paths, self._before, self._after), self.dtype_reads, self.tracer:
                output = batches.run(model, ids)
        self.tracer.pin(output, "output")

    def _before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.tracer.running.append(module)
        self.called.add(module)

    def _after(self, module: Any, args: Any, kwargs: Any, output: Any) -> None:
        if is_matrix_layer(module) and is_bare(module) and self.transposed.get(module, False) is not None:
            with _disable_current_modes():
                transposed = self.transposed[module] = _orientation(module, args, kwargs, output)
            if transposed is not None and module is not self.model.get_output_embeddings():
                bias = module._parameters.get("bias")
                self.sources.setdefault(module, Group(self.paths[module], module.weight, int(transposed), bias))
        if module in self.sources and isinstance(output, Tensor) and output.shape[-1] == self.sources[module].width:
            self.tracer.label(module, output)
        self.tracer.running.pop()

    def _is_private(self, module: nn.Module) -> bool:
        """Whether its parameters are read in its own forward alone."""
        uses = (use for parameter in module.parameters() for use in self.tracer.uses.get(parameter, ()))
        return all(self.owners[p] == 1 for p in module.parameters()) and all(use.module is module for use in uses)

    def _is_router(self, module: Any) -> bool:
        cause = self.tracer.pinned.get(self.tracer.first_label.get(module, -1))
        counts = {1, *(p.shape[0] for stack in self.stacks for p in stack.parameters())}
        return cause in _CHOICES or (cause == "sigmoid" and self.sources[module].width in counts)

    def why_float(self, module: Any) -> str | None:
        is_last = self.tracer.pinned.get(self.tracer.first_label.get(module, -1)) == "output"
        if is_last or module is self.model.get_output_embeddings():
            return "it is the output head"
        if not self._is_private(module):
            return "its weight is shared, or read by other code"
        if any(self.dtype_reads.readers[parameter] - {module} for parameter in module.parameters()):
            return "other code reads its weight's dtype"
        if module not in self.called:
            return "the traced tokens did not reach it"
        if is_replaced(module) or module._forward_hooks or module._forward_pre_hooks:
            return "it has a hook, or a forward of its own"
        if module in self.stacks:
            return None if self.gatings[module] else "its experts are not plain SwiGLU or GeGLU without bias"
        if self.transposed.get(module) is None:
            return "it is a router, or does more than a linear layer"
        return "it is a router" if self._is_router(module) else None

    def readers(self, layers: list[Layer]) -> dict[nn.Module, list[Reader]]:
        by_weight, tracer = {layer.weight: layer for layer in layers}, self.tracer
        sources = list(tracer.first_label)
        firsts = torch.tensor(list(tracer.first_label.values()), device="cpu")
        found: dict[nn.Module, list[Reader]] = {source: [] for source in sources}
        for parameter, uses in tracer.uses.items():
            read = [(use.axis, use.labels) for use in uses if use.axis is not None and use.labels is not None]
            if not any(labels.any() for _, labels in read):
                continue
            axis, labels = read[0]
            owners = torch.bucketize(labels, firsts, right=True).unique() - 1
            alike = len(read) == len(uses) and all(a == axis and torch.equal(other, labels) for a, other in read)
            if alike and len(owners) == 1 and labels.all() and self.owners[parameter] == 1:
                channels = labels - firsts[owners]
                found[sources[int(owners)]].append(Reader(parameter, axis, channels, by_weight.get(parameter)))
            else:
                for _, labels in read:
                    tracer.pin_labels(labels, "a weight that also reads other inputs")
        return found

    def why_unsmoothed(self, source: nn.Module, group: Group) -> str | None:
        first = self.tracer.first_label[source]
        for channel in torch.cat([reader.channels for reader in group.readers]).unique().tolist():
            if cause := self.tracer.pinned.get(first + channel):
                return f"its output also reaches {_PINS.get(cause, cause)}"
        if not self._is_private(source):
            return "its weight is shared, or read by other code"
        block = self.model.get_submodule(group.path.rpartition(".")[0])
        for module in block.modules():
            idle = is_matrix_layer(module) and module.weight not in self.tracer.uses
            if idle and group.width in module.weight.shape:
                return f"{self.paths[module]} did not run, and may read it too"
        return None


def survey(model: Any, ids: Tensor, is_ignored: Callable[[str], bool], takes: Callable[[int], bool]) -> Survey:
    surveyor = _Surveyor(model, ids)
    found = Survey([], {}, [], {})
    for module, path in surveyor.paths.items():
        if is_matrix_layer(module) or module in surveyor.stacks:
            if reason := "it is in `ignore`" if is_ignored(path) else surveyor.why_float(module):
                found.floats[path] = reason
                continue
            layer = Layer(path, module, bool(surveyor.transposed.get(module)), surveyor.gatings.get(module))
            if takes(layer.width):
                found.layers.append(layer)
            else:
                found.floats[path] = "its input cannot be cut into groups of 32 or more"
    for source, readers in surveyor.readers(found.layers).items():
        group = surveyor.sources[source]
        group.readers = readers
        if any(reader.layer for reader in readers):
            if not (reason := surveyor.why_unsmoothed(source, group)):
                found.groups.append(group)
            elif group.weight.dim() == 1:  # most projections feed an activation function, which is no news
                found.unsmoothed[group.path] = reason
    return found
