"""How a corpus is laid out in rows."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    tokens: int  # The length of a row.
    sft: bool = False
    column: str | None = None
    pack: bool = True  # If not, each document or piece has its own row, for models that cannot keep them apart.
    held_out: float = 0.01  # The share kept for evaluation.

    def __post_init__(self) -> None:
        if self.tokens < 2:
            raise ValueError(f"a row of {self.tokens} token(s) leaves nothing to predict; make it at least 2")
        if not 0 <= self.held_out < 1:
            raise ValueError(f"the held-out share is {self.held_out}; make it at least 0 and less than 1")
