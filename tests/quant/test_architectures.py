"""Converts, saves and loads each causal LM that transformers can build at toy size."""

import copy
import warnings

import pytest
import torch

import fusewright as fw
from tests.hf.test_sweep import OVERRIDES, UNBUILT
from tests.support.models import tiny
from tests.support.quantised import distances, logits, text
from tests.support.tiny_models import all_types


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", [name for name in all_types() if name not in UNBUILT])
def test_every_architecture(model_type, device, tmp_path):
    stock, ids = tiny(model_type, device, **OVERRIDES.get(model_type, {})).eval(), text(device, shape=(2, 16))
    with warnings.catch_warnings(action="ignore"):
        warnings.filterwarnings("error", "this model's norms cannot emit int8")
        report = fw.quantize(model := copy.deepcopy(stock), ids, alpha=0.5)
        model.save_pretrained(tmp_path)
        found, loaded, wanted = (
            logits(each, ids, use_cache=False) for each in (model, fw.load_quantized(tmp_path, device=device), stock)
        )
    assert not report.rolled_back and distances(found, wanted).median() < 0.1
    torch.testing.assert_close(loaded, found)
