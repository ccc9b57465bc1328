"""What an uneven load costs an eager training step, with and without borrowing, on the model in `one_rank`.

The step and the layer's cost are those of `step.py`. Each time is given over that under even routing with no borrowing.
Every expert of the first rank is equally hot, unless the routing comes from a trace.

python benchmarks/borrowing.py [MODEL:TOKENS[:FORMAT] ...]     With a format, adapters train on frozen experts in it.
python benchmarks/borrowing.py granite:8192 --trace TRACE
"""

import argparse
import functools
import statistics
from collections import Counter
from unittest import mock

import mirror
import step
import torch
import torch.distributed as dist
import waves
from measure import Shape, device_ms, wall_ms
from mirror import RANKS
from one_rank import OneRank
from torch import Tensor

from ep_moe import LoraWeight, expert_parallel, fused_experts
from ep_moe.formats import FORMATS
from ep_moe.transport.borrowing import rule

CASES = "qwen3-235b:8192", "qwen3-30b:8192:mxfp4", "qwen3-30b:8192"
LORA_RANK = 16
DECODED_TOKENS = 16
BASELINE = "even, borrow=False"


def skewed_routings(shape: Shape, imbalance: float) -> Tensor:
    """Every rank's ids. The first rank's experts get `imbalance` times the mean load."""
    logits = torch.randn(RANKS, shape.tokens, shape.experts, device="cuda")
    is_hot = torch.arange(shape.experts, device="cuda") < shape.experts // RANKS
    low = 0.0
    high = 4.0
    for _ in range(16):
        bias = (low + high) / 2
        ids = (logits + bias * is_hot).topk(shape.top_k).indices
        if RANKS * is_hot[ids].float().mean() < imbalance:
            low = bias
        else:
            high = bias
    return ids


def measure(case: str, args: argparse.Namespace) -> None:
    name, tokens, *packing = case.split(":")
    shape = waves.MODELS[name]._replace(tokens=int(tokens))
    blocks = step.Blocks.random(shape, step.HEADS[name], LORA_RANK if packing else 0)
    _, w13, w2, _, _ = blocks.inputs
    if packing:
        w13 = LoraWeight(FORMATS[packing[0]].quantize(w13.detach()), *blocks.adapters[:2])
        w2 = LoraWeight(FORMATS[packing[0]].quantize(w2.detach()), *blocks.adapters[2:])
    even = waves.routings(shape, None)
    uneven = waves.routings(shape, args.trace) if args.trace else skewed_routings(shape, args.imbalance)
    own_ids = even[0] % (shape.experts // RANKS)
    paths: dict[str, step.Experts] = {"limit": lambda x, weights: fused_experts(x, w13, w2, own_ids, weights)}
    loads = {}

    def add_path(label: str, routings: Tensor, rank: int, **options: object) -> OneRank:
        transport = OneRank(shape.experts, routings, rank, **options)
        ids = routings[rank]
        paths[label] = lambda x, weights: expert_parallel(x, w13, w2, ids, weights, transport)
        assert all(gradient.isfinite().all() for gradient in blocks.layer_alone(paths[label])())
        loads[label] = transport.traffic.computed / ids.numel()
        return transport

    add_path(BASELINE, even, 0, borrow=False)
    add_path("even", even, 0)
    add_path("uneven, borrow=False, the busiest rank", uneven, 0, borrow=False)
    for label, options in ("uneven", {}), ("uneven, borrow=True", dict(borrow=True)):
        loans = add_path(f"{label}, the busiest rank", uneven, 0, **options).link.loans
        if loans:
            borrower = Counter(loan.borrower for loan in loans).most_common(1)[0][0]
            add_path(f"{label}, a borrower in {len(loans)} loans", uneven, borrower, **options)
            break

    ms = step.take_turns(blocks, paths, args.rounds)
    experts_ms = step.BLOCKS * device_ms(blocks.layer_alone(paths["limit"]), rounds=5)
    costs = {label: 1 + (ms[label] - ms["limit"]) / experts_ms for label in loads}
    print(f"{case}: the experts alone take {experts_ms:.2f} ms on the device")
    for label, cost in costs.items():
        ratio = cost / costs[BASELINE]
        print(f"  {label}: load {loads[label]:.3f}, {ms[label]:.2f} ms a step, cost {cost:.2f}, {ratio:.3f} of even's")
    if not packing:
        report_decoding(blocks, uneven[:, :DECODED_TOKENS].contiguous(), shape.experts)


@torch.no_grad()
def report_decoding(blocks: step.Blocks, routings: Tensor, experts: int) -> None:
    x, w13, w2, _, weights = blocks.inputs
    arguments = x[:DECODED_TOKENS], w13, w2, routings[0], weights[:DECODED_TOKENS]
    transports = OneRank(experts, routings, 0), OneRank(experts, routings, 0, borrow=False)
    calls = [functools.partial(expert_parallel, *arguments, transport) for transport in transports]
    rounds = [[wall_ms(call, rounds=1) for call in calls] for _ in range(21)]
    ratio = statistics.median(default / plain for default, plain in rounds)
    print(f"  Decoding {DECODED_TOKENS} tokens takes {ratio:.3f} of the time with borrow=False", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--imbalance", type=float, default=1.6, help="the busiest rank's load over the mean")
    parser.add_argument("--trace", help="an .npz of ids [layers, tokens, top_k], of which the median layer is taken")
    parser.add_argument("--rounds", type=int, default=step.ROUNDS)
    args = parser.parse_args()
    mirror.hold_to_nvlinks_rate()
    with (
        mock.patch.object(dist, "all_to_all_single", waves.Link("full-size").all_to_all),
        mock.patch.object(rule, "kind_of", return_value="nvlink"),
    ):
        for case in args.cases:
            measure(case, args)
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
