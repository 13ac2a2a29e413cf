"""The promises that every op makes, on one or two cases of each."""

import itertools
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fusewright as fw
from fusewright.ops.case import Draw
from fusewright.ops.cases import CASES
from fusewright.testing.oracle import check, evaluate, leaves_of, outputs_of, upstream_for

NAMES = [
    "rms_norm 2x3x5x128 cast=before_weight",
    "rms_norm 9x80 has=weight+gate gate_position=before",
    "add_rms_norm 2x5x100 offset=1.0",
    "layer_norm 37x96 has=weight+bias",
    "rope 2x9 heads=4+4 size=16 table=2",
    "norm_rope 2x9 heads=4+2 size=16 table=2 cast_before_weight",
    "swiglu 37x96",
    "geglu 9x50 approximate=none packed",
    "situ_glu 37x96",
    "attention_residual 3x13x96 has=partial+norm_weight",
    "gated_mlp 2x5x24x40",
    "gated_mlp 2x9x24x40 has=bias+lora",
    "clamped_swiglu 37x96",
    "routed_experts 13x24x16x4x2",
    "routed_experts 7x19x300x5x1 layout=ungated activation=relu2 bias",
    "group_norm 3x12x5x7 groups=4",
    "embedding 13x20x24",
    "mrope 2x9 heads=4+2 size=16 table=2",
    "cross_entropy 13x96 z_loss=0.01 reduction=none",
    "cross_entropy 13x96 weighted",
    "linear_cross_entropy 13x24x97 bias reduction=sum memory_budget=2048",
    "linear_cross_entropy 13x24x97 bias reduction=none memory_budget=2048",
    "linear_cross_entropy 13x24x96",
    "linear_log_probs 13x24x97 bias entropy ids=3 memory_budget=2048",
    "linear_log_probs 13x24x96",
    "kl_div 13x97 reduction=none",
    "jsd 13x97 beta=0.1 reduction=none ignored=0.25",
    "linear_jsd 13x24x97 teacher=40 bias beta=0.9 reduction=none memory_budget=8192",
    "linear_jsd 13x24x97 teacher=8 bias beta=0.0 temperature=2.0 memory_budget=8192",
    "linear_jsd 13x24x97 top=5 bias memory_budget=2048",
]
BY_NAME = {str(case): case for case in CASES}
PER_TOKEN = {"x": 0, "residual": 0, "gate": 0, "up": 0, "input": 0, "target": 0, "q": 2, "k": 2, "cos": -2, "sin": -2}
PER_TOKEN |= {"indices": 0, "weights": 0, "sources": 1, "partial": 0}
PER_TOKEN |= dict.fromkeys(("ids", "labels", "student_input", "teacher_input", "teacher_log_probs", "teacher_ids"), 0)


@pytest.fixture(params=NAMES)
def case(request):
    return BY_NAME[request.param]


@pytest.fixture
def draw(device):
    return Draw(device, torch.float32)


@pytest.fixture
def elementwise_draw(case, backend, device):
    """In float32 these ops' gradients are off by 1e-5 in PyTorch too, all that `assert_same` allows."""
    is_wide = backend == "torch" and case.op in ("attention_residual", "gated_mlp")
    return Draw(device, torch.float64 if is_wide else torch.float32)


def prepared(case, draw, inputs=None):
    inputs = inputs or case.inputs(draw)
    return inputs, upstream_for(outputs_of(case.baseline(**inputs, **case.options)), draw)


def with_tokens(inputs, count):
    def resize(name, value):
        if name not in PER_TOKEN:
            return value
        index = torch.arange(count, device=value.device) % value.shape[PER_TOKEN[name]]
        return value.detach().index_select(PER_TOKEN[name], index).requires_grad_(value.requires_grad)

    return {name: resize(name, value) for name, value in inputs.items()}


def assert_same(first, second, exact=True):
    assert first.keys() == second.keys()
    for name in first:
        torch.testing.assert_close(first[name], second[name], **({"rtol": 0, "atol": 0} if exact else {}))


def spread_out(x):
    return torch.stack([x, x], -1)[..., 0]


def in_wider_rows(x):
    return torch.cat([x[..., :1], x, x], -1)[..., 1 : 1 + x.shape[-1]] if x.dim() else x


def reversed_dimensions(x):
    order = list(range(x.dim()))[::-1]
    return x.permute(order).contiguous().permute(order)


def heads_and_tokens_swapped(x):
    return x.transpose(1, 2).contiguous().transpose(1, 2) if x.dim() == 4 else x


