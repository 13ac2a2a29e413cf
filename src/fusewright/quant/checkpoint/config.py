"""`quantization_config`: writing it, and refusing what the int8 kernels cannot run."""

import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from fusewright.nn.int8 import Activations

KEYS = ("quantization_config", "compression_config")
_INT8 = {"num_bits": 8, "type": "int", "symmetric": True}
_DEFAULTS = {**_INT8, "strategy": "tensor", "dynamic": False}
_ACTIVATIONS: dict[Activations, dict[str, Any]] = {
    "token": {"strategy": "token", "dynamic": True},
    "tensor": {"strategy": "tensor", "dynamic": True},
    "static": {"strategy": "tensor", "dynamic": False},
}


def describe(per_channel: bool, targets: Mapping[Activations, list[str]], ignore: list[str]) -> dict[str, Any]:
    groups = [
        {
            "targets": names if len(targets) > 1 else ["Linear"],
            "weights": {**_INT8, "strategy": "channel" if per_channel else "tensor", "dynamic": False},
            "input_activations": {**_INT8, **_ACTIVATIONS[activations]},
            "output_activations": None,
        }
        for activations, names in targets.items()
    ]
    return {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "quantization_status": "compressed",
        "ignore": ignore,
        "kv_cache_scheme": None,
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
    }


def is_as_we_write(config: Mapping[str, Any]) -> bool:
    """Other tools add keys of their own, such as their version."""
    found = config.get(KEYS[0])
    return isinstance(found, dict) and found.keys() == describe(True, {}, []).keys()


class Groups:
    """A checked `quantization_config`."""

    def __init__(self, path: Path, config: Mapping[str, Any]) -> None:
        self._path = path
        found = next((config[key] for key in KEYS if config.get(key)), None)
        if not isinstance(found, dict):
            raise ValueError(
                f"{path} has no quantization_config; load a float model with transformers, and quantize it"
            )
        self._require("quant_method", found.get("quant_method"), "compressed-tensors")
        groups = found.get("config_groups")
        if not isinstance(groups, dict) or not groups or not all(isinstance(g, dict) for g in groups.values()):
            raise self._unsupported(f"config_groups is {groups!r}")
        self._groups = [self._group(name, group, found.get("format")) for name, group in groups.items()]
        if found.get("transform_config"):
            raise self._unsupported("transform_config rotates the activations")
        if isinstance(sparsity := found.get("sparsity_config"), dict):
            self._require("sparsity_config.format", sparsity.get("format", "dense"), "dense")
        if found.get("kv_cache_scheme"):
            warnings.warn(
                f"{path}: kv_cache_scheme is not applied; pass an Int8Cache for a smaller cache", stacklevel=3
            )

    def _unsupported(self, cause: str) -> ValueError:
        return ValueError(
            f"{self._path} has an unsupported scheme: {cause}. "
            "fusewright reads compressed-tensors checkpoints with symmetric int8 weights and activations (W8A8)"
        )

    def _require(self, name: str, value: Any, *allowed: Any) -> None:
        if value not in allowed:
            raise self._unsupported(f"{name} is {value!r}, not {' or '.join(map(repr, allowed))}")

    def _group(self, name: str, group: dict[str, Any], stored_format: Any) -> tuple[list[str], Activations]:
        parts = {}
        for part in ("weights", "input_activations"):
            if not isinstance(given := group.get(part), dict):
                raise self._unsupported(f"{name}.{part} are not quantised")
            parts[part] = _DEFAULTS | {key: value for key, value in given.items() if value is not None}
            for key, wanted in _INT8.items():
                self._require(f"{name}.{part}.{key}", parts[part][key], wanted)
        self._require(f"{name}.weights.strategy", parts["weights"]["strategy"], "channel", "tensor")
        self._require(f"{name}.output_activations", group.get("output_activations"), None)
        self._require("format", group.get("format") or stored_format, "int-quantized", "naive-quantized")
        given = {key: parts["input_activations"][key] for key in ("strategy", "dynamic")}
        self._require(f"{name}.input_activations", given, *_ACTIVATIONS.values())
        targets = [str(target) for target in group.get("targets") or ()]
        return targets, next(kind for kind, wanted in _ACTIVATIONS.items() if wanted == given)

    def activations(self, names: Sequence[str], module: nn.Module) -> Activations:
        """Of a layer that is stored as int8. A target that is its name wins over a pattern, and that over a class."""
        classes = {"Linear", *(kind.__name__ for kind in type(module).__mro__)}
        for matches in (
            lambda target: target in names,
            lambda target: target.startswith("re:") and any(re.match(target[3:], name) for name in names),
            lambda target: target in classes or len(self._groups) == 1,
        ):
            for targets, activations in self._groups:
                if any(map(matches, targets)):
                    return activations
        raise ValueError(f"{self._path}: {names[0]} is stored as int8, but no group of config_groups targets it")
