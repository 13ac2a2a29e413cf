"""Each loss that TRL has, against TRL's own code: values, gradients and logged metrics."""

from types import SimpleNamespace

import pytest
import torch

import fusewright as fw
from fusewright.ops.case import Draw
from tests.support.heads import grads, head
from tests.support.trainers import make_trainer, toy

pytestmark = pytest.mark.filterwarnings("ignore:.*trl.experimental")


def scoring(model, batch, mask):
    hidden = model.base_model(batch["input_ids"], attention_mask=batch["attention_mask"]).last_hidden_state
    return hidden[:, :-1], model.lm_head.weight, batch["input_ids"].masked_fill(mask == 0, -100)[:, 1:]


def first_batch(trainer):
    trainer.model.train()
    batch = trainer._prepare_inputs(next(iter(trainer.get_train_dataloader())))
    ref_input, ref_weight, _ = scoring(trainer.ref_model, batch, batch["completion_mask"])
    return (
        batch,
        scoring(trainer.model, batch, batch["completion_mask"]),
        {"ref_input": ref_input, "ref_weight": ref_weight},
    )


def assert_same(trainer, wanted, found):
    parameters, logged = list(trainer.model.parameters()), trainer._metrics["train"]
    torch.testing.assert_close(
        *((loss, *grads(loss, *parameters)) for loss in (found.loss, wanted)), rtol=1e-3, atol=1e-5
    )
    ours = {name: value.item() for name, value in found.metrics.items()}
    assert ours == pytest.approx({name: logged[name][-1] for name in ours}, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("loss_type", ["sigmoid", "hinge", "ipo"])
def test_dpo(tmp_path, loss_type):
    trainer = make_trainer("DPO", toy(), tmp_path, loss_type=[loss_type], beta=0.7)
    batch, policy, reference = first_batch(trainer)
    found = fw.nn.LinearDPOLoss(loss_type=loss_type, beta=0.7)(*policy, **reference)
    assert_same(trainer, trainer.compute_loss(trainer.model, batch), found)


def test_kto(tmp_path):
    options = {"beta": 0.7, "desirable_weight": 1.3, "undesirable_weight": 0.9}
    trainer = make_trainer("KTO", toy(), tmp_path, **options)
    batch, policy, reference = first_batch(trainer)
    wanted, desirable = trainer.compute_loss(trainer.model, batch), torch.as_tensor(batch["label"]).to(policy[2])
    kl = trainer._metrics["train"]["kl"][-1]
    assert_same(trainer, wanted, fw.nn.LinearKTOLoss(**options)(*policy, desirable, kl=kl, **reference))


@pytest.mark.parametrize(("level", "correction"), [("token", False), ("token", True), ("sequence", True)])
@pytest.mark.parametrize("loss_type", ["dapo", "bnpo", "dr_grpo", "grpo"])
def test_grpo(tmp_path, device, loss_type, level, correction):
    options = {"importance_sampling_level": level, "use_bias_correction_kl": correction, "epsilon_high": 0.3}
    trainer, draw = make_trainer("GRPO", toy(), tmp_path, loss_type=loss_type, **options), Draw(device, torch.float32)
    trainer.beta, trainer.current_gradient_accumulation_steps = 0.04, 1
    ids, mask = (
        draw.labels(28, 320).view(4, 7),
        torch.arange(7).to(device) < torch.tensor([[7], [3], [6], [7]]).to(device),
    )
    hidden, weight, target = scoring(trainer.model.train(), {"input_ids": ids, "attention_mask": mask}, mask)
    old, ref = (draw.normal(4, 5, mean=-5.8, std=0.5) for _ in range(2))
    batch = {
        **{"prompt_ids": ids[:, :2], "prompt_mask": mask[:, :2], "completion_ids": ids[:, 2:]},
        **{
            "completion_mask": mask[:, 2:].long(),
            "advantages": draw.normal(4),
            "num_items_in_batch": mask[:, 2:].sum(),
        },
        **{"old_per_token_logps": old, "ref_per_token_logps": ref},
    }
    module = fw.nn.LinearGRPOLoss(
        loss_type=loss_type, level=level, kl_bias_correction=correction, epsilon_high=0.3, max_completion_length=6
    )
    found = module(hidden[:, 1:], weight, target[:, 1:], batch["advantages"], old_log_probs=old, ref_log_probs=ref)
    if level == "sequence":  # TRL then counts clipped sequences, not tokens
        found = found._replace(metrics={name: found.metrics[name] for name in ("kl", "entropy")})
    assert_same(trainer, trainer.compute_loss(trainer.model, batch), found)


def test_cpo_simpo_and_orpo(device):
    from trl.experimental.cpo import CPOTrainer
    from trl.experimental.orpo import ORPOTrainer

    both = (-Draw(device, torch.float32).normal(2, 9, std=3.0).abs()).requires_grad_()
    options = {"beta": 0.7, "label_smoothing": 0.1}

    def trainer(**settings):
        return SimpleNamespace(accelerator=SimpleNamespace(device=device), alpha=0.0, **options, **settings)

    for ours, theirs in [
        (fw.cpo_loss(*both, **options), CPOTrainer.cpo_loss(trainer(loss_type="sigmoid"), *both)[0]),
        (fw.simpo_loss(*both, **options), CPOTrainer.cpo_loss(trainer(loss_type="simpo", simpo_gamma=0.5), *both)[0]),
        (fw.orpo_loss(*both, beta=0.7), -ORPOTrainer.odds_ratio_loss(trainer(), *both)[0]),
    ]:
        torch.testing.assert_close(*((loss, *grads(loss, both)) for loss in (ours, theirs.mean())))


@pytest.mark.parametrize("beta", [0.0, 0.2, 1.0])
def test_linear_jsd(device, beta):
    from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

    draw = Draw(device, torch.float32)
    student, teacher = head(draw)[:2], head(draw, hidden=16)[:2]
    theirs = ChunkedDivergenceFunction.apply(*student, None, *teacher, None, beta, 2.0, 1.5, 3.0)[0].mean()
    ours = fw.linear_jsd(*student, *teacher, beta=beta, temperature=2, student_logit_scale=1.5, student_softcap=3)
    torch.testing.assert_close(*((loss, *grads(loss, *student)) for loss in (ours, theirs)))
