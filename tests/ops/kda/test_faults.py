"""Inputs on which other implementations of the delta rule have gone wrong."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fusewright as fw
from fusewright.ops.case import Draw
from fusewright.ops.convolution.cases import convolution_case
from fusewright.ops.kda.cases import delta_case
from fusewright.testing.oracle import evaluate, outputs_of, relative_error, upstream_for, widened


@pytest.fixture
def draw(device):
    return Draw(device, torch.float32)


def errors(case, draw, **changes):
    """Relative errors against the recurrence in float64."""
    inputs = case.inputs(draw)
    inputs |= {name: change(inputs[name].detach()).requires_grad_() for name, change in changes.items()}
    upstream = upstream_for(outputs_of(case.function(**inputs, **case.options)), draw)
    exact = evaluate(case.baseline, widened(inputs, torch.float64), case.options, upstream)
    ours = evaluate(case.function, inputs, case.options, upstream)
    assert all(value.isfinite().all() for value in ours.values())
    return {name: relative_error(ours[name], exact[name]) for name in exact}


def test_dt_bias_gradient_is_summed_before_any_rounding(device):
    """The two tokens' gate gradients differ by a thousandth, which bfloat16 cannot hold."""
    ones = torch.ones(2, 1, 1, 1, device=device, dtype=torch.bfloat16)
    state = torch.tensor([1.001, -1.0], device=device).reshape(2, 1, 1, 1)
    for rule, repeats in itertools.product((fw.chunk_kda, fw.fused_recurrent_kda), (1, 2)):
        x, dt_bias = ones.expand(2, repeats, 1, 1), torch.zeros(1, device=device, requires_grad=True)
        options = {"use_gate_in_kernel": True, "dt_bias": dt_bias, "initial_state": state}
        rule(x, x, x, (0 * x).requires_grad_(), 0 * x[..., 0], **options)[0][:, 0].sum().backward()
        assert dt_bias.grad.item() == pytest.approx(-0.25 * 0.001, rel=1e-3)


@pytest.mark.parametrize("decay", [-6.0, -50.0, -1e4, -torch.inf])
@pytest.mark.parametrize("tokens", [16, 70])
def test_strong_decay_does_not_overflow(decay, tokens, draw):
    def every_other(g):
        return g.index_fill(3, torch.arange(0, 16, 2, device=g.device), decay)

    assert max(errors(delta_case(fw.chunk_kda, 1, tokens, 2, 16, state=True), draw, g=every_other).values()) < 1e-5


@pytest.mark.parametrize("rule", [fw.chunk_kda, fw.chunk_gated_delta_rule])
@pytest.mark.parametrize("decay", [-5.0, -12.0])
def test_gate_gradient_under_a_constant_strong_decay(rule, decay, draw):
    assert errors(delta_case(rule, 1, 130, 2, 16), draw, g=lambda g: torch.full_like(g, decay))["gradient of g"] < 1e-5


@pytest.mark.parametrize("run", [16, 64])
@pytest.mark.parametrize("beta", [0.999, 1.9])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_runs_of_identical_keys(run, beta, dtype, device):
    changes = {
        "k": lambda k: k[:, ::run].repeat_interleave(run, 1),
        "g": lambda g: torch.full_like(g, -1e-4),
        "beta": lambda b: torch.full_like(b, beta),
    }
    found = errors(delta_case(fw.chunk_kda, 1, 128, 1, 16), Draw(device, dtype), **changes)
    assert max(found.values()) < (1e-4 if dtype is torch.float32 else 1e-3)


@pytest.mark.parametrize("name", ["g", "k", "v", "beta"])
def test_a_later_token_changes_no_earlier_bit(name, draw):
    case = delta_case(fw.chunk_kda, 1, 100, 2, 16, gate="softplus")
    inputs = {key: value.detach() for key, value in case.inputs(draw).items()}
    before = case.function(**inputs, **case.options)[0]
    for start in (1, 7, 8, 40, 64, 99):
        changed = inputs[name].clone()
        changed[:, start:] += 3
        after = case.function(**inputs | {name: changed}, **case.options)[0]
        assert torch.equal(after[:, :start], before[:, :start]) and not torch.equal(after[:, start], before[:, start])


