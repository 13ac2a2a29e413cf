"""Apple's GPUs have no float64."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fusewright as fw
from fusewright.quant.fitting import Statistics, fit
from fusewright.quant.perplexity import Window, perplexity
from tests.support.quantised import floats, text


class NoFloat64(TorchDispatchMode):
    """The CPU stands in for such a device. Probes, which always run on the CPU, switch this off for themselves."""

    def __init__(self):
        super().__init__()
        self.found = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if any(getattr(x, "dtype", None) is torch.float64 for x in tree_leaves(result)):
            self.found.add(str(func))  # an exception could be caught, and taken for a reason to fall back
        return result


@pytest.mark.parametrize(("level", "dtype"), [(None, torch.float32), ("O3", torch.bfloat16)])
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "mixtral"])
def test_quantize_save_and_score(family, level, dtype, tmp_path):
    model = floats(family).to(dtype)
    with NoFloat64() as mode:
        report = fw.quantize(model, text(), level=level)
        model.save_pretrained(tmp_path, int8_experts=level is None)
        perplexity(fw.load_quantized(tmp_path), [Window(text())])
    assert report.smoothed and not report.rolled_back and not mode.found


@pytest.mark.parametrize("size", [1e-7, 1e5])
def test_the_fit_does_not_depend_on_the_weights_size(size):
    """Their eighth powers are outside float32's range."""
    generator = torch.Generator().manual_seed(0)
    weight, x = torch.randn(2, 48, 32, generator=generator) * torch.randn(2, 1, 32, generator=generator).mul(2).exp()
    weight[3] = 0

    def fitted(w):
        moments = torch.stack([x.square().mean(0), x.pow(4).mean(0)])
        return fit([Statistics(torch.arange(32), moments, w.square().sum(0), w, 48)], 32)

    assert fitted(weight).max() > 3
    torch.testing.assert_close(fitted(weight * size), fitted(weight), rtol=1e-3, atol=0)
