"""An export's folder. The files are written aside by one job at a time, and moved in once they are all whole."""

import contextlib
import fnmatch
import shutil
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME

STAGE = ".ep-moe-export"
_MOVING = ".moving"  # lists the files, so that a move that was killed can be undone
_OF_A_MODEL = "config.json", "generation_config.json", "*model*.safetensors*", "*model*.bin*"


def require_no_model(folder: Path) -> None:
    names = sorted(path.name for path in folder.glob("*"))
    if found := [name for name in names if any(fnmatch.fnmatch(name, pattern) for pattern in _OF_A_MODEL)]:
        raise FileExistsError(f"{folder} already holds {found[-1]}; export to another folder")


@contextlib.contextmanager
def staging(folder: Path) -> Iterator[None]:
    """Hold an empty `folder / STAGE`. Unless `publish` has finished, nothing of the export is left afterwards."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(path := folder / f"{STAGE}.lock").acquire(timeout=0)
    except Timeout:
        raise FileExistsError(f"another job is exporting to {folder}") from None
    with lock:
        try:
            _clear(folder)
            require_no_model(folder)
            (folder / STAGE).mkdir()
            yield
        finally:
            _clear(folder)
            with contextlib.suppress(OSError):  # Windows removes it on release
                path.unlink()


def publish(folder: Path) -> None:
    """The index goes last, so that an export that was cut short does not load."""
    require_no_model(folder)
    stage = folder / STAGE
    names = sorted((path.name for path in stage.iterdir()), key=lambda name: name == SAFE_WEIGHTS_INDEX_NAME)
    (stage / _MOVING).write_text("\n".join(names))
    for name in names:
        (stage / name).rename(folder / name)


def _clear(folder: Path) -> None:
    stage = folder / STAGE
    if (stage / _MOVING).exists() and (stage / SAFE_WEIGHTS_INDEX_NAME).exists():
        for name in (stage / _MOVING).read_text().splitlines():
            if not (stage / name).exists():
                (folder / Path(name).name).unlink(missing_ok=True)
    (stage / _MOVING).unlink(missing_ok=True)
    shutil.rmtree(stage, ignore_errors=True)
