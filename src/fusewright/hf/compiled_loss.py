"""Takes lazy logits past `torch.compile` around a model's `loss_function`, where that is transformers' own.

Such a function does little but hand the logits to `cross_entropy`. Each use of them would end the compiler's graph, so
it could only add guards, or with `fullgraph=True` fail. Any other function that is compiled with `fullgraph=True`
cannot take them, and must be given `logits + 0`.
"""

from functools import update_wrapper
from typing import Any

from torch import nn

from fusewright.hf.lazy_logits import LazyLogits

_SLOT = "_loss_function"


class _Bypass:
    def __init__(self, compiled: Any, plain: Any) -> None:
        self.compiled, self.plain = compiled, plain
        update_wrapper(self, plain, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_lazy = type(args[0] if args else kwargs.get("logits")) is LazyLogits
        return (self.plain if is_lazy else self.compiled)(*args, **kwargs)


def _home(function: Any) -> str:
    """Where its code lives. `functools.wraps` would copy `__module__`, and Dynamo's marks too."""
    return getattr(function, "__globals__", {}).get("__name__", "")


def bypass(model: nn.Module) -> None:
    state = vars(model)
    if _home(compiled := state.get(_SLOT)) == "torch._dynamo.eval_frame":
        plain = getattr(compiled, "_torchdynamo_orig_callable", None)
        inner = getattr(plain, "__wrapped__", None)
        if _home(plain).startswith("torch._dynamo.") and isinstance(inner, _Bypass):  # it has been compiled again
            plain = inner.plain
        if _home(plain).startswith("transformers.loss."):
            state[_SLOT] = _Bypass(compiled, plain)


def restore(model: nn.Module) -> None:
    if isinstance(found := vars(model).get(_SLOT), _Bypass):
        vars(model)[_SLOT] = found.compiled
