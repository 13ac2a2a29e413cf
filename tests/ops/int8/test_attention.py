"""What the case table leaves out of `int8_attention`, and the step that writes its cache."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fusewright as fw
from fusewright.ops.case import Draw
from fusewright.ops.int8 import oracle
from fusewright.ops.int8.attention.api import APPEND
from fusewright.ops.int8.attention.cases import attention_case
from fusewright.testing.oracle import check_inference

pytestmark = pytest.mark.parametrize("backend", ["torch", "triton"], indirect=True)


@given(
    batch=st.integers(0, 3),
    group=st.integers(1, 3),
    tokens=st.integers(0, 20),
    keys=st.integers(0, 150),
    has=st.sampled_from(["", "ragged", "mask", "ragged+bias", "static+ragged"]),
    causal=st.booleans(),
)
def test_any_shape(backend, device, batch, group, tokens, keys, has, causal):
    case = attention_case(batch, 2 * group, 2, tokens, keys, 20, has=has, causal=causal)
    assert check_inference(case, Draw(device, torch.float32)) <= 1


@pytest.mark.parametrize("tokens", [1, 12])
def test_unused_slots_are_not_read_and_an_empty_sequence_gives_zeros(backend, device, tokens):
    inputs = attention_case(3, 2, 1, tokens, 280, 16, has="ragged").inputs(Draw(device, torch.float32))
    wanted = fw.int8_attention(**inputs, causal=True)
    slot = torch.arange(280, device=device)
    unused = (slot < inputs["starts"][:, None, None]) | (slot >= inputs["lengths"][:, None, None])
    for name in ("k_scale", "v_scale"):
        inputs[name].masked_fill_(unused, torch.nan)
    assert torch.equal(fw.int8_attention(**inputs, causal=True), wanted)
    assert wanted[:2].any() and not wanted[2].any()


def test_bounds_outside_the_cache_are_cut_to_it(backend, device):
    inputs = attention_case(2, 2, 1, 3, 40, 16).inputs(Draw(device, torch.float32))
    bounds = {"starts": torch.tensor([-5, 2**40], device=device), "lengths": torch.tensor([2**40], device=device)}
    found = fw.int8_attention(**inputs, **bounds, causal=True)
    assert oracle.attention(found[:1], **{name: x[:1] for name, x in inputs.items()}, causal=True) <= 1
    assert not found[1].any()


def test_huge_logits_and_tiny_values(backend, dtype, device):
    inputs = attention_case(1, 2, 1, 2, 300, 16).inputs(Draw(device, dtype))
    inputs["q"], inputs["v_scale"] = inputs["q"].round(), inputs["v_scale"] * 1e-5
    inputs["k_scale"], inputs["mask"] = 2.0**10, torch.zeros(300, dtype=dtype, device=device)
    inputs["mask"][:200] = torch.finfo(dtype).min
    assert oracle.attention(fw.int8_attention(**inputs), **inputs) <= 1


def test_nan_stays_in_its_query(backend, device):
    inputs = attention_case(1, 2, 1, 3, 300, 16).inputs(Draw(device, torch.float32))
    inputs["q"][0, 1, 2, 0] = torch.nan
    assert fw.int8_attention(**inputs).isnan().any(3).nonzero().tolist() == [[0, 1, 2]]


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("stored", [torch.int8, torch.float32])
def test_append_writes_its_slots_and_no_other(backend, device, on_device, stored):
    draw = Draw(device, torch.float32)
    new = [draw.normal(2, 3, 5, size).transpose(1, 2) for size in (24, 8)]
    values = [torch.full((2, 5, 9, size), 7, dtype=stored, device=device) for size in (24, 8)]
    scales = [torch.full((2, 5, 9), 7.0, device=device) if stored is torch.int8 else None for _ in new]
    if on_device:
        APPEND(*new, *values, *scales, torch.tensor([4], device=device))
    else:
        APPEND(*new, *[None if x is None else x[:, :, 4:] for x in values + scales], None)
    for x, value, scale in zip(new, values, scales, strict=True):
        if scale is None:
            assert torch.equal(value[:, :, 4:7], x)
        else:
            assert oracle.producer(lambda x: x)((value[:, :, 4:7], scale[:, :, 4:7]), x=x) <= 1
        assert all((y[:, :, [0, 1, 2, 3, 7, 8]] == 7).all() for y in (value, scale) if y is not None)
