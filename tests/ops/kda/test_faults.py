"""Inputs on which other implementations of the delta rule have gone wrong, on every backend."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fusewright as fw
from fusewright.ops.case import Draw
from fusewright.ops.kda.cases import delta_case
from fusewright.testing.oracle import evaluate, outputs_of, relative_error, upstream_for, widened


def errors(case, draw, **changes):
    """Relative errors against the recurrence in float64."""
    inputs = case.inputs(draw)
    inputs |= {name: change(inputs[name].detach()).requires_grad_() for name, change in changes.items()}
    upstream = upstream_for(outputs_of(case.baseline(**inputs, **case.options)), draw)
    exact = evaluate(case.baseline, widened(inputs, torch.float64), case.options, upstream)
    ours = evaluate(case.function, inputs, case.options, upstream)
    assert all(value.isfinite().all() for value in ours.values())
    return {name: relative_error(ours[name], exact[name]) for name in exact}


def assert_within_tolerance(case, draw, **changes):
    found = errors(case, draw, **changes)
    assert all(error <= case.tolerance(name, draw.dtype) for name, error in found.items()), found
    return found


@pytest.mark.parametrize("rule", [fw.chunk_kda, fw.fused_recurrent_kda])
def test_dt_bias_gradient_is_summed_before_any_rounding(rule, kit):
    """Two tokens' gate gradients are opposite but for a thousandth, which bfloat16 cannot hold.

    Each is 1 or -1 times the decay and the gate's slope. The second's raw gate is a little larger. That moves its
    slope, but its decay too little to outlive rounding.
    """
    device, dtype, size = kit.draw.device, kit.draw.dtype, kit.size
    first = torch.eye(size, device=device, dtype=dtype)[0].expand(2, 1, 1, size)
    raw = torch.tensor([0, 2**-9], device=device, dtype=torch.bfloat16).reshape(2, 1, 1, 1).expand(2, 1, 1, size)
    state = torch.tensor([1.0, -1.0], device=device).reshape(2, 1, 1, 1) * torch.eye(size, device=device)
    dt_bias = torch.full([size], -16.0, device=device, requires_grad=True)
    options = {"use_gate_in_kernel": True, "use_qk_l2norm_in_kernel": True, "scale": 1.0, "initial_state": state}
    rule(first, first, first, raw.requires_grad_(), 0 * first[..., 0], dt_bias=dt_bias, **options)[0].sum().backward()
    slopes = torch.tensor([-16, -16 + 2**-9], dtype=torch.float64).sigmoid()
    assert dt_bias.grad.dtype is torch.float32
    assert dt_bias.grad[0].item() == pytest.approx(float(slopes[1] - slopes[0]), rel=0.01, abs=0)


@pytest.mark.parametrize("decay", [-6.0, -50.0, -torch.inf])
def test_strong_decay_does_not_overflow(decay, kit):
    def every_other(g):
        return g.index_fill(3, torch.arange(0, kit.size, 2, device=g.device), decay)

    assert_within_tolerance(kit.case(fw.chunk_kda, 1, 70, state=True), kit.draw, g=every_other)


@pytest.mark.parametrize("gate", ["softplus", "bounded"])
def test_raw_gates_of_any_size(gate, kit):
    changes = {"g": lambda g: 8 * g, "A_log": lambda a: a + 2}
    assert_within_tolerance(kit.case(fw.chunk_kda, 1, 70, gate=gate, state=True), kit.draw, **changes)


def test_a_bounded_gate_at_its_bound(kit):
    case = kit.case(fw.chunk_kda, 1, 70, gate="bounded", state=True)
    assert_within_tolerance(case, kit.draw, dt_bias=lambda bias: bias + 8)


def test_a_decay_that_is_nearly_none(kit):
    case = kit.case(fw.chunk_kda, 1, 70, gate="softplus", state=True)
    assert_within_tolerance(case, kit.draw, dt_bias=lambda bias: bias - 17)


def test_long_keys_with_a_small_beta_and_no_l2norm(kit):
    case = kit.case(fw.chunk_kda, 1, 70, state=True, use_qk_l2norm_in_kernel=False)
    assert_within_tolerance(case, kit.draw, k=lambda k: 512 * k, beta=lambda beta: beta / 512**2)


@pytest.mark.parametrize("rule", [fw.chunk_kda, fw.chunk_gated_delta_rule])
@pytest.mark.parametrize("decay", [-5.0, -12.0])
def test_gate_gradient_under_a_constant_strong_decay(rule, decay, kit):
    assert_within_tolerance(kit.case(rule, 1, 70, state=True), kit.draw, g=lambda g: torch.full_like(g, decay))


def identical_keys(run, beta):
    return {
        "k": lambda k: k[:, ::run].repeat_interleave(run, 1),
        "g": lambda g: torch.full_like(g, -1e-4),
        "beta": lambda b: torch.full_like(b, beta),
    }


@pytest.mark.parametrize(("run", "beta"), [(16, 0.999), (64, 0.999), (64, 1.9)])
def test_runs_of_identical_keys(run, beta, kit):
    """Neighbouring tokens' terms nearly cancel here, which magnifies rounding, so the limits are this test's own."""
    found = errors(kit.case(fw.chunk_kda, 1, 128, state=True), kit.draw, **identical_keys(run, beta))
    assert max(found.values()) < (1e-4 if kit.exact else 0.1), found
    assert found["output 0"] < 0.03 or beta > 1


@pytest.mark.parametrize("beta", [0.999, 1.9])
def test_identical_keys_in_float16(beta, backend, device):
    """The kernels invert in float16. Taking X as a product with the whole inverse would leave o an error of 0.08."""
    found = errors(delta_case(fw.chunk_kda, 1, 128, 1, 64), Draw(device, torch.float16), **identical_keys(64, beta))
    assert max(found.values()) < (1e-3 if backend == "torch" else 0.05) and found["output 0"] < 0.02


@pytest.mark.parametrize(
    ("rule", "gate"), [(fw.chunk_kda, "softplus"), (fw.chunk_kda, "bounded"), (fw.chunk_gated_delta_rule, "softplus")]
)
def test_a_later_token_changes_no_earlier_bit(rule, gate, kit):
    case = kit.case(rule, 1, 70, gate=gate, state=True)
    inputs = {key: value.detach() for key, value in case.inputs(kit.draw).items()}
    before = case.function(**inputs, **case.options)[0]
    for start in (1, 7, 8, 40, 64, 69):
        changed = {name: inputs[name].clone() for name in ("g", "k", "v", "beta")}
        for x in changed.values():
            x[:, start:] += 3
        after = case.function(**inputs | changed, **case.options)[0]
        assert torch.equal(after[:, :start], before[:, :start]) and not torch.equal(after[:, start], before[:, start])


@pytest.mark.parametrize("rule", [fw.chunk_kda, fw.fused_recurrent_kda])
@pytest.mark.parametrize("tokens", [1, 64])
def test_short_inputs_have_gradients(rule, tokens, kit):
    assert len(assert_within_tolerance(kit.case(rule, 2, tokens, gate="bounded", state=True), kit.draw)) == 10


@settings(max_examples=5)
@given(lengths=st.lists(st.sampled_from([0, 1, 3, 17, 64, 65]), min_size=3, max_size=6))
def test_any_packing(lengths, kit):
    *bounds, tokens = itertools.accumulate([*lengths[:-2], lengths[-2] + 1, lengths[-1]])
    assert_within_tolerance(kit.case(fw.chunk_kda, 1, tokens, gate="softplus", state=True, bounds=bounds), kit.draw)


@pytest.mark.parametrize("rule", [fw.chunk_kda, fw.chunk_gated_delta_rule])
def test_padding_may_hold_nan_and_an_empty_sequence_keeps_its_state(rule, kit):
    case = kit.case(rule, 1, 12, gate="softplus", state=True, bounds=(2, 2, 9))
    inputs, padding, per_token = case.inputs(kit.draw), [0, 1, 9, 10, 11], ("q", "k", "v", "g", "beta")
    for name in per_token:
        inputs[name].detach()[:, padding] = torch.nan
    upstream = upstream_for(outputs_of(case.function(**inputs, **case.options)), kit.draw)
    upstream[0][:, padding] = torch.nan
    found = evaluate(case.function, inputs, case.options, upstream)
    assert all(value.isfinite().all() for value in found.values())
    assert not any(found[name][:, padding].any() for name in ["output 0", *(f"gradient of {n}" for n in per_token)])
    assert torch.equal(found["output 1"][0], inputs["initial_state"][0])


def test_rows_of_zeros(kit):
    """A masked token's q, k and v are zero, where l2norm's slope is a thousand. Other tokens have no beta."""

    def masked(x):
        return x.index_fill(1, torch.arange(3, 20, device=x.device), 0)

    changes = {"q": masked, "k": masked, "v": masked, "beta": lambda beta: masked(beta.flip(1)).flip(1)}
    assert_within_tolerance(kit.case(fw.chunk_kda, 1, 40, state=True), kit.draw, **changes)


@pytest.mark.parametrize("bounds", [None, (0, 0, 20, 64, 140)])
@torch.no_grad()
def test_intermediate_states_are_those_on_entry(bounds, kit):
    case = kit.case(fw.chunk_kda, 1, 140, state=True, state_v_first=True, bounds=bounds)
    inputs, wanted = case.inputs(kit.draw), []
    _, _, found = fw.chunk_kda(**inputs, **case.options, return_intermediate_states=True)
    for i, (start, end) in enumerate(itertools.pairwise(bounds or (0, 140))):
        for stop in range(start, end, 64):
            prefix = [inputs[name][:, start:stop] for name in ("q", "k", "v", "g", "beta")]
            wanted.append(case.baseline(*prefix, inputs["initial_state"][i : i + 1], **case.options)[1])
    assert found.shape == torch.stack(wanted, 1).shape and found.dtype is kit.draw.dtype
    assert relative_error(found, torch.stack(wanted, 1)) < case.tolerance("output", kit.draw.dtype)


def test_float64_gradients_agree_with_finite_differences():
    case = delta_case(fw.chunk_kda, 1, 19, 1, 2, gate="bounded", state=True, bounds=(0, 18, 19), chunk_size=16)
    inputs = widened(case.inputs(Draw(torch.device("cpu"), torch.float32)), torch.float64)

    def call(*tensors):
        return fw.chunk_kda(**dict(zip(inputs, tensors, strict=True)), **case.options)

    assert torch.autograd.gradcheck(call, tuple(inputs.values()), fast_mode=True)


def test_gated_delta_rule_against_transformers(device):
    from transformers.models.qwen3_next import modeling_qwen3_next as qwen

    case = delta_case(fw.chunk_gated_delta_rule, 2, 70, 2, 16, state=True)
    q, k, v, g, beta, state = case.inputs(Draw(device, torch.float32)).values()
    options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    wanted = qwen.torch_chunk_gated_delta_rule(q, 3 * k, v, g=g, beta=beta, **options)
    torch.testing.assert_close(fw.chunk_gated_delta_rule(q, 3 * k, v, g=g, beta=beta, **options), wanted)
