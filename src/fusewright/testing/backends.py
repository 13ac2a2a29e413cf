"""Which backend each op gets on a device."""

from collections.abc import Sequence

import torch

from fusewright.ops.case import Case, Draw
from fusewright.ops.cases import CASES
from fusewright.runtime.dispatch import Explanation, explain


def explain_ops(device: torch.device, dtype: torch.dtype, table: Sequence[Case] = CASES) -> list[Explanation]:
    """One explanation for each op, from the first row of its case table. No kernel runs."""
    first = {case.op: case for case in reversed(table) if case.use == "test"}
    cases = [first[op] for op in dict.fromkeys(case.op for case in table) if op in first]
    with torch.no_grad():  # with gradients, the recurrent delta rules answer as the chunked ones
        return [explain(case.function, **case.inputs(Draw(device, dtype)), **case.options) for case in cases]
