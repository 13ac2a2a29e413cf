"""Patched models under DeepSpeed's sequence parallelism and Accelerate's context parallelism, against one rank."""

import copy
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed import _functional_collectives
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.experimental._attention import _cp_options
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import fusewright as fw
from fusewright.hf.packing.split_rows import SPLIT
from tests.support.blocks import paths
from tests.support.many_ranks import summed
from tests.support.models import assert_same_step, ran, step, tiny
from tests.support.split_models import DOCUMENTS, HEADS, TOKENS, batch_of, on_all_ranks, on_one_rank, tolerance


@contextmanager
def under_ulysses(rank, model, rows):
    import deepspeed.comm.torch

    deepspeed.comm.torch.build_shm_op = lambda: None  # or it would compile an all-reduce of its own
    deepspeed.init_distributed("gloo")
    from deepspeed.runtime.sequence_parallel import parallel_state_sp, ulysses_sp

    ulysses_sp.UlyssesSPAttentionHF.register_with_transformers(model, "sdpa", rank.count, rows)
    try:
        yield
    finally:
        del ALL_ATTENTION_FUNCTIONS["sdpa"]
        parallel_state_sp._SEQUENCE_PARALLEL_GROUP = parallel_state_sp._SEQUENCE_DATA_PARALLEL_GROUP = None


def deepspeeds_sequence_parallelism(rank):
    """Without the patch it mixes packed documents, and drops windows and the delta rule's states."""
    even = [TOKENS // rank.count] * rank.count
    for model_type, options in (("llama", {}), ("mistral", {"sliding_window": 7}), ("qwen3_5_text", {})):
        stock = tiny(model_type, rank.device, **HEADS | options)
        fw.patch(model := copy.deepcopy(stock))
        for rows in DOCUMENTS.values():
            wanted = on_one_rank(stock, rows, batch := batch_of(rows, rank.device))
            backend = rank.backends[-1] if model_type == "llama" else None
            with under_ulysses(rank, model, len(rows)), fw.use_backend(backend):
                assert_same_step(on_all_ranks(model, rank, batch, even), wanted, tolerance(rank))
            assert SPLIT in ran(model) and (backend is None or set(paths(model)) == {"whole"})


def deepspeed_cannot_split_other_mixers(rank):
    fw.patch(model := tiny("lfm2", rank.device, num_hidden_layers=2, layer_types=["conv", "full_attention"], **HEADS))
    with under_ulysses(rank, model, 1), pytest.raises(fw.PatchError, match="cannot split a row"):
        model(**batch_of(DOCUMENTS["whole"], rank.device))


def deepspeeds_own_attention(rank):
    """It runs where attention is not patched."""
    stock, rows = tiny("llama", rank.device, **HEADS), DOCUMENTS["whole"]
    fw.patch(model := copy.deepcopy(stock), attention=False)
    wanted = on_one_rank(stock, rows, batch := batch_of(rows, rank.device))
    fw.patch(hybrid := tiny("qwen3_5_text", rank.device, **HEADS), attention=False)
    with under_ulysses(rank, model, 1):
        found = on_all_ranks(model, rank, batch, even := [TOKENS // rank.count] * rank.count)
        assert_same_step(found, wanted, tolerance(rank))
        with pytest.raises(fw.PatchError, match="would not pass between the ranks"):
            on_all_ranks(hybrid, rank, batch, even)


def scaled_dot_product_attention(q, k, v, *args, **kwargs):
    """On a CPU it stands in for the ring, which only a GPU has."""
    y = torch._C._nn.scaled_dot_product_attention(*(x.full_tensor() for x in (q, k, v)), *args, **kwargs)
    return DTensor.from_local(y, q.device_mesh, [Replicate()]).redistribute(placements=q.placements)


@contextmanager
def ring_through_the_host():
    """gloo cannot pass a GPU's tensors in these two ways. The rest of PyTorch's ring runs as it is."""

    def gathered(x, gather_dim, group):
        dist.all_gather(parts := [torch.empty_like(x, device="cpu") for _ in range(group.size())], x.cpu(), group)
        return torch.cat(parts, gather_dim).to(x.device)

    def permuted(x, destinations, group):
        return gathered(x[None], 0, group)[destinations.index(group.rank())]

    replaced = {"all_gather_tensor": gathered, "all_gather_single": gathered, "permute_tensor": permuted}
    with mock.patch.multiple(_functional_collectives, create=True, **replaced):
        yield


def _in_context(rank, model, batch):
    from accelerate.big_modeling import _attach_context_parallel_hooks

    _attach_context_parallel_hooks(model)
    batch, mesh = (
        {name: x[:, :32].clone() for name, x in batch.items()},
        init_device_mesh(rank.device.type, (rank.count,)),
    )
    count, is_gpu = (batch["labels"] != -100).sum(), rank.device.type == "cuda"
    with (
        mock.patch.object(_cp_options, "enable_load_balance", is_gpu),
        ring_through_the_host()
        if is_gpu
        else mock.patch.object(F, "scaled_dot_product_attention", scaled_dot_product_attention),
        context_parallel(mesh, buffers=list(batch.values()), buffer_seq_dims=[1] * len(batch)),
        torch.autocast("cuda", torch.bfloat16, enabled=is_gpu),
    ):
        loss = model(**batch, shift_labels=batch["labels"], num_items_in_batch=count, use_cache=False).loss
        loss.backward()
    return {"loss": summed(loss)} | {name: summed(p.grad) for name, p in model.named_parameters()}


def accelerates_context_parallelism(rank):
    stock, batch = tiny("llama", rank.device, **HEADS), batch_of(DOCUMENTS["whole"], rank.device)
    wanted = on_one_rank(stock, [[0, 32]], {name: x[:, :32] for name, x in batch.items()})
    for backend in rank.backends:
        fw.patch(model := copy.deepcopy(stock))
        model.zero_grad()
        with fw.use_backend(backend):
            assert_same_step(_in_context(rank, model, batch), wanted, tolerance(rank))
        assert set(paths(model)) == {"modules"}

    if rank.device.type == "cpu":  # a GPU's ring needs 16 bits, in which routers choose otherwise
        stock = tiny("qwen3_moe", rank.device, **HEADS, output_router_logits=True, router_aux_loss_coef=5.0)
        fw.patch(model := copy.deepcopy(stock))
        whole = {name: x[:, :32].contiguous() for name, x in batch.items()}
        assert_same_step(_in_context(rank, model, batch), step(stock, whole | {"shift_labels": whole["labels"]}))

    batch["position_ids"] %= 4
    with pytest.raises(fw.PatchError, match="cannot keep them apart"):
        _in_context(rank, model, batch)
    fw.patch(model := tiny("gemma2", rank.device, **HEADS))
    model.config._attn_implementation_internal = "sdpa"  # as transformers 5.17 loads it
    with (
        mock.patch("accelerate.big_modeling._attach_context_parallel_hooks"),
        pytest.raises(fw.PatchError, match="cap"),
    ):
        _in_context(rank, model, batch_of(DOCUMENTS["whole"], rank.device))


CHECKS = (
    accelerates_context_parallelism,
    deepspeeds_sequence_parallelism,
    deepspeed_cannot_split_other_mixers,
    deepspeeds_own_attention,
)
