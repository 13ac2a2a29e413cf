"""Trains patched models on two gloo ranks, and checks each against one stock process that sees both batches."""

import tempfile
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import fusewright as fw
from fusewright.hf import stock_layers
from fusewright.ops.fp8.choice import EMULATED
from fusewright.runtime.toolchain import triton_version
from tests.support.models import assert_same_step, make_batch, ran, step, tiny, watch_logits


def fsdp(head, reshard=None):
    def wrap(model):
        options = {"mesh": init_device_mesh("cpu", (2,)), "reshard_after_forward": reshard}
        for layer in model.model.layers:
            fully_shard(layer, **options)
        if head != "in the root":
            fully_shard(model.lm_head if head == "alone" else [model.model.norm, model.lm_head], **options)
        return fully_shard(model, **options)

    return wrap


WRAPPERS = {
    "ddp": DistributedDataParallel,
    "ddp, finding unused parameters": lambda model: DistributedDataParallel(model, find_unused_parameters=True),
    "fsdp": fsdp("in the root"),
    "fsdp, root resharded": fsdp("in the root", reshard=True),
    "fsdp, head alone": fsdp("alone", reshard=True),
    "fsdp, head with the norm": fsdp("with the norm", reshard=True),
}
LOSSES = {
    "the model's loss": lambda outputs: outputs.loss,
    "a loss on the logits": lambda outputs: F.cross_entropy(outputs.logits[:, 3], torch.tensor([1, 2])),
    "another function of the logits": lambda outputs: outputs.logits.float().logsumexp(-1).mean(),
}


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def check(rank, wrap, loss_of, model_type, patch_first, tied=False, precision=None):
    stock, model = (tiny(model_type, num_hidden_layers=2, tie_word_embeddings=tied) for _ in range(2))
    if precision:  # the ranks round as one process does
        fw.patch(stock, precision=precision)
    if patch_first:
        fw.patch(model, precision=precision)
    wrapped = wrap(model)
    assert not fw.patch(wrapped, precision=precision).skipped
    optimizers = [torch.optim.SGD(subject.parameters(), lr=0.5) for subject in (stock, model)]
    for turn in range(2):
        batches = [make_batch(seed=2 * turn + other) for other in range(2)]
        both = [step(stock, batch, loss_of) for batch in batches]
        wanted = {name: (both[0][name] + both[1][name]) / 2 for name in both[0]} | {"loss": both[rank]["loss"]}
        for name, parameter in stock.named_parameters():
            parameter.grad = wanted[name]
        wanted_logits = stock(**batches[rank]).logits.detach()

        model.zero_grad()
        with watch_logits() as counts:
            outputs = wrapped(**batches[rank])
            loss = loss_of(outputs)
            loss.backward()
        found = {"loss": loss.detach(), **{name: whole(p.grad) for name, p in model.named_parameters()}}
        assert_same_step(found, wanted)
        assert (EMULATED in ran(model)) == bool(precision)
        assert counts.fused and (counts.built == 0 or loss_of is not LOSSES["the model's loss"])
        for optimizer in optimizers:
            optimizer.step()
        torch.testing.assert_close(outputs.logits, wanted_logits, rtol=1e-4, atol=1e-4)


def check_tied(rank, wrap):
    from fusewright.ops.embedding import tied

    with (
        mock.patch.multiple(stock_layers, _LEAST_ROWS=0, _suits_tied=lambda weight: True),
        mock.patch.object(tied, "_sparse", side_effect=tied._sparse) as sparse,
    ):
        check(rank, wrap, LOSSES["the model's loss"], "llama", patch_first=True, tied=True)
    assert sparse.call_count == 2


def run(rank, rendezvous):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}/store", rank=rank, world_size=2)
    for name, wrap in WRAPPERS.items():
        for loss_name, loss_of in LOSSES.items():
            for model_type, patch_first in (("llama", True), ("gemma2", False)):
                try:
                    check(rank, wrap, loss_of, model_type, patch_first)
                except Exception as error:
                    error.add_note(f"under {name}, with {loss_name}, on {model_type}")
                    raise
        for patch_first in (True, False):
            check(rank, wrap, LOSSES["the model's loss"], "llama", patch_first, precision="fp8")
        if name.startswith("ddp") and triton_version():
            check_tied(rank, wrap)
        if rank == 0:
            print("ok:", name, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, (folder,), nprocs=2)
