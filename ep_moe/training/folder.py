"""A checkpoint's folder. Each save fills a new subfolder, and one rename of the manifest makes it the current one."""

import json
import os
import re
import shutil
from pathlib import Path

MANIFEST = "checkpoint.json"
_VERSION = 1
_SUBFOLDER = re.compile(r"shards-(\d+)")


def begin(root: Path) -> Path:
    root.mkdir(parents=True, exist_ok=True)
    subfolder = root / f"shards-{max(_subfolders(root).values(), default=0) + 1}"
    subfolder.mkdir()
    return subfolder


def commit(subfolder: Path) -> None:
    root, draft = subfolder.parent, subfolder / MANIFEST
    sizes = {path.name: path.stat().st_size for path in sorted(subfolder.iterdir())}
    draft.write_text(json.dumps({"version": _VERSION, "folder": subfolder.name, "sizes": sizes}, indent=2))
    for path in (*subfolder.iterdir(), subfolder):
        _flush(path)
    draft.replace(root / MANIFEST)
    _flush(root)
    for stale in _subfolders(root).keys() - {subfolder}:
        shutil.rmtree(stale, ignore_errors=True)


def current(root: Path) -> Path:
    """The subfolder of the last save that finished, once its files are seen to be whole."""
    path = root / MANIFEST
    if not path.is_file():
        raise FileNotFoundError(f"{root} holds no finished checkpoint: it has no {MANIFEST}")
    try:
        manifest = json.loads(path.read_bytes())
        if manifest["version"] != _VERSION:
            raise ValueError(f"its version is {manifest['version']!r}, but this release reads version {_VERSION}")
        subfolder, sizes = root / manifest["folder"], dict(manifest["sizes"])
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} cannot be read: {error}") from error
    for name, size in sizes.items():
        if not (file := subfolder / name).is_file():
            raise FileNotFoundError(f"the checkpoint lacks {file}")
        if file.stat().st_size != size:
            raise OSError(f"{file} has {file.stat().st_size} bytes, but was saved with {size}")
    return subfolder


def _subfolders(root: Path) -> dict[Path, int]:
    return {path: int(match[1]) for path in root.iterdir() if (match := _SUBFOLDER.fullmatch(path.name))}


def _flush(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
