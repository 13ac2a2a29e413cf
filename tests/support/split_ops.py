"""The delta rules and the convolution with a group, against one rank in float64."""

from functools import partial

import pytest
import torch
import torch.distributed as dist

import fusewright as fw
from fusewright.ops.kda import extensions
from fusewright.runtime import decisions
from tests.support.many_ranks import summed


def layouts(rank, tokens):
    """The ranks' lengths, the rows, and the boundaries."""
    lengths = rank.lengths(tokens)
    edge = lengths[0]
    yield lengths, 2, None
    yield lengths, 1, [0, 3, edge - 2, edge - 2, edge + 12, tokens]
    yield lengths, 1, [2, edge, tokens - 5]  # one begins with a rank, and there is padding
    yield (0, tokens) if rank.count == 2 else (edge, 0, tokens - edge - 2, 2), 1, [0, tokens - 1, tokens]


def compare(rank, function, by_token, shared, lengths, bounds, dtype):
    """The error may be twice that of one rank in the same dtype."""

    def results(cast, take, **options):
        inputs = {name: take(cast(x)).detach().requires_grad_() for name, x in by_token.items()}
        wide = torch.promote_types(inputs[first].dtype, torch.float32)
        parameters = {name: x.float().to(rank.device, wide).requires_grad_() for name, x in shared.items()}
        edges = bounds and torch.tensor(bounds, device=rank.device)
        y = function(**inputs, **parameters, cu_seqlens=edges, **options)[0]
        upstream = torch.randn(len(y), sum(lengths), *y.shape[2:], generator=torch.Generator().manual_seed(1))
        y.backward(take(upstream.bfloat16().to(y)))
        return {"y": y.detach()} | {name: x.grad for name, x in (inputs | parameters).items()}

    first, narrow, record = next(iter(by_token)), lambda x: x.to(rank.device, dtype), {}
    with fw.use_backend("torch"):
        wanted = results(lambda x: narrow(x).double(), lambda x: x)
    whole = results(narrow, lambda x: x)
    found = decisions.recorded(record, results, narrow, partial(rank.share, lengths=lengths), group=dist.group.WORLD)
    for name, value in wanted.items():
        bound = 2 * (whole[name] - value).norm() + (1e-5 if dtype is torch.float32 else 2e-3) * value.norm()
        error = summed(found[name]) - value if name in shared else found[name] - rank.share(value, lengths)
        assert error.norm() <= bound, (name, lengths, bounds, float(error.norm()), float(bound))
    return " ".join(record)


def _sizes(rank):
    return (torch.bfloat16, 600, 8, 128, 128) if rank.device.type == "cuda" else (torch.float32, 40, 1, 16, 8)


def _draw(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def _delta_rule(rank, function, gate):
    dtype, tokens, heads, size, width = _sizes(rank)
    options = {"use_qk_l2norm_in_kernel": True, "use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True}
    for backend in rank.backends:
        for lengths, rows, bounds in layouts(rank, tokens):
            torch.manual_seed(0)
            shape, channels = (rows, tokens, 2 * heads), (size,) * gate
            by_token = {"q": _draw(rows, tokens, heads, size), "k": _draw(rows, tokens, heads, size)}
            by_token |= {"v": _draw(*shape, width), "g": _draw(*shape, *channels), "beta": _draw(*shape) - 1}
            # So weak a decay that a state lasts through several ranks.
            shared = {"A_log": _draw(2 * heads) / 4, "dt_bias": _draw(2 * heads * size**gate) - 6}
            with fw.use_backend(backend):
                ran = compare(rank, partial(function, **options), by_token, shared, lengths, bounds, dtype)
            is_native = fw.device_facts(rank.device).capability == (9, 0) and extensions.CUDA.find()
            default = "pytorch" if rank.device.type == "cpu" else "native" if is_native else "triton"
            assert (backend or default) in ran.lower(), ran


def kimi_delta_attention(rank):
    _delta_rule(rank, fw.chunk_kda, True)


def gated_delta_rule(rank):
    _delta_rule(rank, fw.chunk_gated_delta_rule, False)


def convolution(rank):
    dtype, tokens, *_ = _sizes(rank)
    for backend in rank.backends:
        for lengths, rows, bounds in layouts(rank, tokens):
            torch.manual_seed(0)
            by_token, shared = {"x": _draw(rows, tokens, 24)}, {"weight": _draw(24, 4), "bias": _draw(24)}
            with fw.use_backend(backend):
                compare(rank, partial(fw.causal_conv1d, activation="silu"), by_token, shared, lengths, bounds, dtype)


def the_layer(rank):
    torch.manual_seed(0)
    layer, x = fw.nn.KimiDeltaAttention(16, head_dim=8, num_heads=2).double(), _draw(1, 30, 16)
    bounds, lengths = torch.tensor([0, 4, 27]), rank.lengths(30)
    (wanted := layer(x, cu_seqlens=bounds)).square().sum().backward()
    grads = [parameter.grad for parameter in layer.parameters()]
    layer.zero_grad()
    x[:, 27:] = torch.nan
    (found := layer(rank.share(x, lengths), cu_seqlens=bounds, group=dist.group.WORLD)).square().sum().backward()
    torch.testing.assert_close(found, rank.share(wanted, lengths))
    torch.testing.assert_close([summed(parameter.grad) for parameter in layer.parameters()], grads)


def bad_input(rank):
    x, weight, group = torch.ones(1, 4, 8), torch.ones(8, 4), dist.group.WORLD
    for options, error, message in (
        ({"x": x, "group": group, "output_final_state": True}, ValueError, "the ranks pass the states"),
        ({"x": x, "group": "world"}, TypeError, "pass a ProcessGroup"),
        ({"x": x.repeat(1 + rank.index, 1, 1), "group": group}, ValueError, "share of the same rows"),
        ({"x": x, "group": group, "cu_seqlens": torch.tensor([0, 99])}, ValueError, rf"\[0, {4 * rank.count}\]"),
    ):
        with pytest.raises(error, match=message):
            fw.causal_conv1d(weight=weight, **options)


def flas_context(rank):
    from fusewright.compat.fla.modules.convolution import causal_conv1d
    from fusewright.compat.fla.ops.cp import build_cp_context
    from fusewright.compat.fla.ops.kda import chunk_kda

    torch.manual_seed(0)
    x, taps = torch.randn(1, 24, 16).to(rank.device), torch.randn(16, 4).to(rank.device)
    bounds, even = torch.tensor([0, 5, 17, 24], device=rank.device), [24 // rank.count] * rank.count

    def mixed(x, **options):
        y = causal_conv1d(x, taps, **options)[0][:, :, None]
        return chunk_kda(y, y, y, -y.sigmoid(), y[..., 0].sigmoid(), use_qk_l2norm_in_kernel=True, **options)[0]

    context = build_cp_context(bounds, dist.group.WORLD, conv1d_kernel_size=4)
    found = mixed(rank.share(x, even), cu_seqlens=context.cu_seqlens, cp_context=context)
    torch.testing.assert_close(found, rank.share(mixed(x, cu_seqlens=bounds), even), rtol=1e-2, atol=5e-3)


CHECKS = flas_context, kimi_delta_attention, gated_delta_rule, convolution, the_layer, bad_input
