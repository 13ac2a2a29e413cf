"""Which rows each step takes. That depends on the seed alone, so a run resumes anywhere, on any number of ranks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusewright.data.corpus import Rows
from fusewright.data.rows import IGNORE
from fusewright.train.objective import Objective, shifted
from fusewright.train.ranks import Ranks

_TRIM = 64
"""Unpacked rows are cut to a multiple of this, so that kernels meet few shapes."""


@dataclass(frozen=True)
class Plan:
    steps: int
    batch: int
    """Rows a step, over all ranks and passes."""
    accumulate: int
    seed: int


def fetch(rows: Rows, index: int, objective: Objective) -> dict[str, Any]:
    """A row, with its `length` if the objective needs more than where its labels end."""
    return rows[index] | ({"length": rows.length(index)} if objective.needs_lengths else {})


def collate(rows: Sequence[dict[str, np.ndarray]], objective: Objective, ranks: Ranks) -> dict[str, Any]:
    """One forward pass: the model's `inputs`, and the counts of `labels` and of `tokens` before the padding."""
    ids, positions, labels = (np.stack([row[key] for row in rows]) for key in ("input_ids", "position_ids", "labels"))
    learned = labels != IGNORE
    lengths = (learned * np.arange(1, ids.shape[1] + 1)).max(1)
    if objective.needs_lengths:
        lengths = np.array([row["length"] for row in rows])
    end = ids.shape[1] if objective.convention.documents else (int(lengths.max()) // _TRIM + 1) * _TRIM
    ids, positions, labels = ids[:, :end], positions[:, :end], labels[:, :end]
    is_split, own = ranks.group is not None, ranks.own_tokens(ids.shape[1])
    labels = shifted(labels) if is_split else labels
    scored = labels[:, own] if is_split else labels[:, 1:]
    if not (count := int((scored != IGNORE).sum())):
        scored[0, 0] = ids[0, 1]  # it gets no weight, but a mean over nothing would be NaN
    arrays = ids, positions, labels, lengths
    inputs = objective.share(*arrays, ranks) if is_split else objective.inputs(*arrays)
    return {"inputs": inputs, "labels": count, "tokens": int((lengths.clip(own.start, own.stop) - own.start).sum())}


class Batches:
    """This rank's forward passes, for the steps after `start`. Each epoch is shuffled, and runs on into the next."""

    def __init__(self, rows: Rows, objective: Objective, plan: Plan, ranks: Ranks, start: int) -> None:
        self.rows, self.objective, self.plan, self.ranks, self.start = rows, objective, plan, ranks, start
        self._epoch, self._order = -1, np.arange(0)

    def __len__(self) -> int:
        return (self.plan.steps - self.start) * self.plan.accumulate

    def __iter__(self) -> Iterator[dict[str, Any]]:
        batch, ranks = self.plan.batch, self.ranks
        size = batch // (ranks.teams * self.plan.accumulate)
        for first in range(self.start * batch + ranks.team * size, self.plan.steps * batch, ranks.teams * size):
            rows = [self._row(place) for place in range(first, first + size)]
            seed = self.plan.seed * 0x9E3779B1 + first + (ranks.index % ranks.parts << 48)
            yield collate(rows, self.objective, ranks) | {"seed": seed % 2**63}

    def _row(self, place: int) -> dict[str, np.ndarray]:
        epoch, place = divmod(place, len(self.rows))
        if epoch != self._epoch:
            # NumPy keeps this generator's stream the same in every version.
            self._epoch, self._order = epoch, np.random.RandomState([self.plan.seed, epoch]).permutation(len(self.rows))
        return fetch(self.rows, int(self._order[place]), self.objective)
