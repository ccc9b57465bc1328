"""What a record holds: a text, a completion or a chat, in the schemas that data sets usually have."""

import argparse
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ep_moe.cli.data.messages import Chat, decoded, parse_message, present_fields

_CHATS = ("messages", "conversations", "conversation")
_QUESTIONS = ("prompt", "instruction", "question", "query", "problem", "input")
_ANSWERS = ("response", "output", "answer", "solution", "completion", "chosen")
_LABELS = ("label", "kto_tag")
_EXTRAS = ("system", "system_prompt", "input", "context", "history", "tools", "chat_template_kwargs", *_LABELS)
LEADING_FIELDS = (*_CHATS, "text", "prompt", "instruction", "question", "chosen")  # A usual record has one of these.
FIELDS = tuple(dict.fromkeys((*_CHATS, "text", *_QUESTIONS, *_ANSWERS, "rejected", *_EXTRAS)))


class Completion(NamedTuple):
    prompt: str
    completion: str


Sample = str | Completion | Chat
Fields = dict[str, Any]


def parse_columns(text: str) -> dict[str, str]:
    """The value of `--columns`: for each field, the column that holds it."""
    columns = {}
    for pair in text.split(","):
        field, equals, column = pair.lower().partition("=")
        if not equals or field.strip() not in FIELDS:
            raise argparse.ArgumentTypeError(f"{pair!r} is not FIELD=COLUMN with one of {', '.join(FIELDS)}")
        columns[field.strip()] = column.strip()
    return columns


def interpret(record: object, columns: Mapping[str, str]) -> Sample | None:
    """None for a sample that is labelled as undesirable."""
    if isinstance(record, str):
        return record
    present = present_fields(record)
    fields = _renamed(present, columns)
    named = {field for field, column in columns.items() if column and field not in _EXTRAS}
    # The named columns come first, and they are completed from the others only if they are not enough.
    only_named = {field: value for field, value in fields.items() if field in columns or field in _EXTRAS}
    for candidates in (only_named, fields) if named else (fields,):
        for needed, build in _SCHEMAS:
            keys = [next((key for key in names if _has(candidates, key)), None) for names in needed]
            if all(keys) and (not named or named.intersection(keys)):
                sample = build(candidates, *keys)
                return None if not isinstance(sample, str) and _is_undesirable(fields) else sample
    if fields.get("text") == "":
        return ""
    raise ValueError(
        "a record needs a string as text, or messages, prompt and completion, or instruction and output; "
        f"this one has {_listed(present)}. Name its columns with --columns, as in prompt=COLUMN,response=COLUMN"
    )


def _renamed(fields: Fields, columns: Mapping[str, str]) -> Fields:
    renamed = {key: value for key, value in fields.items() if key not in columns and key not in columns.values()}
    for field, column in columns.items():
        if column and column in fields:
            renamed[field] = fields[column]
        elif column and field not in _EXTRAS:
            raise ValueError(f"--columns names {column}, but this record has {_listed(fields)}")
    return renamed


def _listed(fields: Fields) -> str:
    return ", ".join(f"{key} ({type(value).__name__})" for key, value in fields.items()) or "nothing"


def _has(fields: Fields, key: str) -> bool:
    """A table has empty cells in the columns of another schema, but one side of an exchange may really be empty."""
    if key in _CHATS:
        return fields.get(key, "") != ""
    if key == "text":
        return isinstance(fields.get(key), str) and fields[key] != ""
    if fields.get(key) == "":
        others = _QUESTIONS if key in _ANSWERS else _ANSWERS
        same = _ANSWERS if key in _ANSWERS else _QUESTIONS
        return any(fields.get(other) for other in others) and not any(fields.get(other) for other in same)
    return isinstance(fields.get(key), (str, list, dict))


def _is_undesirable(fields: Fields) -> bool:
    return any(str(fields.get(key)).strip().lower() in ("false", "0", "0.0") for key in _LABELS)


def _text(fields: Fields, key: str) -> str:
    return fields[key]


def _conversation(fields: Fields, key: str) -> Chat:
    turns = decoded(fields[key], key)
    if not isinstance(turns, list) or not turns:
        raise ValueError(f"a chat must be a list of messages, not {turns!r:.60}")
    if fields.get("chosen") and parse_message(turns[-1])[0]["role"] != "assistant":
        return _prompted(fields, turns, _as_turns(fields["chosen"], "assistant"))
    if "chosen" in fields or any(isinstance(fields.get(label), bool) for label in _LABELS):
        return _chat(fields, turns[:-1], turns[-1:])  # A preference is about the last reply alone.
    return _chat(fields, [], turns)


