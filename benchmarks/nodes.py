"""The rows and bytes that cross between nodes under DeepSeek-V3's router, and the time that predicts. Needs no GPU.

Simulated ranks send narrow rows, which are counted at the model's width. Headers and records are counted as sent.
"""

import argparse
import functools
from collections import Counter
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from ep_moe import AllToAll, Phases, RouterConfig, TwoLevelAllToAll, simulate
from ep_moe.kernels import torch_ops
from ep_moe.transport import Transport

EXPERTS, TOP_K, ROW_BYTES, RANKS_PER_NODE = 256, 8, 2 * 7168, 8
ROUTER = RouterConfig("sigmoid", num_groups=8, top_groups=4)
NETWORK, NVLINK = 50e9, 370e9  # bytes a second, for each GPU


def choose_experts(rank: int, tokens: int) -> Tensor:
    logits = torch.randn(tokens, EXPERTS, generator=torch.Generator().manual_seed(rank))
    return torch_ops.route(logits, None, ROUTER, TOP_K)[0]


def needed(ids: Tensor, places: int) -> Tensor:
    """`[T, places]`: whether a token has an expert in each of so many equal blocks."""
    return torch.zeros(len(ids), places, dtype=torch.bool).scatter_(1, ids.long() * places // EXPERTS, True)


def crossing(kind: Callable[..., Transport], ids: list[Tensor]) -> Counter[str]:
    """The rows, and the other bytes, that one forward hands to its collectives for other nodes."""
    totals, collective = [Counter[str]() for _ in ids], dist.all_to_all_single

    def counting(received: Tensor, items: Tensor, receive: Any = None, send: Any = None, *, group: Any, **rest: Any):
        splits, first = send or [len(items) // len(ids)] * len(ids), group.rank() // RANKS_PER_NODE * RANKS_PER_NODE
        count = len(items) - sum(splits[first : first + RANKS_PER_NODE])
        is_rows = items.dtype == torch.bfloat16
        totals[group.rank()].update(
            dict(rows=count) if is_rows else dict(other=count * items.shape[1] * items.itemsize)
        )
        return collective(received, items, receive, send, group=group, **rest)

    def on_rank(group: dist.ProcessGroup) -> None:
        transport, mine = kind(EXPERTS, group), ids[group.rank()]
        x = torch.ones(len(mine), 2, dtype=torch.bfloat16)
        w13 = x.new_empty(len(transport.local_experts), 2, 2)  # the experts never run
        phases = Phases(x, w13, w13[:, :1].mT, mine, torch.ones(mine.shape), transport)
        phases.combine(phases.dispatch().wait()).wait()

    with mock.patch.object(dist, "all_to_all_single", counting):
        simulate(on_rank, len(ids))
    return sum(totals, Counter[str]())


def counted(ranks: int, tokens: int) -> str:
    ids, nodes = [choose_experts(rank, tokens) for rank in range(ranks)], ranks // RANKS_PER_NODE
    wanted = [needed(mine, nodes) for mine in ids]
    least = 2 * sum(int(w.sum() - w[:, rank // RANKS_PER_NODE].sum()) for rank, w in enumerate(wanted))
    kinds = AllToAll, functools.partial(TwoLevelAllToAll, ranks_per_node=RANKS_PER_NODE)
    direct, relayed = (crossing(kind, ids) for kind in kinds)
    rows = " | ".join(f"{count / (2 * ranks * tokens):.3f}" for count in (direct["rows"], relayed["rows"], least))
    return f"| {ranks} | {rows} | {(relayed['rows'] + relayed['other'] / ROW_BYTES) / least:.4f} |"


def predicted(ranks: int, tokens: int) -> str:
    """`AllToAll` uses both links at once, and the two levels follow each other."""
    ids, nodes = choose_experts(0, tokens), ranks // RANKS_PER_NODE
    to_ranks, to_nodes = (2 * ROW_BYTES * int(needed(ids, places).sum()) for places in (ranks, nodes))
    remote, elsewhere = 1 - 1 / nodes, 1 - 1 / RANKS_PER_NODE
    direct = max(to_ranks * remote / NETWORK, to_ranks * elsewhere / nodes / NVLINK)
    return (
        f"| {ranks} | {direct * 1e3:.1f} | {(to_nodes * remote / NETWORK + to_ranks * elsewhere / NVLINK) * 1e3:.1f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4096, help="on each rank")
    parser.add_argument("--ranks", type=int, nargs="*", default=[16, 32, 64], help="to simulate")
    args = parser.parse_args()
    print("| Ranks | AllToAll, rows a token | TwoLevelAllToAll | The least possible | Its bytes over the least |")
    for ranks in args.ranks:
        print(counted(ranks, args.tokens), flush=True)
    print("\n| Ranks | AllToAll, predicted ms | TwoLevelAllToAll |")
    for ranks in (16, 32, 64, 128, 256):
        print(predicted(ranks, args.tokens))


if __name__ == "__main__":
    main()
