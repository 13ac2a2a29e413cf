"""`patch(activations=...)`: which stacks offload what their checkpointed layers keep. Each has a mark."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fusewright.hf.recipe import OFFLOAD
from fusewright.runtime import offload
from fusewright.runtime.decisions import note
from fusewright.runtime.errors import PatchError

CHECKPOINT = "_gradient_checkpointing_func"
CHOICES = (None, "keep", "offload")
OFFLOADED, KEPT = "its layers' saved inputs, in host memory", "its layers' saved inputs, where they are"


class Offloaded(NamedTuple):
    """Takes the place of a layer's checkpoint function while its stack runs."""

    checkpoint: Callable[..., Any]
    offload: offload.Offload

    def __call__(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self.offload.run(partial(self.checkpoint, function, **kwargs), args)


@contextmanager
def offloading(layers: Iterable[nn.Module]) -> Iterator[None]:
    """For one forward pass of a stack that has the mark."""
    states = [layer.__dict__ for layer in layers if layer.__dict__.get("gradient_checkpointing")]
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        yield
        return
    moved, functions = offload.Offload(len(states)), [state[CHECKPOINT] for state in states]
    try:
        for state in states:
            state[CHECKPOINT] = Offloaded(state[CHECKPOINT], moved)
        yield
    finally:
        for state, function in zip(states, functions, strict=True):
            state[CHECKPOINT] = function
    why = "" if moved.size else "only a checkpointed layer's input on a GPU is offloaded, from 1 MiB"
    note(KEPT if why else OFFLOADED, why)


def check(stacks: list[Any]) -> None:
    if not stacks or not all(getattr(stack, "supports_gradient_checkpointing", False) for stack in stacks):
        raise PatchError(
            "activations='offload' takes one of transformers' causal language models with gradient checkpointing, and "
            "attention=True. Nothing was changed"
        )


def switch_on(stack: Any) -> None:
    """The mark says whether checkpointing came with it."""
    if any(getattr(module, "gradient_checkpointing", False) for module in stack.modules()):
        stack.__dict__.setdefault(OFFLOAD, False)
    else:
        # Unlike the public method, this has one name in every release, and leaves no hook on the embedding.
        stack._set_gradient_checkpointing(True, partial(checkpoint, use_reentrant=False))
        stack.__dict__[OFFLOAD] = True


def switch_off(module: nn.Module) -> None:
    if module.__dict__.pop(OFFLOAD, False):
        module._set_gradient_checkpointing(False)  # type: ignore[operator]
