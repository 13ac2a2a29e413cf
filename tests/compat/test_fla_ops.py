"""FLA's delta rules, modules and layer, against token-by-token formulas in float64."""

import pytest
import torch
import torch.nn.functional as F

from fusewright.compat.fla.layers import KimiDeltaAttention
from fusewright.compat.fla.modules import FusedRMSNormGated, ShortConvolution
from fusewright.compat.fla.modules.causal_conv1d import causal_conv1d
from fusewright.compat.fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from fusewright.compat.fla.ops.kda import chunk_kda, fused_recurrent_kda
from tests.compat.oracle import agree, close, randn


def recurrence(q, k, v, g, beta, state, scale):
    outputs = []
    for t in range(q.shape[1]):
        state = state * g[:, t, :, :, None].exp()
        error = v[:, t] - torch.einsum("bhk,bhkv->bhv", k[:, t], state)
        state = state + torch.einsum("bh,bhk,bhv->bhkv", beta[:, t], k[:, t], error)
        outputs.append(scale * torch.einsum("bhk,bhkv->bhv", q[:, t], state))
    return torch.stack(outputs, 1), state


def unit(x):
    return x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt()


def convolve(x, weight, bias=None):
    return F.silu(F.conv1d(F.pad(x.mT, (weight.shape[-1] - 1, 0)), weight, bias, groups=x.shape[2])).mT


def inputs(batch=2, tokens=70, gate=(8,)):
    q, k, v = (randn(batch, tokens, 2, size) for size in (8, 8, 4))
    return q, k, v, randn(batch, tokens, 2, *gate), randn(batch, tokens, 2), randn(batch, 2, 8, 4)


@pytest.mark.parametrize(
    "call",
    [
        lambda q, k, v, g, b, s, a, d: chunk_kda(q, k, v, g, b, 0.5, s, True, True, True, True, A_log=a, dt_bias=d),
        lambda q, k, v, g, b, s, a, d: fused_recurrent_kda(q, k, v, g, b, a, d, 0.5, s, True, True, True, True),
    ],
    ids=["chunk", "recurrent"],
)
def test_kda_takes_flas_order(call, device):
    def formula(q, k, v, g, beta, state, a_log, dt_bias):
        g = -a_log.exp()[:, None] * F.softplus(g + dt_bias.view(2, 8))
        return recurrence(unit(q), unit(k), v, g, beta.sigmoid(), state, 0.5)

    agree(call, formula, *inputs(), randn(2), randn(16), device=device, differentiable=2)


@pytest.mark.parametrize("function", [chunk_kda, fused_recurrent_kda])
def test_kda_with_packed_sequences_and_keywords_that_have_no_effect(function, device):
    q, k, v, g, beta, _ = inputs(1, 9)
    tensors, states = (q, unit(k), v, -g.abs(), beta.sigmoid()), randn(3, 2, 8, 4)
    idle = dict(A_log=torch.ones(2), lower_bound=-1.0, safe_gate=True, disable_recompute=True, chunk_size=32)
    found = function(
        *(x.to(device) for x in tensors), initial_state=states.mT.to(device), output_final_state=True,
        state_v_first=True, cu_seqlens=torch.tensor([0, 4, 4, 9], device=device), **idle,
    )  # fmt: skip
    first, last = (
        recurrence(*(x[:, span].double() for x in tensors), state[None].double(), 8**-0.5)
        for span, state in ((slice(4), states[0]), (slice(4, 9), states[2]))
    )
    close(found, (torch.cat([first[0], last[0]], 1), torch.cat([first[1], states[1:2], last[1]]).mT))


@pytest.mark.parametrize(
    "call",
    [
        lambda q, k, v, g, b, s: chunk_gated_delta_rule(q, k, v, -g.exp(), b, 0.5, s, True, True, True),
        lambda q, k, v, g, b, s: fused_recurrent_gated_delta_rule(
            q, k, v, -g.exp(), None, None, b.sigmoid(), 0.5, s, True, True
        ),
    ],
    ids=["chunk", "recurrent"],
)
def test_the_gated_delta_rule_takes_flas_order(call, device):
    def formula(q, k, v, g, beta, state):
        return recurrence(unit(q), unit(k), v, -g.exp()[..., None], beta.sigmoid(), state, 0.5)

    agree(call, formula, *inputs(gate=()), device=device, differentiable=2)


