"""The byte tokenizer, and the chat template of a tokenizer that has none."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

BYTES = "bytes"
CHAT_TEMPLATE = (
    "{{ bos_token or '' }}"
    "{% for message in messages %}"
    "{{ '<|' + message['role'] + '|>\\n' + message['content'] }}"
    "{{ eos_token if message['role'] == 'assistant' else '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|assistant|>\\n' }}{% endif %}"
)
_SPECIAL = {"bos_token": "<|begin|>", "eos_token": "<|end|>", "pad_token": "<|pad|>"}


def _byte_symbols() -> list[str]:
    """How a byte-level tokenizer spells each byte: as itself if that is printable, else as a letter from U+0100 on."""
    spare = iter(range(256, 512))
    return [chr(byte if chr(byte).isprintable() and byte != 32 else next(spare)) for byte in range(256)]


def byte_tokenizer() -> "PreTrainedTokenizerBase":
    """Token n is byte n. The three special tokens follow."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    inner = Tokenizer(models.BPE({symbol: byte for byte, symbol in enumerate(_byte_symbols())}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens(list(_SPECIAL.values()))
    begin = _SPECIAL["bos_token"]
    inner.post_processor = processors.TemplateProcessing(single=f"{begin} $A", special_tokens=[(begin, 256)])
    return PreTrainedTokenizerFast(
        tokenizer_object=inner,
        chat_template=CHAT_TEMPLATE,
        model_input_names=["input_ids", "attention_mask"],
        **_SPECIAL,
    )


def ensure_chat_template(tokenizer: "PreTrainedTokenizerBase") -> bool:
    """Whether the default one had to be given."""
    if tokenizer.chat_template:
        return False
    if tokenizer.eos_token is None:
        raise ValueError("--sft needs a chat template or an end token, and the tokenizer has neither; give it one")
    tokenizer.chat_template = CHAT_TEMPLATE
    return True
