"""The whole vLLM engine on layers of Qwen3-30B-A3B with random weights: our experts beside vLLM's own.

python benchmarks/vllm_engine.py
python benchmarks/vllm_engine.py --ranks 2 --experts triton ep_moe

"triton" is vLLM's Triton kernel, and "auto" its own first choice, which on Hopper is FlashInfer's if that is installed.
The engines start side by side, in processes of their own. They then take turns, since both the host and the GPU drift.
A step's device time is the time for which any kernel runs. It leaves out the waits for the engine's work on the host.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import zlib
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from transformers import Qwen3MoeConfig

EXPERTS = "triton", "auto", "ep_moe"
BATCHES = 1, 16, 128
PROMPT_LENGTH = 256
DEVICE_REPEATS = 3  # A profile takes long to read, and device times vary little.
CACHE_BYTES = 2**30
VOCABULARY = 8192  # The real one would make the output layer weigh more than it does among 48 layers.


def write_config(folder: Path, args: argparse.Namespace) -> None:
    Qwen3MoeConfig(
        architectures=["Qwen3MoeForCausalLM"],
        dtype="bfloat16",
        vocab_size=VOCABULARY,
        hidden_size=2048,
        head_dim=128,
        num_attention_heads=32,
        num_key_value_heads=4,
        num_hidden_layers=args.layers,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        norm_topk_prob=True,
    ).save_pretrained(folder)


def fill_weights(model: torch.nn.Module) -> None:
    """vLLM's dummy weights are so small that all tokens would take the same experts."""
    for name, weight in model.named_parameters():
        generator = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
        if weight.dim() == 1:
            weight.data.fill_(1)
        else:
            weight.data.normal_(std=1 if "embed" in name else weight.shape[-1] ** -0.5, generator=generator)


class Request(NamedTuple):
    batch: int
    length: int
    tokens: int
    times_the_device: bool = False


class Reply(NamedTuple):
    seconds: float
    logprobs: list[float | None]


def busy_seconds(profile: torch.profiler.profile) -> float:
    """Kernels may overlap, so their times do not simply add up."""
    kernels = (event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA)
    spans = [(event.time_range.start, event.time_range.end) for event in kernels if not event.is_user_annotation]
    microseconds = 0.0
    counted_until = 0.0
    for start, end in sorted(spans):
        microseconds += max(end - max(start, counted_until), 0)
        counted_until = max(counted_until, end)
    return microseconds / 1e6


def serve(experts: str, rank: int, folder: Path, args: argparse.Namespace, parent: Connection) -> None:
    """One rank of an engine. It answers the parent's requests until it is killed."""
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # vLLM logs to the standard output.
    os.environ.update(EP_MOE_VLLM=str(int(experts == "ep_moe")), VLLM_ENABLE_V1_MULTIPROCESSING="0")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(args.ranks))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    import vllm
    from vllm.platforms import current_platform

    if torch.cuda.is_available():
        torch.cuda.set_device(rank)
    store = f"file://{folder}/{experts}.store"  # torch's default store would listen on every interface.
    dist.init_process_group(current_platform.dist_backend, store, rank=rank, world_size=args.ranks)
    graphs = dict(cudagraph_capture_sizes=list(BATCHES))
    if not args.compile:
        graphs |= dict(mode=0, cudagraph_mode="FULL_DECODE_ONLY")
    kernels = dict(moe_backend="triton" if experts == "triton" else "auto")
    if experts != "auto":  # Only FlashInfer's kernels need these.
        kernels |= dict(enable_flashinfer_autotune=False, enable_cutedsl_warmup=False, enable_jit_warmup=False)
    engine = vllm.LLM(
        str(folder),
        load_format="dummy",
        skip_tokenizer_init=True,
        distributed_executor_backend="external_launcher",
        data_parallel_size=args.ranks,
        enable_expert_parallel=args.ranks > 1,
        max_model_len=PROMPT_LENGTH + args.steps + 2,
        max_num_seqs=max(BATCHES),
        max_num_batched_tokens=args.prefill,
        enable_prefix_caching=False,
        gpu_memory_utilization=0.15,
        kv_cache_memory_bytes=CACHE_BYTES,
        compilation_config=graphs,
        kernel_config=kernels,
    )
    engine.apply_model(fill_weights)
    generator = torch.Generator().manual_seed(rank)
    while True:
        (batch, length, tokens, times_the_device), options = parent.recv()
        prompts = torch.randint(VOCABULARY, (batch, length), generator=generator).tolist()
        sampling = vllm.SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, **options)
        inputs = [dict(prompt_token_ids=prompt) for prompt in prompts]
        if times_the_device:
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
                results = engine.generate(inputs, sampling, use_tqdm=False)
                torch.cuda.synchronize()
            seconds = busy_seconds(profile)
        else:
            start = time.perf_counter()
            results = engine.generate(inputs, sampling, use_tqdm=False)
            seconds = time.perf_counter() - start
        parent.send(Reply(seconds, [result.outputs[0].cumulative_logprob for result in results]))


