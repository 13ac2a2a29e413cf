"""What the replacements for a layer's global functions share: finding the PyTorch code, and reading a call."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from types import FunctionType
from typing import Any, ClassVar

from torch import Tensor, nn

from fusewright.hf import probe
from fusewright.hf.delta.documents import KEYWORD, Documents
from fusewright.hf.placeholder import computed
from fusewright.hf.recipe import Declined, is_plain
from fusewright.runtime.decisions import note
from fusewright.runtime.dispatch import under_transform
from fusewright.runtime.errors import PatchError

_DISPATCHERS = ("kernels.", "transformers.integrations.hub_kernels")


def _dispatches(function: Any) -> bool:
    return isinstance(function, FunctionType) and function.__globals__.get("__name__", "").startswith(_DISPATCHERS)


def definition(value: Any) -> FunctionType | None:
    """The function under the wrappers that choose a kernel library for it. Those libraries need a GPU, so they cannot
    be probed. Any other decorator stays on, since it may change the result."""
    if isinstance(value, nn.Module) and _dispatches(type(value).forward):
        value = inspect.getclosurevars(type(value).forward).nonlocals.get("func")
    while _dispatches(value) and hasattr(value, "__wrapped__"):
        value = value.__wrapped__
    return value if isinstance(value, FunctionType) else None


def parameters(value: Any) -> list[str]:
    function = definition(value)
    return [] if function is None else probe.parameter_names(function)[0]


class FusedFunction(ABC):
    """Takes the place of one global function. A call unlike those that were probed goes to the original."""

    what: ClassVar[str]
    understood: ClassVar[tuple[str, ...]]
    """The parameters, after the leading tensors, that `run` honours."""
    foreign: ClassVar[tuple[str, ...]] = ()
    """Keywords that the PyTorch code drops, but that a kernel library acts on."""

    def __init__(self, stock: Callable[..., Any], leading: tuple[str, ...]) -> None:
        """`leading` is what `run` calls the first parameters, whatever their own names."""
        function = definition(stock)
        assert function is not None
        if probe.reads_keywords(function):
            raise Declined(f"its {self.what} acts on keywords that its signature does not name")
        self.stock, self.definition = stock, function
        self.names = tuple(parameters(stock))
        self.aliases = tuple(zip(leading, self.names, strict=False))
        signature = inspect.signature(function).parameters
        self.defaults = {name: p.default for name, p in signature.items() if p.default is not p.empty}
        named = [name for name, p in signature.items() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        self.unknown = tuple(name for name in (*named[len(leading) :], *self.foreign) if name not in self.understood)

    @abstractmethod
    def refusal(self, given: dict[str, Any], documents: Documents | None) -> str | None:
        """Why `run` cannot take these arguments."""

    @abstractmethod
    def run(self, given: dict[str, Any], documents: Documents | None) -> Any: ...

    def _unprobed(self, given: dict[str, Any]) -> str | None:
        if under_transform():
            return "it runs under torch.func, forward mode or jit.trace"
        for name in self.unknown:
            value, default = given.get(name), self.defaults.get(name)
            if value is not default and (isinstance(value, Tensor) or value != default):
                return f"it is given {name}"
        return None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        documents = kwargs.pop(KEYWORD, None)
        given = {**self.defaults, **dict(zip(self.names, args, strict=False)), **kwargs}
        given.update({alias: given.get(name) for alias, name in self.aliases})
        reason = self._unprobed(given) or self.refusal(given, documents)
        if reason is None:
            return self.run(given, documents)
        if documents is not None:
            raise PatchError(f"the layer's {self.what} cannot keep packed documents apart, because {reason}")
        note(f"its {self.what}, in the model's own code", reason)
        args, kwargs = computed((args, kwargs))
        return self.stock(*args, **kwargs)


def unusual(tensors: list[Any], documents: Documents | None) -> str | None:
    """float64 is left to the model's own code, unless that would mix documents."""
    for x in tensors:
        if x is not None and not is_plain(x) and (documents is None or type(x) not in (Tensor, nn.Parameter)):
            return f"it is given a {type(x).__name__}"
    return None
