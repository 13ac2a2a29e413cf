"""The routers' balancing loss of rows that are split over ranks.

It is a product of two means over all tokens, so no sum of the ranks' own losses gives it. A model calls its
`load_balancing_loss_func` after the stack has returned, out of any patched module's reach. So that function is wrapped,
and acts as before on all logits but those that a split stack has marked.
"""

import importlib
import inspect
import sys
from collections.abc import Callable
from functools import cache, lru_cache, wraps
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fusewright.hf import probe
from fusewright.ops.split import Split
from fusewright.runtime.errors import PatchError

_FUNCTION = "load_balancing_loss_func"
_REFUSAL = "this model's balancing loss cannot be split over ranks; set output_router_logits=False"


class _Shares(tuple[Tensor, ...]):
    """Each layer's router logits, of one rank's tokens."""

    split: Split | None = None
    is_summed = False
    """Whether the ranks' losses are added up, and not averaged."""


def _loss(logits: tuple[Tensor, ...], top_k: int, mask: Tensor | None, split: Split) -> Tensor:
    """Experts times the sum, over them, of each one's share of the choices times its mean probability."""
    (tokens, experts), device = logits[0].shape, logits[0].device
    real = torch.ones(tokens, device=device) if mask is None else mask.to(device, torch.float32).flatten()
    chosen, likely = real.new_zeros(experts), real.new_zeros(experts)
    for layer in logits:
        probabilities = layer.to(device).softmax(-1)
        chosen = chosen.index_add(0, probabilities.topk(top_k).indices.flatten(), real.repeat_interleave(top_k))
        likely = likely + (probabilities.float() * real[:, None]).sum(0)
    chosen, likely = split.gathered(torch.stack([chosen, likely])).sum(0)
    return experts * (chosen * likely).sum() / (chosen.sum() / top_k) ** 2


@cache
def _is_the_usual(stock: Callable[..., Any]) -> bool:
    with probe.sandbox():
        logits, mask = (torch.randn(6, 4), torch.randn(6, 4)), torch.tensor([[1, 1, 1], [1, 0, 0]])
        try:
            found = stock(logits, num_experts=4, top_k=2, attention_mask=mask)
        except Exception:  # the model's own code, on inputs it was not written for
            return False
        return probe.close(found, _loss(logits, 2, mask, Split.of(None, mask)))


def _over_ranks(stock: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(stock)
    def balance(*args: Any, **kwargs: Any) -> Any:
        logits = next(iter((*args, *kwargs.values())), None)
        if not isinstance(logits, _Shares) or logits.split is None:
            return stock(*args, **kwargs)
        if not _is_the_usual(stock):
            raise PatchError(_REFUSAL)
        (call := inspect.signature(stock).bind(*args, **kwargs)).apply_defaults()
        loss = _loss(logits, call.arguments["top_k"], call.arguments["attention_mask"], logits.split)
        return loss / logits.split.ranks if logits.is_summed else loss

    return balance


@lru_cache(maxsize=1)
def _wrap_everywhere(modules: int) -> None:
    """Again whenever the number of `modules` has changed. A model's head may have imported the function by its name."""
    for module in list(sys.modules.values()):
        function = vars(module).get(_FUNCTION) if type(module) is ModuleType else None
        if inspect.isfunction(function) and function.__globals__ is not globals():
            setattr(module, _FUNCTION, _over_ranks(function))


def marked(result: Any, group: Any, asked: dict[str, Any]) -> Any:
    """A stack's result, with a mark on its router logits if it has some. `asked` holds the user's arguments."""
    if not getattr(result, "router_logits", None):
        return result
    if group is None:
        raise PatchError(_REFUSAL)
    importlib.import_module("transformers.models.mixtral.modeling_mixtral")  # TRL takes its function for every model
    _wrap_everywhere(len(sys.modules))
    result.router_logits = shares = _Shares(result.router_logits)
    shares.split = Split.of(group, shares[0][None])
    # With this count a rank's loss is its part of the whole. Without, it is a mean, which the caller weights.
    shares.is_summed = asked.get("num_items_in_batch") is not None
    return result
