"""Scores whole sequences, and gathers the statistics that Liger's preference losses return beside the loss."""

from typing import NamedTuple

import torch
from torch import Tensor

import fusewright as fw
from fusewright.ops.common import check_float, compute_dtype
from fusewright.ops.head.targets import reduced

Output = tuple[Tensor, tuple[Tensor, ...]]


class Head(NamedTuple):
    input: Tensor
    weight: Tensor
    bias: Tensor | None

    def tokens(self, target: Tensor, ignore_index: int, temperature: float = 1.0) -> Tensor:
        check_float("the input", self.input)
        if self.input.dim() != 3:
            raise ValueError(
                f"the input has shape {tuple(self.input.shape)}; it must be [sequences, tokens, hidden]. "
                "Check the order of the input and the weight, which differs between Liger's losses"
            )
        return fw.linear_log_probs(
            self.input, self.weight, target, linear_bias=self.bias, ignore_index=ignore_index, temperature=temperature
        ).log_probs

    @torch.no_grad()
    def logit_sums(self) -> Tensor:
        """For each sequence, over all classes and tokens, ignored ones too. The sum is linear, so needs no logits."""
        dtype = compute_dtype(self.input.dtype)
        sums = (self.input.sum(1, dtype=dtype) * self.weight.sum(0, dtype=dtype)).sum(1)
        return sums if self.bias is None else sums + self.input.shape[1] * self.bias.sum(dtype=dtype)


def per_sequence(tokens: Tensor, counted: Tensor, average: bool) -> Tensor:
    return tokens.sum(1) / counted.sum(1).clamp(min=1) if average else tokens.sum(1)


@torch.no_grad()
def reference_tokens(
    input: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    target: Tensor,
    ignore_index: int,
    temperature: float = 1.0,
) -> Tensor:
    if input is None or weight is None:
        raise ValueError("use_ref_model is True, but there is no reference; pass ref_input and ref_weight")
    return Head(input, weight, bias).tokens(target, ignore_index, temperature)


class Pairs:
    """A batch whose first half is chosen. `nll` is the chosen tokens' mean loss, or zero if that is not wanted."""

    def __init__(
        self,
        head: Head,
        target: Tensor,
        ignore_index: int,
        average: bool,
        with_nll: bool,
        nll_target: Tensor | None = None,
    ) -> None:
        tokens, counted, count = head.tokens(target, ignore_index), target != ignore_index, target.shape[0] // 2
        if target.shape[0] % 2:
            raise ValueError(f"target has {target.shape[0]} sequences; pass the chosen ones, then as many rejected")
        self._head = head
        self.chosen, self.rejected = per_sequence(tokens, counted, average).tensor_split(2)
        if not with_nll:
            self.nll = tokens.new_zeros(())
        elif nll_target is None:
            self.nll = reduced(-tokens[:count], "mean", None, counted[:count])
        else:
            self.nll = fw.linear_cross_entropy(
                head.input[:count], head.weight, nll_target[:count], linear_bias=head.bias, ignore_index=ignore_index
            )

    def output(self, loss: Tensor, *more: Tensor) -> Output:
        """`(loss, (chosen, rejected, each half's mean logit, nll, *more))`. Only the loss has a gradient."""
        per_half = self._head.input.shape[0] // 2 * self._head.input.shape[1] * self._head.weight.shape[0]
        means = (half.sum() / max(per_half, 1) for half in self._head.logit_sums().tensor_split(2))
        return loss, tuple(part.detach() for part in (self.chosen, self.rejected, *means, self.nll, *more))
