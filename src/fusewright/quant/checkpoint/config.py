"""`quantization_config`: writing it, and refusing what the kernels cannot run."""

import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from fusewright.quant.formats import FP8, group_of

KEYS = ("quantization_config", "compression_config")
_INT8 = {"num_bits": 8, "type": "int", "symmetric": True}
_FP8 = _INT8 | {"type": "float"}
_DEFAULTS = {**_INT8, "strategy": "tensor", "dynamic": False}
_ACTIVATIONS: dict[str, dict[str, Any]] = {
    "token": {"strategy": "token", "dynamic": True},
    "tensor": {"strategy": "tensor", "dynamic": True},
    "static": {"strategy": "tensor", "dynamic": False},
}


def _arguments(format: str, per_channel: bool) -> dict[str, Any]:
    if group := group_of(format):
        weights = {**_INT8, "num_bits": 4, "strategy": "group", "group_size": group, "dynamic": False}
        return {"weights": weights, "input_activations": None}
    kind, inputs = (_FP8, _ACTIVATIONS["token"]) if format == FP8 else (_INT8, _ACTIVATIONS[format])
    weights = {**kind, "strategy": "channel" if per_channel else "tensor", "dynamic": False}
    return {"weights": weights, "input_activations": {**kind, **inputs}}


def _layout(format: str) -> str:
    return "pack-quantized" if group_of(format) else "float-quantized" if format == FP8 else "int-quantized"


def describe(per_channel: bool, targets: Mapping[str, list[str]], ignore: list[str]) -> dict[str, Any]:
    """`targets` has the layers of each format."""
    groups = [
        {
            "targets": names if len(targets) > 1 else ["Linear"],
            **_arguments(format, per_channel),
            "output_activations": None,
        }
        for format, names in targets.items()
    ]
    layouts = set(map(_layout, targets or ["token"]))
    if len(layouts) > 1:
        groups = [group | {"format": _layout(format)} for group, format in zip(groups, targets, strict=True)]
    return {
        "quant_method": "compressed-tensors",
        "format": "mixed-precision" if len(layouts) > 1 else layouts.pop(),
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
            "fusewright reads compressed-tensors checkpoints with "
            "symmetric scales: int8 or FP8 weights and activations (W8A8), or 4-bit weights alone (W4A16)"
        )

    def _require(self, name: str, value: Any, *allowed: Any) -> None:
        if value not in allowed:
            raise self._unsupported(f"{name} is {value!r}, not {' or '.join(map(repr, allowed))}")

    def _part(self, name: str, group: dict[str, Any], part: str, kind: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(given := group.get(part), dict):
            raise self._unsupported(f"{name}.{part} are not quantised")
        found = _DEFAULTS | {key: value for key, value in given.items() if value is not None}
        for key, wanted in kind.items():
            self._require(f"{name}.{part}.{key}", found[key], wanted)
        return found

    def _four_bits(self, name: str, group: dict[str, Any]) -> str:
        weights = self._part(name, group, "weights", _INT8 | {"num_bits": 4})
        self._require(f"{name}.weights.strategy", weights["strategy"], "group", "channel")
        self._require(f"{name}.weights.actorder", weights.get("actorder") or None, None, "weight", "static")
        self._require(f"{name}.input_activations", group.get("input_activations"), None)
        size = weights.get("group_size") if weights["strategy"] == "group" else 0
        if type(size) is not int or size < 0 or size % 8:
            raise self._unsupported(f"{name}.weights.group_size is {size!r}, not a multiple of 8")
        return f"int4/{size}"

    def _group(self, name: str, group: dict[str, Any], stored_format: Any) -> tuple[list[str], str]:
        targets, given = [str(target) for target in group.get("targets") or ()], self._part(name, group, "weights", {})
        self._require(f"{name}.output_activations", group.get("output_activations"), None)
        if given["num_bits"] == 4:
            format = self._four_bits(name, group)
        else:
            kind = _FP8 if given["type"] == "float" else _INT8
            weights, inputs = (self._part(name, group, part, kind) for part in ("weights", "input_activations"))
            self._require(f"{name}.weights.strategy", weights["strategy"], "channel", "tensor")
            inputs = {key: inputs[key] for key in ("strategy", "dynamic")}
            self._require(f"{name}.input_activations", inputs, *_ACTIVATIONS.values())
            format = FP8 if kind is _FP8 else next(key for key, wanted in _ACTIVATIONS.items() if wanted == inputs)
        layouts = _layout(format), *["naive-quantized"] * (given["num_bits"] == 8)
        self._require("format", group.get("format") or stored_format, *layouts)
        return targets, format

    def format_of(self, names: Sequence[str], module: nn.Module) -> str:
        """Of a layer that is stored quantised. A target that is its name wins over a pattern, and that over a class.

        "int4/0" has one group in each row.
        """
        classes = {"Linear", *(kind.__name__ for kind in type(module).__mro__)}
        for matches in (
            lambda target: target in names,
            lambda target: target.startswith("re:") and any(re.match(target[3:], name) for name in names),
            lambda target: target in classes or len(self._groups) == 1,
        ):
            for targets, format in self._groups:
                if any(map(matches, targets)):
                    return format
        raise ValueError(f"{self._path}: {names[0]} is stored quantised, but no group of config_groups targets it")
