"""TRL's trainers on a patched model, and `patch_trl`."""

import sys
from unittest import mock

import pytest
import torch

import fusewright as fw
from fusewright.hf import trl_head
from fusewright.ops.case import Draw
from tests.support.blocks import paths
from tests.support.heads import grads, head
from tests.support.models import ran
from tests.support.trainers import make_trainer, toy, trl

utils = pytest.importorskip("trl.trainer.utils")
NAME, SCORES = "_ChunkedLogProbFunction", "the scores that TRL asks for, a chunk of logits at a time"
fw.unpatch_trl()
THEIRS = utils._ChunkedLogProbFunction


def changed(change, forward=THEIRS.forward):
    """TRL's function as another release might have it, with other log-probabilities."""

    def apply(*args):
        log_probs, *others = THEIRS.apply(*args)
        return change(log_probs), *others

    return type("Changed", (), {"__module__": "trl.kernels", "forward": forward, "apply": apply})


@pytest.fixture(autouse=True)
def restored():
    fw.unpatch_trl()  # an earlier test's patched model has put the adapter there
    yield
    fw.unpatch_trl()
    assert utils._ChunkedLogProbFunction is THEIRS


@pytest.mark.parametrize(
    ("kind", "model_type", "options"),
    [
        ("SFT", "llama", {"gradient_accumulation_steps": 2}),
        ("DPO", "gemma2", {"use_weighting": True}),
        ("KTO", "cohere", {}),
        ("GRPO", "llama", {"temperature": 0.7, "num_iterations": 2}),
    ],
)
def test_trainers_reach_the_stock_losses_metrics_and_weights(tmp_path, kind, model_type, options):
    def run(patch, route):
        model = toy(model_type)
        assert not patch or fw.patch(model).patched
        trainer = make_trainer(kind, model, tmp_path, **options)
        assert not route or fw.patch_trl(strict=True).patched
        with mock.patch.object(trl_head, "linear_log_probs", side_effect=fw.linear_log_probs) as ours:
            trainer.train()
        assert ours.called == (patch or route) and (not patch or SCORES in ran(model))
        steps = [
            {name: value for name, value in entry.items() if "time" not in name and "second" not in name}
            for entry in trainer.state.log_history[:3]
        ]
        return steps, model.state_dict()

    stock = run(False, False)
    assert all(step["grad_norm"] > 0 for step in stock[0])
    for patch in (True, False):
        torch.testing.assert_close(run(patch, not patch), stock, rtol=2e-3, atol=2e-4)


def test_a_reference_model_is_fused_once_it_is_patched_too(tmp_path):
    fw.patch(model := toy())
    trainer = make_trainer("DPO", model, tmp_path, max_steps=1)
    fw.patch(trainer.ref_model)
    trainer.train()
    assert SCORES in ran(trainer.ref_model)


def test_a_patched_model_says_once_that_trl_cannot_be_followed(tmp_path):
    with mock.patch.object(utils, "_ChunkedLogProbFunction", changed(lambda x: 1.01 * x)):
        trl_head._warn_once.cache_clear()
        with pytest.warns(UserWarning, match="cannot fuse that here: it computes something else") as caught:
            fw.patch(model := toy())
            make_trainer("SFT", model, tmp_path).train()
    assert sum("cannot fuse" in str(warning.message) for warning in caught) == 1 and SCORES not in ran(model)


def test_any_release_with_the_same_function_is_followed():
    with mock.patch.object(trl, "__version__", "7.0.0"), mock.patch.object(utils, NAME, changed(lambda x: x)):
        assert fw.patch_trl(strict=True).patched


@pytest.mark.parametrize("lists", ["", "support", "score", "support score"])
@pytest.mark.parametrize("softcap", [None, 3.0])
def test_every_output_and_gradient_is_trls(device, lists, softcap):
    draw = Draw(device, torch.float32)
    (x, weight, target), bias = head(draw, ignored=0), draw.leaf(50)
    ids = torch.cat([target[:, None], draw.labels(12 * 9, 50, 0.2).clamp(min=-1).view(12, 9)], 1)
    given = ids if "support" in lists else None, ids[:, :4] if "score" in lists else None
    fw.patch_trl()
    results = []
    for function in (utils._ChunkedLogProbFunction, THEIRS):
        found = function.apply(x, weight, bias, target, 0.7, 32, softcap, 1.5, trl_head._OUTPUTS, *given)
        total = sum(part.sin().sum() for part in found if part is not None and part.requires_grad)
        results.append((*found, *grads(total, x, weight, bias)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_patching_twice_is_undone_once():
    assert fw.patch_trl() == fw.patch_trl() and utils._ChunkedLogProbFunction is not THEIRS


def test_a_weight_that_zero3_manages_goes_to_trl(device):
    x, weight, target = head(Draw(device, torch.float32), ignored=0)
    weight.ds_id = 0
    fw.patch_trl()
    with pytest.warns(UserWarning, match="TRL's own head runs"):
        found = utils._ChunkedLogProbFunction.apply(x, weight, None, target, 1.0, 32)
    assert THEIRS.__name__ in found[0].grad_fn.name()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda: mock.patch.object(utils, NAME, changed(lambda x: x + 1e-2)), "computes something else"),
        (lambda: mock.patch.object(utils, NAME, changed(torch.Tensor.detach)), "computes something else"),
        (lambda: mock.patch.dict(sys.modules, trl=None), "TRL does not import"),
        (lambda: mock.patch.object(utils, "_ChunkedLogProbFunction", int), "other code has"),
        (lambda: mock.patch.object(utils, NAME, changed(None, lambda ctx, hidden: None)), "other arguments.*: hidden"),
    ],
)
def test_an_unknown_trl_is_declined_with_the_reason(change, reason):
    with change():
        before = utils._ChunkedLogProbFunction
        with pytest.warns(UserWarning, match=reason):
            report = fw.patch_trl()
        with pytest.raises(fw.PatchError, match=reason):
            fw.patch_trl(strict=True)
        assert report.skipped and not report.patched and utils._ChunkedLogProbFunction is before


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_its_padded_batches_run_as_blocks_on_the_tokens_that_count(kind, tmp_path, triton_backend):
    fw.patch(model := toy())
    make_trainer(kind, model, tmp_path, max_steps=1).train()
    assert set(paths(model)) == {"whole flat"}
