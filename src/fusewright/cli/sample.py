"""A data file as the windows that `perplexity` and `quantize` run a model on."""

from collections.abc import Sequence
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from fusewright.data.documents import read_documents
from fusewright.data.encode_answers import answer_tokens
from fusewright.data.examples import stream_examples
from fusewright.data.markers import Markers
from fusewright.data.tally import Tally
from fusewright.data.tokens import token_windows
from fusewright.quant.perplexity import Window

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Sample:
    """With `sft`, a window is one record, and only its answers are scored."""

    def __init__(self, path: Path, column: str | None, sft: bool) -> None:
        """It reads now, so that a fault in the file shows before a model is loaded."""
        self.path, self.sft, self._tally = path, sft, Tally(str(path))
        self._documents: list[Any] = (
            list(stream_examples(path, column, self._tally)) if sft else read_documents(path, column)
        )

    def windows(self, tokenizer: "PreTrainedTokenizerBase", count: int, length: int) -> list[Window]:
        if self.sft:
            records = islice(answer_tokens(self._documents, Markers(tokenizer), length, self._tally), count)
            if not (found := [Window(torch.tensor([ids]), torch.from_numpy(scored)[None]) for ids, scored in records]):
                raise ValueError(f"{self.path} has no answer to score: {'; '.join(self.notes())}")
            return found
        try:
            windows = token_windows(self._documents, tokenizer, count, length)
        except ValueError as error:
            raise ValueError(f"{self.path}: {error}") from error
        if not windows:
            raise ValueError(f"{self.path} holds less than two tokens; pass a longer text")
        return list(map(Window, windows))

    def records(self, tokenizer: "PreTrainedTokenizerBase", count: int, length: int) -> list[Window]:
        """As `windows`, but no two documents share one."""
        if self.sft:
            return self.windows(tokenizer, count, length)
        parts = (token_windows([document], tokenizer, count, length) for document in self._documents)
        return list(map(Window, islice(chain.from_iterable(parts), count))) or self.windows(tokenizer, count, length)

    def notes(self) -> list[str]:
        """The records that were dropped or cut."""
        return self._tally.event_lines()

    def describe(self, windows: Sequence[Window], scoring: bool = True) -> str:
        count, answers = len(windows), self.sft and scoring
        tokens = sum(int(scored.sum()) if answers and scored is not None else ids.numel() for ids, scored in windows)
        unit = "record" if self.sft else "window"
        return f"{tokens:,} {'answer ' * answers}tokens of {self.path.name} in {count} {unit}{'s' * (count != 1)}"
