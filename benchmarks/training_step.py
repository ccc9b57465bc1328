"""Time a whole Trainer step at one rank, with stock transformers and with ep_moe, on random weights and tokens.

A step is the forward, loss, backward, clipping and fused AdamW, in bf16. The padded batch is half padding.
With --vocabulary, the output layer and the loss can be given the share that they have in a model with all its layers.
"""

import argparse
import gc
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
import transformers
from live_tensors import LiveTensors
from published import SHAPES, random_model

from ep_moe.cli import report
from ep_moe.integrations import transformers as ours
from ep_moe.integrations.transformers.loading.world import all_ranks
from ep_moe.layer.model import expert_shards

_WARM_UP_STEPS = 3
_PROFILED_STEPS = 2
_ON_GPU = torch.cuda.is_available()
WAYS = {
    "stock": "transformers' Trainer and grouped_mm",
    "kernels": "transformers' Trainer, and experts_implementation='ep_moe'",
    "ours": "our Trainer, with the experts spread over one rank",
}


class Figures(NamedTuple):
    wall_ms: float
    device_ms: float | None  # This sums the kernels' and copies' times, if they were profiled.
    peak_bytes: int
    loss: float
    assignments: int | None  # The experts ran these in each layer and step. Only a transport counts them.


class Stopwatch(transformers.TrainerCallback):
    """It times `steps` steps in a row with no sync between them, and then meters a few more."""

    def __init__(self, steps: int, profiles: bool) -> None:
        self.steps = steps
        self.profiles = profiles
        self.total_steps = _WARM_UP_STEPS + steps + _PROFILED_STEPS
        self.profiling = ExitStack()

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any, optimizer: Any, **_: Any) -> None:
        if state.global_step == _WARM_UP_STEPS:
            self.start = _clock()
        elif state.global_step == _WARM_UP_STEPS + self.steps:
            self.wall_ms = 1e3 * (_clock() - self.start) / self.steps
            moments = (tensor for entry in optimizer.state.values() for tensor in entry.values())
            if _ON_GPU:
                torch.cuda.reset_peak_memory_stats()
            else:
                self.meter = self.profiling.enter_context(LiveTensors([*model.parameters(), *moments]))
            if self.profiles:
                profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True)
                self.meter = self.profiling.enter_context(profile)
        elif state.global_step == self.total_steps:
            _clock()
            self.profiling.close()

    def device_ms(self) -> float | None:
        if not self.profiles:
            return None
        events = (event for event in self.meter.events() if event.device_type == torch.autograd.DeviceType.CUDA)
        # An annotation, such as the optimizer's or NCCL's, spans kernels that are listed too.
        spans = (event.time_range.elapsed_us() for event in events if not event.is_user_annotation)
        return sum(spans) / 1e3 / _PROFILED_STEPS

    def peak_bytes(self) -> int:
        return torch.cuda.max_memory_allocated() if _ON_GPU else self.meter.peak_bytes


def _clock() -> float:
    if _ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def samples(count: int, length: int, is_padded: bool, vocabulary: int) -> Iterator[dict[str, torch.Tensor]]:
    """Padded ones have a quarter or three quarters of `length`, in turn."""
    generator = torch.Generator().manual_seed(0)
    for number in range(count):
        real_length = length * (1 + number % 2 * 2) // 4 if is_padded else length
        mask = torch.arange(length) < real_length
        tokens = torch.randint(vocabulary, (length,), generator=generator) * mask
        yield dict(input_ids=tokens, attention_mask=mask.long(), labels=tokens.masked_fill(~mask, -100))


def measure(way: str, sequences: int, is_padded: bool, args: argparse.Namespace, profiles: bool = False) -> Figures:
    gc.collect()
    implementation = "ep_moe" if way == "kernels" else "grouped_mm"
    model = random_model(
        args.model, args.tiny, "cuda" if _ON_GPU else "cpu", args.vocabulary, experts_implementation=implementation
    )
    if way == "ours":
        ours.parallelize(model, all_ranks())
    stopwatch = Stopwatch(1 if profiles else args.steps, profiles)
    data = list(samples(sequences * stopwatch.total_steps, args.length, is_padded, model.config.vocab_size))
    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=sequences,
            num_train_epochs=1,
            train_sampling_strategy="sequential",
            learning_rate=1e-5,
            optim="adamw_torch_fused",
            bf16=True,
            use_cpu=not _ON_GPU,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        kind = ours.Trainer if way == "ours" else transformers.Trainer
        trainer = kind(model, settings, train_dataset=data, callbacks=[stopwatch])
        trainer.remove_callback(transformers.PrinterCallback)
        loss = trainer.train().training_loss
    computed = [shard.transport.traffic.computed for shard in expert_shards(model).values()]
    assignments = sum(computed) // len(computed) // stopwatch.total_steps if computed else None
    return Figures(stopwatch.wall_ms, stopwatch.device_ms(), stopwatch.peak_bytes(), loss, assignments)


def take_turns(sequences: int, is_padded: bool, args: argparse.Namespace) -> dict[str, Figures]:
    """The host drifts, so each way gets the figures of its median round."""
    rounds = [{way: measure(way, sequences, is_padded, args) for way in WAYS} for _ in range(args.rounds)]
    return {way: sorted(found[way] for found in rounds)[args.rounds // 2] for way in WAYS}


def print_table(results: dict[str, Figures], sequences: int, is_padded: bool, args: argparse.Namespace) -> None:
    stock = results["stock"]
    rows = []
    for way, figures in results.items():
        wall = f"{figures.wall_ms:.1f}", f"{stock.wall_ms / figures.wall_ms:.2f}"
        device = (f"{figures.device_ms:.1f}", f"{stock.device_ms / figures.device_ms:.2f}") if _ON_GPU else ("-", "-")
        peak = report.size(figures.peak_bytes)
        rows.append([way, *wall, *device, peak, f"{figures.loss:.4f}", figures.assignments or "-"])
    print(f"\n{sequences} x {args.length} tokens{', half of them padding' * is_padded}")
    header = ["", "wall ms", "speed-up", "device ms", "speed-up", "peak", "mean loss", "assignments per layer"]
    print(report.table(header, rows), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=SHAPES, default="qwen3-30b-a3b")
    parser.add_argument("--length", type=int, default=2048, help="tokens of a sequence")
    parser.add_argument("--batch", type=int, default=8, help="sequences of the large batch, and of the padded one")
    parser.add_argument("--vocabulary", type=int, help="default: the model's own")
    parser.add_argument("--steps", type=int, default=20, help="timed steps")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tiny", action="store_true", help="shrink the model, for a CPU")
    args = parser.parse_args()
    print("\n".join(f"{way}: {meaning}" for way, meaning in WAYS.items()))
    batches = (1, False), (args.batch, False), (args.batch, True)
    # The profiler slows all later launches, so the wall comes first.
    timed = {batch: take_turns(*batch, args) for batch in batches}
    for batch, results in timed.items():
        for way in WAYS if _ON_GPU else ():
            results[way] = results[way]._replace(device_ms=measure(way, *batch, args, profiles=True).device_ms)
        print_table(results, *batch, args)


if __name__ == "__main__":
    main()
