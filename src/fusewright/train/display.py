"""What a run shows: a live bar on a terminal, and plain lines when piped."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from fusewright.train.log import Entry

_SECONDS_A_LINE = 10


def _figures(entry: Entry) -> list[str]:
    return [
        form.format(value)
        for form, value in (
            ("loss {:.4f}", entry.loss),
            ("{:,.0f} tokens/s", entry.tokens_per_second),
            ("peak {:.1f} GiB", entry.peak_memory_bytes and entry.peak_memory_bytes / 2**30),
        )
        if value is not None
    ]


class Display:
    def __init__(self, console: Console) -> None:
        self.console = console
        self._last_line = -math.inf

    def say(self, text: str) -> None:
        self.console.print(text, soft_wrap=True)
        self._last_line = time.monotonic()

    @contextmanager
    def tokenising(self, name: str) -> Iterator[Callable[[float], None]]:
        """Yields a function that takes the share done."""
        with self._bar(f"Tokenising {name}", 1, 0) as bar:

            def show(share: float) -> None:
                bar.update(bar.task_ids[0], completed=share)
                if self._line_is_due():
                    self.say(f"Tokenising {name}: {share:.0%}")

            yield show

    @contextmanager
    def training(self, start: int, steps: int) -> Iterator[Callable[[Entry], None]]:
        with self._bar(f"step {start}/{steps}", steps, start) as bar:

            def show(entry: Entry) -> None:
                text = "  ".join([f"step {entry.step:>{len(str(steps))}}/{steps}", *_figures(entry)])
                bar.update(bar.task_ids[0], completed=entry.step, description=text)
                if entry.held_out_loss is not None:
                    self.say(f"{text}  held-out loss {entry.held_out_loss:.4f}")
                elif entry.step in (start + 1, steps) or self._line_is_due():
                    self.say(text)

            yield show

    def _line_is_due(self) -> bool:
        return not self.console.is_terminal and time.monotonic() - self._last_line >= _SECONDS_A_LINE

    def _bar(self, text: str, total: int, done: int) -> Progress:
        bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TimeRemainingColumn(),
            console=self.console,
            transient=True,
            refresh_per_second=2,
            speed_estimate_period=600,
            disable=not self.console.is_terminal or self.console.quiet,
        )
        bar.add_task(text, total=total, completed=done)
        return bar
