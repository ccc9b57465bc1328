"""The whole vLLM engine on layers of Qwen3-30B-A3B with random weights: our experts beside vLLM's own.

python benchmarks/vllm_engine.py
python benchmarks/vllm_engine.py --ranks 2 --experts triton ep_moe

"triton" is vLLM's Triton kernel, and "auto" its own first choice, which on Hopper is FlashInfer's if that is installed.
Each engine runs in a process of its own, one after another.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import Qwen3MoeConfig

EXPERTS = "triton", "auto", "ep_moe"
BATCHES = 1, 16, 128
PROMPT_LENGTH = 256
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


def measure(args: argparse.Namespace) -> None:
    """Runs one engine. The first rank writes the seconds of each kind of step, and some logprobs to compare."""
    import vllm
    from vllm.platforms import current_platform

    rank = int(os.environ["RANK"])
    if torch.cuda.is_available():
        torch.cuda.set_device(rank)
    store = f"file://{args.folder}/{args.one}.store"  # torch's default store would listen on every interface.
    dist.init_process_group(current_platform.dist_backend, store, rank=rank, world_size=args.ranks)
    graphs = dict(cudagraph_capture_sizes=list(BATCHES))
    if not args.compile:
        graphs |= dict(mode=0, cudagraph_mode="FULL_DECODE_ONLY")
    engine = vllm.LLM(
        str(args.folder),
        load_format="dummy",
        skip_tokenizer_init=True,
        distributed_executor_backend="external_launcher",
        data_parallel_size=args.ranks,
        enable_expert_parallel=args.ranks > 1,
        max_model_len=PROMPT_LENGTH + args.steps + 2,
        max_num_seqs=max(BATCHES),
        max_num_batched_tokens=args.prefill,
        enable_prefix_caching=False,
        gpu_memory_utilization=0.5,
        compilation_config=graphs,
        moe_backend="triton" if args.one == "triton" else "auto",
    )
    engine.apply_model(fill_weights)
    generator = torch.Generator().manual_seed(rank)

    def generate(batch: int, length: int, tokens: int, **options: int) -> tuple[float, list]:
        prompts = torch.randint(VOCABULARY, (batch, length), generator=generator).tolist()
        sampling = vllm.SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, **options)
        start = time.perf_counter()
        results = engine.generate([dict(prompt_token_ids=prompt) for prompt in prompts], sampling, use_tqdm=False)
        return time.perf_counter() - start, [result.outputs[0] for result in results]

    def median_seconds(batch: int, length: int, tokens: int) -> float:
        generate(batch, length, tokens)
        return statistics.median(generate(batch, length, tokens)[0] for _ in range(args.repeats))

    _, completions = generate(16, 8, 1, logprobs=0)
    logprobs = [completion.cumulative_logprob for completion in completions]
    seconds = {}
    for batch in args.batches:  # The difference leaves out the prefill and the requests' set-up.
        decoding = median_seconds(batch, 8, 2 + args.steps) - median_seconds(batch, 8, 2)
        seconds[f"Decoding {batch}"] = decoding / args.steps
    seconds[f"Prefill of {args.prefill}"] = median_seconds(args.prefill // PROMPT_LENGTH, PROMPT_LENGTH, 1)
    if rank == 0:
        (args.folder / f"{args.one}.result").write_text(json.dumps(dict(seconds=seconds, logprobs=logprobs)))


def run_engine(experts: str, ranks: int, folder: Path) -> bool:
    """Starts this program again for each rank. Returns whether all succeeded."""
    command = [sys.executable, *sys.argv, f"--one={experts}", f"--folder={folder}"]
    variables = dict(EP_MOE_VLLM=str(int(experts == "ep_moe")), VLLM_ENABLE_V1_MULTIPROCESSING="0")
    variables |= dict(WORLD_SIZE=str(ranks), MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    places = [dict(RANK=str(rank), LOCAL_RANK=str(rank)) for rank in range(ranks)]
    processes = [subprocess.Popen(command, env=os.environ | variables | place, stdout=sys.stderr) for place in places]
    codes = [process.wait() for process in processes]
    return not any(codes)


def compare(args: argparse.Namespace, folder: Path) -> None:
    write_config(folder, args)
    results = {}
    for experts in args.experts:
        if run_engine(experts, args.ranks, folder):
            results[experts] = json.loads((folder / f"{experts}.result").read_text())
        else:
            print(f"The engine with {experts} failed, and was not timed")
    if "ep_moe" not in results:
        sys.exit("There are no times of ours to compare with")
    ours = results.pop("ep_moe")
    for step, seconds in ours["seconds"].items():
        speed_ups = [f"{theirs['seconds'][step] / seconds:.2f} over {name}" for name, theirs in results.items()]
        print(", ".join([f"{step}: {1e3 * seconds:.3f} ms", *speed_ups]))
    for name, theirs in results.items():
        gap = (torch.tensor(ours["logprobs"]) - torch.tensor(theirs["logprobs"])).abs().mean()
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
    parser.add_argument("--one", choices=EXPERTS, help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.one:
        measure(args)
    else:
        with tempfile.TemporaryDirectory() as folder:
            compare(args, Path(folder))


if __name__ == "__main__":
    main()
