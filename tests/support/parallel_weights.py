"""Patched models under transformers' tensor and expert parallelism, against one stock rank."""

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

import fusewright as fw
from tests.support.models import assert_same_step, make_batch, ran, step, tiny, watch_logits
from tests.support.two_ranks import whole


def loaded(rank, model_type, config, **options):
    options = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 4} | options
    stock = tiny(model_type, **options)
    if rank.index == 0:
        stock.save_pretrained(f"{rank.folder}/{model_type}")
    dist.barrier()
    model = AutoModelForCausalLM.from_pretrained(f"{rank.folder}/{model_type}", distributed_config=config)
    return stock, model.train()


def same_step(stock, model, *args):
    found = {name: whole(x) for name, x in step(model, make_batch(), *args).items()}
    assert_same_step(found, step(stock, make_batch(), *args))


def tensor_parallelism(rank):
    for model_type, options in (
        ("llama", {}),
        ("gemma2", {"tie_word_embeddings": False}),
        ("qwen3", {"tie_word_embeddings": True}),
    ):
        stock, model = loaded(rank, model_type, DistributedConfig(tp_size=rank.count), **options)
        wrapper = model.lm_head.forward
        assert "lm_head" in fw.patch(model, strict=True).patched
        for backend in rank.backends:
            with watch_logits() as counts, fw.use_backend(backend):
                same_step(stock, model)
            assert (counts.fused, counts.built) == (1, 0)
        same_step(stock, model, lambda outputs: outputs.logits[..., 5:200].logsumexp(-1).mean())
        with torch.no_grad():
            ids = make_batch()["input_ids"]
            torch.testing.assert_close(model.eval()(ids).logits, stock(ids).logits, rtol=1e-4, atol=1e-4)
        fw.unpatch(model)
        assert model.lm_head.forward is wrapper


def expert_parallelism(rank):
    name = "ep_size" if hasattr(DistributedConfig, "ep_size") else "enable_expert_parallel"
    config = {"tp_size": rank.count, name: rank.count if name == "ep_size" else True}
    for model_type in ("qwen3_moe", "gpt_oss"):
        stock, model = loaded(rank, model_type, DistributedConfig(**config))
        assert len(model.model.layers[0].mlp.experts.down_proj.to_local()) < len(
            stock.model.layers[0].mlp.experts.down_proj
        )
        assert "model.layers.0.mlp.experts" in fw.patch(model, strict=True).patched
        for backend in rank.backends:
            with fw.use_backend(backend):
                same_step(stock, model)
            assert any(what.startswith("routed_experts") for what in ran(model))
        with torch.no_grad():  # it takes another way between the ranks
            torch.testing.assert_close(model(**make_batch()).loss, stock(**make_batch()).loss)
        fw.unpatch(model)
        same_step(stock, model)


CHECKS = tensor_parallelism, expert_parallelism
