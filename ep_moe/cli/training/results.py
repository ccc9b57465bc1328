"""Where a training run's result goes, and making sure before the first step that it can get there."""

import argparse
import itertools
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

from torch import Tensor, nn

from ep_moe import files
from ep_moe.cli import report
from ep_moe.cli.training import fingerprint
from ep_moe.cli.training.models import Task
from ep_moe.distributed.ranks import Ranks
from ep_moe.dtensors import is_dtensor
from ep_moe.layer.model import expert_parameters
from ep_moe.training.state import named_tensors

# In the checkpoint's folder. It lets a run that is started again recognize its own export.
_EXPORT_RECORD = "export.json"
_VERSION = 1


@contextmanager
def new_folder(name: str) -> Iterator[Path]:
    """`name`, or else `name-2` and so on. Creating it keeps other runs out, and it is removed if it stays empty."""
    for number in itertools.count(1):
        folder = Path(name if number == 1 else f"{name}-{number}")
        with suppress(FileExistsError):
            folder.mkdir()
            break
    try:
        yield folder
    finally:
        with suppress(OSError):
            folder.rmdir()


def is_exported(folder: Path, checkpoint: Path | None, finished_step: int | None) -> bool:
    """Whether the folder holds the export of a run that has no step left. Raises if it holds any other model."""
    from ep_moe.integrations.transformers.exporting.staging import STAGE, require_no_model, staging

    try:
        # Staging undoes an export that was killed.
        with staging(folder) if (folder / STAGE).exists() else nullcontext():
            require_no_model(folder)
        return False
    except FileExistsError:
        if checkpoint is None or not (checkpoint / _EXPORT_RECORD).exists():
            raise
        _, record = files.read_json(checkpoint / _EXPORT_RECORD, _VERSION, ["export"])
        # An export that was killed just as it finished is known only by its path.
        known = [dict(weights=fingerprint.of_folder(folder)), dict(folder=str(folder.resolve()))]
        if record not in [dict(step=finished_step, **identity) for identity in known]:
            raise
        return True


def export(task: Task, folder: Path, checkpoint: Path | None, step: int, ranks: Ranks) -> None:
    """A collective."""
    assert task.export is not None

    def record(**identity: str) -> None:
        if checkpoint is not None:
            files.write_json(checkpoint / _EXPORT_RECORD, _VERSION, "export", dict(step=step, **identity))

    ranks.on_first(lambda: record(folder=str(folder.resolve())))
    with files.naming_a_full_disk(folder):
        task.export(folder)
    ranks.on_first(lambda: record(weights=fingerprint.of_folder(folder)) if checkpoint else None)


def require_keepable(model: nn.Module, args: argparse.Namespace, export: Path | None, step: int, ranks: Ranks) -> None:
    """Raise on every rank if a save or the export is bound to fail. The run is at `step`."""
    sizes: dict[Path, int] = {}

    def measure() -> None:
        if export:
            from ep_moe.integrations.transformers.exporting.checkpoint import require_exportable

            require_exportable(model)
        stored, trained = _byte_counts(model, trainable_only=bool(args.lora))
        if args.checkpoint and step < args.steps:
            # A checkpoint stays until the next is whole. AdamW keeps two moments for each trained weight.
            copies = 2 if step == 0 and args.save_every < args.steps else 1
            sizes[args.checkpoint] = copies * (stored + 2 * trained)
        if export:
            sizes[export] = sizes.get(export, 0) + (trained if args.lora else stored)

    ranks.on_each(measure)
    for folder in sizes:
        if folder == args.checkpoint or not args.lora:  # The first rank alone writes an adapter.
            _require_shared(folder, ranks)
    ranks.on_first(lambda: _require_space(sizes))


def _byte_counts(model: nn.Module, trainable_only: bool) -> tuple[int, int]:
    """Of the whole model's stored tensors, and of its trained ones."""
    experts = expert_parameters(model)

    def whole_bytes(tensor: Tensor) -> int:
        if tensor in experts and not is_dtensor(tensor):
            return experts[tensor].num_experts * tensor.shape[1:].numel() * tensor.itemsize
        return tensor.numel() * tensor.itemsize

    tensors = named_tensors(model).values()
    trained = sum(whole_bytes(tensor) for tensor in tensors if tensor.requires_grad)
    return trained if trainable_only else sum(map(whole_bytes, tensors)), trained


def _nearest_existing(folder: Path) -> Path:
    return next(part for part in (folder.resolve(), *folder.resolve().parents) if part.exists())


def _require_shared(folder: Path, ranks: Ranks) -> None:
    with ExitStack() as stack:

        def create() -> str:
            probe = tempfile.NamedTemporaryFile(prefix=".ep-moe-", dir=_nearest_existing(folder))  # noqa: SIM115
            return stack.enter_context(probe).name

        def require_visible() -> None:
            if not Path(name).exists():
                raise FileNotFoundError(f"{folder} is not the folder that rank 0 sees; use a shared file system")

        name = ranks.on_first(create)
        ranks.on_each(require_visible)


def _require_space(sizes: dict[Path, int]) -> None:
    needed: Counter[int] = Counter()  # It counts the bytes for each disk.
    for folder, size in sizes.items():
        existing = _nearest_existing(folder)
        disk = existing.stat().st_dev
        needed[disk] += size
        usage = shutil.disk_usage(existing)
        if usage.total and usage.free < needed[disk]:  # Some network file systems report no size.
            raise OSError(
                f"the disk of {folder} has {report.size(usage.free)} free, but this run will write "
                f"{report.size(needed[disk])} to it"
            )
