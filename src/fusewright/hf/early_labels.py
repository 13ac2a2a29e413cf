"""Copies a call's labels to the host before its layers run, so that the loss need not wait for those to count them.

The count only chooses whether to gather the counted rows, which pays when over 3% are ignored. So if the loss gets
other labels, it costs time alone. The stack makes the copy, so it needs both `attention=True` and `loss=True`.
"""

import threading
from types import CodeType

import torch
from torch import Tensor

from fusewright.hf.callers import LabelledCall, labelled_frame
from fusewright.runtime.device import may_wait
from fusewright.runtime.dispatch import is_watched


class _Local(threading.local):
    fetched: tuple[tuple[int, CodeType], Tensor, torch.cuda.Event] | None = None
    """The calling frame, the labels on the host, and the event after their copy."""


_local = _Local()


def fetch() -> None:
    _local.fetched = None
    if (frame := labelled_frame()) is None or type(labels := frame.f_locals["labels"]) is not Tensor:
        return
    if labels.is_cuda and labels.dtype is torch.int64 and may_wait(labels) and not is_watched():
        copy, event = labels.to("cpu", non_blocking=True), torch.cuda.Event()
        event.record(torch.cuda.current_stream(labels.device))
        _local.fetched = (id(frame), frame.f_code), copy, event


def counted_share(caller: LabelledCall | None, ignore_index: int) -> float | None:
    """Of that call's labels, if they were fetched. It answers once."""
    fetched, _local.fetched = _local.fetched, None
    if fetched is None or caller is None or fetched[0] != caller[:2] or not fetched[1].numel():
        return None
    fetched[2].synchronize()
    return float((fetched[1].numpy() != ignore_index).mean())
