"""A checkpoint's folder. Each save fills a new subfolder, and one rename of the manifest makes it the current one."""

import hashlib
import json
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from ep_moe import files

MANIFEST = "checkpoint.json"
_VERSION = 2
_LOCK = ".checkpoint.lock"
_LOCK_SECONDS = 120
_OWN_FOLDER = re.compile(r"shards-[0-9a-f]{32}")
_OWN_FILE = re.compile(r"__\d+_\d+\.distcp|\.metadata(\.tmp)?|objects\.pt|checkpoint\.json")


class Manifest(NamedTuple):
    subfolder: Path
    sizes: dict[str, int]  # The size of each file in the subfolder.
    checksums: dict[str, str] | None  # Version 1 has none.


@contextmanager
def new_subfolder(root: Path) -> Iterator[Path]:
    """As the only writer of `root`. On the way out, every save but the current one is removed."""
    busy = OSError(f"another job is saving to {root}; give each job a folder of its own")
    with files.locked(root / _LOCK, busy, _LOCK_SECONDS):
        previous = _current(root)
        _remove_stale(root, previous)
        subfolder = root / f"shards-{uuid.uuid4().hex}"
        subfolder.mkdir()
        try:
            yield subfolder
        finally:
            _remove_stale(root, previous)


def checksum(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def commit(subfolder: Path, checksums: dict[str, str]) -> None:
    draft = subfolder / MANIFEST
    sizes = {name: (subfolder / name).stat().st_size for name in checksums}
    manifest = {"version": _VERSION, "folder": subfolder.name, "sizes": sizes, "sha256": checksums}
    draft.write_text(json.dumps(manifest, indent=2))
    for path in (*subfolder.iterdir(), subfolder):
        files.flush(path)
    files.publish(draft, subfolder.parent / MANIFEST)


def read_manifest(root: Path) -> Manifest:
    """That of the last save that finished."""
    path = root / MANIFEST
    if not path.is_file():
        raise FileNotFoundError(f"{root} holds no finished checkpoint: it has no {MANIFEST}")
    try:
        stored = json.loads(path.read_bytes())
        version = stored["version"]
        if version not in (1, _VERSION):
            raise ValueError(f"its version is {version!r}, but this release reads versions 1 to {_VERSION}")
        sizes = dict(stored["sizes"])
        for name in (stored["folder"], *sizes):
            if Path(name).name != name or name in ("", ".."):
                raise ValueError(f"it names {name!r}, which is outside its folder")
        checksums = None if version == 1 else {name: stored["sha256"][name] for name in sizes}
        return Manifest(root / stored["folder"], sizes, checksums)
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} cannot be read: {error}") from error


def verify(manifest: Manifest, names: Iterable[str]) -> None:
    for name in names:
        file = manifest.subfolder / name
        if name not in manifest.sizes or not file.is_file():
            raise FileNotFoundError(f"the checkpoint lacks {file}")
        if file.stat().st_size != manifest.sizes[name]:
            raise OSError(f"{file} has {file.stat().st_size} bytes, but was saved with {manifest.sizes[name]}")
        if manifest.checksums is not None and checksum(file) != manifest.checksums[name]:
            raise OSError(f"{file} is damaged: its checksum is not the one that was saved")


def _current(root: Path) -> Path | None:
    try:
        return read_manifest(root).subfolder if (root / MANIFEST).exists() else None
    except ValueError as error:
        raise FileExistsError(f"{error}. A save would replace it, so move it away or save elsewhere") from error


def _remove_stale(root: Path, previous: Path | None) -> None:
    """Only what a save wrote. A version 1 subfolder has a name that a user's could have, so it must be `previous`."""
    current = _current(root)
    for folder in root.iterdir():
        if folder != current and (folder == previous or _OWN_FOLDER.fullmatch(folder.name)) and not folder.is_symlink():
            with suppress(OSError):
                for file in folder.iterdir():
                    if _OWN_FILE.fullmatch(file.name):
                        file.unlink()
                folder.rmdir()
