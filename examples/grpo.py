"""GRPO in a plain loop, rewarding answers for their digits: `python examples/grpo.py [MODEL]`."""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fusewright as fw

PROMPT, GROUP, NEW_TOKENS = "My favourite number is", 8, 10

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(fw.device_facts().device)
fw.patch(model)
torch.manual_seed(0)

prompt = tokenizer([PROMPT] * GROUP, return_tensors="pt").input_ids.to(model.device)
sampling = {"do_sample": True, "top_k": 0, "top_p": 1.0, "temperature": 1.0, "pad_token_id": tokenizer.eos_token_id}
grpo, optimizer = fw.nn.LinearGRPOLoss(), torch.optim.AdamW(model.parameters(), lr=2e-5)
for step in range(6):
    ids = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=NEW_TOKENS, **sampling)
    answers = ids[:, prompt.shape[1] :]
    texts = tokenizer.batch_decode(answers, skip_special_tokens=True)
    rewards = torch.tensor([sum(map(str.isdigit, text)) / max(len(text), 1) for text in texts], device=model.device)
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)

    ends = answers == tokenizer.eos_token_id
    target = answers.masked_fill(ends.cumsum(1) > ends, -100)  # what follows the first end is padding
    hidden = model.base_model(ids).last_hidden_state[:, prompt.shape[1] - 1 : -1]
    loss, metrics = grpo(hidden, model.get_output_embeddings().weight, target, advantages)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: reward {rewards.mean().item():.3f}, entropy {metrics['entropy'].item():.2f}")
