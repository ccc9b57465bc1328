"""An export's folder. The files are written aside by one job at a time, and moved in once they are all whole."""

import contextlib
import fnmatch
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from filelock import FileLock, Timeout
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME

STAGE = ".ep-moe-export"
_MOVING = ".moving"  # lists the files, so that a move that was killed can be undone
_REPLACED = ".replaced"  # holds the model that was there, until the move is done
_OF_A_MODEL = "config.json", "generation_config.json", "*model*.safetensors*", "*model*.bin*"
# What transformers would load in place of a new model, or with it.
_SUPERSEDED = (
    "config.json",
    "generation_config.json",
    "adapter_config.json",
    "model.safetensors*",
    "model-*-of-*.safetensors",
)


def require_no_model(folder: Path) -> None:
    if found := _matching(folder, _OF_A_MODEL):
        raise FileExistsError(f"{folder} already holds {found[-1]}; export to another folder")


@contextlib.contextmanager
def staging(folder: Path, replace: bool = False) -> Iterator[None]:
    """Hold an empty `folder / STAGE`. Unless `publish` has finished, the folder is afterwards as it was."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(path := folder / f"{STAGE}.lock").acquire(timeout=0)
    except Timeout:
        raise FileExistsError(f"another job is exporting to {folder}") from None
    with lock:
        try:
            _clear(folder)
            if not replace:
                require_no_model(folder)
            (folder / STAGE).mkdir()
            yield
        finally:
            _clear(folder)
            with contextlib.suppress(OSError):  # Windows removes it on release
                path.unlink()


def publish(folder: Path, replace: bool = False) -> None:
    """An index leaves first and arrives last, so that an export that was cut short does not load."""
    if not replace:
        require_no_model(folder)
    stage = folder / STAGE
    names = _matching(stage, ["*"])
    (stage / _MOVING).write_text("\n".join(names))
    (stage / _REPLACED).mkdir()
    for name in reversed(_matching(folder, _SUPERSEDED)) if replace else ():
        (folder / name).rename(stage / _REPLACED / name)
    for name in names:
        (stage / name).rename(folder / name)


def _matching(folder: Path, patterns: Sequence[str]) -> list[str]:
    """With the index last."""
    names = [path.name for path in folder.glob("*") if any(fnmatch.fnmatch(path.name, p) for p in patterns)]
    return sorted(names, key=lambda name: (name == SAFE_WEIGHTS_INDEX_NAME, name))


def _clear(folder: Path) -> None:
    stage = folder / STAGE
    is_unfinished = (stage / SAFE_WEIGHTS_INDEX_NAME).exists()
    if is_unfinished and (stage / _MOVING).exists():
        for name in (stage / _MOVING).read_text().splitlines():
            if not (stage / name).exists():
                (folder / Path(name).name).unlink(missing_ok=True)
    (stage / _MOVING).unlink(missing_ok=True)
    for name in _matching(stage / _REPLACED, ["*"]) if is_unfinished else ():
        (stage / _REPLACED / name).rename(folder / name)
    shutil.rmtree(stage, ignore_errors=True)
