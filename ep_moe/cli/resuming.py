"""What makes a training run the same run, so that `--resume` can refuse another."""

import argparse
import dataclasses
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import filelock

from ep_moe.cli.corpus import Corpus
from ep_moe.cli.options import DTYPES
from ep_moe.cli.ranks import Rank
from ep_moe.config import MoEConfig
from ep_moe.training import folder
from ep_moe.training.checkpoint import read_extra

_OPTIONS = ("batch", "length", "lr", "warmup", "clip", "seed", "train_last", "lora", "quantize")
# Keys of a model's config.json that play no part in training.
_INERT = {"transformers_version", "architectures", "dtype", "torch_dtype", "use_cache", "_name_or_path", "_commit_hash"}


def describe(
    config: MoEConfig | Mapping[str, object], corpus: Corpus, args: argparse.Namespace, rank: Rank
) -> dict[str, object]:
    """All that decides the weights after a step, under the names that the user knows. Checkpoints store it."""
    run = {f"--{name.replace('_', '-')}": getattr(args, name) for name in _OPTIONS}
    run["--text"] = f"{len(corpus.tokens)} tokens with checksum {corpus.checksum[:16]}"
    run["--dtype"], run["--fp8-dispatch"] = next(name for name in DTYPES if DTYPES[name] == rank.dtype), args.fp8
    if isinstance(config, MoEConfig):
        run["--layers"], run["--fp8-dispatch"] = args.layers, args.fp8 or config.transport.fp8
        if not config.router.selection_bias or config.router.capacity_factor:
            run["--accumulate"] = args.accumulate  # the balance loss and the capacity are a micro-batch's
        config = {key: value for key, value in dataclasses.asdict(config).items() if key != "transport"}
    return run | dict(_flattened(config, "the config's "))


def require_same(run: Mapping[str, object], other: Mapping[str, object], problem: str) -> None:
    """Only what both name is compared, so that a setting which a later release adds refuses no checkpoint."""
    if changed := [name for name in run if name in other and run[name] != other[name]]:
        changes = (f"{name} is {run[name]}, not {other[name]}" for name in changed)
        raise ValueError(f"{problem}: {'; '.join(changes)}")


def require_start(checkpoint: Path, resume: bool) -> None:
    if (checkpoint / folder.MANIFEST).exists() == resume:
        return
    if resume:
        raise FileNotFoundError(f"{checkpoint} holds no finished checkpoint; leave out --resume to start a run")
    raise FileExistsError(f"{checkpoint} holds a checkpoint; pass --resume, or name another folder")


@contextmanager
def holding(checkpoint: Path, resume: bool, run: Mapping[str, object]) -> Iterator[None]:
    """Keep the folder for this run alone: two runs would replace each other's checkpoints in turn."""
    checkpoint.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(checkpoint / ".train.lock").acquire(timeout=0)
    except filelock.Timeout as error:
        raise OSError(f"another run is training into {checkpoint}; give each a folder of its own") from error
    with held:
        require_start(checkpoint, resume)  # again, since another run may have saved meanwhile
        if resume:
            require_same(run, _saved_run(checkpoint), f"--resume would alter the run in {checkpoint}")
        yield


def _saved_run(checkpoint: Path) -> Mapping[str, object]:
    """Read ahead of the weights, whose other shapes would not name the option that changed."""
    extra = read_extra(checkpoint)
    if not isinstance(extra, dict) or "step" not in extra:
        raise ValueError(f"{checkpoint} was not saved by ep-moe train")
    if "run" not in extra:
        logging.getLogger("ep_moe").warning("%s does not record its options, so they cannot be compared", checkpoint)
    return extra.get("run", {})


def _flattened(settings: Mapping[str, object], prefix: str) -> Iterator[tuple[str, object]]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        elif key not in _INERT:
            yield f"{prefix}{key}", value
