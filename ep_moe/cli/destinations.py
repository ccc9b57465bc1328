"""Checking where a verb will write, before it does work that could not be kept."""

import os
import tempfile
from pathlib import Path

from ep_moe import files


def require_folder(flag: str, path: Path | None) -> None:
    if path is not None:
        _require_room(f"{flag} {path}", path.resolve())


def require_file(flag: str, path: Path | None, *inputs: Path | None) -> None:
    """`inputs` are the files that it must not replace."""
    if path is None:
        return
    if path.is_dir() or (path.exists() and not os.access(path, os.W_OK)):
        raise OSError(f"{flag} {path} cannot be written: it is {'a folder' if path.is_dir() else 'read-only'}")
    if path.is_file() and any(source and source.exists() and path.samefile(source) for source in inputs):
        raise FileExistsError(f"{flag} {path} would replace an input of this command")
    if files.is_replaced(path):
        _require_room(f"{flag} {path}", path.resolve().parent)


def _require_room(destination: str, folder: Path) -> None:
    existing = next(part for part in (folder, *folder.parents) if part.exists())
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise OSError(f"{destination} cannot be written: {existing} is not a writable folder") from error
