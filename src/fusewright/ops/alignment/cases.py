"""Shapes at which DPO is timed, from both models' hidden states to the gradients."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.alignment.preference import dpo_loss
from fusewright.ops.case import Case, Draw, Use, describe
from fusewright.ops.log_probs.api import linear_log_probs
from fusewright.ops.log_probs.cases import plain_log_probs


def linear_dpo(input: Tensor, linear_weight: Tensor, target: Tensor, ref_input: Tensor, ref_weight: Tensor) -> Tensor:
    with torch.no_grad():
        ref = linear_log_probs(ref_input, ref_weight, target).log_probs.sum(1)
    return dpo_loss(*linear_log_probs(input, linear_weight, target).log_probs.sum(1).chunk(2), *ref.chunk(2))


def _dpo(input: Tensor, linear_weight: Tensor, target: Tensor, ref_input: Tensor, ref_weight: Tensor) -> Tensor:
    ref = plain_log_probs(ref_input, ref_weight, target).log_probs.sum(1)
    chosen, rejected = (plain_log_probs(input, linear_weight, target).log_probs.sum(1) - ref).chunk(2)
    return -F.logsigmoid(0.1 * (chosen - rejected)).mean()


def _case(sequences: int, tokens: int, hidden: int, classes: int, use: Use) -> Case:
    def inputs(draw: Draw) -> dict[str, Any]:
        return {
            "input": draw.leaf(sequences, tokens, hidden),
            "linear_weight": draw.leaf(classes, hidden, std=hidden**-0.5),
            "target": draw.labels(sequences * tokens, classes).view(sequences, tokens),
            "ref_input": draw.normal(sequences, tokens, hidden),
            "ref_weight": draw.normal(classes, hidden, std=hidden**-0.5),
        }

    label, rows = describe((sequences, tokens, hidden, classes), {}), sequences * tokens
    return Case(linear_dpo, _dpo, label, inputs, {}, use, 3 * hidden * (rows + classes), 8 * rows * hidden * classes)


CASES = [_case(8, 1024, 4096, 128256, "gpu"), _case(8, 1024, 1024, 151936, "gpu"), _case(4, 256, 576, 49152, "cpu")]
