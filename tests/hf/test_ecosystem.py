"""Patched models under the tools that people train and generate with."""

from functools import partial

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.autograd import forward_ad
from torch.utils.checkpoint import create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode
from transformers import Trainer, TrainingArguments

import fusewright as fw
from fusewright.hf.block.description import UNPADDED
from tests.support.blocks import layout
from tests.support.models import assert_same_step, make_batch, ran, step, tiny, twins, watch_logits


def run_trainer(model, folder, compute_metrics=None, **settings):
    ids = torch.randint(3, 250, (16, 12), generator=torch.Generator().manual_seed(0))
    # Rows count different numbers of labels, so that a wrong denominator under accumulation shows.
    rows = [{"input_ids": row, "labels": row.masked_fill(torch.arange(12) < i % 9, -100)} for i, row in enumerate(ids)]
    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_steps=3,
        learning_rate=1e-2,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=2,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        use_cpu=not torch.cuda.is_available(),
        **settings,
    )
    trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:4], compute_metrics=compute_metrics)
    trainer.train()
    keys = ("loss", "grad_norm", "eval_loss", "eval_mean")
    return [entry[key] for entry in trainer.state.log_history for key in keys if key in entry]


@pytest.mark.parametrize(
    ("settings", "tolerance", "lazy"),
    [
        ({}, 1e-4, True),
        ({"bf16": True}, 2e-2, True),
        ({"gradient_checkpointing": True}, 1e-4, True),
        ({"label_smoothing_factor": 0.1}, 1e-4, False),
        ({"compute_metrics": lambda p: {"mean": float(abs(p.predictions).mean())}}, 1e-4, False),
    ],
    ids=["plain", "bf16", "checkpointing", "label smoothing", "metrics"],
)
def test_trainer_with_accumulation_and_evaluation(tmp_path, settings, tolerance, lazy):
    stock, patched = twins()
    wanted = run_trainer(stock, tmp_path, **settings)
    with watch_logits() as counts:
        found = run_trainer(patched, tmp_path, **settings)
    assert len(wanted) >= 7 and found == pytest.approx(wanted, rel=tolerance)
    assert counts.fused + counts.built >= 6 and (counts.built == 0) == lazy


def with_lora(model, targets):
    torch.manual_seed(0)
    dropout = 0.0 if model.device.type == "cuda" else 0.1  # the kernels draw masks of their own
    return get_peft_model(model, LoraConfig(r=4, target_modules=targets, init_lora_weights=False, lora_dropout=dropout))


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("on_head", [False, True])
def test_lora(device, patch_first, on_head):
    targets = ["q_proj", "gate_proj", "down_proj"] + ["lm_head"] * on_head
    stock, model = with_lora(tiny(device=device), targets), tiny(device=device)
    if patch_first:
        fw.patch(model)
    model = with_lora(model, targets)
    report = fw.patch(model)
    with watch_logits() as counts:
        assert_same_step(step(model, make_batch(device)), step(stock, make_batch(device)))
    assert report.patched["base_model.model.model.layers.0.mlp"] == "swiglu"
    assert counts.fused == (not on_head)
    assert list(report.skipped) == ["base_model.model.lm_head"] * on_head


@pytest.mark.parametrize("patches_first", [False, True])
def test_head_that_peft_trains_as_a_copy(patches_first, device):
    def wrap(model):
        torch.manual_seed(0)
        return get_peft_model(model, LoraConfig(r=4, target_modules=["q_proj"], modules_to_save=["lm_head"]))

    stock, patched = twins(device=device)
    if not patches_first:
        fw.unpatch(patched)
    stock, patched, batch = wrap(stock), wrap(patched), layout("right", device)
    fw.patch(patched, strict=True)
    with watch_logits() as counts:
        for _ in range(2):
            assert_same_step(step(patched, batch), step(stock, batch))
    assert (counts.fused, counts.built) == (2, 0) and UNPADDED in ran(patched)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(backend, device, reentrant):
    stock, patched = twins("qwen3", device, num_hidden_layers=1)
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_step(step(patched, make_batch(device)), step(stock, make_batch(device)))