def test_the_recurrent_rule_needs_neither_gate_nor_beta():
    q, k, v, g, beta, state = inputs(tokens=5)
    o, final = fused_recurrent_gated_delta_rule(q, unit(k), v)
    close(o, recurrence(q, unit(k), v, 0 * g, beta**0, 0 * state, 8**-0.5)[0])
    assert final is None


@pytest.mark.parametrize("activation", ["swish", "sigmoid"])
def test_the_gated_norm(activation, device):
    norm, gate = FusedRMSNormGated(8, activation=activation), F.silu if activation == "swish" else torch.sigmoid
    agree(
        lambda w, x, g, r: torch.func.functional_call(norm, {"weight": w}, (x, g, r, True)),
        lambda w, x, g, r: (F.rms_norm(x + r, (8,), w, 1e-5) * gate(g), x + r),
        *(randn(8), randn(2, 3, 8), randn(2, 3, 8), randn(2, 3, 8)),
        device=device,
        differentiable=2,
    )
    x = torch.randn(3, 8).bfloat16()
    assert [y.dtype for y in norm(x, x, prenorm=True, residual_in_fp32=True)] == [torch.bfloat16, torch.float32]


def test_the_convolution_masks_and_decodes_in_place(device):
    conv, mask = ShortConvolution(6, 4, bias=True), torch.tensor([[0, 0, 1, 1, 1], [1] * 5])
    agree(
        lambda w, b, x, r, m: torch.func.functional_call(conv, {"weight": w, "bias": b}, (x, r, m))[0],
        lambda w, b, x, r, m: convolve(x * m[..., None], w, b) + r,
        *(randn(6, 1, 4), randn(6), randn(2, 5, 6), randn(2, 5, 6), mask),
        device=device,
    )
    x = randn(2, 5, 6)
    with torch.no_grad():
        prefix, cache = conv(x[:, :2], output_final_state=True)
        steps = [conv(x[:, 2:3], cache=cache)[0], *(conv.step(x[:, t : t + 1], None, cache)[0] for t in (3, 4))]
        close((torch.cat([prefix, *steps], 1), cache), (convolve(x, conv.weight, conv.bias), x[:, 1:].mT))


def layer_formula(w, x):
    q, k, v = (
        convolve(x @ w[f"{name}_proj.weight"].T, w[f"{name}_conv1d.weight"]).unflatten(2, (2, 8)) for name in "qkv"
    )
    raw = (x @ w["f_proj.0.weight"].T @ w["f_proj.1.weight"].T + w["dt_bias"]).unflatten(2, (2, 8))
    g, beta = -w["A_log"].exp()[:, None] * F.softplus(raw), (x @ w["b_proj.weight"].T).sigmoid()
    o, _ = recurrence(unit(q), unit(k), v, g, beta, x.new_zeros(len(x), 2, 8, 8), 8**-0.5)
    gate = (x @ w["g_proj.0.weight"].T @ w["g_proj.1.weight"].T + w["g_proj.1.bias"]).sigmoid()
    return (F.rms_norm(o, (8,), w["o_norm.weight"], 1e-5).flatten(2) * gate) @ w["o_proj.weight"].T


@pytest.fixture
def layer():
    return KimiDeltaAttention(12, 1, 8, 2, layer_idx=0)


def test_the_layer(layer, device):
    weights = {name: x.double() for name, x in layer.state_dict().items()}
    layer.to(device)
    agree(lambda x: layer(x)[0], lambda x: layer_formula(weights, x), randn(2, 7, 12), device=device)
    assert layer.A_log._no_weight_decay and layer.dt_bias._no_weight_decay


def test_the_layer_keeps_padding_and_documents_apart(layer):
    x = randn(1, 7, 12)
    first, second = layer(x[:, :3])[0], layer(x[:, 3:])[0]
    close(layer(x, cu_seqlens=torch.tensor([0, 3, 7]))[0], torch.cat([first, second], 1))
    x[:, :3] = torch.nan
    close(layer(x, torch.tensor([[0, 0, 0, 1, 1, 1, 1]]))[0], torch.cat([0 * first, second], 1))


