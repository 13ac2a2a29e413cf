"""Calls a function while an FSDP1 module has its parameters gathered."""

from collections.abc import Callable
from typing import Any

from torch import nn

__all__ = ["_FSDPForwardRedirection"]


class _FSDPForwardRedirection:
    def __call__(self, wrapper_module: nn.Module, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Calls the wrapper, with `method` in the place of the wrapped module's `forward`, which `method` may call."""
        from torch.distributed.fsdp import FullyShardedDataParallel

        if not isinstance(wrapper_module, FullyShardedDataParallel):
            raise TypeError(
                f"wrapper_module is a {type(wrapper_module).__name__}; pass a FullyShardedDataParallel, or without one "
                "call the method directly"
            )
        attributes = vars(wrapper_module.module)
        own = {"forward": attributes["forward"]} if "forward" in attributes else {}  # as `fusewright.patch` leaves it

        def restore() -> None:
            attributes.pop("forward", None)
            attributes.update(own)

        def forward(*args: Any, **kwargs: Any) -> Any:
            restore()
            return method(*args, **kwargs)

        attributes["forward"] = forward
        try:
            return wrapper_module(*args, **kwargs)
        finally:
            restore()