@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
def test_autocast(backend, device, bf16, model_type):
    stock, patched = twins(model_type, device)
    with torch.autocast(device.type, bf16), watch_logits() as counts:
        assert_same_step(step(patched, make_batch(device)), step(stock, make_batch(device)), tolerance=0.04)
    assert (counts.fused, counts.built) == (1, 0)


@pytest.mark.parametrize("saved", ["mm", "cat", "rsqrt"])
def test_selective_checkpointing_from_the_first_step(backend, device, saved):
    stock, patched = twins(device=device)
    context_fn = partial(create_selective_checkpoint_contexts, [getattr(torch.ops.aten, saved).default])
    patched.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": context_fn})
    assert_same_step(step(patched, make_batch(device)), step(stock, make_batch(device)))


def test_flop_counter_sees_the_stock_products(device):
    totals = []
    for model in twins(device=device):
        with FlopCounterMode(display=False) as counter:
            model(make_batch(device)["input_ids"]).logits.sum().backward()
        totals.append(counter.get_total_flops())
    assert totals[1] == pytest.approx(totals[0], rel=0.1)


def test_forward_mode_derivatives(device):
    found = []
    for model in twins(device=device):
        model.set_attn_implementation("eager")
        with forward_ad.dual_level():
            embeds = model.get_input_embeddings()(make_batch(device)["input_ids"])
            logits = model(inputs_embeds=forward_ad.make_dual(embeds, embeds.detach().cos())).logits
            found.append(forward_ad.unpack_dual(logits).tangent)
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)


def test_generate_with_left_padding(backend, device):
    stock, patched = (model.eval() for model in twins("qwen3", device, num_hidden_layers=1))
    ids = make_batch(device)["input_ids"][:, :6]
    mask = torch.tensor([[1] * 6, [0, 0, 1, 1, 1, 1]], device=device)
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    found, wanted = (model.generate(ids, attention_mask=mask, pad_token_id=0, **options) for model in (patched, stock))
    torch.testing.assert_close((found.sequences, found.logits), (wanted.sequences, wanted.logits))


@pytest.mark.parametrize("how", ["model", "fullgraph", "layers", "loss"])
def test_torch_compile(device, how):
    torch.compiler.reset()
    stock, patched = twins("gemma2", device, num_hidden_layers=2)
    options = {"backend": "inductor" if device.type == "cuda" else "aot_eager"}
    if how == "layers":
        for layer in patched.model.layers:
            layer.compile(fullgraph=True, **options)
    elif how == "loss":
        patched.loss_function = torch.compile(patched.loss_function, **options)
    else:
        patched.compile(fullgraph=how == "fullgraph", **options)
    for seed in range(2):
        batch = make_batch(device, seed)
        assert_same_step(step(patched, batch), step(stock, batch))
    outputs = patched(**batch)
    lazy = type(outputs.logits) is not torch.Tensor and outputs.logits._dense is None
    assert lazy == (how != "fullgraph")
    torch.testing.assert_close(outputs.logits, stock(**batch).logits)


def test_compiled_layers_share_one_graph():
    torch.compiler.reset()
    _, model = twins(num_hidden_layers=4)
    graphs = []

    def count(graph, example_inputs):
        graphs.append(graph)
        return graph

    for layer in model.model.layers:
        layer.compile(backend=count, fullgraph=True)
    step(model, make_batch())
    assert len(graphs) == 1


@pytest.mark.gpu
def test_whole_step_in_a_cuda_graph(device):
    stock, patched = twins(device=device)
    mask = torch.ones(16, 16, dtype=torch.bool, device=device).tril().expand(2, 1, 16, 16)
    batch, stream = {**make_batch(device), "attention_mask": mask}, torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(patched, batch)
        patched.zero_grad()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            loss = patched(**batch).loss
            loss.backward()
        batch["input_ids"].add_(1)
        graph.replay()
        found = {"loss": loss.detach(), **{name: p.grad for name, p in patched.named_parameters()}}
        assert_same_step(found, step(stock, batch))
