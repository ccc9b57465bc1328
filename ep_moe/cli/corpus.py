"""Training files as one run of tokens, which is kept on disk."""

import hashlib
import itertools
import logging
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple

import numpy as np

from ep_moe import files
from ep_moe.cli.data import folders, records, sources, version_1
from ep_moe.cli.data.templates import Template
from ep_moe.cli.data.tokens import Run, tokenize_sample, tokenize_text

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

# Of the rules that turn files into tokens and targets. A run keeps the version that it started with.
DATA_VERSION = 2
_SHOWN_TOKENS = 120  # This many are shown from each end of a long stretch.
_SHOWN_STRETCHES = 9


class Corpus(NamedTuple):
    tokens: np.ndarray
    is_target: np.ndarray  # It says of each token whether to learn it.
    bounds: np.ndarray  # It says where each record or text file starts, and where the last ends.
    target_count: int
    example: slice  # It is the first record that has both a prompt and a target, or else the first tokens.
    checksum: str
    version: int


def read_corpus(
    paths: Sequence[Path],
    tokenizer: "Tokenizer | None",
    replies_only: bool = False,
    columns: Mapping[str, str] | None = None,
    version: int = DATA_VERSION,
) -> Corpus:
    """With `replies_only`, the targets of a record with a prompt are what the model would write. Otherwise all are."""
    # This comes first, so that a missing file shows before the others have taken their time.
    found = [folders.data_files(path) for path in paths]
    with ExitStack() as stack:
        stack.enter_context(files.naming_a_full_disk(f"TMPDIR ({tempfile.gettempdir()})"))
        spools = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(3)]
        store = _Store(spools, np.uint8 if tokenizer is None else np.int32, version, replies_only)
        for path, members in zip(paths, found, strict=True):
            size_before = store.size
            for file in members:
                if version == 1:
                    runs = version_1.tokenize_file(file, tokenizer, replies_only)
                else:
                    runs = _tokenize_file(file, tokenizer, replies_only, columns or {})
                for run in runs:
                    store.append(run)
            if store.size == size_before:
                raise ValueError(f"{path} holds no text")
        return store.finish()


def marked_example(corpus: Corpus, tokenizer: "Tokenizer | None") -> str:
    """One sample on one line, with its learned tokens in double brackets."""
    is_target = corpus.is_target[corpus.example]
    changes = np.flatnonzero(np.diff(is_target)) + 1
    stretches = np.split(corpus.tokens[corpus.example], changes)

    def decode(ids: np.ndarray) -> str:
        if tokenizer is None:
            text = bytes(ids).decode(errors="replace")
        else:
            text = tokenizer.decode(ids.tolist(), clean_up_tokenization_spaces=False)
        return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)

    shown = []
    for start, ids in zip([0, *changes][:_SHOWN_STRETCHES], stretches, strict=False):
        is_long = len(ids) > 2 * _SHOWN_TOKENS
        text = f"{decode(ids[:_SHOWN_TOKENS])} ... {decode(ids[-_SHOWN_TOKENS:])}" if is_long else decode(ids)
        shown.append(f"[[{text}]]" if is_target[start] else text)
    return "".join(shown) + (" ..." if len(stretches) > _SHOWN_STRETCHES else "")


def _tokenize_file(
    path: Path, tokenizer: "Tokenizer | None", replies_only: bool, columns: Mapping[str, str]
) -> Iterator[Run]:
    pieces = sources.read_text(path)
    if sources.suffix_of(path) not in sources.RECORD_SUFFIXES:
        start = next(pieces, "")
        pieces = itertools.chain([start], pieces)
        if not sources.starts_with_record(start, [*records.LEADING_FIELDS, *columns.values()]):
            if "\0" in start:
                raise ValueError(f"{path} is not UTF-8 text: it has a zero byte")
            yield from tokenize_text(pieces, tokenizer)
            return
    template = Template(tokenizer)
    undesirable = 0
    for place, record in sources.read_records(path, pieces):
        with files.blaming(f"{path}, {place}"):
            sample = records.interpret(record, columns)
            if sample is None:
                undesirable += 1
            else:
                yield tokenize_sample(sample, tokenizer, template, replies_only)
    if undesirable:
        logging.getLogger("ep_moe").warning("Left out %d records of %s whose label is false or 0", undesirable, path)


class _Store:
    """Collects runs in temporary files, which have no name and so outlive no process."""

    def __init__(self, spools: Sequence[IO[bytes]], dtype: type[np.integer], version: int, replies_only: bool) -> None:
        self.size = 0
        self._dtype = dtype
        self._version = version
        self._replies_only = replies_only
        self._tokens, self._targets, self._bounds = spools
        self._bounds.write(np.int64(0).tobytes())
        self._target_count = 0
        self._example: slice | None = None
        self._first_end = 0  # The first record ends here.
        self._checksum = hashlib.sha256()
        # With a hash of their own, the result does not depend on the sizes of the runs.
        self._targets_checksum = self._checksum if version == 1 else hashlib.sha256()

    def append(self, run: Run) -> None:
        tokens = np.fromiter(run.ids, self._dtype, len(run.ids)).tobytes()
        is_target = np.full(len(run.ids), run.is_target)
        self._tokens.write(tokens)
        self._targets.write(is_target.tobytes())
        self._checksum.update(tokens)
        if self._replies_only or self._version > 1:
            self._targets_checksum.update(is_target.tobytes())
        count = int(is_target.sum())
        if self._example is None and 0 < count < len(run.ids):
            self._example = slice(self.size, self.size + len(run.ids))
        self._target_count += count
        self.size += len(run.ids)
        if run.ends_record:
            self._bounds.write(np.int64(self.size).tobytes())
            self._first_end = self._first_end or self.size

    def finish(self) -> Corpus:
        for file in (self._tokens, self._targets, self._bounds):
            file.flush()
        if self._version > 1:
            self._checksum.update(self._targets_checksum.digest())
        return Corpus(
            tokens=np.memmap(self._tokens, self._dtype, "r"),
            is_target=np.memmap(self._targets, bool, "r"),
            bounds=np.memmap(self._bounds, np.int64, "r"),
            target_count=self._target_count,
            example=self._example or slice(0, min(self._first_end, _SHOWN_TOKENS)),
            checksum=self._checksum.hexdigest(),
            version=self._version,
        )
