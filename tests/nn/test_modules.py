import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusewright as fw
from fusewright.ops.case import Draw


@pytest.fixture
def draw(device):
    return Draw(device, torch.float32)


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize(("ours", "theirs"), [(fw.nn.RMSNorm, nn.RMSNorm), (fw.nn.LayerNorm, nn.LayerNorm)])
def test_norms_load_pytorchs_state_dicts(backend, draw, ours, theirs, affine):
    mine, stock = (kind(16, eps=1e-3, elementwise_affine=affine, device=draw.device) for kind in (ours, theirs))
    x = draw.normal(3, 16)
    torch.testing.assert_close(mine(x), stock(x))
    for parameter in stock.parameters():
        nn.init.normal_(parameter)
    mine.load_state_dict(stock.state_dict())
    torch.testing.assert_close(mine(x), stock(x))


def test_offset_gate_and_residual_forms(backend, draw):
    x, other = draw.normal(3, 16), draw.normal(3, 16)
    gated = fw.nn.RMSNorm(16, offset=1.0, gate_activation="sigmoid", device=draw.device)
    torch.testing.assert_close(gated(x, other), F.rms_norm(x, (16,), eps=1e-6) * other.sigmoid())
    normed, total = fw.nn.AddRMSNorm(16, device=draw.device)(x, other)
    torch.testing.assert_close((normed, total), (F.rms_norm(x + other, (16,), eps=1e-6), x + other))


def test_activations(backend, draw):
    gate, up = draw.normal(3, 16), draw.normal(3, 16)
    torch.testing.assert_close(fw.nn.SwiGLU()(torch.cat([gate, up], -1)), F.silu(gate) * up)
    torch.testing.assert_close(fw.nn.GeGLU(approximate="none")(gate, up), F.gelu(gate) * up)


def test_losses(backend, draw):
    x, weight, target, classes = draw.normal(6, 8), draw.normal(9, 8), draw.labels(6, 9), draw.normal(9).abs()
    wanted = F.cross_entropy(x @ weight.T, target, classes, label_smoothing=0.1)
    options = {"weight": classes.cpu(), "label_smoothing": 0.1}
    torch.testing.assert_close(fw.nn.CrossEntropyLoss(**options).to(x.device)(x @ weight.T, target), wanted)
    torch.testing.assert_close(fw.nn.LinearCrossEntropyLoss(**options).to(x.device)(x, weight, target), wanted)


def test_rotary_angles_stay_float32_under_autocast_and_casts(backend, draw):
    rotary, q = fw.nn.RotaryEmbedding(8).to(torch.bfloat16), draw.normal(2, 1, 2, 8)
    positions = torch.tensor([[256, 257], [1001, 3]], device=draw.device)
    with torch.autocast(draw.device.type, torch.bfloat16):
        found, _ = rotary(q, q, positions)
    angles = positions[:, None, :, None].double() * 10000 ** -(torch.arange(4, device=draw.device).double() / 4)
    wanted = torch.complex(q[..., :4].double(), q[..., 4:].double()) * torch.polar(torch.ones_like(angles), angles)
    torch.testing.assert_close(found, torch.cat([wanted.real, wanted.imag], -1).float(), rtol=0, atol=1e-4)
    torch.testing.assert_close(rotary(q, q)[0][:, :, 0], q[:, :, 0])
