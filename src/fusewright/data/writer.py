"""Writes a conversation, and finds its answers in the text, in time that grows only with its length.

Few templates mark their answers, and many rewrite earlier turns, so neither marks nor prefixes can be relied on.
Instead the conversation is written again with pins in every message. They show where each went, or that it was dropped.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from fusewright.data import unread
from fusewright.data.chat import REASONING, Chat, Message
from fusewright.data.json_values import as_text
from fusewright.data.markers import ANSWER, PLACEHOLDER, QUESTION, Markers
from fusewright.data.template import CALL, CALLING, LeftOut, Template, Unusable, with_reasoning_aliases
from fusewright.runtime.errors import DataError

_PIN = re.compile(r"Zq7fw(\d+)([a-z])7qZ")
_START, _END, _THOUGHT, _FIRST_CALL, _LAST_CALL = "setcl"
_TAGS = r"(?:\s|<[^<>]{1,30}>)*+"
"""Templates look for tags at a message's ends, so the pins go inside them."""
_LOST = "the answer cannot be located in what the chat template writes"
_LONGEST_CLOSING = 256
Pins = dict[int, dict[str, int]]
"""For each message, where each of its pins is first written."""


class Written(NamedTuple):
    text: str
    answers: list[tuple[int, int]]  # Each from the role header's end to the end of the token that closes the turn.
    shortened: bool  # The template left out part of an answer, as some do with reasoning.


def common_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    """The length of their common start."""
    if one == other[: len(one)]:
        return len(one)
    return next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), len(other))


def _kinds(message: Message) -> str:
    """Of the pins that it gets."""
    text = (_START + _END * (message["role"] != "system")) * bool(message["content"].strip())
    return text + _THOUGHT * (REASONING in message) + (_FIRST_CALL + _LAST_CALL) * ("tool_calls" in message)


def _pinned(index: int, message: Message) -> Message:
    def pin(text: str, kind: str, at: int | None = None) -> str:
        at = re.match(_TAGS, text).end() if at is None else at  # type: ignore[union-attr]
        return f"{text[:at]}Zq7fw{index}{kind}7qZ{text[at:]}"

    message, kinds, content = dict(message), _kinds(message), message["content"]
    if _END in kinds:
        end = len(content.rstrip())
        if message["role"] != "assistant":
            end -= len(re.search(rf"{_TAGS}\Z", content[max(end - 64, 0) : end])[0])  # type: ignore[index]
        content = pin(content, _END, end)
    if _START in kinds:
        message["content"] = pin(content, _START)
    if _THOUGHT in kinds:
        message = with_reasoning_aliases(message | {REASONING: pin(message[REASONING], _THOUGHT)})
    if _FIRST_CALL in kinds:
        calls = message["tool_calls"] = list(message["tool_calls"])
        for place, kind in ((0, _FIRST_CALL), (-1, _LAST_CALL)):
            function = calls[place]["function"]
            calls[place] = calls[place] | {"function": function | {"name": pin(function["name"], kind, 0)}}
    return message


def _after_results(pins: Pins, turn: int) -> list[tuple[int, int]]:
    """Gemma 4 writes a turn's text after the results of its calls. That text's pins are taken out, as a span."""
    own, results = pins[turn], pins[turn + 1].values()
    if results and {_FIRST_CALL, _START, _END} <= own.keys() and own[_START] > min(results):
        return [(own.pop(_START), own.pop(_END))]
    return []


