"""Small output heads, for the tests of the losses."""

import torch
from torch.profiler import ProfilerActivity, profile

from fusewright.runtime.memory import peak_memory


def head(draw, tokens=12, hidden=8, classes=50, ignored=0.25):
    return (
        draw.leaf(tokens, hidden),
        draw.leaf(classes, hidden, std=hidden**-0.5),
        draw.labels(tokens, classes, ignored),
    )


def grads(value, *leaves):
    return torch.autograd.grad(value, leaves)


def peak_requested(run, device):
    """`peak_memory` without the slack of CUDA's cached blocks, up to 1 MiB each, which depends on earlier tests."""
    if device.type != "cuda":
        return peak_memory(run, device)
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_stats(device)["requested_bytes.all.current"]
    run()
    return torch.cuda.memory_stats(device)["requested_bytes.all.peak"] - before


def products(loss):
    """The operands' shapes of each matrix product in `loss()` and its backward pass."""
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True, acc_events=True) as recording:
        value = loss()
        value.backward() if value.requires_grad else None
    return [event.input_shapes for event in recording.events() if event.name in ("aten::mm", "aten::addmm_")]
