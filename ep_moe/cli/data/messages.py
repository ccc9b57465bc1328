"""A chat's messages, from the spellings that data sets use to the one that chat templates read."""

import json
import math
from typing import Any, NamedTuple

Message = dict[str, Any]

_ROLES = {
    "user": ("human", "prompter"),
    "assistant": ("gpt", "chatgpt", "bot", "chatbot", "model", "bard", "bing", "ai", "function_call", "tool_call"),
    "tool": ("observation", "function", "function_response", "tool_response", "ipython"),
}
_STANDARD_ROLE = {alias: role for role, aliases in _ROLES.items() for alias in aliases}
_THINKING_FIELDS = ("reasoning_content", "thinking", "reasoning")


class Chat(NamedTuple):
    messages: list[Message]  # Each has a role, and a string as its content.
    is_learned: list[bool]  # It has an entry for each message.
    options: dict[str, Any]  # These go to the template, as `tools` does.


def present_fields(value: object) -> dict[str, Any]:
    """Under lower-case keys, and without the nulls that a table's export gives a record for the others' columns."""
    if not isinstance(value, dict):
        raise ValueError(f"expected a JSON object, not {value!r:.60}")
    return {
        key.strip().lower(): field
        for key, field in value.items()
        if field is not None and not (isinstance(field, float) and math.isnan(field))
    }


def decoded(value: Any, name: str) -> Any:
    """A list or an object, which a table's cell or an API's log holds as a string of JSON."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} must be JSON, not {value!r:.60}") from error


def parse_message(turn: object) -> tuple[Message, bool]:
    """The message, and whether it is a reply to learn."""
    fields = present_fields(turn)
    role = fields.pop("role" if "role" in fields else "from", None)
    content = fields.pop("content" if "content" in fields else "value", None)
    calls = decoded(fields.pop("tool_calls", None), "tool_calls") or fields.pop("function_call", None)
    if isinstance(role, str) and role.strip().lower() in ("function_call", "tool_call") and not calls:
        calls = decoded(content, f"the content of a {role} message")
        content = None
    parts: list[Any] = content if isinstance(content, list) else [content]
    thoughts: list[Any] = [part.get("thinking", part.get("text")) for part in parts if _is_thinking(part)]
    texts: list[Any] = [
        part.get("text") if isinstance(part, dict) else part for part in parts if not _is_thinking(part)
    ]
    if calls and content is None:
        texts = []
    if not isinstance(role, str) or not all(isinstance(text, str) for text in texts + thoughts):
        raise ValueError(f"a message needs role and content, or from and value, with text alone; not {turn!r:.80}")

    role = role.strip().lower()
    message = {"role": _STANDARD_ROLE.get(role, role), "content": "".join(texts), **fields}
    if calls:
        message["tool_calls"] = [_parse_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    thinking = "".join(thoughts) or next((fields[name] for name in _THINKING_FIELDS if fields.get(name)), None)
    if isinstance(thinking, str):
        # Each family of templates reads one of these names.
        message |= dict.fromkeys(_THINKING_FIELDS, thinking)
    weight = message.pop("weight", 1)
    if weight not in (0, 1):
        raise ValueError(f"a message's weight must be 0 or 1, not {weight!r}")
    return message, message["role"] == "assistant" and weight == 1


def _is_thinking(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") in ("thinking", "reasoning")


def _parse_call(call: Any) -> dict[str, Any]:
    call = decoded(call, "a tool call")
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f"a tool call needs a function's name and arguments, not {call!r:.60}")
    arguments = decoded(function.get("arguments", function.get("parameters")), "a tool call's arguments")
    others = {key: value for key, value in call.items() if value is not None and key not in function}
    identity = {"id": call["id"]} if call.get("id") else {}
    function = dict(name=function["name"], arguments={} if arguments is None else arguments)
    return others | identity | dict(type="function", function=function)