class Cache(list):
    """What the layer uses of FLA's."""

    seen = 0

    def update(self, layer_idx, offset, **states):
        self.extend({} for _ in range(layer_idx + 1 - len(self)))
        self[layer_idx] |= {name: state for name, state in states.items() if state is not None}
        self.seen += offset


@torch.no_grad()
def test_the_layer_decodes_through_the_callers_cache(layer):
    x, cache = randn(2, 7, 12), Cache()
    prefix, attentions, returned = layer(x[:, :5], past_key_values=cache, use_cache=True)
    assert attentions is None and returned is cache and cache.seen == 5
    peek = layer(x[:, 5:], past_key_values=cache)[0]
    steps = [layer(x[:, t : t + 1], past_key_values=cache, use_cache=True)[0] for t in (5, 6)]
    close([torch.cat([prefix, peek], 1), torch.cat([prefix, *steps], 1)], [layer(x)[0]] * 2)


Q, BETA, X = torch.zeros(1, 3, 2, 8), torch.zeros(1, 3, 2), torch.zeros(1, 3, 8)


@pytest.mark.parametrize(
    ("call", "error", "named"),
    [
        (lambda: chunk_kda(Q, Q, Q, Q, BETA, cp_context=object()), TypeError, "pass a ProcessGroup"),
        (lambda: chunk_kda(Q, Q, Q, Q, BETA, head_first=True), TypeError, "head_first"),
        (lambda: chunk_kda(Q, Q, Q, BETA, BETA), ValueError, "g has shape"),
        (lambda: fused_recurrent_kda(Q, Q, Q, Q, BETA, ssm_state_indices=BETA), TypeError, "ssm_state_indices"),
        (lambda: fused_recurrent_gated_delta_rule(Q, Q, Q, BETA, BETA), NotImplementedError, "gk or gv"),
        (lambda: fused_recurrent_gated_delta_rule(Q, Q, Q, use_gate_in_kernel=True), ValueError, "g is None"),
        (lambda: causal_conv1d(X, torch.ones(8, 4), seq_idx=BETA), NotImplementedError, "seq_idx"),
        (lambda: causal_conv1d(X, torch.ones(8, 4), cp_context=object()), TypeError, "pass a ProcessGroup"),
        (lambda: ShortConvolution(8, 4, activation="gelu"), ValueError, "activation"),
        (lambda: ShortConvolution(8, 4, dilation=2), TypeError, "dilation"),
        (lambda: KimiDeltaAttention(8, use_gate=False), TypeError, "use_gate"),
        (lambda: KimiDeltaAttention(8, 1, 8, 1)(X, past_key_values=Cache()), ValueError, "layer_idx"),
    ],
)
def test_refusals(call, error, named):
    with pytest.raises(error, match=named):
        call()


def test_a_backward_pass_runs_inside_a_custom_op(device):
    """As Axolotl wraps it. Autograd is off there."""
    from fusewright.compat.fla.ops.gated_delta_rule import chunk

    @torch.library.custom_op("tests::delta_backward", mutates_args=())
    def backward(q: torch.Tensor, beta: torch.Tensor, grad: torch.Tensor) -> list[torch.Tensor]:
        g, _, kept, *_ = chunk.chunk_gated_delta_rule_fwd(q, q, q, -beta, beta, 0.25, None, False)
        return list(chunk.chunk_gated_delta_rule_bwd(q, q, q, g, beta, kept, 0.25, None, grad, None)[:5])

    (q, grad), beta = torch.randn(2, 1, 9, 2, 16, device=device) / 4, torch.rand(1, 9, 2, device=device)
    leaves = [x.clone().requires_grad_() for x in (q, q, q, beta, -beta)]
    y, _ = chunk.chunk_gated_delta_rule(*leaves[:3], leaves[4], leaves[3], 0.25)
    torch.testing.assert_close(backward(q, beta, grad), list(torch.autograd.grad(y, leaves, grad)))
    with pytest.raises(NotImplementedError, match="use_gate_in_kernel"):
        chunk.chunk_gated_delta_rule_fwd(q, q, q, -beta, beta, 0.25, None, False, use_gate_in_kernel=True)
