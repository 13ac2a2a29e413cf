"""A conversation as the model's chat template writes it. Nothing that the template leaves out goes unnoticed."""

import re
from itertools import count
from typing import Any

from fusewright.data import unread
from fusewright.data.chat import OFF, REASONING, Chat, Message
from fusewright.data.json_values import as_text
from fusewright.data.markers import ANSWER, PLACEHOLDER, QUESTION, Markers
from fusewright.runtime.errors import DataError

CALL = {"type": "function", "id": "abcdefghi", "function": {"name": "f", "arguments": {"a": PLACEHOLDER}}}
CALLING = ANSWER | {"content": "", "tool_calls": [CALL]}
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>\s*(.*)", re.DOTALL)
_KEPT = "Zq7fwKept7qZ"
"""Put inside `</think>`, so that a template does not cut the answer there."""
_MOST_EXTRAS = 32
"""The keys of messages that a template is taken to know. Each costs one more rendering."""


class Unusable(Exception):
    """A conversation that cannot be trained on. The message is the reason."""


class LeftOut(Exception):
    """The template drops the part that the message names."""

    def at(self, where: str) -> DataError:
        return DataError(
            f"{where}: the model's chat template leaves out {self}; move that into a user's message, remove it, "
            "or use a tokenizer whose template writes it"
        )


class Template:
    def __init__(self, markers: Markers) -> None:
        self.markers, self._tokenizer = markers, markers.tokenizer
        self._takes_parts = self._takes_json_arguments = False
        if PLACEHOLDER not in self.attempt(Chat([QUESTION, ANSWER])):  # as the templates of some vision models do
            self._takes_parts = True
            self._takes_parts = PLACEHOLDER in self.attempt(Chat([QUESTION, ANSWER]))
        if not self.attempt(calling := Chat([QUESTION, CALLING])):  # DeepSeek's wants the arguments as a string
            self._takes_json_arguments = True
            self._takes_json_arguments = bool(self.attempt(calling))
        unnamed = CALLING | {"tool_calls": [CALL | {"id": "a"}]}
        self._numbers_calls = bool(self.attempt(calling)) and not self.attempt(Chat([QUESTION, unnamed]))
        thinking = ANSWER | {"content": "a", REASONING: PLACEHOLDER}
        self._writes_reasoning = PLACEHOLDER in self.attempt(Chat([QUESTION, with_reasoning_aliases(thinking)]))
        thinking = ANSWER | {"content": f"<think>{PLACEHOLDER}</think>a"}
        self._keeps_thought = PLACEHOLDER in self.attempt(Chat([QUESTION, thinking]))

    def render(self, chat: Chat, prompt: bool = False) -> str:
        try:
            text = self._tokenizer.apply_chat_template(
                list(map(self._as_taken, chat)), tokenize=False, add_generation_prompt=prompt, **chat.options
            )
        except Exception as error:  # a template raises what it likes
            raise Unusable(f"the chat template refuses the conversation ({error!s:.120})") from error
        return text.replace(_KEPT, "")

    def _as_taken(self, message: Message) -> Message:
        if self._takes_parts:
            message = message | {"content": [{"type": "text", "text": message["content"]}]}
        if self._takes_json_arguments and "tool_calls" in message:
            message = message | {"tool_calls": list(map(_with_json_arguments, message["tool_calls"]))}
        return message

    def attempt(self, chat: Chat, prompt: bool = False) -> str:
        try:
            return self.render(chat, prompt)
        except Unusable:
            return ""

    def prepared(self, chat: Chat) -> Chat:
        """With spelt markers escaped, and reasoning where this template looks for it, or else in `<think>` tags."""
        messages = [self.markers.escaped({k: v for k, v in message.items() if k != OFF}) for message in chat]
        messages = [self._reasoned(message, message is messages[-1]) for message in messages]
        return Chat(_numbered(messages) if self._numbers_calls else messages, self.markers.escaped(chat.options))

    def _reasoned(self, message: Message, last: bool) -> Message:
        if message["role"] != "assistant":
            return message
        if self._writes_reasoning:
            if REASONING not in message and (inline := _THOUGHT.fullmatch(message["content"])) and inline[1].strip():
                message = message | {REASONING: inline[1].strip("\n"), "content": inline[2]}
            return with_reasoning_aliases(message)
        content = message["content"]
        if REASONING in message:
            content = f"<think>\n{message.pop(REASONING)}\n</think>\n\n{content}"
        # Earlier thoughts are the template's to drop, as it will when the model is used. The last one is not.
        if last and "</think>" in content and not self._keeps_thought:
            content = content.replace("</think>", f"</th{_KEPT}ink>")
        return message | {"content": content}

    def check_extras(self, chat: Chat, text: str) -> None:
        """What a template writes, changes its text when it is taken away."""
        for name in ("tools", "documents"):
            if name in chat.options:
                if self.attempt(Chat(chat, {key: v for key, v in chat.options.items() if key != name})) == text:
                    raise LeftOut(f"the record's {name}")
        firsts = dict[tuple[str, str], int]()
        for index, name in unread.in_messages(chat):
            if firsts.setdefault((role := chat[index]["role"], name), index) == index:
                without = [{k: v for k, v in one.items() if (one["role"], k) != (role, name)} for one in chat]
                if len(firsts) > _MOST_EXTRAS or self.attempt(Chat(without, chat.options)) == text:
                    raise LeftOut(f"{name!r:.60} of message {index + 1}")


def _numbered(messages: list[Message]) -> list[Message]:
    """Mistral's templates take only ids of nine letters or digits. A result without one is for the earliest call."""
    numbers, waiting = count(1), dict[str, str]()

    def named(call: dict[str, Any]) -> dict[str, Any]:
        given = str(call.get("id") or f"call {next(numbers)}")
        waiting[given] = given if len(given) == len(CALL["id"]) and given.isalnum() else f"{next(numbers):09}"
        return call | {"id": waiting[given]}

    for message in messages:
        if message["role"] == "assistant" and "tool_calls" in message:
            waiting.clear()
            message["tool_calls"] = list(map(named, message["tool_calls"]))
        elif message["role"] == "tool" and waiting:
            given = str(message.get("tool_call_id"))
            message["tool_call_id"] = waiting.pop(given if given in waiting else next(iter(waiting)))
    return messages


def _with_json_arguments(call: dict[str, Any]) -> dict[str, Any]:
    return call | {"function": call["function"] | {"arguments": as_text(call["function"]["arguments"])}}


def with_reasoning_aliases(message: Message) -> Message:
    return message | dict.fromkeys(("thinking", "reasoning"), message[REASONING]) if REASONING in message else message
