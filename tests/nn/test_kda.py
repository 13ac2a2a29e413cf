import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fusewright as fw

VARIANTS = [
    {},
    {"num_v_heads": 4, "expand_v": 1.5, "conv_bias": True, "allow_neg_eigval": True},
    {"use_short_conv": False, "safe_gate": True, "lower_bound": -5.0, "mode": "fused_recurrent"},
]


def make(device, **options):
    torch.manual_seed(0)
    layer = fw.nn.KimiDeltaAttention(32, head_dim=8, num_heads=2, **options)
    with torch.no_grad():  # at the initial scale, the norm's epsilon would hide most errors
        for name, parameter in layer.named_parameters():
            parameter.normal_(std=0.3) if "proj" in name or "conv" in name else parameter.add_(0.1)
    return layer.to(device)


@pytest.fixture(params=VARIANTS, ids=lambda options: "+".join(options) or "default")
def layer(request, device):
    return make(device, **request.param)


def assert_near(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)


def test_output_and_gradients_against_transformers(device):
    from transformers.models.kimi_linear import modeling_kimi_linear as kimi

    config = kimi.KimiLinearConfig(hidden_size=32, linear_head_dim=8, linear_num_heads=2, rms_norm_eps=1e-5)
    ours, theirs = make(device), kimi.KimiLinearDeltaAttention(config, 0).to(device)
    ours.g_proj[1].bias.data.zero_()
    mine = dict(ours.named_parameters())
    mine["conv1d.weight"] = torch.cat([mine[f"{name}_conv1d.weight"] for name in "qkv"])
    renames = {"forget_gate.": "", "_a_proj": "_proj.0", "_b_proj": "_proj.1"}
    state = {}
    for name, parameter in theirs.named_parameters():
        key = name
        for old, new in renames.items():
            key = key.replace(old, new)
        state[name] = mine[key].reshape(parameter.shape)
    x = torch.randn(2, 70, 32, device=device, requires_grad=True)
    found, wanted = ours(x), torch.func.functional_call(theirs, state, x)
    assert_near(found, wanted)
    leaves = [x, *(parameter for name, parameter in ours.named_parameters() if name != "g_proj.1.bias")]
    upstream = torch.randn_like(found)
    for a, b in zip(*(torch.autograd.grad(y, leaves, upstream) for y in (found, wanted)), strict=True):
        assert (a - b).norm() < 1e-4 * b.norm()


@pytest.mark.parametrize("gradients", [False, True])
def test_prefill_then_decode_equals_one_pass(layer, device, gradients):
    x, cache = torch.randn(2, 80, 32, device=device, requires_grad=True), fw.nn.KDACache()
    with torch.set_grad_enabled(gradients):
        found = torch.cat([layer(part, cache=cache) for part in x.split([2, 70, 1, 0, 1, 6], 1)], 1)
    assert_near(found, layer(x))
    if gradients:
        assert_near(*(torch.autograd.grad(y[:, -1].sum(), x)[0] for y in (found, layer(x))))


@torch.no_grad()
def test_the_cache_keeps_its_addresses_and_outlives_a_bad_call(layer, device):
    x, cache = torch.randn(2, 3, 32, device=device), fw.nn.KDACache()
    layer(x, cache=cache)
    addresses = [state.data_ptr() for state in cache.states.values()]
    layer(x, cache=cache)
    before = [state.clone() for state in cache.states.values()]
    with pytest.raises(ValueError, match="cache holds 2 sequences but the call has 1"):
        layer(x[:1], cache=cache)
    assert addresses == [state.data_ptr() for state in cache.states.values()]
    assert all(map(torch.equal, before, cache.states.values()))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_cache_under_checkpointing_raises_rather_than_giving_a_wrong_gradient(reentrant, device):
    layer, cache, x = make(device), fw.nn.KDACache(), torch.randn(2, 9, 32, device=device, requires_grad=True)
    y = checkpoint(lambda x: layer(x, cache=cache), x, use_reentrant=reentrant)
    with pytest.raises(RuntimeError, match="do not checkpoint"):
        y.sum().backward()


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_a_cache_that_cannot_be_written_is_replaced(mode, device):
    layer, cache, x = make(device), fw.nn.KDACache(), torch.randn(1, 9, 32, device=device)
    beams = 1 if mode is torch.inference_mode else 3
    with mode():
        layer(x[:, :8], cache=cache)
        cache.states = {name: state.expand(beams, *state.shape[1:]) for name, state in cache.states.items()}
    with torch.no_grad():
        assert_near(layer(x[:, 8:].expand(beams, 1, 32), cache=cache), layer(x)[:, 8:].expand(beams, 1, 32))


