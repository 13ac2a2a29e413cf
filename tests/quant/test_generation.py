from unittest import mock

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from transformers import GPT2Tokenizer

import fusewright as fw
from fusewright.quant.cache.api import cache_argument
from fusewright.quant.generation.decoder import Decoder
from fusewright.quant.generation.graph import cuda_graph
from fusewright.quant.generation.stream import stream
from tests.support.quantised import distances, floats, logits, pair, text

pytestmark = pytest.mark.filterwarnings("ignore:this model's attention cannot read")


def fx_graph(step):
    """Like a CUDA graph, it runs no Python of the model again, and refuses to read a tensor's value."""
    with fw.use_backend("torch"):
        return make_fx(lambda: step())()


@pytest.fixture
def record(device):
    return cuda_graph if device.type == "cuda" else fx_graph


def fresh_cache(model, storage):
    if storage == "float":
        return {}
    return cache_argument(model, fw.Int8Cache(model.config, static_scales=storage == "int8-static"))


@pytest.mark.parametrize(
    ("family", "storage"),
    [
        *((name, "float") for name in "llama mistral qwen3 gemma2 phi3 opt bloom falcon gpt2".split()),
        *(("mistral", "int8"), ("gpt2", "int8"), ("qwen2", "int8-static")),
    ],
)
@torch.no_grad()
def test_a_replayed_step_gives_the_logits_of_a_whole_pass(family, storage, device, record):
    if device.type == "cuda" and family in ("bloom", "falcon"):
        pytest.skip("in transformers 5.17 its step copies from the host")
    _, model, _ = pair(family, device, level="O3" if storage == "int8-static" else None)
    decoder = Decoder(model, storage, 20, record)
    for ids, prompt in zip(text(device, shape=(2, 20)).split(1), (9, 1), strict=True):
        found = [decoder.prefill(ids[:, :prompt])]
        with mock.patch.object(type(model), "forward", side_effect=AssertionError):
            found += [decoder.decode(token).clone() for token in ids[0, prompt:]]
        apart = distances(torch.stack(found, 1), logits(model, ids, **fresh_cache(model, storage))[:, prompt - 1 :])
        assert apart.min() < 1e-3 and apart.max() < 0.04
    with pytest.raises(ValueError, match="used up"):
        decoder.decode(ids[0, 0])


@pytest.mark.parametrize("scheme", ["w4a16", "fp8", "w8a8"])
def test_a_batch_gets_what_each_prompt_gets_alone(scheme, device, record):
    """With experts, where a graph takes them."""
    model = floats("qwen3_moe" if device.type == "cuda" else "llama", device)
    fw.quantize(model, ids := text(device, shape=(3, 9)), scheme=scheme, compensate=False)
    mask = (torch.arange(9) >= torch.tensor([[0], [7], [3]])).long().to(device)
    with torch.no_grad():
        decoder = Decoder(model, "float", 12, record, rows=3)
        found = torch.stack(
            [decoder.prefill(ids, mask), *(decoder.decode(ids[:, step]).clone() for step in range(3))], 1
        )
    for row in range(3):
        whole = torch.cat([ids[row, mask[row] > 0], ids[row, :3]])[None]
        assert distances(found[row : row + 1], logits(model, whole)[:, -4:]).max() < 0.1


def streamed(model, ids, **options):
    streamer, notices = mock.Mock(), []
    torch.manual_seed(0)
    new = stream(model, ids, streamer, notices.append, **{"max_new_tokens": 12, **options})
    assert [int(call.args[0]) for call in streamer.put.call_args_list[1:]] == new.tolist()
    assert streamer.end.call_count == 1
    return new.tolist(), notices


@pytest.mark.parametrize("options", [{"repetition_penalty": 1.5}, {"do_sample": True, "top_k": 5, "temperature": 2.0}])
def test_the_loop_chooses_as_transformers_does(options, device, record):
    model, ids = floats("llama", device), text(device, shape=(1, 7))
    torch.manual_seed(0)
    wanted = model.generate(ids, max_new_tokens=12, **options)[0, 7:].tolist()
    with mock.patch.object(Decoder, "decode", autospec=True, side_effect=Decoder.decode) as decode:
        assert streamed(model, ids, record=record, **options) == (wanted, [])
    assert decode.call_count >= 11
    model.generation_config.eos_token_id = [1, wanted[4]]
    assert streamed(model, ids, record=record, **options)[0] == wanted[: wanted.index(wanted[4]) + 1]


LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "rope_theta": 1e4}


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("mixtral", {}),
        ("mamba", {}),
        ("gpt_neo", {"window_size": 4}),
        ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 12}),
    ],
)
def test_a_model_that_cannot_be_replayed_says_so_and_still_answers(family, overrides, device, record):
    model, ids = pair(family, device, overrides)[1], text(device, shape=(1, 7))
    found, notices = streamed(model, ids, record=record)
    assert found == model.generate(ids, max_new_tokens=12)[0, 7:].tolist()
    is_grouped = family == "mixtral" and device.type == "cuda"  # there, experts read nothing on the host
    assert not notices if is_grouped else "cannot be replayed" in notices[0]


@pytest.mark.parametrize("replayed", [False, True])
def test_stop_strings(replayed, device, record):
    tokenizer = GPT2Tokenizer({chr(33 + token): token for token in range(94)}, [])
    model, ids = floats("llama", device, vocab_size=94), text(device, shape=(1, 7)) % 94
    options = {"record": record if replayed else None, "tokenizer": tokenizer, "repetition_penalty": 9.0}
    whole, _ = streamed(model, ids, **options)
    model.generation_config.stop_strings = [tokenizer.decode(whole[3:5])]
    assert streamed(model, ids, **options) == (whole[:5], [])


def test_the_models_positions_are_a_limit():
    model = floats("gpt2", n_positions=16)
    found, notices = streamed(model, text(shape=(1, 13)))
    assert len(found) == 3 and "stops after 3" in notices[0]
    with pytest.raises(ValueError, match="prompt has 16 tokens"):
        streamed(model, text(shape=(1, 16)))
