"""Models that are not causal language models, and PyTorch's own layers."""

from unittest import mock

import pytest
import torch
from torch import nn

import fusewright as fw
from fusewright.hf import rotary, stock_layers
from fusewright.hf.block.description import WHOLE
from tests.support.models import assert_same_step, step, watch_logits
from tests.support.other_models import MODELS


@pytest.mark.parametrize("name", MODELS)
def test_nothing_is_skipped_and_the_step_is_the_stock_one(backend, device, name):
    model, batch = MODELS[name](device, "right")
    wanted = step(model.train(), batch)
    fw.patch(model, strict=True)
    with (
        watch_logits() as counts,
        mock.patch.object(rotary, "rope", side_effect=fw.rope) as rope,
    ):
        assert_same_step(step(model, batch), wanted)
    assert (counts.fused, counts.built) == (name != "vit", 0)
    blocks = sum(WHOLE in record for record in fw.explain(model).ran.values())
    assert rope.call_count + blocks == {"qwen2_vl": 4, "llama_vision": 2}.get(name, 0)


@pytest.mark.parametrize("forced", [False, True])
def test_group_norm_and_embedding_are_swapped_only_where_they_pay(triton_backend, device, forced):
    model = nn.Sequential(nn.Embedding(2**15, 3, padding_idx=1), nn.GroupNorm(2, 4)).to(device)
    ids = torch.tensor([[1, 5, 5, 9]], device=device)
    wanted = torch.autograd.grad(model(ids).sin().sum(), [*model[1].parameters()])
    assert len(fw.patch(model).patched) == 2
    with (
        fw.use_backend("triton" if forced else None),
        mock.patch.object(stock_layers, "_ROWS_A_TOKEN", 2**15),  # too many ids for the lookup of a tied table
        mock.patch.object(stock_layers, "group_norm", side_effect=fw.group_norm) as norm,
        mock.patch.object(stock_layers, "embedding", side_effect=fw.embedding) as table,
    ):
        torch.testing.assert_close(torch.autograd.grad(model(ids).sin().sum(), [*model[1].parameters()]), wanted)
    assert norm.called == table.called == forced and (not forced or table.call_args.args[2] == 1)


@pytest.mark.parametrize("options", [{"max_norm": 1.0}, {"sparse": True}, {"scale_grad_by_freq": True}, {}], ids=str)
def test_small_tables_and_other_kinds_are_left(options):
    assert not fw.patch(nn.Embedding(2**15 if options else 512, 2, **options)).patched
