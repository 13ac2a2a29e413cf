"""What FSDP and DeepSpeed's ZeRO do to a model's weights and outputs."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

_FLAT = "_flat_param"


def _whole_parameters(model: nn.Module) -> dict[nn.Module, dict[str, Any]]:
    """On the meta device, for each that ZeRO-3 has emptied or FSDP1 has flattened."""
    found: dict[nn.Module, dict[str, Any]] = defaultdict(dict)

    def add(module: nn.Module, name: str, shape: Any) -> None:
        found[module][name] = nn.Parameter(torch.empty(shape, device="meta"))

    for module in model.modules():
        for name, parameter in module._parameters.items():
            if hasattr(parameter, "ds_shape"):
                add(module, name, parameter.ds_shape)  # type: ignore[union-attr]
        # It is a parameter of the wrapped module or, with `use_orig_params`, known only to the wrapper.
        flat: Any = module._parameters.get(_FLAT, getattr(vars(module).get("_handle"), "flat_param", None))
        if hasattr(flat, "_param_infos"):
            found[module][_FLAT] = None
            shapes = {
                (info.module, info.param_name): shape
                for info, shape in zip(flat._param_infos, flat._shapes, strict=True)
            }
            shapes |= {
                (i.module, i.param_name): shapes[i.prim_module, i.prim_param_name] for i in flat._shared_param_infos
            }
            for (owner, name), shape in shapes.items():
                add(owner, name, shape)
    return found


@contextmanager
def whole_shapes(model: nn.Module) -> Iterator[None]:
    """For now the model's sharded parameters have their whole shapes, which is all that a probe reads of them."""
    with ExitStack() as stack:
        for module, whole in _whole_parameters(model).items():
            state = vars(module)
            views = {name: state.pop(name) for name in whole if name in state}  # FSDP1 leaves them as attributes
            stack.callback(state.update, views, _parameters=module._parameters)
            parameters = dict(module._parameters.items()) | whole
            state["_parameters"] = {name: value for name, value in parameters.items() if name != _FLAT}
        yield


def is_absent(parameter: Tensor | None) -> bool:
    """Whether it is empty, or a piece of something whose shape is not known here."""
    return parameter is not None and (not parameter.numel() or hasattr(parameter, "_fsdp_flattened"))


def frees_after_call(module: nn.Module, weight: Tensor) -> bool:
    return getattr(module, "_is_fsdp_managed_module", False) or hasattr(weight, "ds_id")


def engine_of(function: Any) -> str | None:
    """ "torch.distributed" or "deepspeed", if the function is theirs."""
    while isinstance(function, partial):
        function = function.func
    home = f"{getattr(function, '__module__', None)}."
    return next((engine for engine in ("torch.distributed", "deepspeed") if home.startswith(f"{engine}.")), None)
