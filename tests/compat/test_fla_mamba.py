"""Against transformers' mixers, whose weights have the same names. test_real_libraries.py compares with FLA's own."""

from types import FunctionType

import pytest
import torch
from transformers import Mamba2Config, Mamba2Model, MambaConfig, MambaModel

from fusewright.compat.fla.layers import Mamba, Mamba2

SIZES = {"hidden_size": 16, "state_size": 4}
SECOND = {"num_heads": 4, "head_dim": 8, "n_groups": 2, "chunk_size": 4}


def stock_mixer(kind, device):
    torch.manual_seed(0)
    common = SIZES | {"num_hidden_layers": 1, "vocab_size": 8}
    model = MambaModel(MambaConfig(**common)) if kind is Mamba else Mamba2Model(Mamba2Config(**common, **SECOND))
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return model.layers[0].mixer.to(device)


def view_of(mixer, kind):
    """As Axolotl makes one: without the constructor, over the mixer's attributes."""

    class View(kind):
        dt_rank, dt_limit, rmsnorm = mixer.time_step_rank, (0.0, torch.inf), True

        def __init__(self):
            torch.nn.Module.__init__(self)

        def __getattr__(self, name):
            return getattr(mixer, name)

    return View()


@pytest.mark.parametrize("kind", [Mamba, Mamba2])
def test_a_view_of_a_mixer_prefills_and_decodes_as_the_mixer_does(kind, backend, device):
    mixer, x = stock_mixer(kind, device), torch.randn(2, 10, 16, device=device)
    view = view_of(mixer, kind)
    mix = view.slow_forward if kind is Mamba else view.torch_forward
    first, conv_state, state = mix(x[:, :9], None, True, None)
    last = mix(x[:, 9:], {"conv_state": conv_state, "recurrent_state": state}, True, None)[0]
    results = [torch.cat([first, last], 1), mixer(x)]
    gradients = [torch.autograd.grad(y.sin().sum(), list(mixer.parameters())) for y in results]
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("kind", "scan"), [(Mamba, "selective_scan_fn"), (Mamba2, "mamba_chunk_scan_combined")])
def test_a_caller_can_bind_its_own_scan(kind, scan):
    function, calls = kind.cuda_kernels_forward, []

    def own(*args, **options):
        calls.append(args)
        return function.__globals__[scan](*args, **options)

    bound = FunctionType(function.__code__, function.__globals__ | {scan: own}, None, function.__defaults__)
    bound(view_of(stock_mixer(kind, "cpu"), kind), torch.randn(1, 5, 16))
    assert len(calls) == 1


@pytest.mark.parametrize(("kind", "options"), [(Mamba, {"intermediate_size": 32}), (Mamba2, SECOND)])
def test_autocast_and_what_cannot_be_honoured(kind, options, device):
    layer, x = kind(**SIZES, **options).to(device), torch.randn(1, 5, 16, device=device)
    with torch.autocast(x.device.type, torch.bfloat16):
        y = layer(x)[0]
    assert y.dtype is torch.bfloat16
    torch.testing.assert_close(y.float(), layer(x)[0], rtol=0.05, atol=0.05)
    with pytest.raises(NotImplementedError, match="cu_seqlens"):
        layer(x, cu_seqlens=torch.tensor([0, 2, 5]))
    with pytest.raises(ValueError, match="layer_idx"):
        layer(x, past_key_values=[])
    with pytest.raises(ValueError, match="one at a time"):
        layer.cuda_kernels_forward(x, {"conv_state": x, "recurrent_state": x})
    with pytest.raises(ValueError, match="hidden_act"):
        kind(hidden_act="relu")
