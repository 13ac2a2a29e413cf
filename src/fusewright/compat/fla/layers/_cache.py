"""Reads FLA's `Cache`, or anything with its `len` and indexing."""

from typing import Any


def kept_states(past_key_values: Any, layer_idx: int | None) -> dict[str, Any]:
    if layer_idx is None:
        raise ValueError("past_key_values is given, but the layer has no layer_idx to find its states by; set one")
    return (past_key_values[layer_idx] if layer_idx < len(past_key_values) else None) or {}
