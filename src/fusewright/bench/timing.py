"""Clocks, and the hardware's limits as measured with them."""

import statistics
import time
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from fusewright.runtime.device import synchronize
from fusewright.runtime.memory import peak_memory

Timed = Callable[[], object]


@cache
def _flush_buffer(device: torch.device) -> Tensor:
    """Five times an H100's L2. No op fills int8, so the profiler can tell the flush from the work."""
    return torch.empty(256 * 2**20, dtype=torch.int8, device=device)


def _seconds(run: Timed, device: torch.device) -> float:
    synchronize(device)
    start = time.perf_counter()
    run()
    synchronize(device)
    return time.perf_counter() - start


def _repeats(run: Timed, device: torch.device, budget: float, least: int = 3) -> int:
    return max(least, min(50, int(budget / _seconds(run, device))))


def wall_ms(run: Timed, device: torch.device, budget: float = 0.5, least: int = 3) -> float:
    """The median over about `budget` seconds. On a GPU: between events, with L2 flushed first."""
    repeats = _repeats(run, device, budget, least)
    if device.type != "cuda":
        return 1000 * statistics.median(_seconds(run, device) for _ in range(repeats))
    pairs = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(repeats)]
    for start, end in pairs:
        _flush_buffer(device).zero_()
        start.record()
        run()
        end.record()
    synchronize(device)
    return float(statistics.median(start.elapsed_time(end) for start, end in pairs))


def kernel_times(run: Timed, device: torch.device, budget: float = 0.1) -> dict[str, float]:
    """The profiler's mean milliseconds a call for each kernel, with L2 flushed first. Empty off CUDA and ROCm."""
    if device.type != "cuda":
        return {}
    repeats = _repeats(run, device, budget)
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as recording:
        for _ in range(repeats):
            _flush_buffer(device).zero_()
            run()
        synchronize(device)
    times: dict[str, float] = {}
    for event in recording.profiler.kineto_results.events():
        if event.device_type() == torch.autograd.DeviceType.CUDA and "FillFunctor<signed char>" not in event.name():
            times[event.name()] = times.get(event.name(), 0.0) + event.duration_ns() / 1e6 / repeats
    return times


def kernel_ms(run: Timed, device: torch.device) -> float | None:
    return sum(kernel_times(run, device).values()) or None


def peak_mib(run: Timed, device: torch.device) -> float | None:
    peak = peak_memory(run, device)
    return None if peak is None else peak / 2**20


def busy_ms(run: Timed, device: torch.device) -> float:
    """The time that one call's kernels and copies take. It is 0 off CUDA and ROCm."""
    if device.type != "cuda":
        return 0.0
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as recording:
        run()
        synchronize(device)
    events = recording.profiler.kineto_results.events()
    return float(sum(one.duration_ns() for one in events if one.device_type() == torch.autograd.DeviceType.CUDA) / 1e6)


def host_us(run: Timed, device: torch.device) -> float:
    """The host's time for one call that it need not wait for: the median of ten runs of 100 calls."""

    def hundred() -> float:
        synchronize(device)
        start = time.perf_counter()
        for _ in range(100):
            run()
        return (time.perf_counter() - start) * 1e4

    return statistics.median(hundred() for _ in range(10))


def measure_limits(device: torch.device, dtype: torch.dtype) -> dict[str, float]:
    """The rates of a large copy, counting reads and writes, and of a large product of random matrices."""
    elements, side = (2**25, 1024) if device.type == "cpu" else (2**29, 8192)
    source = torch.randn(elements, device=device, dtype=dtype)
    target = source.clone()
    a, b = torch.randn(2, side, side, device=device, dtype=dtype)
    a @ b
    return {
        "bytes_per_second": 2 * source.nbytes / wall_ms(lambda: target.copy_(source), device) * 1000,
        "flops_per_second": 2 * side**3 / wall_ms(lambda: a @ b, device) * 1000,
    }
