"""Distils a model into a narrow one, live and then from stored top-k: `python examples/distill.py [TEACHER]`."""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import fusewright as fw

TEXTS = ["The capital of France is Paris, and it lies on the Seine.", "Water freezes at zero degrees Celsius."]

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name, padding_side="right")
teacher = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(fw.device_facts().device)
shape = {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 3}
student = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=teacher.config.vocab_size, **shape)).to(
    teacher.device
)
fw.patch(student)

batch = tokenizer(TEXTS, padding=True, return_tensors="pt").to(teacher.device)
target = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)[:, 1:]


def head_of(model):
    hidden = model.base_model(batch.input_ids, attention_mask=batch.attention_mask).last_hidden_state
    return hidden[:, :-1], model.get_output_embeddings().weight


with torch.no_grad():
    teacher_head = head_of(teacher)
    kept = teacher(batch.input_ids).logits[:, :-1].log_softmax(-1).topk(16)  # what you would save to disk

optimizer = torch.optim.AdamW(student.parameters(), lr=3e-3)
for step in range(20):
    if step < 10:
        loss = fw.linear_kl_div(*head_of(student), *teacher_head, target)
    else:
        loss = fw.linear_kl_div(
            *head_of(student), target=target, teacher_log_probs=kept.values, teacher_ids=kept.indices
        )
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.4f}, {'live' if step < 10 else 'stored'} teacher")
