"""One rank of `ep-moe train`, and the worked example of a training loop."""

import argparse
import functools
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from ep_moe import files
from ep_moe.cli.corpus import Corpus, marked_example
from ep_moe.cli.ranks import Rank
from ep_moe.cli.training import distributing, models, results, resuming
from ep_moe.cli.training.batches import IGNORED, Examples, MicroBatch, Windows, seed_of
from ep_moe.cli.training.models import Task
from ep_moe.cli.training.stopping import StopRequest
from ep_moe.config import MoEConfig
from ep_moe.layer.moe import MoE
from ep_moe.training import clip_grad_norm_, load_checkpoint, rebalance, save_checkpoint
from ep_moe.training.load import LoadMeter, imbalance, reached_layers, write_record

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer


class Job(NamedTuple):
    config: MoEConfig | Mapping[str, object]  # A mapping is a pretrained model's config.json.
    tokenizer: "Tokenizer | None"
    corpus: Corpus
    batches: Windows | Examples
    stop: StopRequest


def train(job: Job, args: argparse.Namespace, rank: Rank) -> int:
    mesh = distributing.make_mesh(args, rank)
    ranks = rank.ranks
    run = resuming.describe(job.config, job.corpus, args, rank)
    first_run = ranks.on_first(lambda: run)
    ranks.on_each(lambda: resuming.require_same(run, first_run, "the options or files differ from rank 0's"))
    with ExitStack() as stack:
        saved_step = None
        if args.checkpoint:
            saved_step = ranks.on_first(
                lambda: stack.enter_context(resuming.holding(args.checkpoint, args.resume, run))
            )
        export = args.export
        if export:
            finished_step = saved_step if saved_step is not None and saved_step >= args.steps else None
            if ranks.on_first(lambda: results.is_exported(args.export, args.checkpoint, finished_step)):
                rank.say(f"Nothing is left to do: {export} holds the export of step {saved_step}")
                return 0
        elif not args.checkpoint and not isinstance(job.config, MoEConfig):
            name = "adapter" if args.lora else "tuned"
            export = ranks.on_first(lambda: stack.enter_context(results.new_folder(name)))
            rank.say(f"The result will go to {export}; --export names another folder")
        return _train(job, run, saved_step is not None, export, mesh, args, rank)


def _train(
    job: Job,
    run: dict[str, object],
    resumes: bool,
    export: Path | None,
    mesh: DeviceMesh,
    args: argparse.Namespace,
    rank: Rank,
) -> int:
    ranks = rank.ranks
    rank.say(f"Training {args.config} on {rank.setting}, with the experts over {mesh.size(1)}")
    rank.say(f"Learning {job.corpus.target_count:,} of {len(job.corpus.tokens):,} tokens, which [[ ]] marks here:")
    rank.say(f"  {marked_example(job.corpus, job.tokenizer)}")
    torch.manual_seed(args.seed)
    if isinstance(job.config, MoEConfig):
        task = models.from_scratch(job.config, args, rank, mesh.get_group("ep"))
    else:
        task = models.pretrained(job.tokenizer, args, rank, mesh.get_group("ep"))
    model = distributing.distribute(task, mesh, args, rank).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], weight_decay=0.0)
    step = 0
    if resumes:
        step = load_checkpoint(args.checkpoint, model, optimizer, trainable_only=bool(args.lora))["step"]
        rank.say(f"Resumed {args.checkpoint} after step {step}")
    elif args.resume:
        rank.say(f"{args.checkpoint} holds no checkpoint yet, so this run starts from step 1")
    if step >= args.steps:
        rank.say(f"Nothing is left to train: --steps {args.steps} counts from the start of the first run")
    results.require_keepable(model, args, export, step, ranks)
    loads = _Loads(LoadMeter(task.layers), rank)
    progress = _Progress(loads, args.steps, rank)

    def report_held_out() -> None:
        if held_out := job.batches.held_out(rank):
            with loads.paused():
                rank.say(f"step {step}/{args.steps}  held-out loss {_evaluate(task, model, held_out, rank):.6f}")

    report_held_out()
    progress.restart()
    job.stop.has_work = True
    while step < args.steps:
        step += 1
        optimizer.param_groups[0]["lr"] = args.lr * min(step / args.warmup, 1)
        # A seed for each step lets dropout resume too.
        torch.manual_seed((seed_of(args.seed, step) * 4099 + rank.group.rank()) % 2**64)
        batch = job.batches.of_step(step, rank)
        progress.add(_backward(task, model, batch, rank), batch)
        norm = clip_grad_norm_(model, args.clip)
        if not norm.isfinite():
            raise RuntimeError(f"the gradient of step {step} is not finite; try a lower --lr")
        optimizer.step()
        optimizer.zero_grad()
        for layer in model.modules():
            if isinstance(layer, MoE) and layer.config.router.selection_bias:
                layer.update_selection_bias(group=rank.group)

        is_last = step == args.steps
        signal = None if is_last else job.stop.on_any_rank(rank)
        if args.rebalance_every and step % args.rebalance_every == 0 and not is_last:
            moved = rebalance(task.layers, loads.since("rebalancing"), optimizer, group=rank.group)
            if moved:
                rank.say(f"Moved {moved} expert{'s' * (moved > 1)} after step {step}")
        is_reported = step % args.log_every == 0 or is_last or signal
        if is_reported:
            progress.report(step, norm)
        if args.checkpoint and (step % args.save_every == 0 or is_last or signal):
            extra = {"step": step, "run": run}
            with files.naming_a_full_disk(args.checkpoint):
                save_checkpoint(args.checkpoint, model, optimizer, extra=extra, trainable_only=bool(args.lora))
            rank.say(f"Saved {args.checkpoint}")
        if is_reported and args.record_load:
            ranks.on_first(lambda: write_record(args.record_load, loads.total))
        if signal:
            if export and not args.checkpoint:
                _export_unfinished(task, export, step, rank)
            rank.say(f"Stopped by {signal.name} after step {step}" + "; pass --resume to go on" * bool(args.checkpoint))
            return 128 + signal
        if step % args.eval_every == 0 or is_last:
            report_held_out()
    if export:
        results.export(task, export, args.checkpoint, step, ranks)
        rank.say(f"Exported {export}")
    return 0