@pytest.mark.parametrize("layout", [spread_out, in_wider_rows, reversed_dimensions, heads_and_tokens_swapped])
def test_any_layout_of_inputs_and_gradients(case, backend, draw, layout):
    inputs, upstream = prepared(case, draw)
    inputs = {name: layout(x.detach()).requires_grad_(x.requires_grad) for name, x in inputs.items()}
    check(case, draw, inputs=inputs, upstream=[layout(grad) for grad in upstream])


def test_broadcast_gradients(case, backend, draw):
    inputs, upstream = prepared(case, draw)
    check(case, draw, inputs=inputs, upstream=[torch.full((), 0.7, device=g.device).expand_as(g) for g in upstream])
    check(case, draw, inputs=inputs, upstream=[g[:1].expand_as(g) if g.dim() else g for g in upstream])


def test_inputs_and_gradients_are_not_written_and_bits_repeat(case, backend, draw):
    inputs, upstream = prepared(case, draw)
    given = [*inputs.values(), *upstream]
    before = [tensor.detach().clone() for tensor in given]
    first = evaluate(case.function, inputs, case.options, upstream)
    assert all(torch.equal(a, b) for a, b in zip(given, before, strict=True))
    assert_same(first, evaluate(case.function, inputs, case.options, upstream))


def test_every_mix_of_frozen_inputs(case, backend, draw):
    inputs = case.inputs(draw)
    names = list(leaves_of(inputs))
    mixes = list(itertools.product((False, True), repeat=len(names)))
    for wanted in mixes if len(names) < 7 else [mix for mix in mixes if sum(mix) in (1, len(names) - 1)]:
        for name, flag in zip(names, wanted, strict=True):
            inputs[name].requires_grad_(flag)
        errors = check(case, draw, inputs=inputs)
        assert sum(name.startswith("gradient") for name in errors) == sum(wanted)


@contextmanager
def gradients_inside_inference_mode():
    with torch.inference_mode(), torch.enable_grad():
        yield


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, gradients_inside_inference_mode])
def test_without_gradients(case, backend, draw, mode):
    inputs = case.inputs(draw)
    with mode():
        found = outputs_of(case.function(**inputs, **case.options))
    for ours, wanted in zip(found, outputs_of(case.baseline(**inputs, **case.options)), strict=True):
        assert not ours.requires_grad
        torch.testing.assert_close(ours, wanted.detach())


def test_second_backward_under_retain_graph(case, backend, draw):
    inputs, upstream = prepared(case, draw)
    upstream = [3 * grad for grad in upstream]
    outputs, leaves = outputs_of(case.function(**inputs, **case.options)), list(leaves_of(inputs).values())
    first = torch.autograd.grad(outputs, leaves, upstream, retain_graph=True)
    kept = [grad.clone() for grad in first]
    second = torch.autograd.grad(outputs, leaves, upstream)
    assert all(torch.equal(a, b) and torch.equal(a, c) for a, b, c in zip(kept, first, second, strict=True))


def test_activation_checkpointing(case, backend, draw):
    check(case, draw, function=lambda **kwargs: checkpoint(case.function, use_reentrant=False, **kwargs))


def test_autocast(case, backend, device, bf16):
    draw = Draw(device, torch.float32)
    inputs, upstream = prepared(case, draw)
    exact = evaluate(case.baseline, inputs, case.options, upstream)
    with torch.autocast(device.type, bf16):
        ours = evaluate(case.function, inputs, case.options, upstream)
        stock = evaluate(case.baseline, inputs, case.options, upstream)
    for name, wanted in exact.items():
        is_product = case.op in ("gated_mlp", "routed_experts")
        assert ours[name].dtype == (bf16 if is_product and name == "output 0" else torch.float32)
        allowed = (
            max(0.01 * wanted.norm(), (stock[name] - wanted).norm() * 1.25) if case.flops else 1e-5 * wanted.norm()
        )
        assert (ours[name] - wanted).norm() <= allowed


@pytest.mark.parametrize("count", [0, 1])
def test_no_tokens_or_one(case, backend, elementwise_draw, count):
    draw = elementwise_draw
    inputs, upstream = prepared(case, draw, with_tokens(case.inputs(draw), count))
    wanted = evaluate(case.baseline, inputs, case.options, upstream)
    wanted = {name: value.nan_to_num() for name, value in wanted.items()}  # PyTorch's mean of nothing is NaN
    with fw.use_backend(None if case.op == "gated_mlp" and not count else backend):  # its kernels decline
        assert_same(evaluate(case.function, inputs, case.options, upstream), wanted, exact=False)