class Engine:
    def __init__(self, experts: str, folder: Path, args: argparse.Namespace) -> None:
        spawn = multiprocessing.get_context("spawn")
        self.processes = []
        self.pipes = []
        for rank in range(args.ranks):
            ours, theirs = spawn.Pipe()
            self.processes.append(spawn.Process(target=serve, args=(experts, rank, folder, args, theirs)))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()  # Otherwise a rank's end would go unnoticed.

    def generate(self, request: Request, **options: int) -> Reply:
        """The first rank's. Raises if a rank has ended."""
        for pipe in self.pipes:
            pipe.send((request, options))
        first, *_ = [pipe.recv() for pipe in self.pipes]
        return first

    def stop(self) -> None:
        for process in self.processes:
            process.kill()


def time_steps(engines: dict[str, Engine], args: argparse.Namespace, on_device: bool) -> dict[str, dict[str, float]]:
    """For each kind of step, each engine's median seconds."""

    def medians(request: Request) -> dict[str, float]:
        request = request._replace(times_the_device=on_device)
        turns = range(1 + (DEVICE_REPEATS if on_device else args.repeats))
        _, *rounds = [{name: engine.generate(request).seconds for name, engine in engines.items()} for _ in turns]
        return {name: statistics.median(found[name] for found in rounds) for name in engines}

    seconds = {}
    for batch in args.batches:  # The difference leaves out the prefill and the requests' set-up.
        long = medians(Request(batch, 8, 2 + args.steps))
        short = medians(Request(batch, 8, 2))
        seconds[f"Decoding {batch}"] = {name: (long[name] - short[name]) / args.steps for name in engines}
    seconds[f"Prefill of {args.prefill}"] = medians(Request(args.prefill // PROMPT_LENGTH, PROMPT_LENGTH, 1))
    return seconds


def compare(engines: dict[str, Engine], args: argparse.Namespace) -> None:
    logprobs = {}
    for name, engine in engines.items():
        try:
            logprobs[name] = torch.tensor(engine.generate(Request(16, 8, 1), logprobs=0).logprobs)
        except (EOFError, ConnectionError):
            print(f"The engine with {name} failed, and was not timed")
    if "ep_moe" not in logprobs:
        sys.exit("There are no times of ours to compare with")
    others = [name for name in logprobs if name != "ep_moe"]
    running = {name: engines[name] for name in logprobs}
    # The profiler slows all later launches, so the wall comes first.
    for clock in ("wall", "device") if torch.cuda.is_available() else ("wall",):
        for step, seconds in time_steps(running, args, on_device=clock == "device").items():
            speed_ups = [f"{seconds[name] / seconds['ep_moe']:.3f} over {name}" for name in others]
            print(", ".join([f"{step}, {clock}: {1e3 * seconds['ep_moe']:.3f} ms", *speed_ups]), flush=True)
    for name in others:
        gap = (logprobs["ep_moe"] - logprobs[name]).abs().mean()
        print(f"The logprobs differ from those with {name} by {gap:.4f} on average")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--experts", nargs="+", choices=EXPERTS, default=EXPERTS)
    parser.add_argument("--ranks", type=int, default=1, help="data-parallel ranks, which share out the experts")
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--batches", type=int, nargs="+", choices=BATCHES, default=BATCHES)
    parser.add_argument("--prefill", type=int, default=8192, help="the tokens of the prefill step")
    parser.add_argument("--steps", type=int, default=64, help="decode steps in each timing")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--compile", action="store_true", help="compile the model too, as vLLM does by default")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_config(Path(folder), args)
        engines = {experts: Engine(experts, Path(folder), args) for experts in args.experts}
        try:
            compare(engines, args)
        finally:
            for engine in engines.values():
                engine.stop()


if __name__ == "__main__":
    main()
