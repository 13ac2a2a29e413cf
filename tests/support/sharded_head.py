"""Takes each loss with its head's classes spread over two gloo ranks, and checks it against PyTorch on one."""

import tempfile
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import fusewright as fw
from fusewright.ops.case import Draw
from fusewright.ops.cross_entropy.cases import _EVERYTHING, _case
from fusewright.ops.distill.cases import distill_case
from fusewright.ops.log_probs.cases import EVERYTHING, log_probs_case
from fusewright.runtime.toolchain import triton_version
from fusewright.testing.oracle import check
from tests.support.heads import grads, head

CPU = torch.device("cpu")
CASES = [
    _case(13, 24, 96),
    _case(13, 24, 97, bias=True, reduction="none", memory_budget=2048, **_EVERYTHING),
    log_probs_case(13, 24, 97, ids=3, memory_budget=2048, **EVERYTHING),
    log_probs_case(13, 24, 96, ignored=0.0, entropy=True),
    log_probs_case(13, 24, 1, logsumexp=True),  # the second rank has no classes
    distill_case(13, 24, 97, top=5),
]


def spread(tensor, mesh, placement):
    """Differentiably, so that the gradient comes back whole."""
    return DTensor.from_local(tensor, mesh, [Replicate()]).redistribute(mesh, [placement])


def sharded(function, mesh, placements):
    def call(**arguments):
        for name, value in arguments.items():
            if torch.is_tensor(value) and name != "weight" and (placement := placements.get(name.split("_")[-1])):
                arguments[name] = spread(value, mesh, placement)
        return function(**arguments)

    return call


def same_as_one_rank(mesh):
    layouts = [
        {"weight": Shard(0), "bias": Shard(0)},
        {"weight": Shard(0), "input": Replicate()},
        {"weight": Shard(0), "bias": Replicate(), "input": Shard(0), "target": Shard(0)},
        {"weight": Replicate(), "bias": Replicate()},
    ]
    for backend in ("torch", "triton")[: 1 + bool(triton_version())]:
        for case in CASES:
            for placements in layouts:
                with fw.use_backend(backend):
                    check(case, Draw(CPU, torch.float32), function=sharded(case.function, mesh, placements))
    check(CASES[0], Draw(CPU, torch.bfloat16), function=sharded(fw.linear_cross_entropy, mesh, layouts[0]))


def top1_and_accuracy(mesh):
    x, weight, target = head(Draw(CPU, torch.float32), tokens=40)
    weight = weight.detach()[:25].repeat(2, 1)  # each class ties with one on the other rank
    best, parts = (x @ weight[:25].T).argmax(1), distribute_tensor(weight, mesh, [Shard(0)])
    target[:10], target[10:20] = best[:10], best[10:20] + 25
    counted = target != -100
    assert torch.equal(fw.linear_log_probs(x, parts, target, top1=True).top1[counted], best[counted])
    found = fw.linear_cross_entropy(x, parts, target, return_metrics=True).accuracy
    torch.testing.assert_close(found, (best == target)[counted].float().mean())


def the_weight_is_never_gathered(mesh):
    x, weight, target = head(Draw(CPU, torch.float32), classes=4000)
    parts = torch.nn.Parameter(distribute_tensor(weight.detach(), mesh, [Shard(0)]))
    with (
        mock.patch.object(collectives, "all_reduce", side_effect=collectives.all_reduce) as exchanged,
        mock.patch.object(DTensor, "redistribute", side_effect=AssertionError),
    ):
        fw.linear_cross_entropy(x, parts, target).backward()
    assert 0 < sum(call.args[0].numel() for call in exchanged.call_args_list) < 300
    assert parts.grad.placements == (Shard(0),)
    torch.testing.assert_close(parts.grad.full_tensor(), *grads(F.cross_entropy(x @ weight.T, target), weight))


def compiled(mesh):
    x, weight, target = head(Draw(CPU, torch.float32))
    parts = torch.nn.Parameter(distribute_tensor(weight.detach(), mesh, [Shard(0)]))
    loss = torch.compile(fw.linear_cross_entropy, backend="aot_eager", fullgraph=True)(x, parts, target)
    (dx, dweight), wanted = grads(loss, x, parts), F.cross_entropy(x @ weight.T, target)
    torch.testing.assert_close((loss, dx, dweight.full_tensor()), (wanted, *grads(wanted, x, weight)))


def mistakes_are_named(mesh):
    x, weight, target = head(Draw(CPU, torch.float32))
    parts = partial(distribute_tensor, weight.detach(), mesh)
    for tokens in (slice(dist.get_rank(), dist.get_rank() + 6), slice(6 + dist.get_rank())):
        with pytest.raises(ValueError, match="ranks that hold different tokens"):
            fw.linear_log_probs(x[tokens], parts([Shard(0)]), target[tokens])
    with pytest.raises(ValueError, match="ranks that hold different tokens"):
        fw.linear_log_probs(x.roll(dist.get_rank(), 0), parts([Shard(0)]), target)
    with pytest.raises(ValueError, match=r"Shard\(0\) on one mesh dimension"):
        fw.linear_log_probs(x, parts([Shard(1)]), target)
    with pytest.raises(ValueError, match="class indices only"):
        fw.linear_cross_entropy(x, parts([Shard(0)]), torch.rand(12, 50))
    with pytest.raises(TypeError, match="student_weight is a DTensor"):
        fw.linear_jsd(x, parts([Shard(0)]), x, weight)


def dapo_counts_tokens_over_ranks(mesh):
    advantages, mask, rank = torch.tensor([1.0, 3.0]), torch.tensor([[1, 1, 1], [1, 0, 0]]), dist.get_rank()
    loss = fw.grpo_loss(torch.zeros(1, 3), advantages[rank, None], mask[rank, None])
    dist.all_reduce(loss)
    torch.testing.assert_close(loss / 2, fw.grpo_loss(torch.zeros(2, 3), advantages, mask, loss_type="bnpo"))


CHECKS = (
    *(same_as_one_rank, top1_and_accuracy, the_weight_is_never_gathered, compiled),
    *(mistakes_are_named, dapo_counts_tokens_over_ranks),
)


def run(rank, rendezvous):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}/store", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    for each in CHECKS:
        each(mesh)
        if rank == 0:
            print("ok:", each.__name__, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, (folder,), nprocs=2)
