"""Alignment losses as modules, from hidden states to a loss and its metrics. The head comes with each call."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusewright.nn.options import WithOptions, options_of
from fusewright.ops.alignment.checks import alike
from fusewright.ops.alignment.grpo import LossOutput, grpo_loss, masked_mean
from fusewright.ops.alignment.preference import cpo_loss, dpo_loss, kto_loss, log_odds, orpo_loss, simpo_loss
from fusewright.ops.common import check_float
from fusewright.ops.head.sharding import whole
from fusewright.ops.head.targets import reduced
from fusewright.ops.log_probs.api import LogProbs, linear_log_probs

Count = Tensor | float | None


_HEAD_OPTIONS = options_of(linear_log_probs, "linear_bias entropy logsumexp mean_logit top1 ids")
_PER_CALL = "denominator nll kl old_log_probs ref_log_probs return_metrics reduction"
_ONE_REFERENCE = "give one reference: either ref_log_probs, or ref_input with ref_weight"


class _Scored(NamedTuple):
    tokens: LogProbs
    mask: Tensor

    def sums(self) -> Tensor:
        return self.tokens.log_probs.sum(1)

    def lengths(self) -> Tensor:
        return self.mask.sum(1).clamp(min=1)


class _AlignmentLoss(WithOptions):
    _function: Callable[..., Any]
    beta: float
    ignore_index: int

    def __init_subclass__(cls, function: Callable[..., Any] | None = None) -> None:
        if function is not None:
            cls._function, cls._defaults = staticmethod(function), options_of(function, _PER_CALL) | _HEAD_OPTIONS

    def _loss(self, *args: Any, **kwargs: Any) -> Any:
        options = self._chosen([name for name in self._defaults if name not in _HEAD_OPTIONS])
        return self._function(*args, **options, **kwargs)

    def _log_probs(self, input: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, **wanted: Any) -> LogProbs:
        return linear_log_probs(input, weight, target, linear_bias=bias, **self._chosen(_HEAD_OPTIONS), **wanted)

    def _score(
        self, input: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, paired: bool, **wanted: Any
    ) -> _Scored:
        check_float("input", input)
        if input.dim() != 3 or (paired and input.shape[0] % 2):
            rule = "[2 * pairs, tokens, hidden], the chosen half first" if paired else "[sequences, tokens, hidden]"
            raise ValueError(f"input has shape {tuple(input.shape)}; it must be {rule}")
        return _Scored(self._log_probs(input, weight, target, bias, **wanted), whole(target) != self.ignore_index)

    def _reference(
        self, target: Tensor, log_probs: Tensor | None, input: Tensor | None, weight: Tensor | None, bias: Tensor | None
    ) -> Tensor | None:
        if log_probs is None and input is not None and weight is not None:
            with torch.no_grad():
                return self._log_probs(input, weight, target, bias).log_probs
        if input is not None or weight is not None or bias is not None:
            raise ValueError(_ONE_REFERENCE)
        return whole(log_probs)  # type: ignore[no-any-return]


def _reference_sums(scored: _Scored, log_probs: Tensor | None) -> Tensor:
    if log_probs is None:
        raise ValueError(_ONE_REFERENCE)
    (log_probs,) = alike(ref_log_probs=log_probs)
    if log_probs.shape == scored.mask.shape:
        return torch.where(scored.mask, log_probs, 0).sum(1)
    if log_probs.shape != scored.mask.shape[:1]:
        raise ValueError(f"ref_log_probs has shape {tuple(log_probs.shape)}; target's is {tuple(scored.mask.shape)}")
    return log_probs


def _halves(both: Tensor) -> tuple[Tensor, Tensor]:
    return both[: both.shape[0] // 2], both[both.shape[0] // 2 :]


def _reward_metrics(scored: _Scored, log_probs: Tensor, rewards: Tensor, chosen: Tensor) -> dict[str, Tensor]:
    metrics: dict[str, Tensor] = {}
    for side, which in (("chosen", chosen), ("rejected", ~chosen)):
        metrics[f"rewards/{side}"] = masked_mean(rewards, which)
        metrics[f"logps/{side}"] = masked_mean(log_probs, which)
        metrics[f"logits/{side}"] = masked_mean(scored.tokens.mean_logit, scored.mask & which[:, None])  # type: ignore[arg-type]
    return metrics | {"rewards/margins": metrics["rewards/chosen"] - metrics["rewards/rejected"]}


def _pair_metrics(scored: _Scored, log_probs: Tensor, rewards: Tensor) -> dict[str, Tensor]:
    chosen = torch.arange(rewards.shape[0], device=rewards.device) < rewards.shape[0] // 2
    accuracy = reduced(torch.gt(*_halves(rewards)).to(rewards.dtype), "mean", None)
    return _reward_metrics(scored, log_probs, rewards, chosen) | {"rewards/accuracies": accuracy}


class LinearDPOLoss(_AlignmentLoss, function=dpo_loss):
    """`fusewright.dpo_loss`, with its options and those of `linear_log_probs`.

    The options are the function's, except `reduction`, and `temperature`, `softcap`, `logit_scale`, `ignore_index`
    and `memory_budget`. Each is an attribute that you may change.

    A call takes `(input, linear_weight, target)`, and a reference: either `ref_log_probs`, or `ref_input` with
    `ref_weight`. The module sums or averages each sequence's tokens as the function needs. With gradient
    accumulation, `denominator` is the count of pairs over all steps.

    It returns `(loss, metrics)`. The metrics are scalar tensors for this batch on this rank, under TRL's names:
    `rewards/`, `logps/` and `logits/`, each `chosen` and `rejected`; `rewards/margins`; and `rewards/accuracies`. A
    mean over nothing is 0.
    """

    def forward(
        self,
        input: Tensor,
        linear_weight: Tensor,
        target: Tensor,
        *,
        linear_bias: Tensor | None = None,
        ref_log_probs: Tensor | None = None,
        ref_input: Tensor | None = None,
        ref_weight: Tensor | None = None,
        ref_bias: Tensor | None = None,
        denominator: Count = None,
    ) -> LossOutput:
        """input is `[2 * pairs, tokens, hidden]`, the chosen half first. `ref_log_probs` are per token, or summed."""
        scored = self._score(input, linear_weight, target, linear_bias, paired=True, mean_logit=True)
        ref = self._reference(target, ref_log_probs, ref_input, ref_weight, ref_bias)
        own, ref = scored.sums(), _reference_sums(scored, ref)
        sides = (own / scored.lengths(), ref / scored.lengths()) if self.loss_type == "ipo" else (own, ref)
        loss = self._loss(*_halves(sides[0]), *_halves(sides[1]), denominator=denominator)
        with torch.no_grad():
            return LossOutput(loss, _pair_metrics(scored, own, self.beta * (own - ref)))


class _WithoutReference(_AlignmentLoss):
    _average: bool

    def _more_metrics(self, chosen: Tensor, rejected: Tensor) -> dict[str, Tensor]:
        return {}

    def forward(
        self,
        input: Tensor,
        linear_weight: Tensor,
        target: Tensor,
        *,
        linear_bias: Tensor | None = None,
        denominator: Count = None,
        nll_denominator: Count = None,
    ) -> LossOutput:
        """input is `[2 * pairs, tokens, hidden]`, the chosen half first. The denominators count pairs and tokens."""
        scored = self._score(input, linear_weight, target, linear_bias, paired=True, mean_logit=True)
        own = scored.sums() / scored.lengths() if self._average else scored.sums()
        nll = -reduced(_halves(scored.tokens.log_probs)[0], "mean", nll_denominator, _halves(scored.mask)[0])
        loss = self._loss(*_halves(own), nll=nll, denominator=denominator)
        with torch.no_grad():
            metrics = _pair_metrics(scored, own, self.beta * own)
            return LossOutput(loss, metrics | {"nll_loss": nll.detach()} | self._more_metrics(*_halves(own)))


class LinearCPOLoss(_WithoutReference, function=cpo_loss):
    """`fusewright.cpo_loss`, with its options and those of `linear_log_probs`.

    It works as `LinearDPOLoss` does, without a reference. `nll` is the mean over the chosen tokens, or their sum
    over `nll_denominator`. The metrics add `nll_loss`.
    """

    _average = False


class LinearSimPOLoss(_WithoutReference, function=simpo_loss):
    """`fusewright.simpo_loss`, with its options and those of `linear_log_probs`.

    It works as `LinearDPOLoss` does, without a reference. `nll` is the mean over the chosen tokens, or their sum
    over `nll_denominator`. The metrics add `nll_loss`.
    """

    _average = True


class LinearORPOLoss(_WithoutReference, function=orpo_loss):
    """`fusewright.orpo_loss`, with its options and those of `linear_log_probs`.

    It works as `LinearDPOLoss` does, without a reference. `nll` is the mean over the chosen tokens, or their sum
    over `nll_denominator`. The metrics add `nll_loss`, `log_odds_chosen` and `log_odds_ratio`.
    """

    _average = True

    def _more_metrics(self, chosen: Tensor, rejected: Tensor) -> dict[str, Tensor]:
        gap = log_odds(chosen) - log_odds(rejected)
        parts = {"log_odds_chosen": gap, "log_odds_ratio": nn.functional.logsigmoid(gap)}
        return {name: reduced(part, "mean", None) for name, part in parts.items()}


class LinearKTOLoss(_AlignmentLoss, function=kto_loss):
    """`fusewright.kto_loss`, with its options and those of `linear_log_probs`.

    It works as `LinearDPOLoss` does, but takes `desirable` in place of pairs, so `denominator` counts sequences. The
    metrics lack `rewards/accuracies`, and those of a kind that the batch lacks are 0.
    """

    def forward(
        self,
        input: Tensor,
        linear_weight: Tensor,
        target: Tensor,
        desirable: Tensor,
        *,
        linear_bias: Tensor | None = None,
        ref_log_probs: Tensor | None = None,
        ref_input: Tensor | None = None,
        ref_weight: Tensor | None = None,
        ref_bias: Tensor | None = None,
        kl: Tensor | float = 0.0,
        denominator: Count = None,
    ) -> LossOutput:
        """input is `[sequences, tokens, hidden]`. `ref_log_probs` are per token, or summed."""
        scored = self._score(input, linear_weight, target, linear_bias, paired=False, mean_logit=True)
        ref = self._reference(target, ref_log_probs, ref_input, ref_weight, ref_bias)
        own, ref = scored.sums(), _reference_sums(scored, ref)
        loss = self._loss(own, ref, desirable := whole(desirable), kl=kl, denominator=denominator)
        with torch.no_grad():
            rewards = self.beta * (own - ref)
            return LossOutput(loss, _reward_metrics(scored, own, rewards, desirable.bool()))


class LinearGRPOLoss(_AlignmentLoss, function=grpo_loss):
    """`fusewright.grpo_loss`, with its options and those of `linear_log_probs`.

    It works as `LinearDPOLoss` does, but takes `advantages` in place of pairs, and the reference is optional. The
    metrics are `entropy`; `kl`, with a reference; and the shares of tokens `clip_ratio/low_mean`,
    `clip_ratio/high_mean` and `clip_ratio/region_mean`.
    """

    def forward(
        self,
        input: Tensor,
        linear_weight: Tensor,
        target: Tensor,
        advantages: Tensor,
        *,
        linear_bias: Tensor | None = None,
        old_log_probs: Tensor | None = None,
        ref_log_probs: Tensor | None = None,
        ref_input: Tensor | None = None,
        ref_weight: Tensor | None = None,
        ref_bias: Tensor | None = None,
        denominator: Count = None,
    ) -> LossOutput:
        """input is `[sequences, tokens, hidden]`. target has `ignore_index` for the prompt and the padding."""
        scored = self._score(input, linear_weight, target, linear_bias, paired=False, entropy=True)
        ref = self._reference(target, ref_log_probs, ref_input, ref_weight, ref_bias)
        loss, metrics = self._loss(
            scored.tokens.log_probs, whole(advantages), scored.mask, old_log_probs=whole(old_log_probs),
            ref_log_probs=ref, denominator=denominator, return_metrics=True,
        )  # fmt: skip
        with torch.no_grad():
            return LossOutput(loss, metrics | {"entropy": masked_mean(scored.tokens.entropy, scored.mask)})  # type: ignore[arg-type]
