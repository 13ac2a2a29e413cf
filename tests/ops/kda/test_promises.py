"""The promises that every op makes, for the delta rules and their convolution."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fusewright as fw
from fusewright.ops.case import Draw
from fusewright.ops.convolution.cases import convolution_case
from fusewright.ops.kda.cases import delta_case
from fusewright.testing.oracle import check, evaluate, leaves_of, outputs_of
from tests.ops.test_promises import assert_same, in_wider_rows, prepared, reversed_dimensions, spread_out

MAKERS = {
    "batched": lambda tokens: delta_case(fw.chunk_kda, 2, tokens, 2, 8, gate="softplus", state=True, chunk_size=16),
    "packed": lambda tokens: delta_case(
        fw.chunk_gated_delta_rule, 1, tokens, 2, 8, state=True, bounds=(0, tokens // 3, tokens), chunk_size=16
    ),
    "convolution": lambda tokens: convolution_case(2, tokens, 6, has="bias+state", activation="silu"),
    "packed convolution": lambda tokens: convolution_case(1, tokens, 6, has="state", bounds=(0, tokens // 3, tokens)),
}


@pytest.fixture(params=MAKERS)
def make(request):
    return MAKERS[request.param]


@pytest.fixture
def draw(device):
    return Draw(device, torch.float32)


@pytest.mark.parametrize("layout", [spread_out, in_wider_rows, reversed_dimensions])
def test_any_layout_of_inputs_and_gradients(make, draw, layout):
    inputs, upstream = prepared(make(40), draw)
    moved = {name: layout(x.detach()).requires_grad_(x.requires_grad) for name, x in inputs.items()}
    case = make(40)
    found = evaluate(case.function, moved, case.options, [layout(grad) for grad in upstream])
    assert_same(found, evaluate(case.baseline, inputs, case.options, upstream), exact=False)


def test_nothing_is_written_and_a_second_backward_repeats_its_bits(make, draw):
    case = make(40)
    inputs, upstream = prepared(case, draw)
    before = [tensor.detach().clone() for tensor in (*inputs.values(), *upstream)]
    outputs, leaves = outputs_of(case.function(**inputs, **case.options)), list(leaves_of(inputs).values())
    first, second = (torch.autograd.grad(outputs, leaves, upstream, retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, [*inputs.values(), *upstream, *first], [*before, *second]))


def test_each_input_alone_gets_its_gradient(make, draw):
    case = make(40)
    inputs, upstream = prepared(case, draw)
    together = evaluate(case.function, inputs, case.options, upstream)
    for name in leaves_of(inputs):
        alone = {key: value.detach().requires_grad_(key == name) for key, value in inputs.items()}
        found = evaluate(case.function, alone, case.options, upstream)
        torch.testing.assert_close(found[f"gradient of {name}"], together[f"gradient of {name}"])


def test_checkpointing_and_autocast_change_no_output(make, draw):
    case = make(40)
    check(case, draw, function=lambda **kwargs: checkpoint(case.function, use_reentrant=False, **kwargs))
    check(case, draw, function=torch.autocast(draw.device.type, torch.bfloat16)(case.function))


@pytest.mark.parametrize("tokens", [0, 1])
def test_no_tokens_or_one(make, draw, tokens):
    case = make(tokens)
    inputs = case.inputs(draw)
    found = case.function(**inputs, **case.options)
    torch.testing.assert_close(found, case.baseline(**inputs, **case.options))
    assert found[1].data_ptr() != inputs["initial_state"].data_ptr()


def test_compiles_as_one_graph_for_all_token_counts(make, draw):
    torch.compiler.reset()
    graphs, function, options = [], make(1).function, make(1).options

    def counting(graph, example_inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, example_inputs)

    compiled = torch.compile(lambda **inputs: function(**inputs, **options), backend=counting, fullgraph=True)
    for tokens in (40, 50, 64):
        inputs, upstream = prepared(make(tokens), draw)
        assert_same(
            evaluate(compiled, inputs, {}, upstream), evaluate(function, inputs, options, upstream), exact=False
        )
    assert len(graphs) == 2


def test_second_derivatives_are_refused(draw):
    case = MAKERS["batched"](20)
    inputs = case.inputs(draw)
    with pytest.raises(NotImplementedError, match="second derivative"):
        torch.autograd.grad(case.function(**inputs, **case.options)[0].sum(), inputs["k"], create_graph=True)
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.func.grad(lambda k: case.function(**inputs | {"k": k}, **case.options)[0].sum())(inputs["k"])


def test_arguments_that_only_tune_fla_change_nothing(draw):
    inputs = delta_case(fw.chunk_kda, 1, 9, 2, 8, values=(2, 5), bounds=(0, 9)).inputs(draw)
    tuning = {"disable_recompute": True, "cu_seqlens_cpu": inputs["cu_seqlens"].cpu(), "use_graph": True}
    found = fw.chunk_kda(**inputs, **tuning, max_num_seqs=1, transpose_state_layout=True, output_final_state=True)
    o, state = fw.chunk_kda(**inputs, output_final_state=True)
    assert torch.equal(found[0], o) and torch.equal(found[1], state.mT)


q, beta, x = torch.ones(1, 4, 2, 8), torch.ones(1, 4, 2), torch.ones(1, 4, 6)


def kda(**changes):
    return lambda: fw.chunk_kda(**{"q": q, "k": q, "v": q, "g": -q, "beta": beta} | changes)


CALLS = [
    (kda(q=beta), ValueError, r"q has shape \(1, 4, 2\)"),
    (kda(k=q[..., :4]), ValueError, "k has shape"),
    (kda(v=torch.ones(1, 4, 3, 8)), ValueError, "a multiple of its heads"),
    (kda(g=beta), ValueError, r"g has shape.*must be \(1, 4, 2, 8\)"),
    (kda(beta=None), TypeError, "beta is a NoneType"),
    (kda(q=torch.ones(1, 4, 2, 257), k=torch.ones(1, 4, 2, 257)), ValueError, "at most 256"),
    (kda(A_log=torch.ones(2)), ValueError, "only use_gate_in_kernel=True applies it"),
    (kda(use_gate_in_kernel=True, dt_bias=torch.ones(2)), ValueError, r"dt_bias has shape.*\(16,\)"),
    (kda(initial_state=torch.ones(2, 2, 8, 8)), ValueError, "initial_state has shape"),
    (kda(allow_neg_eigval=True), ValueError, "needs use_beta_sigmoid_in_kernel"),
    (kda(use_gate_in_kernel=True, safe_gate=True), ValueError, "lower_bound is None"),
    (kda(use_gate_in_kernel=True, lower_bound=0.0), ValueError, "lower_bound is 0.0"),
    (kda(scale=torch.nan), ValueError, "scale is nan"),
    (kda(scale=torch.ones(())), TypeError, "scale is a tensor"),
    (kda(chunk_size=48), ValueError, "chunk_size is 48"),
    (kda(cp_context=object()), NotImplementedError, "cp_context"),
    (kda(return_intermediate_states=True), ValueError, "no_grad"),
    (kda(head_first=True), TypeError, "head_first"),
    (kda(cu_seqlens=[0, 4]), TypeError, "cu_seqlens is list"),
    (kda(cu_seqlens=torch.tensor([0])), ValueError, "cu_seqlens has shape"),
    (kda(cu_seqlens=torch.tensor([0, 3, 2])), ValueError, r"cu_seqlens is \[0, 3, 2\]"),
    (kda(cu_seqlens=torch.tensor([0, 5])), ValueError, r"must lie in \[0, 4\]"),
    (lambda: fw.causal_conv1d(x, torch.ones(4, 6)), ValueError, r"weight has shape.*\[6, taps\]"),
    (lambda: fw.causal_conv1d(x[0], torch.ones(6, 4)), ValueError, "x has shape"),
    (lambda: fw.causal_conv1d(x, torch.ones(6, 4), activation="relu"), ValueError, "activation"),
    (lambda: fw.causal_conv1d(x.expand(2, 4, 6), x[0].T, cu_seqlens=torch.tensor([0, 4])), ValueError, "a batch of 1"),
]


@pytest.mark.parametrize(("call", "kind", "message"), CALLS, ids=[row[2] for row in CALLS])
def test_bad_input_names_the_argument(call, kind, message):
    with pytest.raises(kind, match=message):
        call()
