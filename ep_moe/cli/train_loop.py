"""One rank of `ep-moe train`, and the worked example of a training loop."""

import argparse
import functools
import signal
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.utils.checkpoint import checkpoint

from ep_moe import integrations
from ep_moe.cli import resuming, train_models
from ep_moe.cli.batches import IGNORED, Examples, MicroBatch, Windows, seed_of
from ep_moe.cli.corpus import Corpus
from ep_moe.cli.ranks import Rank
from ep_moe.cli.train_models import Task
from ep_moe.config import MoEConfig
from ep_moe.layer.moe import MoE
from ep_moe.training import clip_grad_norm_, load_checkpoint, rebalance, save_checkpoint
from ep_moe.training.load import LoadMeter, write_record
from ep_moe.training.ranks import Ranks

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer


class Job(NamedTuple):
    config: MoEConfig | Mapping[str, object]  # a layer's, or a pretrained model's config.json
    tokenizer: "Tokenizer | None"
    corpus: Corpus
    batches: Windows | Examples
    is_terminated: threading.Event


def train(job: Job, args: argparse.Namespace, rank: Rank) -> int:
    mesh, run, ranks = _mesh(args, rank), resuming.describe(job.config, job.corpus, args, rank), Ranks(rank.group)
    first_run = ranks.on_first(lambda: run)
    ranks.on_each(lambda: resuming.require_same(run, first_run, "the options or files differ from rank 0's"))
    with ExitStack() as stack:
        if args.checkpoint:
            ranks.on_first(lambda: stack.enter_context(resuming.holding(args.checkpoint, args.resume, run)))
        return _train(job, run, mesh, args, rank)


def _train(job: Job, run: dict[str, object], mesh: DeviceMesh, args: argparse.Namespace, rank: Rank) -> int:
    say = functools.partial(print, flush=True) if rank.is_first else lambda _: None
    say(f"Training {args.config} on {rank.setting}, with the experts over {mesh.size(1)}")
    torch.manual_seed(args.seed)
    if isinstance(job.config, MoEConfig):
        task = train_models.from_scratch(job.config, args, rank, mesh.get_group("ep"))
    else:
        task = train_models.pretrained(job.tokenizer, args, rank, mesh.get_group("ep"))
    model, meter = _distribute(task, mesh, args).train(), _Loads(LoadMeter(task.layers), rank)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], weight_decay=0.0)
    stored, adapter_only = (args.checkpoint, model, optimizer), bool(args.lora)
    step = reported = load_checkpoint(*stored, trainable_only=adapter_only)["step"] if args.resume else 0
    if args.resume:
        say(f"Resumed {args.checkpoint} after step {step}")
    if step >= args.steps:
        say(f"Nothing is left to train: --steps {args.steps} counts from the start of the first run")

    def report_held_out() -> None:
        if held_out := job.batches.held_out(rank):
            with meter.paused():
                say(f"step {step}/{args.steps}  held-out loss {_evaluate(task, model, held_out, rank):.6f}")

    report_held_out()
    sums, since = torch.zeros(2, device=rank.device), time.perf_counter()  # of losses and of tokens
    while step < args.steps:
        step += 1
        optimizer.param_groups[0]["lr"] = args.lr * min(step / args.warmup, 1)
        torch.manual_seed((seed_of(args.seed, step) * 4099 + rank.group.rank()) % 2**64)  # so that dropout resumes too
        batch = job.batches.of_step(step, rank)
        sums[0] += _backward(task, model, batch, rank)
        sums[1] += sum(part.inputs.numel() for part in batch)
        norm = clip_grad_norm_(model, args.clip)
        if not norm.isfinite():
            raise RuntimeError(f"the gradient of step {step} is not finite; try a lower --lr")
        optimizer.step()
        optimizer.zero_grad()
        for layer in model.modules():
            if isinstance(layer, MoE) and layer.config.router.selection_bias:
                layer.update_selection_bias(group=rank.group)

        if step % args.log_every == 0 or step == args.steps:
            dist.all_reduce(sums, group=rank.group)
            steps, loads = step - reported, meter.since("report").values()
            busiest = sum(load.max() / load.float().mean() for load in loads) / len(loads)
            say(
                f"step {step}/{args.steps}  loss {sums[0] / steps / rank.group.size():.6f}  gradient norm {norm:.3f}  "
                f"busiest expert {busiest:.2f} x mean  "
                f"{sums[1] / (time.perf_counter() - since):,.0f} tokens/s"
            )
            sums, reported, since = sums.zero_(), step, time.perf_counter()
            if args.record_load:
                Ranks(rank.group).on_first(lambda: write_record(args.record_load, meter.total))
        if step % args.eval_every == 0 or step == args.steps:
            report_held_out()
        if args.rebalance_every and step % args.rebalance_every == 0 and step < args.steps:
            moved = rebalance(task.layers, meter.since("rebalancing"), optimizer, group=rank.group)
            if moved:
                say(f"Moved {moved} expert{'s' * (moved > 1)} after step {step}")
        must_stop = args.checkpoint and step < args.steps and _on_any_rank(job.is_terminated.is_set(), rank)
        if must_stop or (args.checkpoint and (step % args.save_every == 0 or step == args.steps)):
            save_checkpoint(*stored, extra={"step": step, "run": run}, trainable_only=adapter_only)
            say(f"Saved {args.checkpoint}")
        if must_stop:
            say(f"Stopped by SIGTERM after step {step}; pass --resume to go on")
            return 128 + signal.SIGTERM
    if args.export and task.export:
        task.export(args.export)
        say(f"Exported {args.export}")
    return 0


