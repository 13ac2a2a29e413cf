"""The attention residual where s - m cancels, and what it keeps for the backward pass."""

import pytest
import torch

import fusewright as fw
from fusewright.ops.case import Draw
from fusewright.ops.residual.cases import plain_attention_residual
from fusewright.testing.oracle import evaluate, relative_error, widened

pytestmark = pytest.mark.usefixtures("triton_backend")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("width", [256, 4104])
@pytest.mark.parametrize("lead", [2, 8])
def test_gradients_keep_their_precision_where_one_source_dominates(lead, width, dtype, device):
    """In every token, one source's score is about `lead` above the others'."""
    draw = Draw(device, dtype)
    sources, query = draw.leaf(4, 8, width), draw.leaf(width, std=width**-0.5)
    with torch.no_grad():
        for token in range(8):
            sources[token % 4, token] += lead * query
    inputs, upstream = {"sources": sources, "query": query}, [draw.leaf(8, width).detach()]
    exact = evaluate(plain_attention_residual, widened(inputs, torch.float64), {}, upstream)
    for name, found in evaluate(fw.attention_residual, inputs, {}, upstream).items():
        assert relative_error(found, exact[name]) < torch.finfo(dtype).eps, name


@pytest.mark.parametrize("width", [256, 4104])
@pytest.mark.parametrize("shared", ["a vector", "a large channel"])
@pytest.mark.parametrize("normed", [False, True])
def test_gradients_keep_their_precision_where_the_sources_resemble_each_other(normed, shared, width, device):
    draw = Draw(device, torch.float16)
    inputs = {"sources": draw.leaf(4, 8, width), "query": draw.leaf(width, std=width**-0.5)}
    inputs |= {"norm_weight": draw.leaf(width, std=0.3, mean=1.0)} if normed else {}
    with torch.no_grad():
        if shared == "a vector":
            inputs["sources"].mul_(0.02).add_(draw.leaf(8, width))
        else:
            inputs["sources"][..., 5] += 2000
    upstream = [draw.leaf(8, width).detach()]
    exact = evaluate(plain_attention_residual, widened(inputs, torch.float64), {}, upstream)
    for name, found in evaluate(fw.attention_residual, inputs, {}, upstream).items():
        assert relative_error(found, exact[name]) < torch.finfo(torch.float16).eps, name


@pytest.mark.parametrize(("width", "copies"), [(4096, 0), (4104, 1)])
def test_only_wide_tokens_keep_their_mixture(width, copies, device):
    draw, saved = Draw(device, torch.float32), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t, lambda t: t):
        fw.attention_residual(draw.leaf(3, 5, width), draw.leaf(width))
    assert saved.count((5, width)) == copies
