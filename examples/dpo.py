"""DPO in a plain loop, from hidden states: `python examples/dpo.py [MODEL]`."""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fusewright as fw

PAIRS = [  # prompt, chosen, rejected
    ("The capital of France is", " Paris.", " a big city, I think."),
    ("Two and two make", " four.", " twenty-two."),
    ("Water freezes at", " zero degrees Celsius.", " night."),
]

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name, padding_side="right")
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(fw.device_facts().device)
fw.patch(model)

prompts = [pair[0] for pair in PAIRS] * 2
answers = [pair[1] for pair in PAIRS] + [pair[2] for pair in PAIRS]  # the chosen half first
batch = tokenizer([p + a for p, a in zip(prompts, answers, strict=True)], padding=True, return_tensors="pt")
labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
for row, prompt in zip(labels, prompts, strict=True):
    row[: len(tokenizer(prompt).input_ids)] = -100
batch, target, head = batch.to(model.device), labels[:, 1:].to(model.device), model.get_output_embeddings().weight


def hidden_states():
    return model.base_model(batch.input_ids, attention_mask=batch.attention_mask).last_hidden_state[:, :-1]


with torch.no_grad():  # the reference is the model before training, so no second copy is needed
    reference = fw.linear_log_probs(hidden_states(), head, target).log_probs

dpo, optimizer = fw.nn.LinearDPOLoss(beta=0.1), torch.optim.AdamW(model.parameters(), lr=1e-5)
for step in range(6):
    loss, metrics = dpo(hidden_states(), head, target, ref_log_probs=reference)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.4f}, margin {metrics['rewards/margins'].item():.3f}")