class _Loads:
    """One meter for readers that come at different intervals."""

    def __init__(self, meter: LoadMeter, rank: Rank) -> None:
        self._meter, self._group = meter, rank.group
        self.total: dict[str, Tensor] = {}  # up to the latest reading
        self._seen: dict[str, dict[str, Tensor]] = {}

    @contextmanager
    def paused(self) -> Iterator[None]:
        """A collective."""
        self._read()
        yield
        self._meter.take(self._group)

    def _read(self) -> None:
        self.total = {name: load + self.total.get(name, 0) for name, load in self._meter.take(self._group).items()}

    def since(self, reader: str) -> dict[str, Tensor]:
        """A collective."""
        self._read()
        before, self._seen[reader] = self._seen.get(reader, {}), self.total
        return {name: load - before.get(name, 0) for name, load in self.total.items()}


def _on_any_rank(flag: bool, rank: Rank) -> bool:
    dist.all_reduce(count := torch.tensor(int(flag), device=rank.device), group=rank.group)
    return bool(count)


def _mesh(args: argparse.Namespace, rank: Rank) -> DeviceMesh:
    size = rank.group.size()
    ep = args.ep or size
    if size % ep:
        raise ValueError(f"--ep {ep} must divide the {size} ranks")
    if args.batch % (size * args.accumulate):
        raise ValueError(f"--batch {args.batch} must be a multiple of {size} ranks x {args.accumulate} micro-batches")
    return init_device_mesh(rank.device.type, (size // ep, ep), mesh_dim_names=("dp", "ep"))


def _distribute(task: Task, mesh: DeviceMesh, args: argparse.Namespace) -> nn.Module:
    if args.train_last:
        if args.train_last > len(task.blocks):
            raise ValueError(f"--train-last {args.train_last} exceeds the model's {len(task.blocks)} layers")
        task.model.requires_grad_(False)
        for parameter in task.blocks[-args.train_last :].parameters():
            parameter.requires_grad_(parameter.is_floating_point())  # packed experts stay frozen
    for block in task.blocks if args.recompute else ():
        vars(block)["forward"] = functools.partial(checkpoint, block.forward, use_reentrant=False)
    if not args.fsdp:
        return integrations.ddp.DistributedDataParallel(task.model, mesh)
    from torch.distributed.fsdp import fully_shard

    integrations.fsdp.shard_experts(task.model, mesh)
    all_ranks = init_device_mesh(mesh.device_type, (mesh.size(),))
    for part in (*task.blocks, task.model):
        fully_shard(part, mesh=all_ranks)
    return task.model


def _losses(task: Task, model: nn.Module, part: MicroBatch, rank: Rank) -> tuple[Tensor, Tensor]:
    """The language loss and the whole loss, both weighted."""
    with torch.autocast(rank.device.type, torch.bfloat16, enabled=rank.dtype == torch.bfloat16):
        logits, auxiliary = task.predict(model, part.inputs)
    loss = nn.functional.cross_entropy(logits.flatten(0, 1).float(), part.labels.flatten(), ignore_index=IGNORED)
    return part.weight * loss.detach(), part.weight * (loss + auxiliary)


def _backward(task: Task, model: Any, batch: list[MicroBatch], rank: Rank) -> Tensor:
    """Accumulate the gradients, and return this rank's language loss."""
    total = torch.zeros((), device=rank.device)
    for number, part in enumerate(batch, 1):
        with model.no_sync() if hasattr(model, "no_sync") and number < len(batch) else nullcontext():
            language, whole = _losses(task, model, part, rank)
            whole.backward()
        total += language
    return total


@torch.no_grad()
def _evaluate(task: Task, model: nn.Module, batch: list[MicroBatch], rank: Rank) -> float:
    total = torch.stack([_losses(task, model.eval(), part, rank)[0] for part in batch]).sum()
    model.train()
    dist.all_reduce(total, group=rank.group)
    return float(total) / rank.group.size()
