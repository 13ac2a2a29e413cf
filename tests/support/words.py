"""A tokenizer in which the word `w7` is token 7."""

from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast


def words(ids):
    return " ".join(f"w{token}" for token in ids)


def make_tokenizer(bos=False, **special_tokens):
    inner = Tokenizer(models.WordLevel({"?": 0, "<s>": 1} | {f"w{n}": n for n in range(2, 320)}, "?"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if bos:
        inner.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", **special_tokens)
