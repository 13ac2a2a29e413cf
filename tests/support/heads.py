"""Small output heads, for the tests of the losses."""

import torch
from torch.profiler import ProfilerActivity, profile


def head(draw, tokens=12, hidden=8, classes=50, ignored=0.25):
    return (
        draw.leaf(tokens, hidden),
        draw.leaf(classes, hidden, std=hidden**-0.5),
        draw.labels(tokens, classes, ignored),
    )


def grads(value, *leaves):
    return torch.autograd.grad(value, leaves)


def products(loss):
    """The operands' shapes of each matrix product in `loss()` and its backward pass."""
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True, acc_events=True) as recording:
        value = loss()
        value.backward() if value.requires_grad else None
    return [event.input_shapes for event in recording.events() if event.name in ("aten::mm", "aten::addmm_")]
