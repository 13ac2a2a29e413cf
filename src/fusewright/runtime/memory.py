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


def held_bytes(device: torch.device) -> int:
    """What tensors and the pools of CUDA graphs hold now. It is 0 on other devices."""
    if device.type != "cuda":
        return 0
    index = torch.cuda.current_device() if device.index is None else device.index
    segments = [one for one in torch.cuda.memory_snapshot() if one["device"] == index]
    return sum(one["total_size" if any(one["segment_pool_id"]) else "allocated_size"] for one in segments)
