"""Compare the peaks of `ep-moe plan` with those of the commands that it prints, on random weights and tokens.

On a GPU the measure is `max_memory_allocated`. On a CPU it is the peak of the busiest simulated rank's live tensors.
"""

import argparse
import contextlib
import functools
import gc
import io
import json
import random
import string
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from live_tensors import LiveTensors
from published import SHAPES, random_model
from tokenizers import Tokenizer, models

from ep_moe import cli
from ep_moe.cli import plan as plan_verb
from ep_moe.cli import report
from ep_moe.cli.planning.blueprint import Blueprint
from ep_moe.cli.planning.commands import verb_arguments
from ep_moe.cli.planning.search import choose
from ep_moe.cli.planning.terms import Cluster, Plan
from ep_moe.integrations import transformers as ours
from ep_moe.kernels import torch_ops

TOLERANCE = 0.1
_STEPS = 2  # The optimizer's state is there from the second step on.
# In plain torch, these have temporaries in fp32 that their Triton kernels keep in registers.
_ONE_KERNEL_ON_A_GPU = "swiglu_matmul", "matmul", "swiglu_backward_matmul", "weight_gradient", "sum_rows"


def publish(model: Any, folder: Path) -> None:
    """With a token for each letter, so that a text's length is known."""
    letters = Tokenizer(models.BPE({letter: token for token, letter in enumerate(f"012{string.ascii_letters}")}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters, eos_token="2").save_pretrained(folder)
    model.generation_config.eos_token_id = None  # Every answer then has the planned length.
    model.save_pretrained(folder)


def measured_peak(folder: Path, cluster: Cluster, plan: Plan, on_gpu: bool) -> int:
    """Of the plan's command, with data that fills its batches."""
    workload = plan.workload
    draw = random.Random(0)
    # Each rank gets two batches. However they are sorted, one of several sequences is padded to the full length.
    lengths = [workload.length] * (workload.sequences + 1) + [workload.length - 1] * (workload.sequences - 1)
    texts = ["".join(draw.choices(string.ascii_letters, k=length)) for length in lengths for _ in range(cluster.gpus)]
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        arguments = verb_arguments(str(folder), "data.jsonl", cluster, plan)
        if workload.job == "inference":
            Path("prompts.txt").write_text("\n".join(texts))
            arguments += ["--prompts=prompts.txt"]
        else:
            Path("data.jsonl").write_text("\n".join(json.dumps(dict(text=text)) for text in [*texts, texts[0]]))
            arguments += [f"--steps={_STEPS}"]
        command = functools.partial(_run_quietly, arguments)
        return _peak_on_a_gpu(command) if on_gpu else _peak_on_cpu_ranks(command, cluster.gpus)


def _run_quietly(arguments: list[str], *further: str) -> None:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        cli.main([*arguments, *further, "--traceback"])


def _peak_on_a_gpu(command: Callable[..., None]) -> int:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    command()
    return torch.cuda.max_memory_allocated()


def _peak_on_cpu_ranks(command: Callable[..., None], ranks: int) -> int:
    """It counts from the end of loading, when a GPU would get the model."""
    meters = []
    local = threading.local()
    stock_load = ours.from_pretrained
    stock_simulate = cli.ranks.simulate

    def load(*args: Any, **kwargs: Any) -> Any:
        model = stock_load(*args, **kwargs)
        for weight in model.parameters():  # A weight may be a view of the whole file.
            weight.data = weight.data.clone()
        local.meter = local.stack.enter_context(LiveTensors([*model.parameters(), *model.buffers()]))
        meters.append(local.meter)
        return model

    def on_rank(job: Callable[[Any], int], group: Any) -> int:
        with contextlib.ExitStack() as local.stack:
            return job(group)

    def simulate(job: Callable[[Any], int], *args: Any, **kwargs: Any) -> Any:
        return stock_simulate(functools.partial(on_rank, job), *args, **kwargs)

    def as_one_kernel(operation: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with local.meter.as_one_kernel():
            return operation(*args, **kwargs)

    kernels = {name: functools.partial(as_one_kernel, getattr(torch_ops, name)) for name in _ONE_KERNEL_ON_A_GPU}
    with (
        mock.patch.object(ours, "from_pretrained", load),
        mock.patch.object(cli.ranks, "simulate", simulate),
        mock.patch.multiple(torch_ops, **kernels),
        _choosing_as_on_a_gpu(),
    ):
        command("--device=cpu", "--dtype=bf16", f"--ranks={ranks}")
    return max(meter.peak_bytes for meter in meters)


@contextlib.contextmanager
def _choosing_as_on_a_gpu() -> Iterator[None]:
    """There, AdamW updates all weights at once, decoding has a static cache, and an export takes the CPU's memory."""
    replacements = {
        "torch.optim.AdamW": functools.partial(torch.optim.AdamW, foreach=True),
        "ep_moe.integrations.transformers.decoding.has_graphs": lambda device: True,
        "ep_moe.integrations.transformers.decoding.capture": lambda step, device: step,
        "ep_moe.integrations.transformers.decoding.capture_unsupported_reason": lambda shards: None,
        "ep_moe.cli.training.results.export": lambda *arguments: None,
    }
    with contextlib.ExitStack() as stack:
        for name, replacement in replacements.items():
            stack.enter_context(mock.patch(name, replacement))
        yield


def compare(folder: Path, options: list[str], on_gpu: bool) -> Iterator[tuple[Plan, int | None]]:
    """Each job's plan for those `options` of `ep-moe plan`, and the measured peak if the plan fits."""
    parser = argparse.ArgumentParser(prog="ep-moe plan")
    plan_verb.add_arguments(parser)
    args = parser.parse_args([str(folder), "--gpus=1", *options])
    if on_gpu and args.gpus > 1:
        raise SystemExit("several ranks are measured only with --device cpu")
    cluster = plan_verb.describe_cluster(args)[0]._replace(streams=on_gpu)
    blueprint = Blueprint(args.model)
    for workload in plan_verb.list_workloads(args):
        plan = choose(blueprint, cluster, workload, args.quantize)
        yield plan, measured_peak(folder, cluster, plan, on_gpu) if plan.fits else None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Any other option goes to ep-moe plan.")
    parser.add_argument("--model", choices=SHAPES, action="append", help="default: all")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tiny", action="store_true", help="shrink the models, for a CPU")
    args, options = parser.parse_known_args()
    errors = []
    for name in args.model or SHAPES:
        with tempfile.TemporaryDirectory() as folder:
            publish(random_model(name, args.tiny, args.device), Path(folder))
            for plan, peak in compare(Path(folder), options, on_gpu=args.device == "cuda"):
                planned = f"{name}, {plan.workload.job}, {plan.settings}: planned {report.size(plan.footprint.peak)}"
                if peak is None:
                    print(f"{planned}, which does not fit", flush=True)
                    continue
                errors.append(plan.footprint.peak / peak - 1)
                print(f"{planned}, measured {report.size(peak)}, {errors[-1]:+.1%}", flush=True)
    return int(not errors or max(map(abs, errors)) > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
