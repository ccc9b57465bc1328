"""Reading text and JSON as people save them, and writing JSON that is never left half done."""

import difflib
import json
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

FilePath = str | os.PathLike[str]


def read_text(path: FilePath) -> str:
    """UTF-8, or UTF-16 with the byte-order mark that Windows tools write. Lines end in a line feed."""
    data = Path(path).read_bytes()
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


@contextmanager
def blaming(place: object) -> Iterator[None]:
    """Put a file's or a key's name before the message of a ValueError."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from error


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
    """A file that states no version is taken to be of the first."""
    stated = next((key for key in values if key.lower() == "version"), "")
    if values.get(stated, 1) != version:
        raise ValueError(f"version is {values.get(stated)!r}, but this release reads version {version}")
    return {key: value for key, value in values.items() if key != stated}


def parse_json(text: str) -> dict[str, Any]:
    try:
        values = json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise ValueError(f"this is not valid JSON: {error}") from error
    if not isinstance(values, dict):
        raise ValueError("this is not a JSON object")
    return values


def read_json(path: FilePath, version: int, keys: Collection[str]) -> tuple[str, Any]:
    """The one of `keys` that the file has beside its version, and its value."""
    text = read_text(path)
    with blaming(path):
        if len(values := known_keys(without_version(parse_json(text), version), keys)) != 1:
            raise ValueError(f"it must have exactly one key beside version: {' or '.join(keys)}")
    return values.popitem()


def write_json(path: FilePath, version: int, key: str, value: Any) -> None:
    """A mapping gets a line for each entry."""
    text = json.dumps(value)
    if isinstance(value, dict):
        text = "{\n" + ",\n".join(f"  {json.dumps(name)}: {json.dumps(entry)}" for name, entry in value.items()) + "\n}"
    partial = Path(f"{path}.partial")
    partial.parent.mkdir(parents=True, exist_ok=True)
    partial.write_text(f'{{"version": {version}, "{key}": {text}}}\n', encoding="utf-8")
    partial.replace(path)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(values := dict(pairs)) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {max(keys, key=keys.count)} appears twice")
    return values
