"""What Axolotl takes from inside Liger. test_real_libraries.py compares the same names with Liger's own."""

import operator
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.fsdp import FullyShardedDataParallel

from fusewright.compat.liger.chunked_loss.fused_linear_distillation import LigerFusedLinearDistillationBase
from fusewright.compat.liger.ops import utils
from fusewright.compat.liger.ops.grpo_loss import fused_selective_log_softmax
from fusewright.compat.liger.transformers.trainer.orpo_trainer import _FSDPForwardRedirection
from tests.compat.oracle import agree, close, randn
from tests.compat.subclasses import distillation, squared_gap

TARGET = torch.tensor([1, -100, 3, 4, 0, -100, 6])


def test_launch_settings_and_versions():
    with mock.patch.object(torch.version, "hip", None):
        assert [utils.calculate_settings(n) for n in (1, 1025, 65536)] == [(1, 4), (2048, 8), (65536, 32)]
    with mock.patch.object(torch.version, "hip", "6.4"):
        assert utils.calculate_settings(65536) == (65536, 16)
    with pytest.raises(RuntimeError, match="n is 65537"):
        utils.calculate_settings(65537)
    assert utils.compare_version("torch", operator.ge, "2.9")
    assert not utils.compare_version("absent", operator.lt, "1")


def test_selective_log_softmax(backend, device):
    logits, ids = randn(2, 5, 11).to(device).requires_grad_(), torch.randint(11, (2, 7), device=device)
    mask = (ids % 3 != 0).int()
    wanted = (logits[:, :-1].double() / 0.7).log_softmax(-1).gather(-1, ids[:, 3:, None])[..., 0]
    found = fused_selective_log_softmax(logits, ids, 0.7, mask)
    close(found, wanted * mask[:, 3:])
    assert found.dtype == torch.float32 and not found.requires_grad
    assert fused_selective_log_softmax(logits[:, :1], ids, mask=mask).shape == (2, 0)
    with pytest.raises(ValueError, match="at least L"):
        fused_selective_log_softmax(logits, ids[:, :3])
    with pytest.raises(ValueError, match="temperature is 0"):
        fused_selective_log_softmax(logits, ids, 0)


@pytest.mark.parametrize("chunk_size", [3, 1024])
def test_a_distillation_loss_of_ones_own(chunk_size, device):
    def formula(x, weight, teacher_x, teacher_weight, target, bias):
        student, teacher = F.linear(x, weight, bias), F.linear(teacher_x, teacher_weight).detach()
        soft = squared_gap(F.pad(student, (0, 2)) / 2, teacher / 2, target, -100, 0.5, 2) / 5
        hard = F.cross_entropy(student, target)
        return 0.5 * soft + 0.2 * hard, soft, hard

    options = {"chunk_size": chunk_size, "temperature": 2.0, "weight_hard_loss": 0.2, "return_soft_hard_loss": True}
    loss = distillation(LigerFusedLinearDistillationBase, **options).apply
    agree(loss, formula, randn(7, 8), randn(11, 8), randn(7, 6), randn(13, 6), TARGET, randn(11), device=device)


def test_distillation_with_a_frozen_head_in_16_bits_and_without_gradients():
    loss = distillation(LigerFusedLinearDistillationBase, chunk_size=3).apply
    x, weight = randn(7, 8).bfloat16().requires_grad_(), randn(11, 8).bfloat16()
    others = weight, randn(7, 8).bfloat16(), weight, TARGET, None
    (3 * (found := loss(x, *others))).backward()
    assert x.grad.dtype == torch.bfloat16 and x.grad[0].any() and not x.grad[1].any()
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert loss(x, *others) == found
    assert loss(x, *others[:3], torch.full((7,), -100), None) == 0
    with pytest.raises(ValueError, match="chunk_size is 0"):
        distillation(LigerFusedLinearDistillationBase, chunk_size=0).apply(x, *others)


@pytest.mark.parametrize("own", [{}, {"forward": abs}], ids=["stock", "patched"])
def test_redirection_leaves_the_module_as_it_was_even_if_fsdp_fails(own):
    head, wrapper = torch.nn.Linear(2, 2), mock.Mock(FullyShardedDataParallel, side_effect=MemoryError)
    vars(head).update(own)
    wrapper.module, before = head, dict(vars(head))
    with pytest.raises(MemoryError):
        _FSDPForwardRedirection()(wrapper, print)
    assert vars(head) == before
    with pytest.raises(TypeError, match="wrapper_module is a Linear"):
        _FSDPForwardRedirection()(head, print)
