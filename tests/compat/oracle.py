"""Compares an adapter with a formula in float64."""

import torch


def randn(*shape, scale=1.0):
    """Not contiguous, if it has two dimensions or more."""
    x = torch.randn(shape[::-1]) * scale
    return x.permute(*reversed(range(x.dim())))


def parts(result):
    return [leaf for part in result for leaf in parts(part)] if isinstance(result, tuple | list) else [result]


def close(found, wanted, tolerance=1e-4):
    for one, other in zip(parts(found), parts(wanted), strict=True):
        torch.testing.assert_close(one.double().cpu(), other.double().cpu(), atol=tolerance, rtol=tolerance)


def agree(adapter, formula, *inputs, device, differentiable=1):
    """In every result, and in the gradients of the first `differentiable` ones. The inputs must be left alone."""
    found = []
    for function, where, dtype in ((adapter, device, torch.float32), (formula, "cpu", torch.float64)):
        leaves = [x.to(where, dtype if x.is_floating_point() else x.dtype, copy=True) for x in inputs]
        floats = [x.requires_grad_() for x in leaves if x.is_floating_point()]
        results = parts(function(*leaves))
        total = sum((y.flatten() * torch.linspace(0.5, 2, y.numel()).to(y)).sum() for y in results[:differentiable])
        found.append([results, torch.autograd.grad(total, floats, materialize_grads=True)])
        assert all(torch.equal(leaf.to(x), x) for leaf, x in zip(leaves, inputs, strict=True))
    close(*found)
