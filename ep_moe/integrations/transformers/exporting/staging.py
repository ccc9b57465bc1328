"""An export's folder. The files are written aside by one job at a time, and moved in once they are all whole."""

import contextlib
import fnmatch
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from transformers.utils import ADAPTER_CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME

from ep_moe.distributed.ranks import Ranks
from ep_moe.files import flush, locked

STAGE = ".ep-moe-export"
_MOVING = ".moving"  # This file lists the others, so that a move that was killed can be undone.
_REPLACED = ".replaced"  # This folder holds the files that were there, until the move is done.
_OF_A_MODEL = "config.json", "generation_config.json", "*model*.safetensors*", "*model*.bin*"
# A model does not load without its index, nor an adapter without its config. Each is listed with the old files that
# would be loaded in place of the new ones, or with them.
_SUPERSEDED = {
    SAFE_WEIGHTS_INDEX_NAME: (
        "generation_config.json",
        ADAPTER_CONFIG_NAME,
        "hf_quant_config.json",
        "model.safetensors",
        "model-*-of-*.safetensors",
    ),
    ADAPTER_CONFIG_NAME: ("adapter_model.*",),
}


def require_no_model(folder: Path) -> None:
    if found := _matching(folder, _OF_A_MODEL):
        raise FileExistsError(f"{folder} already holds {found[-1]}; export to another folder")


def write_aside(folder: Path, ranks: Ranks, replace: bool, write: Callable[[Path], None]) -> None:
    """A collective, as `write` is. All that it puts into the folder that it is given reaches `folder`, or none does."""
    with contextlib.ExitStack() as held:
        ranks.on_first(lambda: held.enter_context(staging(folder, replace)))
        write(folder / STAGE)
        ranks.on_first(lambda: _publish(folder, replace))
        ranks.on_first(held.close)  # No rank goes on while the folder is locked.


@contextlib.contextmanager
def staging(folder: Path, replace: bool = False) -> Iterator[None]:
    """Hold an empty `folder / STAGE`. Unless its files were all moved in, the folder is afterwards as it was."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    lock_file = folder / f"{STAGE}.lock"
    with locked(lock_file, FileExistsError(f"another job is exporting to {folder}")):
        try:
            _clear(folder)
            if not replace:
                require_no_model(folder)
            (folder / STAGE).mkdir()
            yield
            is_new = False  # Only a failure removes the folder.
        finally:
            _clear(folder)
            with contextlib.suppress(OSError):  # Windows removes the lock on release, and a full folder stays.
                lock_file.unlink()
                if is_new:
                    folder.rmdir()


def _publish(folder: Path, replace: bool) -> None:
    """An index leaves first and arrives last, so that an export that was cut short does not load."""
    if not replace:
        require_no_model(folder)
    stage = folder / STAGE
    names = _files(stage)
    old = {name for name in names if (folder / name).is_file()}
    if replace:
        old.update(_matching(folder, _SUPERSEDED.get(names[-1], ())))
    (stage / _MOVING).write_text("\n".join(names), "utf-8")
    for name in (*names, _MOVING):
        flush(stage / name)
    for name in sorted(old, key=_index_last, reverse=True):
        _move(name, folder, stage / _REPLACED)
    for name in names:
        _move(name, stage, folder)


def _clear(folder: Path) -> None:
    """Undo a move that did not finish, and remove the stage. This too can be killed and repeated."""
    stage = folder / STAGE
    if (stage / _MOVING).exists():
        names = (stage / _MOVING).read_text("utf-8").splitlines()
        if names and (stage / names[-1]).is_file():
            for name in set(_files_among(folder, names)).difference(_files(stage)):
                _move(name, folder, stage)
            for name in _files(stage / _REPLACED):
                _move(name, stage / _REPLACED, folder)
        (stage / _MOVING).unlink()
    shutil.rmtree(stage, ignore_errors=True)


def _move(name: str, source: Path, target: Path) -> None:
    (target / name).parent.mkdir(parents=True, exist_ok=True)
    (source / name).rename(target / name)
    if "/" in name:
        with contextlib.suppress(OSError):  # The subfolder has more files.
            (source / name).parent.rmdir()


def _files(folder: Path) -> list[str]:
    names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    return sorted(names, key=_index_last)


def _files_among(folder: Path, names: Sequence[str]) -> list[str]:
    """The list comes from a file, so a name that leads out of the folder is ignored."""
    inside = (name for name in names if not Path(name).anchor and ".." not in Path(name).parts)
    return [name for name in inside if (folder / name).is_file()]


def _matching(folder: Path, patterns: Sequence[str]) -> list[str]:
    names = [path.name for path in folder.glob("*") if any(fnmatch.fnmatch(path.name, p) for p in patterns)]
    return sorted(names, key=_index_last)


def _index_last(name: str) -> tuple[bool, bool, str]:
    return name == SAFE_WEIGHTS_INDEX_NAME, name == ADAPTER_CONFIG_NAME, name
