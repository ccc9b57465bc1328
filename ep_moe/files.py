"""Reading text and JSON as people save them, and writing files that are never left half done."""

import difflib
import errno
import io
import json
import os
import shutil
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

import filelock

FilePath = str | os.PathLike[str]
_PIECE_BYTES = 2**16
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class _Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


def read_pieces(path: FilePath) -> Iterator[str]:
    with open(path, "rb") as stream:
        yield from decode(stream, path)


def decode(stream: _Readable, name: FilePath) -> Iterator[str]:
    """UTF-8, or UTF-16 with the byte-order mark that Windows tools write, in pieces. Lines end in a line feed."""
    import webencodings  # The layer itself reads no text, and runs without it.

    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line = 1
    try:
        pieces, _ = webencodings.iter_decode(iter(lambda: stream.read(_PIECE_BYTES), b""), "utf-8", errors="strict")
        for piece in filter(None, map(newlines.decode, pieces)):
            line += piece.count("\n")
            yield piece
        last = newlines.decode("", final=True)
        if last:
            yield last
    except UnicodeDecodeError as error:
        line += error.object.count(b"\n", 0, error.start)
        raise ValueError(
            f"{name} is not {error.encoding.upper()} text: line {line} has the byte {error.object[error.start]:#x}"
        ) from error


def read_text(path: FilePath) -> str:
    return "".join(read_pieces(path))


@contextmanager
def blaming(place: object) -> Iterator[None]:
    """Put a file's or a key's name before the message of a ValueError."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from error


@contextmanager
def naming_a_full_disk(place: object) -> Iterator[None]:
    """Say where the room ran out, also for a library that raises an error of its own kind."""
    try:
        yield
    except Exception as error:
        cause = next((text for text in map(os.strerror, _NO_ROOM) if text in str(error)), None)
        if cause is None:
            raise
        raise OSError(f"{place} cannot be written: {cause}") from error


def known_keys(values: dict[str, Any], known: Collection[str], prefix: str = "") -> dict[str, Any]:
    """`values` under lower-case keys, all of which must be `known`."""
    lowered = {key.lower(): value for key, value in values.items()}
    if len(lowered) < len(values):
        raise ValueError(f"two of these keys differ only in letter case: {', '.join(values)}")
    for key in lowered:
        if key not in known:
            similar = difflib.get_close_matches(key, known, 1)
            hint = f"did you mean {prefix}{similar[0]}?" if similar else f"the keys are {', '.join(known)}"
            raise ValueError(f"unknown key {prefix}{key}; {hint}")
    return lowered


def without_version(values: dict[str, Any], version: int) -> dict[str, Any]:
    """Each version up to `version` only adds to the one before. A file need not state its own."""
    stated = next((key for key in values if key.lower() == "version"), "")
    if values.get(stated, 1) not in range(1, version + 1):
        known = "version 1" if version == 1 else f"versions 1 to {version}"
        raise ValueError(f"version is {values.get(stated)!r}, but this release reads {known}")
    return {key: value for key, value in values.items() if key != stated}


def parse_json(text: str) -> dict[str, Any]:
    try:
        values = json.loads(text, object_pairs_hook=_without_repeats)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"this is not valid JSON: {error}") from error
    if not isinstance(values, dict):
        raise ValueError("this is not a JSON object")
    return values


def read_json(path: FilePath, version: int, keys: Collection[str]) -> tuple[str, Any]:
    """The one of `keys` that the file has beside its version, and its value."""
    text = read_text(path)
    with blaming(path):
        values = known_keys(without_version(parse_json(text), version), keys)
        if len(values) != 1:
            raise ValueError(f"it must have exactly one key beside version: {' or '.join(keys)}")
    return values.popitem()


def write_json(path: FilePath, version: int, key: str, value: Any) -> None:
    """A mapping gets a line for each entry."""
    text = json.dumps(value)
    if isinstance(value, dict):
        text = "{\n" + ",\n".join(f"  {json.dumps(name)}: {json.dumps(entry)}" for name, entry in value.items()) + "\n}"
    write_bytes(path, f'{{"version": {version}, "{key}": {text}}}\n'.encode())


def write_bytes(path: FilePath, data: bytes) -> None:
    """A reader sees the old file or a whole new one. A link is followed, and a device or a pipe is written to."""
    try:
        if is_replaced(path):
            _replace(Path(path).resolve(), data)
        else:
            descriptor = standard_stream(path)  # Opening its file anew would write over what was printed.
            with open(os.dup(descriptor) if descriptor else path, "wb") as stream:
                stream.write(data)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error


def is_replaced(path: FilePath) -> bool:
    """Whether `write_bytes` puts a new file in its place."""
    return not os.path.exists(path) or (os.path.isfile(path) and not standard_stream(path))


def standard_stream(path: FilePath) -> int | None:
    """1 if `path` is where standard output goes, and 2 for standard error."""
    for descriptor in (1, 2):
        with suppress(OSError):
            if os.path.samestat(os.stat(path), os.fstat(descriptor)):
                return descriptor
    return None


@contextmanager
def locked(lock_file: Path, busy: OSError, patience_seconds: float = 0) -> Iterator[None]:
    """Be the only job that holds `lock_file`. Raises `busy` if another job holds it for longer than the patience."""
    lock_file.parent.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(lock_file).acquire(patience_seconds)
    except filelock.Timeout:
        raise busy from None
    with held:
        yield


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    is_posix = os.name == "posix"
    if not is_posix and path.is_dir():  # Windows cannot open a folder, and flushes a file only for a writer.
        return
    descriptor = os.open(path, os.O_RDONLY if is_posix else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish(draft: Path, target: Path) -> None:
    """Put a finished file in the place of `target`. Even after a power cut, that is the old file or the new one."""
    flush(draft)
    draft.replace(target)
    with suppress(OSError):  # Some file systems cannot flush a folder.
        flush(target.parent)


def _replace(target: Path, data: bytes) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".ep-moe-{uuid.uuid4().hex}")  # No other writer or file has this name.
    try:
        with draft.open("xb") as stream:
            with suppress(FileNotFoundError):
                shutil.copymode(target, draft)
            stream.write(data)
        publish(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {max(keys, key=keys.count)} appears twice")
    return values
