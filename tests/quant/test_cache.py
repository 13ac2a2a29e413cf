import copy
import warnings
from unittest import mock

import pytest
import torch
from transformers import DynamicCache

import fusewright as fw
from fusewright.quant.cache import cached
from fusewright.quant.cache.api import cache_argument
from fusewright.quant.fusion import recipes
from tests.support.quantised import FAMILIES, assert_same_but_for_ties, distances, floats, logits, pair, text

pytestmark = pytest.mark.filterwarnings("ignore:this model's attention cannot read")


class RoundedCache(DynamicCache):
    """The oracle: transformers' cache, given the floats that int8 would leave."""

    def update(self, keys, values, *args, **kwargs):
        scales = [x.abs().amax(-1, keepdim=True).clamp(min=1e-5) / 127 for x in (keys, values)]
        rounded = [(x / scale).round() * scale for x, scale in zip((keys, values), scales, strict=True)]
        return super().update(*rounded, *args, **kwargs)


def in_steps(model, cache, ids, steps=(9, 1, 1, 5, 1), mask=None):
    found, end = [], 0
    for part in ids[:, : sum(steps)].split(steps, 1):
        end += part.shape[1]
        options = {} if mask is None else {"attention_mask": mask[:, :end]}
        found.append(logits(model, part, use_cache=True, **cache_argument(model, cache), **options))
    return torch.cat(found, 1)


def ragged(ids):
    return (torch.arange(ids.shape[1]) >= torch.tensor([0, 3, 8, 0])[: len(ids), None]).long().to(ids.device)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("family", [name for name in FAMILIES if " " not in name])
def test_it_equals_a_rounded_float_cache(family, padded, device):
    model, ids = floats(family, device), text(device)
    mask = ragged(ids) if padded else None
    found, wanted = (
        in_steps(model, cache, ids, mask=mask)
        for cache in (fw.Int8Cache(model.config), RoundedCache(config=model.config))
    )
    assert_same_but_for_ties(found[:, 8:], wanted[:, 8:])


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2"])
def test_attention_reads_the_integers(family, padded, device, backend):
    with fw.use_backend("torch"):
        model, ids = floats(family, device, num_hidden_layers=1), text(device)[:2]
    mask = ragged(ids) if padded else None
    with mock.patch.object(cached, "attend", side_effect=cached.attend) as attend, warnings.catch_warnings():
        warnings.filterwarnings("error", "this model's attention")
        found = in_steps(model, fw.Int8Cache(model.config), ids, (9, 1, 2), mask)
    heads = getattr(model.config, "num_key_value_heads", 4)
    assert [(c.args[2].dtype, c.args[2].shape[1]) for c in attend.call_args_list] == [(torch.int8, heads)] * 3
    wanted = in_steps(model, RoundedCache(config=model.config), ids, (9, 1, 2), mask)
    assert distances(found, wanted)[3:12].max() < 5e-3


def test_eager_attention_says_that_it_expands_the_cache():
    model = floats("bloom")
    with pytest.warns(UserWarning, match="expands it to floats"):
        in_steps(model, fw.Int8Cache(model.config), text())


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"prompt_lookup_num_tokens": 3}], ids=str)
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_generate(family, options, device):
    model = floats(family, device, attn_logit_softcapping=None) if family == "gemma2" else floats(family, device)
    ids = text(device, shape=(1, 5)).repeat(1, 3) if "prompt_lookup_num_tokens" in options else text(device)[:3, :12]
    options = {**options, "attention_mask": ragged(ids), "max_new_tokens": 80, "do_sample": False, "pad_token_id": 0}
    found, wanted = (
        model.generate(ids, past_key_values=cache, **options)
        for cache in (fw.Int8Cache(model.config), RoundedCache(config=model.config))
    )
    assert torch.equal(found, wanted)


@pytest.mark.parametrize("family", ["llama", "qwen2", "mistral"])
def test_static_scales_keep_attention_in_int8(family, device):
    _, model, _ = pair(family, device, level="O3", per_channel=True)
    ids, cache = text(device), fw.Int8Cache(model.config, static_scales=True)
    with (
        mock.patch.object(recipes, "int8_rope", side_effect=fw.int8_rope) as rope,
        mock.patch.object(cached, "attend", side_effect=cached.attend) as attend,
    ):
        found = in_steps(model, cache, ids, mask=ragged(ids))
    assert rope.call_count == 20 and [call.args[1].dtype for call in attend.call_args_list] == [torch.int8] * 10
    wanted = in_steps(model, DynamicCache(config=model.config), ids, mask=ragged(ids))
    assert distances(found[:, 8:], wanted[:, 8:]).median() < 0.06


@pytest.mark.parametrize(("family", "level"), [("llama", None), ("qwen3", "O3")])
def test_static_scales_need_a_calibrated_model(family, level):
    _, model, _ = pair(family, level=level)
    with pytest.raises(ValueError, match="static scales needs"):
        in_steps(model, fw.Int8Cache(model.config, static_scales=True), text())


def test_it_is_smaller_and_a_sliding_window_stays_bounded():
    model, sliding, ids = floats(head_dim=64).bfloat16(), floats("mistral"), text(shape=(1, 500))
    ours, stock, window = fw.Int8Cache(model.config), DynamicCache(config=model.config), fw.Int8Cache(sliding.config)
    for cache in (ours, stock):
        logits(model, ids, **cache_argument(model, cache))
    assert ours.nbytes < 0.61 * sum(layer.keys.nbytes + layer.values.nbytes for layer in stock.layers)
    in_steps(sliding, window, ids, (20,))
    small = window.nbytes
    in_steps(sliding, window, ids, (20,) * 20)
    assert window.get_seq_length() == 420 and window.nbytes <= 1.2 * small


def test_copying_cropping_and_misuse():
    model, ids = floats(), text()
    cache = fw.Int8Cache(model.config)
    wanted = in_steps(model, cache, ids, (10, 4))[:, 10:]
    twin = copy.deepcopy(cache)
    twin.crop(-4)
    assert torch.equal(in_steps(model, twin, ids[:, 10:], (4,)), wanted) and cache.get_seq_length() == 14
    with pytest.raises(ValueError, match="holds 4 sequences"):
        in_steps(model, cache, ids[:2])
    cache.reset()
    assert torch.allclose(in_steps(model, cache, ids[:2], (10, 4))[:, 10:], wanted[:2], atol=0.02)
    with pytest.raises(TypeError, match=r"model\.config"):
        fw.Int8Cache(model)


def test_a_backward_pass_raises():
    model = floats()
    with pytest.raises(RuntimeError, match="gradient"):
        model(text(), **cache_argument(model, fw.Int8Cache(model.config))).logits.sum().backward()
