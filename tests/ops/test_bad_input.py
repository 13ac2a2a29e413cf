"""Bad input raises before any launch, and the message names the argument."""

import pytest
import torch

import fusewright as fw

x, vector, labels = torch.ones(4, 8), torch.ones(8), torch.zeros(4, dtype=torch.long)
head, q, table = torch.ones(5, 8), torch.ones(2, 3, 4, 8), torch.ones(4, 8)
pairs, tokens, two = torch.zeros(4), torch.zeros(2, 4), torch.ones(2)
top = {"teacher_log_probs": -torch.ones(4, 2), "teacher_ids": torch.arange(2).repeat(4, 1)}

CALLS = [
    (lambda: fw.linear_log_probs(x, head.T, labels), ValueError, r"linear_weight has shape \(8, 5\)"),
    (lambda: fw.linear_log_probs(x, head[:0], labels), ValueError, "at least one class"),
    (lambda: fw.linear_log_probs(x, head.double(), labels), TypeError, "linear_weight is torch.float64"),
    (lambda: fw.linear_log_probs(x, head, labels[:3]), ValueError, r"target has shape \(3,\).*must be \[4\]"),
    (lambda: fw.linear_log_probs(x, head, labels.float()), TypeError, "target has dtype torch.float32"),
    (lambda: fw.linear_log_probs(x, head, labels + 5), ValueError, "target holds 5"),
    (lambda: fw.linear_log_probs(x, head, labels, ids=labels), ValueError, r"ids has shape.*\[4, K\]"),
    (lambda: fw.linear_log_probs(x, head, labels, ids=labels[:, None] - 2), ValueError, "ids holds -2"),
    (lambda: fw.linear_log_probs(x, head, labels, temperature=0), ValueError, "temperature is 0"),
    (lambda: fw.linear_log_probs(x, head, labels, memory_budget=0), ValueError, "memory_budget is 0"),
    (lambda: fw.dpo_loss(pairs, pairs, pairs, pairs[:, None]), ValueError, "ref_rejected has shape"),
    (lambda: fw.dpo_loss(*[pairs] * 4, loss_type="kto"), ValueError, "loss_type is 'kto'"),
    (lambda: fw.dpo_loss(*[pairs] * 4, loss_type="hinge", label_smoothing=0.1), ValueError, "'hinge' has none"),
    (lambda: fw.dpo_loss(*[pairs] * 4, label_smoothing=0.6), ValueError, "label_smoothing is 0.6"),
    (lambda: fw.dpo_loss(*[pairs] * 4, loss_type="ipo", beta=0), ValueError, "beta is 0"),
    (lambda: fw.cpo_loss(pairs, pairs, nll=pairs), ValueError, "nll has shape"),
    (lambda: fw.simpo_loss(pairs, pairs, gamma=-1), ValueError, "gamma is -1"),
    (lambda: fw.orpo_loss(pairs + 1, pairs), ValueError, "chosen holds 1.0.*at most 0"),
    (lambda: fw.kto_loss(pairs, pairs, [True] * 4), TypeError, "desirable is a list"),
    (lambda: fw.kto_loss(pairs, pairs, pairs, kl=pairs), ValueError, "kl is"),
    (lambda: fw.grpo_loss(pairs, pairs), ValueError, r"must be \[sequences, tokens\]"),
    (lambda: fw.grpo_loss(tokens, pairs), ValueError, r"advantages has shape \(4,\)"),
    (lambda: fw.grpo_loss(tokens, two, two), ValueError, "mask has shape"),
    (lambda: fw.grpo_loss(tokens, two, beta=0.1), ValueError, "no reference"),
    (lambda: fw.grpo_loss(tokens, two, loss_type="dr_grpo"), ValueError, "max_completion_length is None"),
    (lambda: fw.nn.LinearDPOLoss(betta=0.1), TypeError, "betta"),
    (lambda: fw.nn.LinearGRPOLoss(level="word"), ValueError, "level is 'word'"),
    (lambda: fw.nn.LinearJSDLoss(betta=0.1), TypeError, "betta"),
    (lambda: fw.nn.LinearCPOLoss()(x[None], head, labels[None]), ValueError, "the chosen half first"),
    (lambda: fw.nn.LinearDPOLoss()(x[:, None], head, labels[:, None]), ValueError, "give one reference"),
    (lambda: fw.kl_div(x, vector), ValueError, "target has shape"),
    (lambda: fw.kl_div(x, x, reduction="max"), ValueError, "reduction is 'max'"),
    (lambda: fw.jsd(x, x, beta=1.5), ValueError, "beta is 1.5"),
    (lambda: fw.jsd(x, x, labels + 8), ValueError, "labels holds 8"),
    (lambda: fw.linear_jsd(x, head), ValueError, "give one teacher"),
    (lambda: fw.linear_jsd(x, head, x, head, **top), ValueError, "give one teacher"),
    (lambda: fw.linear_jsd(x, head, x[:3], head), ValueError, "the same tokens"),
    (lambda: fw.linear_jsd(x, head, x, head[:4]), ValueError, "share a vocabulary"),
    (lambda: fw.linear_jsd(x, head, x, head, labels + 5), ValueError, "target holds 5"),
    (lambda: fw.linear_jsd(x, head, **top, teacher_softcap=3.0), ValueError, "do not apply"),
    (lambda: fw.linear_jsd(x, head, **top | {"teacher_log_probs": x[:, :2]}), ValueError, "not logits"),
    (lambda: fw.linear_jsd(x, head, **top | {"teacher_ids": top["teacher_ids"] * 0}), ValueError, "has it twice"),
    (lambda: fw.linear_kl_div(x, head, x, head, beta=0.5), TypeError, "takes no beta"),
    (lambda: fw.rms_norm([1.0]), TypeError, "x is a list"),
    (lambda: fw.rms_norm(x.long()), TypeError, "x has dtype torch.int64"),
    (lambda: fw.rms_norm(torch.ones(())), ValueError, "at least 1 dimension"),
    (lambda: fw.rms_norm(x, torch.ones(7)), ValueError, r"weight has shape \(7,\).*must be \(8,\)"),
    (lambda: fw.rms_norm(x, vector.to("meta")), ValueError, "weight is on meta but x is on cpu"),
    (lambda: fw.rms_norm(x, eps=-1.0), ValueError, "eps is -1.0"),
    (lambda: fw.rms_norm(x, eps=float("nan")), ValueError, "eps is nan"),
    (lambda: fw.rms_norm(x, offset=1.0), ValueError, "no weight"),
    (lambda: fw.rms_norm(x, cast="llama"), ValueError, "cast is 'llama'; use one of 'last'"),
    (lambda: fw.rms_norm(x, gate=vector), ValueError, "gate has shape"),
    (lambda: fw.rms_norm(x, gate=x, gate_activation="relu"), ValueError, "gate_activation"),
    (lambda: fw.rms_norm(x, out_dtype=torch.int8), ValueError, "out_dtype"),
    (lambda: fw.add_rms_norm(x, None), TypeError, "residual is a NoneType"),
    (lambda: fw.add_rms_norm(x, vector), ValueError, "residual has shape"),
    (lambda: fw.layer_norm(x, vector, x), ValueError, "bias has shape"),
    (lambda: fw.swiglu(x, vector), ValueError, "up has shape"),
    (lambda: fw.swiglu(torch.ones(2, 7)), ValueError, "even width"),
    (lambda: fw.geglu(x, x, approximate="fast"), ValueError, "approximate is 'fast'"),
    (lambda: fw.rope(x, x, table, table), ValueError, r"q has shape \(4, 8\)"),
    (lambda: fw.rope(q, q[:, :, :2], table, table), ValueError, "k has shape"),
    (lambda: fw.rope(q, q, table[:3], table[:3]), ValueError, r"cos has shape \(3, 8\)"),
    (lambda: fw.rope(q, q, table, table[:, :4]), ValueError, "sin has shape"),
    (lambda: fw.rope(q, q, table[:, :3], table[:, :3]), ValueError, "positive even number"),
    (lambda: fw.rope(q, q, table, table, half_tables=True), ValueError, "rotates 16 features"),
    (lambda: fw.cross_entropy(x, labels[:3]), ValueError, r"target has shape \(3,\)"),
    (lambda: fw.cross_entropy(x, labels.float()), ValueError, "dtype torch.float32"),
    (lambda: fw.cross_entropy(x, labels.bool()), TypeError, "target has dtype torch.bool"),
    (lambda: fw.cross_entropy(x, [0, 0, 0, 0]), TypeError, "target is a list"),
    (lambda: fw.cross_entropy(x[:, :0], labels), ValueError, "at least one class"),
    (lambda: fw.cross_entropy(x, labels, reduction="avg"), ValueError, "reduction is 'avg'"),
    (lambda: fw.cross_entropy(x, labels, label_smoothing=2), ValueError, "label_smoothing is 2"),
    (lambda: fw.cross_entropy(x, labels, softcap=0.0), ValueError, "softcap is 0.0"),
    (lambda: fw.cross_entropy(x, labels, z_loss=-1), ValueError, "z_loss is -1"),
    (lambda: fw.cross_entropy(x, labels, reduction="sum", denominator=3), ValueError, "denominator"),
    (lambda: fw.cross_entropy(x, labels, weight=vector.clone().requires_grad_()), ValueError, "detach it"),
    (lambda: fw.cross_entropy(x, x, ignore_index=0), ValueError, "holds probabilities"),
    (lambda: fw.linear_cross_entropy(x, head.T, labels), ValueError, r"must be \[classes, 8\]"),
    (lambda: fw.linear_cross_entropy(x, head.half(), labels), TypeError, "linear_weight is torch.float16"),
    (lambda: fw.linear_cross_entropy(x, head, labels, linear_bias=vector), ValueError, "linear_bias has shape"),
    (lambda: fw.linear_cross_entropy(x, head, labels, memory_budget=0), ValueError, "memory_budget is 0"),
    (lambda: fw.linear_cross_entropy(x, head, labels, options="fast"), TypeError, "options is 'fast'"),
]


@pytest.mark.parametrize(("call", "error", "message"), CALLS, ids=[message for _, _, message in CALLS])
def test_message_names_the_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()
