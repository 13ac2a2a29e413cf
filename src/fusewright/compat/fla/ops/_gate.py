"""The one rule for keywords in which FLA's delta rules are laxer than fusewright's."""

from typing import Any

from torch import Tensor


def gate_options(
    use_gate_in_kernel: bool = False, A_log: Tensor | None = None, dt_bias: Tensor | None = None, **others: Any
) -> dict[str, Any]:
    """FLA ignores the gate's parameters unless the gate is raw, and callers rely on that."""
    return others | ({"use_gate_in_kernel": True, "A_log": A_log, "dt_bias": dt_bias} if use_gate_in_kernel else {})
