"""Training files as one run of tokens, which is kept on disk. With no tokenizer, a token is a byte of UTF-8."""

import hashlib
import itertools
import json
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ep_moe import files
from ep_moe.cli import records

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

_OVERLAP_CHARACTERS, _HELD_TOKENS = 4001, 64
_USUAL_ROLES = ("system", "user", "assistant", "tool")
_TODAY, _FIXED_DAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)"""), date(2025, 1, 1)


class Corpus(NamedTuple):
    tokens: np.ndarray
    checksum: str


def read_corpus(paths: Sequence[Path], tokenizer: "Tokenizer | None") -> Corpus:
    dtype, checksum = np.uint8 if tokenizer is None else np.int32, hashlib.sha256()
    for path in paths:
        path.stat()  # a missing file shows before the others have taken their time
    with tempfile.TemporaryFile() as store:
        for path in paths:
            size_before = store.tell()
            for ids in _tokenize_file(path, tokenizer):
                store.write(data := np.fromiter(ids, dtype, len(ids)).tobytes())
                checksum.update(data)
            if store.tell() == size_before:
                raise ValueError(f"{path} holds no text")
        store.flush()
        return Corpus(np.memmap(store, dtype, "r"), checksum.hexdigest())


def _tokenize_file(path: Path, tokenizer: "Tokenizer | None") -> Iterator[Sequence[int]]:
    rest = files.read_pieces(path)
    pieces = itertools.chain([first := next(rest, "")], rest)
    if not records.are_records(path.suffix, first):
        yield from map(str.encode, pieces) if tokenizer is None else _tokenize_as_one(pieces, tokenizer)
        return
    for line, record in records.parse(path, pieces):
        with files.blaming(f"{path}, line {line}"):
            yield _tokenize_record(records.content(record), tokenizer)


def _tokenize_as_one(pieces: Iterable[str], tokenizer: "Tokenizer") -> Iterator[list[int]]:
    """The tokens of the joined text, from windows that overlap.

    A window's last tokens may change with what follows, so they are left to the next window. That starts a little
    earlier, and only where it gives the same last tokens.
    """
    window, done = "", 0  # the first `done` tokens of the window have been given
    for piece in pieces:
        window += piece
        overlap = window[-_OVERLAP_CHARACTERS:]
        ids, again = (tokenizer(text, verbose=False).input_ids for text in (window, overlap))
        if len(again) > _HELD_TOKENS and ids[done:][-_HELD_TOKENS:] == again[-_HELD_TOKENS:]:
            yield ids[done:-_HELD_TOKENS]
            window, done = overlap, len(again) - _HELD_TOKENS
    yield tokenizer(window, verbose=False).input_ids[done:]


def _tokenize_record(content: str | records.Chat, tokenizer: "Tokenizer | None") -> Sequence[int]:
    is_templated = isinstance(content, records.Chat) and bool(getattr(tokenizer, "chat_template", None))
    if isinstance(content, records.Chat):
        content = _apply_template(content, tokenizer) if is_templated else "\n".join(map(_as_line, content.messages))
    data = content.encode()  # refuses half a surrogate pair, which JSON can spell
    if tokenizer is None:
        return data + b"\n"
    ids = tokenizer(content, add_special_tokens=not is_templated, verbose=False).input_ids
    is_ended = is_templated or tokenizer.eos_token_id in (None, *ids[-1:])
    return ids if is_ended else [*ids, tokenizer.eos_token_id]


def _apply_template(chat: records.Chat, tokenizer: "Tokenizer") -> str:
    from jinja2 import TemplateError

    # Some templates print today's date, and a run must resume on another day.
    template = _TODAY.sub(
        lambda call: repr(_FIXED_DAY.strftime(call[2])), tokenizer.get_chat_template(None, chat.tools)
    )
    try:
        text = tokenizer.apply_chat_template(chat.messages, chat.tools, chat_template=template, tokenize=False)
    except (TemplateError, TypeError) as error:
        raise ValueError(f"the model's chat template refuses this chat: {error}") from error
    for message in chat.messages:
        if message["role"] not in _USUAL_ROLES and str(message["content"]).strip() not in text:
            raise ValueError(f"the model's chat template drops messages with the role {message['role']!r}")
    return text


def _as_line(message: dict[str, object]) -> str:
    calls = json.dumps(message["tool_calls"], ensure_ascii=False) if message.get("tool_calls") else ""
    return f"{message['role']}: {message['content']}{calls}"
