"""A model whose `loss_function` is compiled."""

import copy
import functools

import pytest
import torch

import fusewright as fw
from tests.support.models import assert_same_step, make_batch, step, twins, watch_logits


@pytest.fixture
def graphs():
    torch.compiler.reset()
    return []


def compiled(function, graphs, **options):
    return torch.compile(function, backend=lambda graph, inputs: graphs.append(graph) or graph, **options)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_lazy_logits_skip_the_compiler_and_real_ones_do_not(fullgraph, graphs, device):
    (stock, patched), batch = twins(device=device), make_batch(device)
    patched.loss_function = compiled(patched.loss_function, graphs, fullgraph=fullgraph)
    for model in (patched, patched, copy.deepcopy(patched)):
        with watch_logits() as counts:
            found = step(model, batch)
        assert_same_step(found, step(stock, batch))
    assert (counts.fused, counts.built, len(graphs)) == (1, 0, 0)
    outputs = stock(**batch)
    torch.testing.assert_close(
        patched.loss_function(outputs.logits.detach(), batch["labels"], stock.config.vocab_size), outputs.loss
    )
    assert len(graphs) == 1


def test_it_can_be_compiled_again(graphs, device):
    (stock, patched), batch = twins(device=device), make_batch(device)
    for _ in range(3):
        patched.loss_function = compiled(patched.loss_function, graphs, fullgraph=True)
        assert_same_step(step(patched, batch), step(stock, batch))


def test_unpatch_gives_the_compiled_function_back(graphs, device):
    _, patched = twins(device=device)
    patched.loss_function = function = compiled(patched.loss_function, graphs)
    step(patched, make_batch(device))
    fw.unpatch(patched)
    assert patched.loss_function is function


@pytest.mark.parametrize("inside", [False, True])
def test_the_callers_own_code_is_left_alone(inside, graphs, device):
    def tripled(inner):
        return functools.wraps(inner)(lambda *args, **kwargs: 3 * inner(*args, **kwargs))

    (stock, patched), batch = twins(device=device), make_batch(device)
    plain = stock.loss_function
    function = compiled(tripled(plain), graphs) if inside else tripled(compiled(plain, graphs))
    stock.loss_function, patched.loss_function = tripled(plain), function
    assert_same_step(step(patched, batch), step(stock, batch))
    assert patched.loss_function is function


@pytest.mark.parametrize("fullgraph", [False, True])
def test_the_whole_model_can_be_compiled_afterwards(fullgraph, graphs, device):
    (stock, patched), batch = twins(device=device), make_batch(device)
    patched.loss_function = compiled(patched.loss_function, graphs)
    step(patched, batch)
    patched.compile(backend="aot_eager", fullgraph=fullgraph)
    assert_same_step(step(patched, batch), step(stock, batch))
