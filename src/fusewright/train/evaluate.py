"""The loss on held-out rows."""

import torch

from fusewright.data.corpus import Rows
from fusewright.train.batches import Plan, collate, fetch
from fusewright.train.objective import Objective
from fusewright.train.ranks import Ranks, reshard

_SAMPLE_SHARE, _FEWEST = 50, 32


class Evaluation:
    def __init__(self, rows: Rows, plan: Plan, whole: bool) -> None:
        """Unless `whole`, an even sample: a short run on a large corpus would spend most of its time here."""
        most = max(_FEWEST, plan.steps * plan.batch // _SAMPLE_SHARE)
        count = len(rows) if whole else min(len(rows), most)
        self.rows, self.plan = rows, plan
        self.chosen = [place * len(rows) // count for place in range(count)]

    @torch.no_grad()
    def loss(self, objective: Objective, ranks: Ranks) -> float:
        """The mean over every label, however the rows fall among passes and ranks."""
        objective.eval()
        totals = torch.zeros(2, device=ranks.device)
        together = self.plan.batch // self.plan.accumulate
        for start in range(0, len(self.chosen), together):
            mine = self.chosen[start : start + together][ranks.team :: ranks.teams]
            # Under FSDP2, a rank with no rows left must still take part in the pass.
            batch = collate([fetch(self.rows, place, objective) for place in mine or self.chosen[:1]], objective, ranks)
            weight = batch["labels"] if mine else 0
            totals[0] += objective(batch["inputs"]) * weight
            totals[1] += weight
        reshard(objective.model)
        total, labels = ranks.sum(totals).tolist()
        return total / max(labels, 1)
