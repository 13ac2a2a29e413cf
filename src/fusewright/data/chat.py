"""Conversations, in the role/content form that chat templates take or in ShareGPT's from/value form."""

from typing import Any

Message = dict[str, str]
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and _role_and_content(value[0]) is not None


def to_messages(where: str, chat: list[Any]) -> list[Message]:
    messages = []
    for number, message in enumerate(chat, 1):
        role, content = _role_and_content(message) or (None, None)
        if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
            content = "".join(part["text"] for part in content)
        if not isinstance(role, str) or not isinstance(content, str) or message.get("tool_calls"):
            raise ValueError(
                f"{where}: message {number} is {message!r:.80}; give it a role and text content, "
                "without images or tool calls"
            )
        role = role.strip().lower()
        messages.append({"role": SHAREGPT_ROLES.get(role, role), "content": content})
    return messages


def _role_and_content(message: Any) -> tuple[Any, Any] | None:
    fields = {key.strip().lower(): value for key, value in message.items()} if isinstance(message, dict) else {}
    for role, content in (("role", "content"), ("from", "value")):
        if role in fields and content in fields:
            return fields[role], fields[content]
    return None
