"""Linear layers that share one autograd node, against the same layers called in turn."""

from functools import partial

import pytest
import torch
from torch import nn

from fusewright.models.joined import run_joined


def mix(q, k, v, x, twist):
    y = q(x).clamp_(-1, 1)
    with torch.autocast("cpu", enabled=twist == "autocast"):
        y = y * k(2 * x if twist == "another input" else x)
    value = 0 if twist == "unused" else v(x)
    if twist == "raises":
        raise KeyError(twist)
    return y + (value.mul_(2) * v(x) if twist == "twice" else value)


@pytest.mark.parametrize("twist", [None, "another input", "unused", "twice", "autocast"])
@pytest.mark.parametrize("frozen", [False, True])
def test_whatever_the_call_does(twist, frozen):
    layers = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8, bias=False).requires_grad_(not frozen), nn.Linear(8, 8)])
    x = torch.randn(2, 5, 8, requires_grad=True)
    leaves, call = [x, *(one for one in layers.parameters() if one.requires_grad)], partial(mix, *layers, x)
    results = run_joined(layers, x, partial(call, twist)), call(twist)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), leaves, allow_unused=True) for y in results))
    with pytest.raises(KeyError):
        run_joined(layers, x, partial(call, "raises"))
    assert not any("forward" in vars(layer) for layer in layers)
