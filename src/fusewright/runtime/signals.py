"""The signals that ask a process to stop: Ctrl-C, and the SIGTERM of a scheduler, of Docker or of torchrun."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

STOPS = (signal.SIGINT, signal.SIGTERM)


class Terminated(KeyboardInterrupt):
    """SIGTERM, which unwinds the program as Ctrl-C does."""


@contextmanager
def handling(act: Callable[[int], object], *numbers: int) -> Iterator[None]:
    """Only the main thread can. A signal that is ignored, or handled outside Python, is left so."""
    with ExitStack() as stack:
        for number in numbers if threading.current_thread() is threading.main_thread() else ():
            if (before := signal.getsignal(number)) not in (None, signal.SIG_IGN):
                stack.callback(signal.signal, number, before)
                signal.signal(number, lambda arrived, _: act(arrived))
        yield


def stop(number: int) -> None:
    raise Terminated if number == signal.SIGTERM else KeyboardInterrupt


@contextmanager
def uninterrupted() -> Iterator[None]:
    """A stop that arrives inside takes effect at the end."""
    arrived: list[int] = []
    try:
        with handling(arrived.append, *STOPS):
            yield
    finally:
        if arrived:
            signal.raise_signal(arrived[0])
