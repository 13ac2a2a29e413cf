import json
from itertools import groupby

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from fusewright.data.corpus import Layout, prepare_corpus

CHATML = (
    "{% if messages[0].role != 'system' %}<|start|>system\nBe kind<|end|>\n{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


@pytest.fixture
def tokenizer():
    """Byte-level BPE that starts a text with <s>."""
    inner = Tokenizer(models.BPE())
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=["<s>", "</s>", "<|start|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    inner.train_from_iterator(["user assistant system Hello the cat sat\n\n on a mat"], trainer)
    inner.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=CHATML)


@pytest.fixture
def prepare(tmp_path, tokenizer):
    """A string is saved as it is, and a list as JSON Lines."""

    def prepare(data, tokens=128, name=None, tokenizer=tokenizer, held_out=0, **layout):
        path = tmp_path / (name or ("a.txt" if isinstance(data, str) else "a.jsonl"))
        path.write_text(data if isinstance(data, str) else "\n".join(map(json.dumps, data)), "utf-8")
        return prepare_corpus(path, tokenizer, tmp_path / "out", Layout(tokens, held_out=held_out, **layout))

    return prepare


@pytest.fixture
def shown(tokenizer):
    """Each row as text, without its padding, and with what is trained on in «»."""

    def shown(corpus, tokenizer=tokenizer):
        texts = []
        for index, row in enumerate(corpus.train):
            pairs = list(zip(row["input_ids"].tolist(), row["labels"] >= 0, strict=True))[: corpus.train.length(index)]
            runs = [(on, tokenizer.decode([t for t, _ in run])) for on, run in groupby(pairs, lambda pair: pair[1])]
            texts.append("".join(f"«{text}»" if on else text for on, text in runs))
        return texts

    return shown
