"""Which backend each op gets on a device."""

import torch

from fusewright.ops.case import Draw
from fusewright.ops.cases import CASES
from fusewright.runtime.dispatch import Explanation, explain


def explain_ops(device: torch.device, dtype: torch.dtype, inference: bool = True) -> list[Explanation]:
    """One explanation for each op, from the first row of its case table. No kernel runs."""
    first = {case.op: case for case in reversed(CASES) if case.use == "test"}
    cases = [first[op] for op in dict.fromkeys(case.op for case in CASES if inference or not case.inference)]
    return [explain(case.function, **case.inputs(Draw(device, dtype)), **case.options) for case in cases]
