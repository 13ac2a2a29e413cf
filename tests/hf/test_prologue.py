"""What runs before the first layer: the rotary tables, the search for packed documents, and the labels' copy."""

import copy
import inspect
import sys
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import transformers
from transformers import masking_utils
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

import fusewright as fw
from fusewright.hf import early_labels, prologue
from fusewright.ops.head import chunks
from tests.support.models import assert_same_step, make_batch, step, twins

ROPES = {
    "default": {},
    "dynamic": {"factor": 4.0},
    "yarn": {"factor": 8.0, "original_max_position_embeddings": 16},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16},
}


def rotary(rope_type="default", kind=LlamaRotaryEmbedding):
    parameters = {"rope_type": rope_type, "rope_theta": 1e4, **ROPES[rope_type]}
    return kind(transformers.LlamaConfig(head_dim=20, max_position_embeddings=128, rope_parameters=parameters))


@pytest.fixture
def launches(triton_backend):
    from fusewright.ops.rope import table_kernel

    with mock.patch.object(table_kernel, "tables", side_effect=table_kernel.tables) as spy:
        yield spy


@pytest.mark.parametrize("rope_type", ROPES)
@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_the_tables_are_the_stock_ones(rope_type, backend, dtype, launches, device):
    stock = rotary(rope_type).to(device, dtype)
    patched, x = copy.deepcopy(stock), torch.zeros(1, dtype=dtype, device=device)
    assert fw.patch(patched).patched
    torch.manual_seed(0)
    for most, shape in ((50, (1, 1)), (2**21, (61, 3)), (50, (5, 2))):
        positions = torch.randint(-3, most, shape, device=device).T
        with torch.autocast(device.type, torch.bfloat16):
            found = patched(x, position_ids=positions)
        torch.testing.assert_close(found, stock(x, positions), rtol=torch.finfo(dtype).eps, atol=2e-7)
    assert launches.call_count == 3


@pytest.mark.parametrize("call", ["float positions", "float64", "torch backend"])
def test_other_calls_run_the_stock_code(call, launches, device):
    stock, patched = rotary().to(device), rotary().to(device)
    fw.patch(patched)
    x = torch.zeros(1, dtype=torch.float64 if call == "float64" else torch.float32, device=device)
    positions = torch.arange(6, device=device)[None] * (0.5 if call == "float positions" else 1)
    with fw.use_backend("torch" if call == "torch backend" else "triton"):
        torch.testing.assert_close(patched(x, positions), stock(x, positions), rtol=0, atol=0)
    assert not launches.called


OTHER_TABLES = {
    "shifted": lambda self, stock, x, positions: stock(x, positions + 1),
    "clamped": lambda self, stock, x, positions: stock(x, positions.clamp(max=10**6)),
    "swapped": lambda self, stock, x, positions: stock(x, positions)[::-1],
    "wide": lambda self, stock, x, positions: stock(x.float(), positions),
    "with a setting": lambda self, stock, x, positions: stock(x, positions * self.config.num_hidden_layers**0),
}


@pytest.mark.parametrize("how", [*OTHER_TABLES, "the same", "foreign code", "a setting with a default"])
def test_other_tables_are_left_without_a_word(how):
    class Other(LlamaRotaryEmbedding):
        def forward(self, x, position_ids):
            def stock(x, positions):
                angles = (positions[..., None] * self.inv_freq.float()).unsqueeze(2).expand(-1, -1, 2, -1).flatten(2)
                return tuple((t * self.attention_scaling).to(x.dtype) for t in (angles.cos(), angles.sin()))

            return OTHER_TABLES[how](self, stock, x, position_ids) if how in OTHER_TABLES else stock(x, position_ids)

    def by_setting(self, x, position_ids):
        return inspect.unwrap(LlamaRotaryEmbedding.forward)(self, x, position_ids * getattr(self, "stretch", 1))

    Other.forward = by_setting if how == "a setting with a default" else Other.forward
    if how != "foreign code":
        Other.forward.__module__ = LlamaRotaryEmbedding.__module__
    assert bool(fw.patch(rotary(kind=Other), strict=True).patched) == (how == "the same")


