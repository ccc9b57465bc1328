"""Training files as one run of tokens, which is kept on disk. With no tokenizer, a token is a byte of UTF-8."""

import hashlib
import itertools
import tempfile
from array import array
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ep_moe import files
from ep_moe.cli import chats, records
from ep_moe.cli.records import Chat, Completion

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

_OVERLAP_CHARACTERS, _HELD_TOKENS = 4001, 64


class Corpus(NamedTuple):
    tokens: np.ndarray
    is_target: np.ndarray  # for each token, whether to learn it
    bounds: Sequence[int]  # with `replies_only`: where each record or text file starts, and where the last ends
    checksum: str


class _Run(NamedTuple):
    """Some tokens of a file."""

    ids: Sequence[int]
    is_target: np.ndarray | bool = True
    ends_record: bool = False


def read_corpus(paths: Sequence[Path], tokenizer: "Tokenizer | None", replies_only: bool = False) -> Corpus:
    dtype, checksum = np.uint8 if tokenizer is None else np.int32, hashlib.sha256()
    for path in paths:
        path.stat()  # a missing file shows before the others have taken their time
    bounds = array("q", [0])
    with tempfile.TemporaryFile() as store, tempfile.TemporaryFile() as targets:
        for path in paths:
            size_before = store.tell()
            for ids, is_target, ends_record in _tokenize_file(path, tokenizer, replies_only):
                store.write(data := np.fromiter(ids, dtype, len(ids)).tobytes())
                checksum.update(data)
                if replies_only:
                    targets.write(marks := np.full(len(ids), is_target).tobytes())
                    checksum.update(marks)
                    if ends_record:
                        bounds.append(targets.tell())
            if store.tell() == size_before:
                raise ValueError(f"{path} holds no text")
        store.flush()
        targets.flush()
        tokens = np.memmap(store, dtype, "r")
        learned = np.memmap(targets, bool, "r") if replies_only else np.broadcast_to(True, tokens.shape)
        return Corpus(tokens, learned, bounds, checksum.hexdigest())


def _tokenize_file(path: Path, tokenizer: "Tokenizer | None", replies_only: bool) -> Iterator[_Run]:
    rest = files.read_pieces(path)
    pieces = itertools.chain([first := next(rest, "")], rest)
    if not records.are_records(path.suffix, first):
        yield from map(_Run, map(str.encode, pieces) if tokenizer is None else _tokenize_as_one(pieces, tokenizer))
        yield _Run((), ends_record=True)
        return
    for line, record in records.parse(path, pieces):
        with files.blaming(f"{path}, line {line}"):
            yield _tokenize_record(records.content(record), tokenizer, replies_only)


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


def _tokenize_record(content: str | Completion | Chat, tokenizer: "Tokenizer | None", replies_only: bool) -> _Run:
    match content:
        case Chat():
            text = chats.as_text(content, tokenizer)
        case Completion(prompt, completion):
            text = prompt + completion
        case _:
            text = content
    data = text.encode()  # refuses half a surrogate pair, which JSON can spell
    if tokenizer is None:
        return _Run(data + b"\n", ends_record=True)
    is_templated = isinstance(content, Chat) and chats.has_template(tokenizer)
    has_prompt = replies_only and not isinstance(content, str)
    encoded = tokenizer(text, add_special_tokens=not is_templated, return_offsets_mapping=has_prompt, verbose=False)
    ids, is_target = encoded.input_ids, np.ones(len(encoded.input_ids), bool)
    if has_prompt and ids and isinstance(content, Chat):
        is_target = chats.find_replies(content, text, encoded, tokenizer)
    elif has_prompt and ids and isinstance(content, Completion):
        is_target = np.maximum.accumulate(np.array(encoded.offset_mapping)[:, 1]) > len(content.prompt)
    if is_templated or tokenizer.eos_token_id in (None, *ids[-1:]):
        return _Run(ids, is_target, ends_record=True)
    return _Run([*ids, tokenizer.eos_token_id], np.append(is_target, is_target[-1:].any()), ends_record=True)
