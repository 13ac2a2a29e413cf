"""What is particular to `embedding`."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fusewright as fw
from fusewright.ops.case import Draw
from tests.support.heads import grads


@given(st.lists(st.sampled_from([0, 1, 63, 64, 65, 128, 200]), min_size=3, max_size=5), st.sampled_from([None, 1]))
def test_each_row_sums_its_own_tokens_however_the_runs_fall(backend, device, counts, padding):
    draw = Draw(device, torch.float32)
    ids = torch.repeat_interleave(torch.tensor(counts, device=device))
    ids = ids[draw.normal(len(ids)).argsort()].int()
    weight, upstream = draw.leaf(len(counts), 3), draw.normal(len(ids), 3, std=9.0).round()  # exact sums
    y = fw.embedding(ids, weight, padding)
    wanted = torch.zeros_like(weight).index_add_(0, ids, upstream * (ids != (padding or -1))[:, None])
    assert torch.equal(y, weight[ids]) and torch.equal(torch.autograd.grad(y, weight, upstream)[0], wanted)


@pytest.mark.parametrize("shape", [(), (3, 1000)])
def test_a_frequent_ids_16_bit_gradient_does_not_stall(backend, device, shape):
    weight = Draw(device, torch.float16).leaf(4, 8)
    y = fw.embedding(torch.ones(shape, dtype=torch.long, device=device), weight)
    assert y.shape == (*shape, 8) and (grads(y.sum(), weight)[0][1] == y.numel() // 8).all()
