"""Which files of a folder hold its training data."""

import logging
import re
from pathlib import Path

from ep_moe import files
from ep_moe.cli.data.sources import RECORD_SUFFIXES, suffix_of

_TEXT_SUFFIXES = (".txt", ".md")
_DESCRIPTIONS = re.compile(r"(readme|licen[cs]e|changelog|notice|state|dataset_(info|infos|dict))\.", re.IGNORECASE)
_TRAINING_SPLITS = {"train", "training"}
_OTHER_SPLITS = {"test", "testing", "validation", "valid", "val", "dev", "eval", "evaluation"}
_MOST_NAMED = 5


def data_files(path: Path) -> list[Path]:
    """The file itself, or a folder's data files in the order of their names."""
    if not path.is_dir():
        path.stat()
        return [path]
    found = _visible_files(path)
    chosen = [file for file in found if _is_data(file)]
    words = {file: set(re.findall("[a-z]+", str(file.relative_to(path)).lower())) for file in chosen}
    if any(words[file] & _TRAINING_SPLITS for file in chosen):
        chosen = [file for file in chosen if words[file] & _TRAINING_SPLITS or not words[file] & _OTHER_SPLITS]
    if not chosen:
        raise ValueError(f"{path} holds no file that ends in {', '.join(RECORD_SUFFIXES + _TEXT_SUFFIXES)}")
    left_out = [str(file.relative_to(path)) for file in sorted(set(found) - set(chosen))]
    if left_out:
        names = ", ".join(left_out[:_MOST_NAMED]) + (", ..." if len(left_out) > _MOST_NAMED else "")
        logging.getLogger("ep_moe").info(
            "Reading %d of the %d files in %s; not %s", len(chosen), len(found), path, names
        )
    return chosen


def _visible_files(folder: Path) -> list[Path]:
    found = []
    for path in sorted(folder.iterdir()):
        if not path.name.startswith((".", "__")):
            found += _visible_files(path) if path.is_dir() else [path]
    return found


def _is_data(file: Path) -> bool:
    state = file.with_name("state.json")
    if state.is_file():
        # `save_to_disk` lists its shards there. The folder may also hold cached copies of them.
        with files.blaming(state):
            shards = files.parse_json(files.read_text(state)).get("_data_files")
        if shards is not None:
            return dict(filename=file.name) in shards
    return suffix_of(file) in RECORD_SUFFIXES + _TEXT_SUFFIXES and not _DESCRIPTIONS.match(file.name)
