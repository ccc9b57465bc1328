"""The tokens of a run whose checkpoint has version 1 of the data, which release 0.1 saved.

A checkpoint identifies its data by a checksum of the tokens and targets. To resume such a run as it would have gone on,
and to refuse other data, its files must be read by the rules that it started with. No new run uses them.
"""

import itertools
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ep_moe import files
from ep_moe.cli.data import sources
from ep_moe.cli.data.messages import Message
from ep_moe.cli.data.templates import Template
from ep_moe.cli.data.tokens import Run, Stretch, tokenize_stretches, tokenize_text

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

_FIELDS = ("messages", "conversations", "conversation", "text", "prompt", "instruction")
_ROLES = dict(human="user", gpt="assistant", chatgpt="assistant", bot="assistant", observation="tool")
_STRUCTURE = ("role", "type", "id", "tool_call_id")
_PIECE = 2**16  # This counts characters, and the checksum depends on it.


def tokenize_file(path: Path, tokenizer: "Tokenizer | None", replies_only: bool) -> Iterator[Run]:
    rest = _in_equal_pieces(files.read_pieces(path))
    start = next(rest, "")
    pieces = itertools.chain([start], rest)
    if path.suffix.lower() not in (".json", ".jsonl", ".ndjson") and not sources.starts_with_record(start, _FIELDS):
        yield from tokenize_text(pieces, tokenizer)
        return
    template = Template(tokenizer)
    for place, record in sources.read_records(path, pieces):
        with files.blaming(f"{path}, {place}"):
            yield _tokenize_record(record, tokenizer, template, replies_only)


def _in_equal_pieces(pieces: Iterable[str]) -> Iterator[str]:
    text = ""
    for piece in pieces:
        text += piece
        while len(text) >= _PIECE:
            yield text[:_PIECE]
            text = text[_PIECE:]
    if text:
        yield text


def _tokenize_record(record: object, tokenizer: Any, template: Template, replies_only: bool) -> Run:
    fields = dict(text=record) if isinstance(record, str) else _fields(record)
    match fields:
        case {"messages": list(turns)} | {"conversations": list(turns)} | {"conversation": list(turns)}:
            pass
        case {"text": str(text)}:
            return tokenize_stretches([Stretch(text, True)], tokenizer, is_templated=False)
        case {"prompt": str(prompt), "completion": str(completion)}:
            stretches = [Stretch(prompt, not replies_only), Stretch(completion, bool(completion) or not replies_only)]
            return tokenize_stretches(stretches, tokenizer, is_templated=False)
        case {"prompt": list(prompt), "completion": list(completion)}:
            turns = prompt + completion
        case {"prompt": question, "response": answer} | {"instruction": question, "output": answer}:
            question = f"{question}\n\n{fields['input']}" if fields.get("input") else question
            turns = [dict(role="user", content=question), dict(role="assistant", content=answer)]
        case _:
            raise ValueError("the run that is being resumed had no such record")
    system = [dict(role="system", content=fields["system"])] if fields.get("system") else []
    tools = fields.get("tools") or None
    options = dict(tools=json.loads(tools) if isinstance(tools, str) else tools)
    messages = [_message(turn) for turn in system + turns]
    text = _render(messages, options, template)
    run = tokenize_stretches([Stretch(text, True)], tokenizer, template.is_the_models)
    if not replies_only:
        return run
    is_target = _find_replies(messages, options, text, tokenizer, template)
    if len(run.ids) > len(is_target):
        is_target = np.append(is_target, is_target[-1:].any())
    return run._replace(is_target=is_target)


def _fields(value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"expected a JSON object, not {value!r:.60}")
    return {key.lower(): field for key, field in value.items() if field is not None}


def _message(turn: object) -> Message:
    fields = _fields(turn)
    role = str(fields.pop("role" if "role" in fields else "from", None)).lower()
    content = fields.pop("content" if "content" in fields else "value", "")
    parts = content if isinstance(content, list) else [content]
    text = "".join(str(part.get("text") if isinstance(part, dict) else part) for part in parts)
    return {"role": _ROLES.get(role, role), "content": text, **fields}


def _render(messages: list[Message], options: dict[str, Any], template: Template) -> str:
    if template.is_the_models:
        return template.render_unchanged(messages, options)
    called = [{key: value for key, value in m.items() if key != "tool_calls" or value} for m in messages]
    return template.render(called, options).removesuffix("\n")


def _find_replies(
    messages: list[Message], options: dict[str, Any], text: str, tokenizer: Any, template: Template
) -> np.ndarray:
    """A reply is where the text changes with its words, and reaches to the next special token."""
    encoded = tokenizer(text, add_special_tokens=not template.is_the_models, return_offsets_mapping=True, verbose=False)
    starts, ends = np.array(encoded.offset_mapping, int).reshape(-1, 2).T
    stops = np.isin(encoded.input_ids, [key for key, token in tokenizer.added_tokens_decoder.items() if token.special])
    is_reply = np.zeros(len(starts), bool)
    next_message = len(text)
    for number, message in reversed(list(enumerate(messages))):
        other = _render([*messages[:number], _reworded(message), *messages[number + 1 :]], options, template)
        if other == text:
            continue
        start = _shared_length(text, other)
        end = len(text) - _shared_length(text[start:][::-1], other[start:][::-1])
        if message["role"] == "assistant":
            is_reply |= (ends > start) & (starts < end)
            between = np.flatnonzero((starts >= end) & (ends <= next_message))
            if len(between):
                is_reply[between[: 1 + stops[between].argmax()]] = True
        next_message = start
    return is_reply


def _shared_length(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071


def _reworded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: field if key in _STRUCTURE else _reworded(field) for key, field in value.items()}
    if isinstance(value, list):
        return [_reworded(item) for item in value]
    return "\ue000" if isinstance(value, str) and value else value
