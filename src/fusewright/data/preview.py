"""The first document of a corpus, decoded from its stored tokens for the user to check."""

import re
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fusewright.data.spool import DOCUMENT, PROMPT, TOKEN

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_MOST_TOKENS, _MOST_RUNS = 1 << 15, 6
_EDGE, _EDGE_LINES = 240, 6
"""What is shown of each end of a long run."""


def _shortened(text: str) -> str:
    head = "\n".join(text[:_EDGE].split("\n")[:_EDGE_LINES])
    tail = "\n".join(text[-_EDGE:].split("\n")[-_EDGE_LINES:])
    text = text if len(text) <= len(head) + len(tail) + 20 else f"{head} [...] {tail}"
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda control: ascii(control[0])[1:-1], text)


def first_document(tokens: Path, table: Path, tokenizer: "PreTrainedTokenizerBase") -> str:
    length = int(np.fromfile(table, DOCUMENT, 1)["length"][0])
    stored = np.fromfile(tokens, TOKEN, min(length, _MOST_TOKENS)).tolist()
    runs = []
    for trained, run in groupby(stored, lambda token: token < PROMPT):
        text = _shortened(tokenizer.decode([token % PROMPT for token in run], clean_up_tokenization_spaces=False))
        runs.append(f"«{text}»" if trained else text)
    return "".join(runs[:_MOST_RUNS]) + " [...]" * (len(runs) > _MOST_RUNS + 1 or length > _MOST_TOKENS)
