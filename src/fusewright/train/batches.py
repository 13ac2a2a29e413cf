"""Which rows each step takes. That depends on the seed alone, so a run resumes anywhere, on any number of ranks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusewright.data.rows import IGNORE
from fusewright.train.objective import Objective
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


def fetch(rows: Any, index: int, objective: Objective) -> dict[str, Any]:
    """A row, with its `length` if the objective needs more than where its labels end."""
    return rows[index] | ({"length": rows.length(index)} if objective.needs_lengths else {})


def collate(rows: Sequence[dict[str, np.ndarray]], objective: Objective) -> dict[str, Any]:
    """One forward pass: the model's `inputs`, and the counts of `labels` and of `tokens` before the padding."""
    ids, positions, labels = (np.stack([row[key] for row in rows]) for key in ("input_ids", "position_ids", "labels"))
    learned = labels != IGNORE
    lengths = (learned * np.arange(1, ids.shape[1] + 1)).max(1)
    if objective.needs_lengths:
        lengths = np.array([row["length"] for row in rows])
    if not (count := int(learned[:, 1:].sum())):
        labels[0, 1] = ids[0, 1]  # it gets no weight, but a mean over nothing would be NaN
    end = None if objective.convention.documents else (int(lengths.max()) // _TRIM + 1) * _TRIM
    inputs = objective.inputs(ids[:, :end], positions[:, :end], labels[:, :end], lengths)
    return {"inputs": inputs, "labels": count, "tokens": int(lengths.sum())}


class Batches:
    """This rank's forward passes, for the steps after `start`. Each epoch is shuffled, and runs on into the next."""

    def __init__(self, rows: Any, objective: Objective, plan: Plan, ranks: Ranks, start: int) -> None:
        self.rows, self.objective, self.plan, self.ranks, self.start = rows, objective, plan, ranks, start
        self._epoch, self._order = -1, np.arange(0)

    def __len__(self) -> int:
        return (self.plan.steps - self.start) * self.plan.accumulate

    def __iter__(self) -> Iterator[dict[str, Any]]:
        batch = self.plan.batch
        size = batch // (self.ranks.count * self.plan.accumulate)
        for first in range(
            self.start * batch + self.ranks.index * size, self.plan.steps * batch, self.ranks.count * size
        ):
            rows = [self._row(place) for place in range(first, first + size)]
            yield collate(rows, self.objective) | {"seed": (self.plan.seed * 0x9E3779B1 + first) % 2**63}

    def _row(self, place: int) -> dict[str, np.ndarray]:
        epoch, place = divmod(place, len(self.rows))
        if epoch != self._epoch:
            # NumPy keeps this generator's stream the same in every version.
            self._epoch, self._order = epoch, np.random.RandomState([self.plan.seed, epoch]).permutation(len(self.rows))
        return fetch(self.rows, int(self._order[place]), self.objective)