def test_compiles_as_one_graph_for_all_token_counts(case, backend, elementwise_draw):
    if case.op == "gated_mlp" and backend == "triton":
        pytest.skip("its kernels leave compiled code to the compiler")
    torch.compiler.reset()
    draw, graphs = elementwise_draw, []

    def counting(graph, example_inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("inductor" if draw.device.type == "cuda" else "aot_eager")(
            graph, example_inputs
        )

    compiled = torch.compile(lambda **inputs: case.function(**inputs, **case.options), backend=counting, fullgraph=True)
    for count in (6, 7, 11, 32):
        inputs, upstream = prepared(case, draw, with_tokens(case.inputs(draw), count))
        eager = evaluate(case.function, inputs, case.options, upstream)
        assert_same(evaluate(compiled, inputs, {}, upstream), eager, exact=False)
    assert len(graphs) == 2  # the first shape, then one for every other
    assert backend == "torch" or "fusewright" in graphs[0].code


def test_the_residuals_torch_backend_is_accurate_in_float32_compiled_and_on_one_token(draw):
    """What `elementwise_draw` leaves to float64, against the oracle."""
    case = BY_NAME["attention_residual 3x13x96 has=partial+norm_weight"]
    torch.compiler.reset()
    compiler = "inductor" if draw.device.type == "cuda" else "aot_eager"
    compiled = torch.compile(case.function, backend=compiler, fullgraph=True)
    with fw.use_backend("torch"):
        for count, function in [(1, case.function), *((count, compiled) for count in (6, 7, 11, 32))]:
            errors = check(case, draw, inputs=with_tokens(case.inputs(draw), count), function=function)
            assert errors["gradient of query"].passed


def test_token_counts_are_in_no_kernels_key(case, triton_backend, draw):
    from fusewright.runtime.launch import Kernel

    def slow_launches(count):
        """On a GPU only the launch of a new binary is slow. In the interpreter all are."""
        inputs, upstream = prepared(case, draw, with_tokens(case.inputs(draw), count))
        with mock.patch.object(Kernel, "_launch_slowly", autospec=True, side_effect=Kernel._launch_slowly) as slow:
            evaluate(case.function, inputs, case.options, upstream)
        return {(launch, key) for _, _, _, launch, _, key, _, _ in (call.args for call in slow.call_args_list)}

    seen = slow_launches(33)
    assert seen or draw.device.type == "cuda"
    for count in (17, 32, 48):
        assert slow_launches(count) <= seen


def test_second_derivatives_are_right_or_refused(case, backend, draw):
    inputs, upstream = prepared(case, draw)
    leaves = list(leaves_of(inputs).values())

    def second(function):
        grads = torch.autograd.grad(outputs_of(function(**inputs, **case.options)), leaves, upstream, create_graph=True)
        penalty = sum(grad.square().sum() for grad in grads) + sum(leaf.sum() for leaf in leaves)
        return torch.autograd.grad(penalty, leaves)

    if backend == "triton" or case.op.startswith(("linear_", "routed_")):
        with pytest.raises(NotImplementedError, match="second derivative"):
            second(case.function)
    else:
        torch.testing.assert_close(second(case.function), second(case.baseline), rtol=1e-3, atol=1e-3)


@pytest.mark.gpu
def test_cuda_graph_replays_on_new_values(case, backend, device):
    if (case.op, backend) == ("routed_experts", "torch"):
        pytest.skip("its loop over the experts waits for their sizes")
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        inputs, upstream = prepared(case, Draw(device, torch.float32))
        evaluate(case.function, inputs, case.options, upstream)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):  # capture fails on any host synchronisation
            captured = evaluate(case.function, inputs, case.options, upstream)
        for name, value in case.inputs(Draw(device, torch.float32, seed=1)).items():
            inputs[name].detach().copy_(value)
        graph.replay()
        assert_same(captured, evaluate(case.function, inputs, case.options, upstream), exact=False)


@pytest.mark.gpu
def test_compiled_op_never_waits_for_the_device(case, triton_backend, draw):
    if case.op == "gated_mlp":
        pytest.skip("its kernels leave compiled code to the compiler")
    torch.compiler.reset()
    compiled = torch.compile(lambda **inputs: case.function(**inputs, **case.options), fullgraph=True)
    inputs, upstream = prepared(case, draw)
    first = evaluate(compiled, inputs, {}, upstream)
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = evaluate(compiled, inputs, {}, upstream)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(first, second)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_runs_on_the_tensors_device_not_the_current_one(case, triton_backend):
    with torch.cuda.device(0):
        check(case, Draw(torch.device("cuda", 1), torch.float32))
        assert torch.cuda.current_device() == 0
