"""The records of a JSON or JSONL data set, one at a time, and the text or chat that each holds."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_FIELDS = ("messages", "conversations", "conversation", "text", "prompt", "instruction")
_ROLES = dict(human="user", gpt="assistant", chatgpt="assistant", bot="assistant", observation="tool")
_LONGEST_RECORD = 2**24  # characters
_CONTENT = re.compile(r"[^\s,\ufeff]|\Z")  # joined files have a byte-order mark in the middle
_CONTENT_OF_ARRAY = re.compile(r"[^\s,\ufeff\[\]]|\Z")


class Chat(NamedTuple):
    messages: list[dict[str, object]]  # each with a role and a string as its content
    tools: object = None


class Completion(NamedTuple):
    prompt: str
    completion: str


def are_records(suffix: str, start: str) -> bool:
    """Whether a file is a data set and not plain text, by its name or by how it starts."""
    if suffix.lower() in (".json", ".jsonl", ".ndjson"):
        return True
    return bool(re.match(r'\s*\[?\s*\{\s*"', start)) and any(re.search(rf'"{key}"\s*:', start) for key in _FIELDS)


def parse(path: Path, pieces: Iterator[str]) -> Iterator[tuple[int, object]]:
    """Each record with the line that it starts on. Even an array on one line is never whole in memory."""
    decoder, text, end, line = json.JSONDecoder(), next(pieces), 0, 1
    is_array = text.lstrip().startswith("[")
    while True:
        start = next((_CONTENT_OF_ARRAY if is_array else _CONTENT).finditer(text, end)).start()
        try:
            record, stop = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # No JSON token spans lines, so more text can only mend an error on the last one.
            may_go_on = "\n" not in text[error.pos :] and len(text) - start < _LONGEST_RECORD
            if may_go_on and (more := next(pieces, "")):
                text, end = text[end:] + more, 0
                continue
            if start == len(text) and (not is_array or "]" in text[end:]):
                return
            line += text.count("\n", end, start)
            cause = re.sub("( starting)? at$", "", error.msg) if start < len(text) else "the array is not closed"
            limit = f", or passes the limit of {_LONGEST_RECORD} characters" * (len(text) - start >= _LONGEST_RECORD)
            raise ValueError(f"{path}, line {line}: this record is not valid JSON ({cause}){limit}") from error
        yield line + text.count("\n", end, start), record
        line, end = line + text.count("\n", end, stop), stop


def content(record: object) -> str | Completion | Chat:
    if isinstance(record, str):
        return record
    fields = _fields(record)
    system = [dict(role="system", content=fields["system"])] if fields.get("system") else []
    match fields:
        case {"messages": turns} | {"conversations": turns} | {"conversation": turns}:
            pass
        case {"text": str(text)}:
            return text
        case {"prompt": str(prompt), "completion": str(completion)}:
            return Completion(prompt, completion)
        case {"prompt": list(prompt), "completion": list(completion)}:
            turns = prompt + completion
        case {"prompt": question, "response": answer} | {"instruction": question, "output": answer}:
            question = f"{question}\n\n{fields['input']}" if fields.get("input") else question
            turns = [dict(role="user", content=question), dict(role="assistant", content=answer)]
        case _:
            found = ", ".join(f"{key} ({type(value).__name__})" for key, value in fields.items()) or "nothing"
            raise ValueError(
                "a record needs a string as text, or prompt and completion, instruction and output, messages or "
                f"conversations; this one has {found}"
            )
    if not isinstance(turns, list) or not turns:
        raise ValueError(f"a chat must be a list of messages, not {turns!r:.60}")
    tools = fields.get("tools") or None
    return Chat([_message(turn) for turn in system + turns], json.loads(tools) if isinstance(tools, str) else tools)


def _fields(value: object) -> dict[str, object]:
    """Without the nulls, which a table's export gives every record for the columns of the others."""
    if not isinstance(value, dict):
        raise ValueError(f"expected a JSON object, not {value!r:.60}")
    return {key.lower(): field for key, field in value.items() if field is not None}


def _message(turn: object) -> dict[str, object]:
    fields = _fields(turn)
    role = fields.pop("role" if "role" in fields else "from", None)
    said = fields.pop("content" if "content" in fields else "value", "" if "tool_calls" in fields else None)
    parts = (
        [part.get("text") if isinstance(part, dict) else part for part in said] if isinstance(said, list) else [said]
    )
    texts = [part for part in parts if isinstance(part, str)]
    if not isinstance(role, str) or texts != parts:
        raise ValueError(f"a message needs role and content, or from and value, with text alone; not {turn!r:.80}")
    return {"role": _ROLES.get(role.lower(), role.lower()), "content": "".join(texts), **fields}
