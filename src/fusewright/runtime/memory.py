"""Peak tensor memory of a call, on any device."""

import itertools
from collections.abc import Callable

import torch
from torch.profiler import ProfilerActivity, profile

from fusewright.runtime.device import synchronize


def peak_memory(run: Callable[[], object], device: torch.device) -> int | None:
    """The most bytes that tensors held during `run()`, above what they held before. None if the device cannot say."""
    if device.type == "cpu":
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as recording:
            run()
        events = [event for event in recording.profiler.kineto_results.events() if event.name() == "[memory]"]
        events.sort(key=lambda event: event.start_ns())
        return max(itertools.accumulate((event.nbytes() for event in events), initial=0))
    module = torch.get_device_module(device)
    if not hasattr(module, "reset_peak_memory_stats"):
        run()
        return None
    synchronize(device)
    module.reset_peak_memory_stats(device)
    before = module.memory_allocated(device)
    run()
    return int(module.max_memory_allocated(device) - before)