@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen3"])
@pytest.mark.parametrize(("restart", "searches"), [(None, False), (1, True), (15, True)])
def test_only_packed_documents_get_the_full_search(model_type, restart, searches, device):
    stock, patched = twins(model_type, device)
    positions = torch.arange(16, device=device) + torch.tensor([[0], [7]], device=device)
    if restart:
        positions[1, restart:] -= 7 + restart
    batch, calls = make_batch(device) | {"position_ids": positions}, []
    sys.setprofile(lambda frame, event, argument: calls.append(frame.f_code.co_name))
    try:
        found = step(patched, batch)
    finally:
        sys.setprofile(None)
    assert_same_step(found, step(stock, batch))
    assert (prologue._FIND in calls) == searches


@pytest.mark.parametrize(("model_type", "reads"), [("llama", False), ("cohere", True)])
def test_a_stack_of_blocks_does_not_wait_for_the_positions_that_it_made(model_type, reads, device):
    stock, patched = twins(model_type, device)
    with mock.patch.object(prologue, "_is_one_document_a_row", side_effect=prologue._is_one_document_a_row) as spy:
        assert_same_step(step(patched, make_batch(device)), step(stock, make_batch(device)))
    assert spy.called == reads


@pytest.mark.parametrize("name", ["create_causal_mask", prologue._PREPARE, prologue._FIND, "forward"])
def test_what_other_code_replaces_later_is_called(name, device):
    _, patched = twins("llama", device)
    homes = {"create_causal_mask": sys.modules[type(patched).__module__], "forward": type(patched.model)}
    home = homes.get(name, masking_utils)
    with mock.patch.object(home, name, autospec=True, side_effect=getattr(home, name)) as spy:
        step(patched, make_batch(device))
    assert spy.call_count == 1


@pytest.mark.parametrize("hooked", [False, True])
def test_a_shallow_copy_runs_its_own_layers(hooked, device):
    def draft(model):
        twin = copy.copy(model.model)
        twin._modules = twin._modules | {"layers": twin.layers[:1]}
        if hooked:
            twin.register_forward_pre_hook(lambda *args: None)
        return twin(make_batch(device)["input_ids"], use_cache=False)[0]

    torch.testing.assert_close(*map(draft, twins("llama", device)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("share", "gathers"), [(None, True), (0.5, True), (1.0, False)])
@pytest.mark.parametrize("precision", [torch.float32, torch.float16])  # the second takes the per-token path
def test_a_wrong_share_of_counted_labels_changes_no_result(share, gathers, precision, backend, device):
    (stock, patched), batch = [model.to(precision) for model in twins("llama", device)], make_batch(device)
    batch["labels"][1, 4:] = -100
    with (
        mock.patch.object(early_labels, "counted_share", return_value=share),
        mock.patch.object(chunks, "counted_rows", side_effect=chunks.counted_rows) as counted,
    ):
        found = step(patched, batch)
    assert_same_step(found, step(stock, batch), 2e-4 if precision is torch.float32 else 0.02)
    assert (precision is torch.float16 or counted.called == gathers) and chunks._local.share is None


@pytest.mark.gpu
@pytest.mark.parametrize("ignored", [0, 10])
def test_the_loss_waits_for_the_layers_only_to_gather_rows(ignored, device):
    (stock, patched), batch = twins("llama", device), make_batch(device)
    batch["labels"] = batch["input_ids"].masked_fill(torch.arange(16, device=device) < ignored, -100)
    step(patched, batch)
    patched.model.register_forward_hook(lambda *args: torch.cuda.set_sync_debug_mode("error"))
    try:
        with pytest.raises(RuntimeError, match="synchroniz") if ignored else nullcontext():
            found = step(patched, batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    if not ignored:
        assert_same_step(found, step(stock, batch))