def _completion(fields: Fields, prompt_key: str, completion_key: str) -> Completion | Chat:
    prompt = _maybe_turns(fields[prompt_key])
    completion = _maybe_turns(fields[completion_key])
    if isinstance(prompt, str) and isinstance(completion, str):
        return Completion(prompt, completion)
    return _prompted(fields, _as_turns(prompt, "user"), _as_turns(completion, "assistant"))


def _exchange(fields: Fields, question_key: str, answer_key: str) -> Chat:
    if fields.get("choices") or fields.get("options"):
        raise ValueError("the prompt would lack this record's choices; write them into its question")
    question = _maybe_turns(fields[question_key])
    for key in ("input", "context"):
        if key != question_key and fields.get(key) not in (None, ""):
            if not isinstance(question, str) or isinstance(fields[key], (list, dict)):
                raise ValueError(f"{question_key} and {key} must be strings; --columns {key}= ignores the latter")
            question = f"{question}\n\n{fields[key]}"
    history = []
    for pair in decoded(fields.get("history"), "history") or []:
        if isinstance(pair, list) and len(pair) == 2:
            history += [dict(role="user", content=pair[0]), dict(role="assistant", content=pair[1])]
        else:
            history.append(pair)
    prompt = history + _as_turns(question, "user")
    return _prompted(fields, prompt, _as_turns(_maybe_turns(fields[answer_key]), "assistant"))


def _preference(fields: Fields, chosen_key: str, rejected_key: str) -> Completion | Chat:
    """The prompt is implicit: it is the start that the two samples share."""
    chosen = _maybe_turns(fields[chosen_key])
    rejected = _maybe_turns(fields[rejected_key])
    if isinstance(chosen, str) and isinstance(rejected, str):
        shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071
        end = max(shared.rfind(" "), shared.rfind("\n"), 0)
        # Two replies may open with the same words, so a transcript is cut at its own mark.
        if "\n\nAssistant:" in shared:
            end = shared.rfind("\n\nAssistant:") + len("\n\nAssistant:")
        return Completion(chosen[:end], chosen[end:])
    if not isinstance(chosen, list) or not isinstance(rejected, list):
        raise ValueError("chosen and rejected must both be strings, or both be lists of messages")
    end = 0
    while end < min(len(chosen) - 1, len(rejected)) and chosen[end] == rejected[end]:
        end += 1
    return _chat(fields, chosen[:end], chosen[end:])


def _maybe_turns(value: Any) -> Any:
    """A table's cell holds a list of messages as JSON."""
    if isinstance(value, str) and value.startswith(('[{"role"', '[{"from"', '[{"content"')):
        try:
            turns = decoded(value, "a list of messages")
            return turns if all(parse_message(turn) for turn in turns) else value
        except ValueError:
            return value
    return value


def _as_turns(value: Any, role: str) -> list[Any]:
    if isinstance(value, str):
        return [dict(role=role, content=value)]
    return value if isinstance(value, list) else [value]


def _prompted(fields: Fields, prompt: list[Any], answer: list[Any]) -> Chat:
    if not answer:
        raise ValueError("the completion has no message")
    messages = [parse_message(turn)[0] for turn in answer]
    if prompt and messages[0]["role"] in ("system", "user") and parse_message(prompt[-1])[0] in messages[:-1]:
        # The answer is a whole chat that repeats its prompt, as UltraFeedback's are.
        end = messages.index(parse_message(prompt[-1])[0]) + 1
        return _chat(fields, answer[:end], answer[end:])
    return _chat(fields, prompt, answer)


def _chat(fields: Fields, prompt: list[Any], rest: list[Any]) -> Chat:
    """No reply within `prompt` is learned."""
    messages = []
    is_learned = []
    for number, turn in enumerate(prompt + rest):
        message, is_reply = parse_message(turn)
        messages.append(message)
        is_learned.append(is_reply and number >= len(prompt))
    system = fields.get("system") or fields.get("system_prompt")
    if system and not (messages and messages[0]["role"] == "system" and messages[0]["content"] == system):
        messages.insert(0, parse_message(dict(role="system", content=system))[0])
        is_learned.insert(0, False)
    options = present_fields(decoded(fields.get("chat_template_kwargs"), "chat_template_kwargs") or {})
    tools = decoded(fields.get("tools"), "tools")
    if tools:
        options["tools"] = [decoded(tool, "a tool") for tool in (tools if isinstance(tools, list) else [tools])]
    return Chat(messages, is_learned, options)


# The first schema counts for which the record has one field of each group.
_SCHEMAS: list[tuple[list[tuple[str, ...]], Callable[..., Sample]]] = [
    ([_CHATS], _conversation),
    ([("prompt",), ("completion", "chosen")], _completion),
    ([("prompt", "instruction"), _ANSWERS], _exchange),
    ([("text",)], _text),
    ([_QUESTIONS, _ANSWERS], _exchange),
    ([("chosen",), ("rejected",)], _preference),
]
