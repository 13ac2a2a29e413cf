"""Alignment losses as modules, from hidden states to a loss and its metrics. The head comes with each call."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusewright.ops.alignment.checks import alike, check_non_negative
from fusewright.ops.alignment.grpo import LossOutput, grpo_loss, masked_mean
from fusewright.ops.alignment.preference import cpo_loss, dpo_loss, kto_loss, log_odds, orpo_loss, simpo_loss
from fusewright.ops.common import check_float
from fusewright.ops.head.sharding import whole
from fusewright.ops.head.targets import reduced
from fusewright.ops.log_probs.api import LogProbs, linear_log_probs

Count = Tensor | float | None


class _Scored(NamedTuple):
    tokens: LogProbs
    mask: Tensor

    def sequences(self, log_probs: Tensor, average: bool) -> Tensor:
        """`log_probs` are each token's, or already summed."""
        summed = log_probs if log_probs.dim() == 1 else torch.where(self.mask, log_probs, 0).sum(1)
        return summed / self.mask.sum(1).clamp(min=1) if average else summed


class _Aligning(nn.Module):
    def __init__(
        self,
        *,
        temperature: float = 1.0,
        softcap: float | None = None,
        logit_scale: float = 1.0,
        ignore_index: int = -100,
        memory_budget: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self.temperature, self.softcap, self.logit_scale = temperature, softcap, logit_scale
        self.ignore_index, self.memory_budget, self.options = ignore_index, memory_budget, options
        with torch.device("cpu"):
            self._try_options()

    def _try_options(self) -> None:
        """So that a misspelt or bad option raises here, and not after the first forward pass."""
        raise NotImplementedError

    def _log_probs(self, input: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, **wanted: Any) -> LogProbs:
        return linear_log_probs(
            input, weight, target, linear_bias=bias, temperature=self.temperature, softcap=self.softcap,
            logit_scale=self.logit_scale, ignore_index=self.ignore_index, memory_budget=self.memory_budget, **wanted,
        )  # fmt: skip

    def _score(
        self, input: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, paired: bool, **wanted: Any
    ) -> _Scored:
        check_float("input", input)
        if input.dim() != 3 or (paired and input.shape[0] % 2):
            rule = "[2 * pairs, tokens, hidden], the chosen half first" if paired else "[sequences, tokens, hidden]"
            raise ValueError(f"input has shape {tuple(input.shape)}; it must be {rule}")
        return _Scored(self._log_probs(input, weight, target, bias, **wanted), whole(target) != self.ignore_index)

    def _reference(
        self, target: Tensor, log_probs: Tensor | None, input: Any, weight: Any, bias: Tensor | None, needed: bool
    ) -> Any:
        if log_probs is None and input is not None and weight is not None:
            with torch.no_grad():
                return self._log_probs(input, weight, target, bias).log_probs
        if input is not None or weight is not None or bias is not None or (needed and log_probs is None):
            raise ValueError("give one reference: either ref_log_probs, or ref_input with ref_weight")
        if log_probs is None:
            return None
        check_float("ref_log_probs", log_probs)
        if log_probs.shape not in (target.shape, target.shape[:1]):
            raise ValueError(f"ref_log_probs has shape {tuple(log_probs.shape)}; target's is {tuple(target.shape)}")
        return alike(ref_log_probs=log_probs.detach())[0]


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


class LinearDPOLoss(_Aligning):
    """`fusewright.dpo_loss`, with its options and those of `linear_log_probs`."""

    def _try_options(self) -> None:
        dpo_loss(*torch.zeros(4, 1), denominator=None, **self.options)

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
        ref = self._reference(target, ref_log_probs, ref_input, ref_weight, ref_bias, needed=True)
        own, ref = (scored.sequences(side, average=False) for side in (scored.tokens.log_probs, ref))
        average = self.options.get("loss_type") == "ipo"
        halves = [half for side in (own, ref) for half in _halves(scored.sequences(side, average))]
        loss = dpo_loss(*halves, denominator=denominator, **self.options)
        with torch.no_grad():
            return LossOutput(loss, _pair_metrics(scored, own, self.options.get("beta", 0.1) * (own - ref)))


class _WithoutReference(_Aligning):
    _average: bool

    def _loss(self, chosen: Tensor, rejected: Tensor, **options: Any) -> Tensor:
        raise NotImplementedError

    def _more_metrics(self, chosen: Tensor, rejected: Tensor) -> dict[str, Tensor]:
        return {}

    def _try_options(self) -> None:
        check_non_negative(alpha=self.options.get("alpha", 1.0))
        self._loss(*torch.zeros(2, 1), nll=None, denominator=None, reduction="mean", **self.options)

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
        own = scored.sequences(scored.tokens.log_probs, self._average)
        nll = -reduced(_halves(scored.tokens.log_probs)[0], "mean", nll_denominator, _halves(scored.mask)[0])
        loss = self._loss(*_halves(own), nll=nll, denominator=denominator, **self.options)
        with torch.no_grad():
            metrics = _pair_metrics(scored, own, self.options.get("beta", 0.1) * own)
            return LossOutput(loss, metrics | {"nll_loss": nll.detach()} | self._more_metrics(*_halves(own)))


class LinearCPOLoss(_WithoutReference):
    """`fusewright.cpo_loss`, with its options and those of `linear_log_probs`."""

    _average, _loss = False, staticmethod(cpo_loss)  # type: ignore[assignment]


class LinearSimPOLoss(_WithoutReference):
    """`fusewright.simpo_loss`, with its options and those of `linear_log_probs`."""

    _average, _loss = True, staticmethod(simpo_loss)  # type: ignore[assignment]


class LinearORPOLoss(_WithoutReference):
    """`fusewright.orpo_loss`, with its options and those of `linear_log_probs`."""

    _average, _loss = True, staticmethod(orpo_loss)  # type: ignore[assignment]

    def _more_metrics(self, chosen: Tensor, rejected: Tensor) -> dict[str, Tensor]:
        gap = log_odds(chosen) - log_odds(rejected)
        parts = {"log_odds_chosen": gap, "log_odds_ratio": nn.functional.logsigmoid(gap)}
        return {name: reduced(part, "mean", None) for name, part in parts.items()}


class LinearKTOLoss(_Aligning):
    """`fusewright.kto_loss`, with its options and those of `linear_log_probs`."""

    def _try_options(self) -> None:
        kto_loss(*torch.zeros(3, 1), kl=0.0, denominator=None, **self.options)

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
        ref = self._reference(target, ref_log_probs, ref_input, ref_weight, ref_bias, needed=True)
        own, ref = (scored.sequences(side, average=False) for side in (scored.tokens.log_probs, ref))
        loss = kto_loss(own, ref, desirable, kl=kl, denominator=denominator, **self.options)
        with torch.no_grad():
            rewards = self.options.get("beta", 0.1) * (own - ref)
            return LossOutput(loss, _reward_metrics(scored, own, rewards, desirable.bool()))


class LinearGRPOLoss(_Aligning):
    """`fusewright.grpo_loss`, with its options and those of `linear_log_probs`."""

    def _try_options(self) -> None:
        zero = torch.zeros(1, 1)
        self._loss(zero, zero, zero, zero, zero, denominator=1)

    def _loss(self, log_probs: Tensor, advantages: Tensor, mask: Tensor, old: Any, ref: Any, denominator: Count) -> Any:
        return grpo_loss(
            log_probs, advantages, mask, old_log_probs=old, ref_log_probs=ref, denominator=denominator,
            return_metrics=True, **self.options,
        )  # fmt: skip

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
        ref = self._reference(target, ref_log_probs, ref_input, ref_weight, ref_bias, needed=False)
        loss, metrics = self._loss(scored.tokens.log_probs, advantages, scored.mask, old_log_probs, ref, denominator)
        with torch.no_grad():
            return LossOutput(loss, metrics | {"entropy": masked_mean(scored.tokens.entropy, scored.mask)})  # type: ignore[arg-type]
