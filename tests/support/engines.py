"""Trains patched models under ZeRO and FSDP1 on two gloo ranks, against one stock process that sees every batch."""

import copy
import itertools
import os
import tempfile
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from transformers import AutoModelForCausalLM

import fusewright as fw
from fusewright.runtime.toolchain import triton_version
from tests.support.models import make_batch, ran, tiny, watch_logits

MODELS = ("llama", "gemma3_text", "qwen3_moe")  # the second has a tied head
RATE, ACCUMULATED = 0.5, 2


class Zero:
    def __init__(self, stage, folder, load_partitioned=False):
        from transformers.integrations import deepspeed as integration

        self.config = {
            "train_micro_batch_size_per_gpu": 2,
            "gradient_accumulation_steps": ACCUMULATED,
            "gradient_clipping": 0.0,
            "zero_allow_untested_optimizer": True,
            "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 10**5},
        }
        for name in ("allgather_bucket_size", "stage3_prefetch_bucket_size"):
            self.config["zero_optimization"][name] = 10**5
        kept = integration.HfDeepSpeedConfig(self.config) if load_partitioned else None
        self.model = AutoModelForCausalLM.from_pretrained(folder).train()
        assert bool(kept) == hasattr(self.model.lm_head.weight, "ds_id")
        integration.unset_hf_deepspeed_config()

    def wrap(self):
        import deepspeed

        optimizer = torch.optim.SGD(self.model.parameters(), RATE)
        self.wrapped = deepspeed.initialize(model=self.model, optimizer=optimizer, config=self.config)[0]

    def learn(self, loss, last):
        self.wrapped.backward(loss)
        self.wrapped.step()

    def weights(self):
        import deepspeed

        with deepspeed.zero.GatheredParameters(list(self.model.parameters())):
            return {name: weight.detach().clone() for name, weight in self.model.named_parameters()}


class Fsdp:
    def __init__(self, folder, use_orig_params):
        self.model, self.use_orig_params = AutoModelForCausalLM.from_pretrained(folder).train(), use_orig_params

    def wrap(self):
        policy, cpu = ModuleWrapPolicy([type(self.model.model.layers[0])]), torch.device("cpu")
        self.wrapped = FullyShardedDataParallel(
            self.model, auto_wrap_policy=policy, device_id=cpu, use_orig_params=self.use_orig_params
        )
        self.optimizer = torch.optim.SGD(self.wrapped.parameters(), RATE)

    def learn(self, loss, last):
        (loss / ACCUMULATED).backward()
        if last:
            self.optimizer.step()
            self.optimizer.zero_grad()

    def weights(self):
        with FullyShardedDataParallel.summon_full_params(self.wrapped):
            return {name: weight.detach().clone() for name, weight in self.wrapped.named_parameters()}


ENGINES = {
    "deepspeed": {
        "ZeRO-2": partial(Zero, 2),
        "ZeRO-3": partial(Zero, 3),
        "ZeRO-3, loaded partitioned": partial(Zero, 3, load_partitioned=True),
    },
    "fsdp1": {
        "FSDP1, original parameters": partial(Fsdp, use_orig_params=True),
        "FSDP1, flat parameters": partial(Fsdp, use_orig_params=False),
    },
}


def batches(turn, part, rank):
    """One batch for the engine and one for the stock model. In the second step the first packs two documents a row."""
    batch = make_batch(seed=4 * turn + 2 * part + rank)
    if not turn:
        return batch, batch
    batch["labels"][:, 8] = -100
    apart = {name: batch[name].view(4, 8) for name in ("input_ids", "labels")}
    return batch | {"position_ids": torch.arange(8).repeat(2, 2)}, apart


def check(rank, make, folder, patch_first):
    stock, engine = AutoModelForCausalLM.from_pretrained(folder).train(), make(folder)
    whole = sorted(fw.patch(copy.deepcopy(stock)).patched.values())
    if patch_first:
        assert sorted(fw.patch(engine.model, strict=True).patched.values()) == whole
    engine.wrap()
    if not patch_first:
        assert sorted(fw.patch(engine.wrapped, strict=True).patched.values()) == whole
    optimizer = torch.optim.SGD(stock.parameters(), RATE)
    for turn in range(2):
        for part in range(ACCUMULATED):
            wanted = [stock(**batches(turn, part, other)[1]).loss for other in range(2)]
            (sum(wanted) / (2 * ACCUMULATED)).backward()
            with watch_logits() as counts:
                loss = engine.wrapped(**batches(turn, part, rank)[0]).loss
                torch.testing.assert_close(loss, wanted[rank], rtol=1e-4, atol=1e-4)
                engine.learn(loss, part == ACCUMULATED - 1)
            assert (counts.fused, counts.built) == (1, 0)
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(engine.weights(), dict(stock.named_parameters()), rtol=1e-4, atol=2e-5)
    paths = {what.split(",")[0] for what in ran(engine.wrapped)}
    mlps = {"swiglu", "geglu", "gated_mlp", "routed_experts"}
    assert {"rms_norm", "linear_cross_entropy"} <= paths and paths & mlps, paths


def run(rank, folder):
    torch.set_num_threads(1)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_SIZE="2")
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    if os.environ["ENGINE_FAMILY"] == "deepspeed":
        import deepspeed.comm.torch

        deepspeed.comm.torch.build_shm_op = lambda: None  # or it would compile an all-reduce of its own
        deepspeed.init_distributed("gloo")
    for name, make in ENGINES[os.environ["ENGINE_FAMILY"]].items():
        for model_type, patch_first in itertools.product(MODELS, (True, False)):
            try:
                with fw.use_backend(
                    "triton" if triton_version() and model_type == "llama" and not patch_first else None
                ):
                    check(rank, make, f"{folder}/{model_type}", patch_first)
            except Exception as error:
                error.add_note(f"under {name}, on {model_type}, patched {'before' if patch_first else 'after'}")
                raise
        if rank == 0:
            print("ok:", name, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for model_type in MODELS:
            tiny(model_type, num_hidden_layers=2).save_pretrained(f"{folder}/{model_type}")
        torch.multiprocessing.spawn(run, (folder,), nprocs=2)