@pytest.mark.parametrize("rule", [fw.chunk_kda, fw.fused_recurrent_kda])
@pytest.mark.parametrize("tokens", [1, 2, 64])
def test_short_inputs_have_gradients(rule, tokens, draw):
    found = errors(delta_case(rule, 2, tokens, 2, 8, gate="bounded", state=True), draw)
    assert len(found) == 10 and max(found.values()) < 1e-5


@given(lengths=st.lists(st.sampled_from([0, 1, 3, 16, 17, 40]), min_size=3, max_size=7))
def test_any_packing(lengths, draw):
    *bounds, tokens = itertools.accumulate([*lengths[:-2], lengths[-2] + 1, lengths[-1]])
    delta = delta_case(fw.chunk_kda, 1, tokens, 1, 8, gate="softplus", state=True, bounds=tuple(bounds), chunk_size=16)
    convolution = convolution_case(1, tokens, 3, has="bias+state", bounds=tuple(bounds))
    assert max(*errors(delta, draw).values(), *errors(convolution, draw).values()) < 1e-5


@pytest.mark.parametrize(
    "case",
    [
        delta_case(fw.chunk_kda, 1, 12, 1, 8, gate="softplus", state=True, bounds=(2, 2, 9)),
        convolution_case(1, 12, 3, has="bias+state", bounds=(2, 2, 9), activation="silu"),
    ],
    ids=str,
)
def test_padding_may_hold_nan_and_an_empty_sequence_keeps_its_state(case, draw):
    inputs, padding = case.inputs(draw), [0, 1, 9, 10, 11]
    per_token = [name for name in ("q", "k", "v", "g", "beta", "x") if name in inputs]
    for name in per_token:
        inputs[name].detach()[:, padding] = torch.nan
    upstream = upstream_for(outputs_of(case.function(**inputs, **case.options)), draw)
    found = evaluate(case.function, inputs, case.options, upstream)
    assert all(value.isfinite().all() for value in found.values())
    assert not any(found[name][:, padding].any() for name in ["output 0", *(f"gradient of {n}" for n in per_token)])
    assert torch.equal(found["output 1"][0], inputs["initial_state"][0])


@pytest.mark.parametrize("bounds", [None, (0, 0, 20, 32, 70)])
@torch.no_grad()
def test_intermediate_states_are_those_on_entry(bounds, draw):
    case = delta_case(fw.chunk_kda, 1, 70, 2, 8, values=(2, 5), state=True, state_v_first=True, bounds=bounds)
    inputs, wanted = case.inputs(draw), []
    _, _, found = fw.chunk_kda(**inputs, **case.options, chunk_size=16, return_intermediate_states=True)
    for i, (start, end) in enumerate(itertools.pairwise(bounds or (0, 70))):
        for stop in range(start, end, 16):
            prefix = [inputs[name][:, start:stop] for name in ("q", "k", "v", "g", "beta")]
            wanted.append(case.baseline(*prefix, inputs["initial_state"][i : i + 1], **case.options)[1])
    torch.testing.assert_close(found, torch.stack(wanted, 1))


def test_float64_gradients_agree_with_finite_differences():
    case = delta_case(fw.chunk_kda, 1, 19, 1, 2, gate="bounded", state=True, bounds=(0, 18, 19), chunk_size=16)
    inputs = widened(case.inputs(Draw(torch.device("cpu"), torch.float32)), torch.float64)

    def call(*tensors):
        return fw.chunk_kda(**dict(zip(inputs, tensors, strict=True)), **case.options)

    assert torch.autograd.gradcheck(call, tuple(inputs.values()), fast_mode=True)


def test_gated_delta_rule_against_transformers(draw):
    from transformers.models.qwen3_next import modeling_qwen3_next as qwen

    q, k, v, g, beta, state = delta_case(fw.chunk_gated_delta_rule, 2, 70, 2, 16, state=True).inputs(draw).values()
    options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    wanted = qwen.torch_chunk_gated_delta_rule(q, 3 * k, v, g=g, beta=beta, **options)
    torch.testing.assert_close(fw.chunk_gated_delta_rule(q, 3 * k, v, g=g, beta=beta, **options), wanted)
