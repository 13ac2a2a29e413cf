"""Conversations, from the forms that data sets and APIs use to the one that chat templates take."""

from collections.abc import Iterable
from typing import Any

from fusewright.data import names
from fusewright.data.json_values import as_list, as_text, parsed
from fusewright.data.switches import SWITCHES, switched_off
from fusewright.runtime.errors import DataError

Message = dict[str, Any]
"""`role` and `content`, and maybe `tool_calls`, `REASONING`, `OFF` and keys that only a template knows."""
REASONING, OFF = "reasoning_content", "switched_off"
NO_MEDIA = (
    "and the commands read only text; train a vision-language model with TRL's SFTTrainer and fusewright.patch, "
    "or name the fields of text with --column"
)
_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(
        ("observation", "function", "function_response", "tool_response", "tool_result", "ipython"), "tool"
    ),
}
_CALLERS = ("function_call", "tool_call")
_KEYS = (("role", "content"), ("from", "value"), ("role", "text"), ("role", "parts"), ("role", "tool_calls"))


class Chat(list[Message]):
    def __init__(self, messages: Iterable[Message] = (), options: dict[str, Any] | None = None) -> None:
        super().__init__(messages)
        self.options = options or {}
        """The template's other arguments, such as `tools`."""


def is_chat(value: Any) -> bool:
    if not isinstance(value, list) or not value or not isinstance(value[0], dict):
        return False
    keys = set(map(names.fold, value[0]))
    return any(map(keys.issuperset, _KEYS))


def is_answered(chat: list[Any]) -> bool:
    """Whether the assistant speaks last."""
    fields = {names.fold(key): value for key, value in chat[-1].items()} if isinstance(chat[-1], dict) else {}
    role = str(fields.get("role") or fields.get("from")).strip().lower()
    return _ROLES.get(role, role) in ("assistant", *_CALLERS)


def to_messages(where: str, chat: list[Any]) -> list[Message]:
    messages: list[Message] = []
    for number, given in enumerate(chat, 1):
        try:
            messages += _converted(f"{where}: message {number}", given)
        except (TypeError, KeyError, AttributeError) as error:
            raise DataError(
                f"{where}: message {number} is {given!r:.80}; give it a role, and text or tool calls that have a name"
            ) from error
    return messages


def _converted(where: str, given: dict[str, Any]) -> list[Message]:
    fields = {names.fold(key): value for key, value in given.items()}
    role = (fields.pop("role", None) or fields.pop("from")).strip().lower()
    if not fields.keys() & {"content", "value", "text", "parts", "tool_calls", "function_call"}:
        raise KeyError("content")
    spellings = [fields.pop(key) for key in ("content", "value", "text", "parts") if key in fields]
    content = next((one for one in spellings if not names.is_empty(one)), next(iter(spellings), None))
    fields = {key: value for key, value in fields.items() if not names.is_empty(value)}
    if media := next((key for key in fields if names.is_media(key, fields[key])), None):
        raise DataError(f"{where} has {media!r}, {NO_MEDIA}")
    if "train_detail" in fields:
        raise DataError(f"{where} has 'train_detail', but a turn is trained on whole or not at all; remove it")
    calls = [call for key in ("tool_calls", "function_call") for call in as_list(fields.pop(key, []))]
    calls = [call for call in calls if not _is_hollow(call)]
    if role in _CALLERS:
        role, content, calls = "assistant", None, as_list(content)
    role, results = _ROLES.get(role, role), list[Message]()
    reasoning = [fields.pop(key) for key in names.MESSAGE_REASONING if key in fields]
    if isinstance(content, list) and all(isinstance(p, dict) and ("type" in p or "text" in p) for p in content):
        content = _parts(where, content, calls, reasoning, results)
    message = {key: value for key, value in fields.items() if key not in SWITCHES}
    message |= {"role": role, "content": "" if content is None or content != content else as_text(content)}
    if role == "assistant":
        message |= {"tool_calls": list(map(_call, calls))} if calls else {}
        message |= {REASONING: as_text(reasoning[0])} if reasoning else {}
        message |= {OFF: True} if switched_off(where, fields) else {}
    elif calls and role not in ("tool", "system"):  # A result may repeat its call.
        raise DataError(f"{where} has tool calls, but its role is {role!r:.40}; give them to the assistant")
    elif reasoning:
        message["reasoning"] = as_text(reasoning[0])
    return results if results and not message["content"] else [*results, message]


def _parts(
    where: str, parts: list[dict[str, Any]], calls: list[Any], reasoning: list[Any], results: list[Message]
) -> str:
    """The text. The other parts are added to the lists."""
    texts = []
    for part in parts:
        kind = part.get("type") or "text"
        if kind in ("text", "input_text", "output_text"):
            texts.append(part["text"] if "text" in part else part["content"])
        elif kind in ("thinking", "reasoning"):
            reasoning.append(part.get(kind) or part["text"])
        elif kind in ("tool_use", "tool_call"):
            calls.append(part)
        elif kind == "tool_result":
            result = {"role": "tool", "content": part.get("content"), "tool_call_id": part.get("tool_use_id")}
            results += _converted(where, result)
        else:
            raise DataError(f"{where} has a part of type {kind!r:.40}, {NO_MEDIA}")
    return "".join(texts)


def _is_hollow(call: Any) -> bool:
    """Parquet gives every message the others' keys."""
    return isinstance(call, dict) and bool(call) and all(map(names.is_empty, call.values()))


def _call(call: dict[str, Any]) -> dict[str, Any]:
    """Templates take the arguments as an object, where OpenAI's form has a string of JSON."""
    function = call.get("function") or call
    arguments: Any = next((function[key] for key in ("arguments", "parameters", "input") if function.get(key)), {})
    made = {"type": "function", "function": {"name": function["name"].strip(), "arguments": parsed(arguments)}}
    return made | {"id": call["id"]} if call.get("id") else made


def to_tools(where: str, value: Any) -> list[dict[str, Any]]:
    tools = list(map(parsed, as_list(value)))
    if not all(isinstance(tool, dict) for tool in tools):
        raise DataError(f"{where}: the tools are {value!r:.60}; make them a list of JSON schemas")
    return list(map(_tool, tools))


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    """In OpenAI's form, which templates take."""
    if "function" in tool or "name" not in tool:
        return tool
    function = {"parameters" if key == "input_schema" else key: value for key, value in tool.items() if key != "type"}
    given = function.get("parameters")
    if isinstance(given, dict) and "properties" not in given and all(isinstance(one, dict) for one in given.values()):
        function["parameters"] = {"type": "object", "properties": given}  # xLAM lists them without a schema.
    return {"type": "function", "function": function}


def system_text(where: str, value: Any) -> str:
    """APIs take it in parts too."""
    value = value.get("parts", value.get("content", value)) if isinstance(value, dict) else value
    return to_messages(where, [{"role": "system", "content": value}])[0]["content"]


def says_something(message: Message) -> bool:
    return not names.is_empty(message["content"]) or "tool_calls" in message or REASONING in message