@torch.no_grad()
def test_decoding_compiles(device):
    layer, cache, x = make(device), fw.nn.KDACache(), torch.randn(2, 9, 32, device=device)
    layer(x[:, :7], cache=cache)
    torch.compiler.reset()
    step = torch.compile(layer, fullgraph=True, backend="eager")
    assert_near(torch.cat([step(x[:, t : t + 1], cache=cache) for t in (7, 8)], 1), layer(x)[:, 7:])


def test_padding_after_packed_documents_may_hold_nan(layer, device):
    x = torch.randn(1, 20, 32, device=device)
    x[:, 15:] = torch.nan
    y = layer(x, cu_seqlens=torch.tensor([0, 7, 15], device=device))
    y.sum().backward()
    assert not y[:, 15:].any() and all(parameter.grad.isfinite().all() for parameter in layer.parameters())


def test_packed_documents_do_not_see_each_other(layer, device):
    x = torch.randn(1, 90, 32, device=device)
    found = layer(x, cu_seqlens=torch.tensor([0, 2, 2, 71, 90], device=device))
    assert_near(found, torch.cat([layer(part) for part in x.split([2, 69, 19], 1)], 1))


def test_padding_anywhere_is_skipped_in_prefill_and_decode(layer, device):
    x, cache = torch.randn(4, 21, 32, device=device), fw.nn.KDACache()
    mask = torch.ones(4, 21, dtype=torch.long, device=device)
    mask[0, :7] = mask[1, 15:20] = mask[2, 3::4] = mask[3, :20] = 0
    x[mask == 0] = torch.nan
    found = torch.cat([layer(x[:, :20], mask[:, :20], cache=cache), layer(x[:, 20:], mask, cache=cache)], 1)
    for row, real in enumerate(mask.bool()):
        assert_near(found[row, real], layer(x[None, row, real])[0])
    found.sum().backward()
    assert not found[mask == 0].any() and all(parameter.grad.isfinite().all() for parameter in layer.parameters())


def test_it_learns_to_recall_the_previous_token():
    torch.manual_seed(0)
    mixer = fw.nn.KimiDeltaAttention(32, head_dim=16, num_heads=2)
    model = torch.nn.Sequential(torch.nn.Embedding(8, 32), mixer, torch.nn.Linear(32, 8)).eval()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(80):
        tokens = torch.randint(8, (8, 16))
        loss = torch.nn.functional.cross_entropy(model(tokens)[:, 1:].mT, tokens[:, :-1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert loss < 0.2


def test_initial_values_and_dtypes():
    layer = fw.nn.KimiDeltaAttention(32, head_dim=64, num_heads=8, dtype=torch.bfloat16)
    rates, steps = layer.A_log.exp(), torch.nn.functional.softplus(layer.dt_bias)
    assert rates.dtype is steps.dtype is torch.float32
    assert 1 <= rates.min() < rates.max() <= 16 and 0.00099 < steps.min() < 0.002 and 0.05 < steps.max() < 0.101
    assert layer(torch.randn(1, 5, 32, dtype=torch.bfloat16)).dtype is torch.bfloat16


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_v_heads": 3}, "num_v_heads is 3"),
        ({"expand_v": 0.3}, "expand_v"),
        ({"safe_gate": True}, "lower_bound"),
        ({"lower_bound": 1.0}, "lower_bound is 1.0"),
        ({"conv_size": 0}, "conv_size is 0"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        fw.nn.KimiDeltaAttention(32, head_dim=8, num_heads=2, **options)
