"""Finds how to call a model, by running it on a few tokens."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.data.rows import IGNORE
from fusewright.runtime.errors import PatchError, first_line
from fusewright.train.objective import Convention, Objective
from fusewright.train.ranks import Ranks, reshard

_FIRST, _SECOND = 11, 13
"""The lengths of the two documents in a row."""


def _distance(found: Tensor, wanted: Tensor) -> float:
    """Of the token that moved most. A short convolution moves only the first few."""
    # A shift of all logits changes no prediction, and is most of bfloat16's error in a model such as GPT-2.
    found, wanted = (logits - logits.mean(-1, keepdim=True) for logits in (found, wanted))
    return float(((found - wanted).norm(dim=-1) / wanted.norm(dim=-1).clamp_min(1e-20)).max())


def _alike(objective: Objective) -> float:
    """Equal shapes repeat their rounding, in any dtype. A document in another place does not."""
    return 2e-3 if objective.dtype is torch.float32 else 0.2


def _logits(objective: Objective, *documents: np.ndarray) -> Tensor:
    positions = np.tile(np.concatenate([np.arange(document.shape[1]) for document in documents]), (2, 1))
    return objective.outputs(objective.inputs(np.concatenate(documents, 1), positions)).logits.float()


def _shifts_labels(objective: Objective, ids: np.ndarray) -> bool:
    """The decoders of translation models do not. Only a loss that shifts them ignores the first label."""
    inputs = objective.inputs(ids, np.indices(ids.shape)[1], ids)
    logits = objective.outputs({"input_ids": inputs["input_ids"]}).logits[:, 0].float()
    losses = []
    for first in (logits.argmax(-1), logits.argmin(-1)):
        labels = F.pad(torch.stack([first, inputs["labels"][:, 1]], 1), (0, ids.shape[1] - 2), value=IGNORE)
        losses.append(float(objective(inputs | {"labels": labels})))
    return abs(losses[0] - losses[1]) < float((logits.amax(-1) - logits.amin(-1)).mean()) / 4


@torch.no_grad()
def _probe(objective: Objective) -> tuple[Convention, str | None]:
    unmoved, alike = 1e-4, _alike(objective)
    random = np.random.RandomState(0)
    low, high = objective.vocabulary // 8, objective.vocabulary // 2  # special tokens sit at the ends
    first, other, second = (random.randint(low, high, (2, n), dtype=np.int64) for n in (_FIRST, _FIRST, _SECOND))

    objective.convention = Convention(None)
    alone = _logits(objective, second, first)[:, :_SECOND]
    if not alone.isfinite().all():
        raise ValueError("the model's logits are not finite before any training; check its weights")
    if _distance(_logits(objective, second, other)[:, :_SECOND], alone) > alike:
        raise ValueError("the model sees later tokens, so it cannot learn to predict them; pass a causal model")
    shifts = _shifts_labels(objective, np.concatenate([first, second], 1))

    for convention in (Convention("boundaries", shifts), Convention("positions", shifts)):
        objective.convention = convention
        try:
            packed, changed = (_logits(objective, before, second)[:, _FIRST:] for before in (first, other))
        except Exception as error:  # models refuse in their own ways
            reason = f"it refuses packed rows ({first_line(error)})"
            continue
        if not _distance(changed, packed) <= unmoved:
            reason = "it carries one document into the next"
        elif not _distance(packed, alone) <= alike:
            reason = "it does not restart its positions for each document"
        else:
            return convention, None
    return Convention(None, shifts), reason


@torch.no_grad()
def check_splitting(objective: Objective, ranks: Ranks) -> None:
    """Raises unless a share of a row gets the logits that it has in the whole, and a loss from `shift_labels`."""
    ids = np.random.RandomState(0).randint(objective.vocabulary // 8, objective.vocabulary // 2, (1, 8 * ranks.parts))
    row, own = (ids, np.indices(ids.shape)[1], ids), ranks.own_tokens(ids.shape[1])
    whole = objective.eval().outputs(objective.inputs(*row)).logits[:, own].float()
    share = objective.share(*row, np.array([ids.shape[1]]), ranks)
    try:
        found = objective.outputs(share).logits.float()
    except PatchError as error:
        raise ValueError(f"{error}; leave out --split-rows") from error
    losses = [float(objective(share | {"shift_labels": ends})) for ends in (whole.argmax(-1), whole.argmin(-1))]
    reshard(objective.model)
    if not all(ranks.each(lambda: _distance(found, whole) <= _alike(objective) and losses[0] < losses[1])):
        raise ValueError("this model takes no sequence_group or shift_labels; leave out --split-rows")


def settle_convention(objective: Objective) -> str | None:
    """Sets `objective.convention`. If documents cannot be packed for this model, says why."""
    objective.eval()
    objective.convention, reason = _probe(objective)
    reshard(objective.model)
    return reason
