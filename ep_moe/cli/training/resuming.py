"""What makes a training run the same run, so that `--resume` can refuse another."""

import argparse
import dataclasses
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ep_moe import files
from ep_moe.cli.corpus import DATA_VERSION, Corpus
from ep_moe.cli.options import DTYPES
from ep_moe.cli.ranks import Rank
from ep_moe.cli.training import fingerprint
from ep_moe.config import MoEConfig
from ep_moe.training import folder
from ep_moe.training.checkpoint import read_extra

_OPTIONS = ("batch", "length", "lr", "warmup", "clip", "seed", "train_last", "lora", "quantize", "learn_prompts")
_DATA_VERSION = "the data's version"
# Keys of a model's config.json that play no part in training.
_INERT = {"transformers_version", "architectures", "dtype", "torch_dtype", "use_cache", "_name_or_path", "_commit_hash"}


def describe(
    config: MoEConfig | Mapping[str, object], corpus: Corpus, args: argparse.Namespace, rank: Rank
) -> dict[str, object]:
    """All that decides the weights after a step, under the names that the user knows. Checkpoints store it.

    A collective.
    """
    run = {f"--{name.replace('_', '-')}": getattr(args, name) for name in _OPTIONS}
    run["--text"] = f"{len(corpus.tokens)} tokens with checksum {corpus.checksum[:16]}"
    run[_DATA_VERSION] = corpus.version
    run["--dtype"] = next(name for name in DTYPES if DTYPES[name] == rank.dtype)
    run["--fp8-dispatch"] = args.fp8
    if not isinstance(config, MoEConfig):
        run["the checksum of the base model's weights"] = fingerprint.of_model(args.config, rank.ranks)
        run["--precision"] = args.precision or "full"
        run["--invariant"] = args.invariant
    else:
        run["--layers"] = args.layers
        run["--fp8-dispatch"] = args.fp8 or config.transport.fp8
        if not config.router.selection_bias or config.router.capacity_factor:
            run["--accumulate"] = args.accumulate  # The balance loss and the capacity are a micro-batch's.
        config = {key: value for key, value in dataclasses.asdict(config).items() if key != "transport"}
    return run | dict(_flattened(config, "the config's "))


def require_same(run: Mapping[str, object], other: Mapping[str, object], problem: str) -> None:
    """Only what both name is compared, so that a setting which a later release adds refuses no checkpoint."""
    if changed := [name for name in run if name in other and run[name] != other[name]]:
        changes = (f"{name} is {run[name]}, not {other[name]}" for name in changed)
        raise ValueError(f"{problem}: {'; '.join(changes)}")


def require_start(checkpoint: Path, resume: bool) -> dict[str, Any] | None:
    """The step and the run that the folder holds, if any.

    They are read ahead of the weights, whose other shapes would not name the option that changed.
    """
    if not (checkpoint / folder.MANIFEST).exists():
        return None
    if not resume:
        raise FileExistsError(f"{checkpoint} holds a checkpoint; pass --resume, or name another folder")
    extra = read_extra(checkpoint)
    if not isinstance(extra, dict) or "step" not in extra:
        raise ValueError(f"{checkpoint} was not saved by ep-moe train")
    return extra


def data_version(saved: Mapping[str, Any] | None) -> int:
    """That of a saved run, or the latest for a new one."""
    version = DATA_VERSION if saved is None else saved.get("run", {}).get(_DATA_VERSION, 1)
    if version > DATA_VERSION:
        raise ValueError(f"the checkpoint's data has version {version}, but this release reads 1 to {DATA_VERSION}")
    return version


def with_saved_defaults(config: MoEConfig, saved: Mapping[str, Any]) -> MoEConfig:
    """A saved run keeps the default that it started with. In version 1, a top-1 router normalizes too."""
    if config.router.normalize_is_default:
        normalize = saved.get("run", {}).get("the config's router.normalize", True)
        if data_version(saved) == 1 and normalize:
            return dataclasses.replace(config, router=dataclasses.replace(config.router, normalize=True))
    return config


@contextmanager
def holding(checkpoint: Path, resume: bool, run: Mapping[str, object]) -> Iterator[int | None]:
    """Keep the folder for this run alone, and give its step. Two runs would replace each other's saves."""
    refusal = OSError(f"another run is training into {checkpoint}; give each a folder of its own")
    with files.locked(checkpoint / ".train.lock", refusal):
        saved = require_start(checkpoint, resume)  # Another run may have saved since the first look.
        if saved is None:
            yield None
            return
        if "run" not in saved:
            logging.getLogger("ep_moe").warning(
                "%s does not record its options, so they cannot be compared", checkpoint
            )
        # A run that does not record an option was started before there was one.
        implied: dict[str, object] = {"--precision": "full", "--invariant": False}
        if data_version(saved) == 1:
            implied["--learn-prompts"] = not run.get("--lora")
        require_same(run, implied | saved.get("run", {}), f"--resume would alter the run in {checkpoint}")
        yield saved["step"]


def _flattened(settings: Mapping[str, object], prefix: str) -> Iterator[tuple[str, object]]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        elif key not in _INERT:
            yield f"{prefix}{key}", value
