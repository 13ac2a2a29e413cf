"""What is particular to `routed_experts`."""

from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fusewright as fw
from fusewright.ops.case import Draw
from fusewright.ops.moe.cases import GPT_OSS, experts_case
from fusewright.testing.oracle import check, evaluate


@pytest.fixture
def draw(device):
    return Draw(device, torch.float32)


@given(st.integers(1, 90), st.integers(3, 7), st.integers(1, 3), st.booleans(), st.booleans())
def test_any_routing(backend, draw, tokens, experts, choices, transposed, dropped):
    check(experts_case(tokens, 16, 8, experts, choices, bias=True, transposed=transposed, dropped=dropped), draw)


@pytest.mark.parametrize("options", [{}, GPT_OSS], ids=["plain", "gpt-oss"])
def test_experts_without_tokens_get_zero_gradients_on_dirty_memory(backend, dtype, device, options):
    draw = Draw(device, dtype)
    case = experts_case(70, 32, 16, 8, 2, used=2, dropped=True, **options)
    inputs = case.inputs(draw)
    for size in (2**10, 2**13, 2**16):
        [torch.full((size,), torch.nan, device=device) for _ in range(20)]
    check(case, draw, inputs=inputs)
    found = evaluate(case.function, inputs, case.options, [draw.normal(70, 32)])
    assert all(not found[f"gradient of {name}"][[1, 2, 3, 5, 6, 7]].any() for name in ("up_weight", "down_weight"))
    assert found["gradient of up_weight"].stride() == inputs["up_weight"].stride()


def test_every_choice_dropped(backend, dtype, device):
    draw = Draw(device, dtype)
    case = experts_case(9, 32, 16, 4, 2, **GPT_OSS)
    inputs = case.inputs(draw)
    inputs["indices"].fill_(4)
    assert not any(
        value.any() for value in evaluate(case.function, inputs, case.options, [draw.normal(9, 32)]).values()
    )


def test_one_expert_twice_batched_tokens_and_float32_weights(backend, device):
    draw = Draw(device, torch.float16)
    case = experts_case(12, 32, 16, 4, 2, bias=True)
    inputs = case.inputs(draw)
    inputs |= {
        "indices": inputs["indices"][:, [0, 0]].int(),
        "weights": inputs["weights"].detach().float().requires_grad_(),
    }

    def batched(x, indices, weights, **others):
        return fw.routed_experts(*(tensor.view(3, 4, -1) for tensor in (x, indices, weights)), **others).flatten(0, 1)

    check(case, draw, inputs=inputs, function=batched)


def test_nan_stays_in_its_token(backend, draw):
    inputs = experts_case(12, 32, 16, 4, 2).inputs(draw)
    inputs["x"].detach()[5, 0] = torch.nan
    assert fw.routed_experts(**inputs, limit=2.0).isnan().any(1).nonzero().tolist() == [[5]]


@pytest.mark.gpu
@pytest.mark.parametrize("own", [False, True], ids=["chosen", "own products"])
@pytest.mark.parametrize("options", [{}, GPT_OSS], ids=["plain", "gpt-oss"])
def test_many_tiles_without_waiting_for_the_device(triton_backend, device, own, options):
    from fusewright.ops.moe import products

    draw, case = Draw(device, torch.bfloat16), experts_case(1000, 528, 272, 16, 3, used=8, **options)
    inputs, upstream = case.inputs(draw), [draw.normal(1000, 528)]
    with mock.patch.object(products, "_MOST_GROUPS", 0 if own else 1023):
        check(case, draw)
        torch.cuda.set_sync_debug_mode("error")
        try:
            first, second = (evaluate(case.function, inputs, case.options, upstream) for _ in range(2))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(first, second, rtol=0, atol=0)