class Writer:
    def __init__(self, markers: Markers) -> None:
        self._template, self._markers, self._eos = Template(markers), markers, markers.tokenizer.eos_token or ""
        self._mark = re.compile(rf"\s*(?:{markers.pattern.pattern})")
        self._leads: dict[tuple[str, str], list[str]] = {}

    def whole(self, chat: Chat, where: str) -> str:
        """For training on every token. Nothing is dropped there, so what the template cannot write is an error."""
        try:
            return self._whole(chat)
        except Unusable as error:
            raise DataError(f"{where}: {error}") from error
        except LeftOut as part:
            raise part.at(where) from None

    def _whole(self, chat: Chat) -> str:
        chat = self._template.prepared(chat)
        text, pins, exact = self._with_pins(chat)
        if not self._lacks_system(chat, text, pins):
            return text
        if not exact or not pins[last := len(chat) - 1]:
            raise LeftOut("the system prompt")
        return self._template.render(Chat(chat[:-1], chat.options), True) + text[self._start(chat, last, text, pins) :]

    def with_answers(self, chat: Chat, turns: list[int]) -> Written:
        """`turns` are the indices of the answers, and the last of them is the last message.

        An answer is all that the model must write after the role header: what the template puts first, such as an empty
        `<think>` block, the text, and the token that ends the turn. Where there is no such token, EOS follows the last.
        """
        chat = self._template.prepared(chat)
        text, pins, exact = self._with_pins(chat)
        lacks_system, answers = self._lacks_system(chat, text, pins), list[tuple[int, int]]()
        if not exact:
            raise Unusable(_LOST)
        shortened = any(len(pins[turn]) < len(_kinds(chat[turn])) for turn in turns)
        for turn in filter(pins.get, turns):
            late = _after_results(pins, turn)
            start = max(self._start(chat, turn, text, pins), answers[-1][1] if answers else 0)
            end, stops = self._end(chat, turn, text, pins)
            if turn == turns[-1] and not stops and self._eos:  # Else the model would never learn to stop.
                text, end = text[:end] + self._eos, end + len(self._eos)
            answers += [(start, end), *late]
        if lacks_system:
            prompt, (start, end) = self._template.render(Chat(chat[:-1], chat.options), prompt=True), answers.pop()
            if answers and common_length(prompt, text) < answers[-1][1]:
                raise LeftOut("the system prompt")
            text, answers = prompt + text[start:], [*answers, (len(prompt), len(prompt) + end - start)]
        return Written(text, answers, shortened)

    def stop_tokens(self) -> list[int]:
        """The one that ends a plain answer, if it is a marker."""
        try:
            text, ((_, end),), _ = self.with_answers(Chat([QUESTION, ANSWER]), [1])
        except (Unusable, LeftOut, ValueError):
            return []
        return [token for token in next(self._markers.encode([text[:end]])).ids[-1:] if token in self._markers.ids]

    def _with_pins(self, chat: Chat) -> tuple[str, Pins, bool]:
        """The text, its pins, and whether their places hold: a template may act on what a message says."""
        text, pins = self._template.render(chat), defaultdict[int, dict[str, int]](dict)
        for spared in (None, "system"):
            pinned = [one if one["role"] == spared else _pinned(index, one) for index, one in enumerate(chat)]
            parts, at, echoed = _PIN.split(self._template.render(Chat(pinned, chat.options))), 0, False
            found: Pins = defaultdict(dict)
            for before, index, kind in zip(parts[::3], parts[1::3], parts[2::3], strict=False):
                at += len(before)
                echoed |= kind == _END and kind in found[int(index)] and chat[int(index)]["role"] == "assistant"
                found[int(index)].setdefault(kind, at)
            pins.update(found)
            if "".join(parts[::3]) == text:
                return text, pins, not echoed
        return text, pins, False

    def _lacks_system(self, chat: Chat, text: str, pins: Pins) -> bool:
        """Whether the system prompt is written only while the last question is open, as Mistral's templates do.

        It raises if the template drops anything else but an earlier answer's reasoning.
        """
        self._template.check_extras(chat, text)
        lacks = False
        for index, message in enumerate(chat):
            role, found = message["role"], pins[index]
            if "tool_calls" in message and len(found.keys() & {_FIRST_CALL, _LAST_CALL}) < 2:
                raise LeftOut(f"a tool call of message {index + 1}")
            if found or _START not in _kinds(message):
                continue
            if role == "system" and chat[-1]["role"] == "assistant":
                asked = Chat([_pinned(index, one) if one is message else one for one in chat[:-1]], chat.options)
                if lacks := bool(_PIN.search(self._template.attempt(asked, prompt=True))):
                    continue
            raise LeftOut("the system prompt" if role == "system" else f"message {index + 1}, of the role {role!r:.40}")
        return lacks

    def _start(self, chat: Chat, turn: int, text: str, pins: Pins) -> int:
        """The model has to write all that follows the generation prompt, such as an empty reasoning block."""
        first = min(pins[turn].values())
        before = next((max(pins[index].values()) for index in range(turn - 1, -1, -1) if pins[index]), 0)
        if before > first:
            before = 0 if chat[turn - 1]["role"] == "system" else first
        follows = turn > 0 and chat[turn - 1]["role"] != "assistant" and _END in pins[turn - 1]
        for lead in self._lead(chat, turn) if follows else self._header:
            if (at := (text.find if follows else text.rfind)(lead, before, first)) >= 0:
                return at + len(lead)
        return first

    def _beginnings(self, text: str) -> list[str]:
        """The longest first. An earlier turn may lack the end of the generation prompt."""
        pieces = re.finditer(rf"{self._markers.pattern.pattern}|\w+|.", text, re.DOTALL)
        return [text[: piece.end()] for piece in pieces if text[: piece.end()].strip()][::-1]

    @cached_property
    def _header(self) -> list[str]:
        plain, prompted = (self._template.attempt(Chat([QUESTION]), prompt) for prompt in (False, True))
        return self._beginnings(prompted[common_length(plain, prompted) :])

    def _lead(self, chat: Chat, turn: int) -> list[str]:
        """What stands between a message of the role before this turn, and the answer."""
        key = (
            chat[turn - 1]["role"],
            repr([item for item in chat.options.items() if item[0] not in ("tools", "documents")]),
        )
        if key not in self._leads:
            asked = Chat([*chat[: turn - 1], chat[turn - 1] | {"content": QUESTION["content"]}], chat.options)
            if self._header:
                text = self._template.render(asked, prompt=True)
            else:
                text = self._template.render(Chat([*asked, ANSWER], chat.options)).partition(PLACEHOLDER)[0]
            lead = text.rpartition(QUESTION["content"])[2]
            marker = self._markers.pattern.search(lead)  # before it may come this message's own id
            self._leads[key] = self._beginnings(lead[marker.start() :] if marker else lead)
        return self._leads[key]

    def _ending(self, answer: Message, following: list[Message]) -> str:
        """What follows the placeholder in an answer, whether or not it is the last."""
        chats = (Chat([QUESTION, answer, *more]) for more in ([], following))
        endings = [self._template.attempt(chat).partition(PLACEHOLDER)[2] for chat in chats]
        return endings[0][: common_length(*endings)] if endings[1] else endings[0]

    @cached_property
    def _closing(self) -> str:
        return self._ending(ANSWER, [QUESTION, ANSWER | {"content": "b"}])

    @cached_property
    def _closing_calls(self) -> str:
        result = {"role": "tool", "content": "b", "name": "f", "tool_call_id": CALL["id"]}
        return self._ending(CALLING, [result, ANSWER | {"content": "b"}])

    def _end(self, chat: Chat, turn: int, text: str, pins: Pins) -> tuple[int, bool]:
        """Where the turn ends, and whether in a token to stop at."""
        kind, at = max(pins[turn].items(), key=lambda pin: (pin[1], pin[0] == _END))
        following = (min(pins[index].values()) for index in range(turn + 1, len(chat)) if pins[index])
        limit, last = max(next(following, len(text)), at), turn == len(chat) - 1
        if kind == _END:
            space = chat[turn]["content"][len(chat[turn]["content"].rstrip()) :]
            return self._closed(text, at + len(space) * text.startswith(space, at), limit, last)
        closing = self._closing if kind == _THOUGHT else self._closing_calls
        markers = self._markers.pattern.findall(closing)
        closer = self._eos if self._eos in markers else (markers or closing.split() or [""])[-1]
        if not closer or (at := (text.find if markers else text.rfind)(closer, at, limit)) < 0:
            raise Unusable(_LOST)
        if self._markers.pattern.search(self._closing):
            return at + len(closer), bool(markers)
        return self._closed(text, at + len(closer), limit, last)  # The next turn's marker ends this one, as in GLM.

    def _closed(self, text: str, at: int, limit: int, last: bool) -> tuple[int, bool]:
        after = text[at : min(limit, at + _LONGEST_CLOSING)]
        closing = after[: common_length(self._closing, after)]
        if self._eos and (found := (after if last else closing).find(self._eos)) >= 0:
            return at + found + len(self._eos), True
        if mark := self._mark.match(after) or self._mark.search(closing):
            return at + mark.end(), True
        return at + len(closing), False


def _lines(chat: Chat) -> Iterator[tuple[str, Any]]:
    extras = set(unread.in_messages(chat))
    yield from ((name, chat.options[name]) for name in ("tools", "documents") if name in chat.options)
    for index, message in enumerate(chat):
        yield message["role"], message["content"]
        yield from (
            item for item in message.items() if item[0] in (REASONING, "tool_calls") or (index, item[0]) in extras
        )


class LineWriter:
    """For a tokenizer without a chat template: each message is a line of `role: text`."""

    def __init__(self, markers: Markers) -> None:
        self._markers = markers

    def whole(self, chat: Chat, where: str) -> str:
        return self._markers.escaped("\n".join(f"{name}: {as_text(value)}" for name, value in _lines(chat)))

    def stop_tokens(self) -> list[int]:
        return []


def writer_for(markers: Markers) -> Writer | LineWriter:
    return Writer(markers) if markers.tokenizer.chat_template else LineWriter(markers)