def _export_unfinished(task: Task, export: Path, step: int, rank: Rank) -> None:
    """Into a folder of its own, so that it cannot be taken for the finished model."""
    ranks = rank.ranks
    with ExitStack() as stack:
        folder = ranks.on_first(lambda: stack.enter_context(results.new_folder(f"{export.resolve()}-step-{step}")))
        results.export(task, folder, None, step, ranks)
    rank.say(f"Exported {folder}")


class _Loads:
    """One meter for readers that come at different intervals."""

    def __init__(self, meter: LoadMeter, rank: Rank) -> None:
        self.total: dict[str, Tensor] = {}  # It counts up to the latest reading.
        self._meter = meter
        self._group = rank.group
        self._seen: dict[str, dict[str, Tensor]] = {}

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._meter.pause()
        yield
        self._meter.pause(False)

    def since(self, reader: str) -> dict[str, Tensor]:
        """A collective."""
        self.total = {name: load + self.total.get(name, 0) for name, load in self._meter.take(self._group).items()}
        before = self._seen.get(reader, {})
        self._seen[reader] = self.total
        return {name: load - before.get(name, 0) for name, load in self.total.items()}


class _Progress:
    """The means over the steps since the last report."""

    def __init__(self, loads: _Loads, last_step: int, rank: Rank) -> None:
        self._loads = loads
        self._last_step = last_step
        self._rank = rank
        self.restart()

    def restart(self) -> None:
        self._loss = torch.zeros((), device=self._rank.device)
        self._tokens = 0
        self._steps = 0
        self._start = time.perf_counter()

    def add(self, loss: Tensor, batch: list[MicroBatch]) -> None:
        self._loss += loss
        self._tokens += sum(part.token_count for part in batch)
        self._steps += 1

    def report(self, step: int, norm: Tensor) -> None:
        """A collective."""
        sums = torch.stack([self._loss, self._loss.new_tensor(self._tokens)])
        dist.all_reduce(sums, group=self._rank.group)
        loads = reached_layers(self._loads.since("report"))
        self._rank.say(
            f"step {step}/{self._last_step}  loss {sums[0] / self._steps / self._rank.group.size():.6f}  "
            f"gradient norm {norm:.3f}  busiest expert {imbalance(loads):.2f} x mean  "
            f"{sums[1] / (time.perf_counter() - self._start):,.0f} tokens/s"
        )
        self.restart()


def _losses(task: Task, model: Any, part: MicroBatch, rank: Rank) -> tuple[Tensor, Tensor | float]:
    """The weighted language loss, and the auxiliary loss."""
    if part.attention_mask is not None:
        model = functools.partial(model, attention_mask=part.attention_mask)
    with torch.autocast(rank.device.type, torch.bfloat16, enabled=rank.dtype == torch.bfloat16):
        logits, auxiliary = task.predict(model, part.inputs)
    loss = nn.functional.cross_entropy(logits.flatten(0, 1).float(), part.labels.flatten(), ignore_index=IGNORED)
    return part.weight * loss, auxiliary


def _backward(task: Task, model: Any, batch: list[MicroBatch], rank: Rank) -> Tensor:
    """Accumulate the gradients, and return this rank's language loss."""
    total = torch.zeros((), device=rank.device)
    for number, part in enumerate(batch, 1):
        with model.no_sync() if hasattr(model, "no_sync") and number < len(batch) else nullcontext():
            language, auxiliary = _losses(task, model, part, rank)
            # The auxiliary loss is over all tokens, so it does not follow the number of targets.
            (language + auxiliary / len(batch)).backward()
        total += language.detach()
    return total


@torch.no_grad()
def _evaluate(task: Task, model: nn.Module, batch: list[MicroBatch], rank: Rank) -> float:
    total = torch.stack([_losses(task, model.eval(), part, rank)[0] for part in batch]).sum()
    model.train()
    dist.all_reduce(total, group=rank.group)
    return float(total) / rank.group.size()
