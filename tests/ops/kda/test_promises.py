"""The promises that every op makes, for the delta rules."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fusewright as fw
from fusewright.ops.case import Draw
from fusewright.ops.kda.cases import delta_case
from fusewright.testing.oracle import check, evaluate, leaves_of, outputs_of, relative_error, widened
from tests.ops.test_promises import assert_same, in_wider_rows, prepared, reversed_dimensions, spread_out

MAKERS = {
    "batched": lambda kit, tokens: kit.case(fw.chunk_kda, 2, tokens, gate="softplus", state=True),
    "packed": lambda kit, tokens: kit.case(
        fw.chunk_gated_delta_rule, 1, tokens, state=True, bounds=(0, tokens // 3, tokens)
    ),
}


@pytest.fixture(params=MAKERS)
def make(request, kit):
    return lambda tokens: MAKERS[request.param](kit, tokens)


@pytest.fixture
def draw(device):
    return Draw(device, torch.float32)


def in_one_projection(x):
    return torch.cat([x, x, x], 2).chunk(3, 2)[1] if x.dim() > 2 else x


def test_any_layout_of_inputs_and_gradients(make, kit):
    case = make(20)
    inputs, upstream = prepared(case, kit.draw)
    wanted = evaluate(case.function, inputs, case.options, upstream)
    for layout in (spread_out, in_wider_rows, reversed_dimensions, in_one_projection):
        moved = {name: layout(x.detach()).requires_grad_(x.requires_grad) for name, x in inputs.items()}
        found = evaluate(case.function, moved, case.options, [layout(grad) for grad in upstream])
        assert all(relative_error(found[name], wanted[name]) < (1e-6 if kit.exact else 1e-3) for name in wanted)


def test_a_sum_has_a_gradient_of_stride_zero(make, kit):
    case = make(20)
    inputs, upstream = prepared(case, kit.draw)
    check(case, kit.draw, inputs=inputs, upstream=[grad.new_ones(()).expand_as(grad) for grad in upstream])


def test_nothing_is_written_and_a_second_backward_repeats_its_bits(make, kit):
    case = make(20)
    inputs, upstream = prepared(case, kit.draw)
    before = [tensor.detach().clone() for tensor in (*inputs.values(), *upstream)]
    outputs, leaves = outputs_of(case.function(**inputs, **case.options)), list(leaves_of(inputs).values())
    first, second = (torch.autograd.grad(outputs, leaves, upstream, retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, [*inputs.values(), *upstream, *first], [*before, *second]))


def test_the_output_may_be_changed_in_place(kit):
    case = kit.case(fw.chunk_kda, 1, 20, state=True, use_qk_l2norm_in_kernel=kit.backend != "triton")
    inputs = case.inputs(kit.draw)
    (once,) = torch.autograd.grad(case.function(**inputs, **case.options)[0].sum(), inputs["q"])
    (twice,) = torch.autograd.grad(case.function(**inputs, **case.options)[0].mul_(2).sum(), inputs["q"])
    assert torch.equal(twice, 2 * once)


def test_each_input_alone_gets_its_gradient(kit):
    case = kit.case(fw.chunk_kda, 1, 20, gate="softplus", state=True)
    inputs, upstream = prepared(case, kit.draw)
    together = evaluate(case.function, inputs, case.options, upstream)
    for name in leaves_of(inputs):
        alone = {key: value.detach().requires_grad_(key == name) for key, value in inputs.items()}
        found = evaluate(case.function, alone, case.options, upstream)
        assert relative_error(found[f"gradient of {name}"], together[f"gradient of {name}"]) < (
            1e-6 if kit.exact else 1e-3
        )


def test_checkpointing_and_autocast_change_no_output(make, kit):
    case = make(20)
    check(case, kit.draw, function=lambda **kwargs: checkpoint(case.function, use_reentrant=False, **kwargs))
    check(case, kit.draw, function=torch.autocast(kit.draw.device.type, torch.bfloat16)(case.function))


def test_recompute_keeps_only_the_inputs_and_changes_no_bit(make, kit):
    case, saved = make(20), []
    inputs, upstream = prepared(case, kit.draw)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.data_ptr()) or x, lambda x: x):
        found = evaluate(case.function, inputs, case.options | {"recompute": True}, upstream)
    assert_same(found, evaluate(case.function, inputs, case.options, upstream))
    assert set(saved) <= {x.data_ptr() for x in inputs.values()} or kit.backend == "torch"


@pytest.mark.parametrize("tokens", [0, 1])
def test_no_tokens_or_one(make, kit, tokens):
    case = make(tokens)
    inputs = case.inputs(kit.draw)
    found, wanted = (function(**inputs, **case.options) for function in (case.function, case.baseline))
    assert all(
        a.shape == b.shape and relative_error(a.detach(), b.detach()) < 0.006
        for a, b in zip(found, wanted, strict=True)
    )
    assert found[1].data_ptr() != inputs["initial_state"].data_ptr()
    found[1].sum().backward()
    assert tokens or (inputs["initial_state"].grad == 1).all()


@pytest.mark.parametrize("rule", [fw.fused_recurrent_kda, fw.fused_recurrent_gated_delta_rule])
@pytest.mark.parametrize(
    "layout",
    [{"gate": "softplus"}, {"gate": "given", "state_v_first": True, "bounds": (1, 2, 2, 5)}],
    ids=["batched", "packed"],
)
@torch.no_grad()
def test_decoding_keeps_the_state_in_float32(rule, layout, kit):
    case = kit.case(rule, 1 if "bounds" in layout else 3, 6, heads=2, values=(4, kit.size + 4), state=True, **layout)
    inputs = case.inputs(kit.draw)
    (o, state), wanted = rule(**inputs, **case.options), case.baseline(**widened(inputs, torch.float64), **case.options)
    assert relative_error(o, wanted[0]) < (1e-6 if kit.exact else 0.002) and relative_error(state, wanted[1]) < 1e-6


def test_compiles_as_one_graph_for_all_token_counts(make, kit):
    torch.compiler.reset()
    graphs, function, options = [], make(1).function, make(1).options

    def counting(graph, example_inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, example_inputs)

    compiled = torch.compile(lambda **inputs: function(**inputs, **options), backend=counting, fullgraph=True)
    for tokens in (65, 70, 128) if kit.backend == "torch" or not kit.exact else (33, 35, 64):
        inputs, upstream = prepared(make(tokens), kit.draw)
        assert_same(
            evaluate(compiled, inputs, {}, upstream), evaluate(function, inputs, options, upstream), exact=False
        )
    assert len(graphs) == 2


def test_why_the_kernels_decline(draw, triton_backend):
    def reasons(**options):
        case = delta_case(fw.chunk_kda, 1, 4, 1, 16, **options)
        return fw.explain(fw.chunk_kda, **case.inputs(draw)).reasons

    assert "up to 256 channels, not 300" in reasons(values=(1, 300))["triton"]
    with fw.use_backend(None):
        assert "Hopper" in reasons()["native"] or "bfloat16 q, k and v" in reasons()["native"]


def test_second_derivatives_are_refused(draw):
    case = delta_case(fw.chunk_kda, 2, 20, 2, 8)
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
    (kda(cp_context=object()), TypeError, "pass a ProcessGroup"),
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
