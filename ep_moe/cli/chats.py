"""A chat as a model's template writes it, and which of its tokens are the replies."""

import json
import os
import re
from datetime import date
from typing import TYPE_CHECKING

import numpy as np

from ep_moe.cli.records import Chat

if TYPE_CHECKING:
    from transformers import BatchEncoding
    from transformers import PreTrainedTokenizerBase as Tokenizer

_USUAL_ROLES = ("system", "user", "assistant", "tool")
_TODAY, _FIXED_DAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)"""), date(2025, 1, 1)
_MARK, _STRUCTURE = "\ue000", ("role", "type", "id", "tool_call_id")  # a private character, and keys that are not said


def has_template(tokenizer: "Tokenizer | None") -> bool:
    return bool(getattr(tokenizer, "chat_template", None))


def as_text(chat: Chat, tokenizer: "Tokenizer | None") -> str:
    text = _render(chat, tokenizer)
    for message in chat.messages:
        if message["role"] not in _USUAL_ROLES and str(message["content"]).strip() not in text:
            raise ValueError(f"the model's chat template drops messages with the role {message['role']!r}")
    return text


def find_replies(chat: Chat, text: str, encoded: "BatchEncoding", tokenizer: "Tokenizer") -> np.ndarray:
    """For each token of `text`, whether the assistant says it, or ends its turn with it."""
    starts, ends = np.array(encoded.offset_mapping).T
    stops = np.isin(encoded.input_ids, [key for key, token in tokenizer.added_tokens_decoder.items() if token.special])
    is_reply, next_message = np.zeros(len(starts), bool), len(text)
    for number, message in reversed(list(enumerate(chat.messages))):
        if span := _span_of(chat, number, text, tokenizer):
            if message["role"] == "assistant":
                is_reply |= (ends > span[0]) & (starts < span[1])
                between = np.flatnonzero((starts >= span[1]) & (ends <= next_message))
                is_reply[between[: 1 + stops[between].argmax()] if len(between) else []] = True
            next_message = span[0]
    return is_reply


def _span_of(chat: Chat, number: int, text: str, tokenizer: "Tokenizer") -> tuple[int, int] | None:
    """Where the text changes if that message says something else. Few templates mark their replies themselves."""
    messages = [*chat.messages[:number], _marked(chat.messages[number]), *chat.messages[number + 1 :]]
    if (other := _render(chat._replace(messages=messages), tokenizer)) == text:  # type: ignore[arg-type]
        return None
    start = _shared_length(text, other)
    return start, len(text) - _shared_length(text[start:][::-1], other[start:][::-1])


def _shared_length(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071


def _marked(value: object) -> object:
    if isinstance(value, dict):
        return {key: field if key in _STRUCTURE else _marked(field) for key, field in value.items()}
    if isinstance(value, list):
        return [_marked(item) for item in value]
    return _MARK if isinstance(value, str) and value else value


def _render(chat: Chat, tokenizer: "Tokenizer | None") -> str:
    if tokenizer is None or not has_template(tokenizer):
        return "\n".join(map(_as_line, chat.messages))
    from jinja2 import TemplateError

    # Some templates print today's date, and a run must resume on another day.
    template = _TODAY.sub(
        lambda call: repr(_FIXED_DAY.strftime(call[2])), tokenizer.get_chat_template(None, chat.tools)
    )
    try:
        return tokenizer.apply_chat_template(chat.messages, chat.tools, chat_template=template, tokenize=False)
    except (TemplateError, TypeError) as error:
        raise ValueError(f"the model's chat template refuses this chat: {error}") from error


def _as_line(message: dict[str, object]) -> str:
    calls = json.dumps(message["tool_calls"], ensure_ascii=False) if message.get("tool_calls") else ""
    return f"{message['role']}: {message['content']}{calls}"
