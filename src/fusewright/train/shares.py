"""Sharding a model with FSDP2, of which no rank ever holds more than its share and one layer."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING
from unittest import mock

import torch
from torch import Tensor, nn

from fusewright.train.ranks import Ranks

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_OWN_ROWS = "_fusewright_own_rows"
Replace = Callable[[nn.Module, nn.Parameter], Tensor]
"""Gives the data that a module's parameter holds from now on."""


@contextmanager
def while_loading(replace: Replace) -> Iterator[None]:
    """Gives each parameter other data as soon as transformers has read it, and before it reads the next."""

    def hook(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if parameter is not None and not parameter.is_meta and id(parameter) not in seen:
            seen[id(parameter)], parameter.data = parameter, replace(module, parameter)

    seen: dict[int, nn.Parameter] = {}  # tying a weight registers it again
    with ExitStack() as stack:
        stack.enter_context(nn.modules.module.register_module_parameter_registration_hook(hook))
        stack.enter_context(mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"))
        yield


@contextmanager
def while_initialising(replace: Replace) -> Iterator[None]:
    """The same for the matrices in a new hybrid's layers, as each gets its initial values.

    A layer's constructor draws values too, which are thrown away. Skipping those would change what a seed gives.
    """
    from fusewright.models import KdaHybridModel

    def discard(layer: nn.Module) -> None:
        for parameter in layer.parameters():
            if parameter.dim() > 1:
                discarded.add(parameter)
                parameter.data = hollow(parameter.data)

    def initialise(model: KdaHybridModel, module: nn.Module) -> None:
        matrices = [parameter for parameter in module.parameters(recurse=False) if parameter in discarded]
        for parameter in matrices:
            parameter.data = parameter.new_empty(parameter.shape)
        init_weights(model, module)
        for parameter in matrices:
            parameter.data = replace(module, parameter)

    discarded: set[nn.Parameter] = set()
    init_weights = KdaHybridModel._init_weights
    with _on_each_layer(discard), mock.patch.object(KdaHybridModel, "_init_weights", initialise):
        yield


def _on_each_layer(act: Callable[[nn.Module], None]) -> AbstractContextManager[object]:
    """Acts on each module that joins a `ModuleList`."""

    def hook(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if isinstance(parent, nn.ModuleList) and child is not None:
            act(child)

    return nn.modules.module.register_module_module_registration_hook(hook)


def hollow(like: Tensor) -> Tensor:
    """It takes no memory. It is NaN, so that code which copies it cannot go unnoticed."""
    return like.new_full((), torch.nan).expand(like.shape) if like.is_floating_point() else like


@contextmanager
def keeping_own_rows(ranks: Ranks, while_building: Callable[[Replace], AbstractContextManager[None]]) -> Iterator[None]:
    """Of the layers' matrices. The embedding and the head stay whole, since growing and adapting them reads them."""

    def replace(module: nn.Module, parameter: nn.Parameter) -> Tensor:
        if parameter.dim() < 2 or module not in in_layers:
            return parameter.data
        setattr(parameter, _OWN_ROWS, parameter.data[ranks.own_rows(len(parameter))].clone())
        return hollow(parameter.data)

    in_layers: set[nn.Module] = set()
    with _on_each_layer(lambda layer: in_layers.update(layer.modules())), while_building(replace):
        yield


def shard(model: "PreTrainedModel", ranks: Ranks) -> None:
    """With a group for each layer. It moves one group at a time to the device."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def shard_group(module: nn.Module) -> None:
        for parameter in module.parameters():
            if (own := parameter.__dict__.pop(_OWN_ROWS, None)) is not None:
                # FSDP2 takes a whole tensor, and keeps these rows of it.
                parameter.data = torch.empty(parameter.shape, dtype=parameter.dtype, device=ranks.device)
                parameter.data[ranks.own_rows(len(parameter))] = own
        fully_shard(module, mesh=mesh)

    # The hybrid's layers pass their blocks on as a view. That harms only a caller who writes to it, and none does.
    warnings.filterwarnings("ignore", r"FSDP2-wrapped module \(FSDPKdaHybridLayer\) returned a view tensor")
    mesh = init_device_mesh(ranks.device.type, (ranks.count,))
    layers = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    outside = {model.get_input_embeddings(), model.get_output_embeddings()}  # they may share a weight
    for module in reversed(list(model.modules())):
        if type(module).__name__ in layers and outside.isdisjoint(module.modules()):
            shard_group(module)
    shard_group(model)
