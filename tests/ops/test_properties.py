"""Random shapes and options against float64."""

import torch
from hypothesis import given
from hypothesis import strategies as st

import fusewright as fw
from fusewright.ops.activation import cases as activation
from fusewright.ops.case import Draw
from fusewright.ops.cross_entropy import cases as losses
from fusewright.ops.norm import cases as norms
from fusewright.ops.rope import cases as rotary
from fusewright.testing.oracle import check

rows = st.integers(1, 70)


@given(st.sampled_from(["rms", "add", "layer"]), rows, st.integers(8, 5000), st.sampled_from([1e-3, 1.0, 1e3]))
def test_norms(backend, device, kind, count, width, std):
    check(norms._case(kind, count, width, std=std), Draw(device, torch.float32))


@given(st.sampled_from([fw.swiglu, fw.geglu]), rows, st.integers(4, 2100), st.booleans())
def test_activations(backend, device, function, count, width, packed):
    check(activation._case(function, count, width, packed=packed), Draw(device, torch.float32))


@given(st.integers(1, 3), st.integers(1, 20), st.integers(1, 9), st.integers(0, 5), st.integers(1, 40), st.data())
def test_rope(backend, device, batch, tokens, q_heads, k_heads, pairs, data):
    options = data.draw(st.fixed_dictionaries({"interleaved": st.booleans(), "half_tables": st.booleans()}))
    size = 2 * pairs + data.draw(st.integers(0, 9))
    case = rotary._case(batch, tokens, (q_heads, k_heads), size, rotary=2 * pairs, table=batch, **options)
    check(case, Draw(device, torch.float32))


@given(
    st.integers(4, 20),
    st.integers(2, 700),
    st.fixed_dictionaries(
        {"reduction": st.sampled_from(["mean", "sum", "none"]), "memory_budget": st.integers(1, 30000)},
        optional={
            "bias": st.just(True),
            "weighted": st.just(True),
            "label_smoothing": st.floats(0.01, 1),
            "z_loss": st.floats(1e-4, 0.1),
            "softcap": st.floats(0.5, 50),
            "logit_scale": st.floats(0.1, 3),
        },
    ),
)
def test_linear_cross_entropy(backend, device, tokens, classes, options):
    check(losses._case(tokens, 16, classes, **options), Draw(device, torch.float32))
