"""The bytes that `AllToAll` hands to its collectives for other ranks, under real routing. Needs no GPU."""

import argparse

import numpy
import torch
import torch.distributed as dist

from ep_moe import AllToAll, Phases, simulate

HIDDEN, EXPERTS = 1024, 32  # Granite 3.1 1B-A400M's


def forward_bytes(layers: torch.Tensor, ranks: int, fp8: bool) -> tuple[int, int]:
    """For all ranks and layers: the whole forward's, and of those the combine's."""
    calls: list[list[int]] = [[] for _ in range(ranks)]
    collective = dist.all_to_all_single

    def counting(received, items, receive=None, send=None, *, group, **options):
        staying = send[group.rank()] if send else len(items) // ranks
        calls[group.rank()].append((len(items) - staying) * items.shape[1] * items.itemsize)
        return collective(received, items, receive, send, group=group, **options)

    def on_rank(group: dist.ProcessGroup) -> None:
        transport, x = AllToAll(EXPERTS, group, fp8=fp8), torch.ones(layers.shape[1] // ranks, HIDDEN).bfloat16()
        w13 = x.new_empty(len(transport.local_experts), 2, HIDDEN)  # the experts never run
        for ids in layers.chunk(ranks, dim=1)[group.rank()]:
            phases = Phases(x, w13, w13[:, :1].mT, ids, torch.ones(ids.shape), transport)
            phases.combine(phases.dispatch().wait()).wait()

    dist.all_to_all_single = counting
    try:
        simulate(on_rank, ranks)
    finally:
        dist.all_to_all_single = collective
    return sum(map(sum, calls)), sum(sum(mine[3::4]) for mine in calls)  # header, records, dispatch, combine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", help="an .npz of Granite's expert ids, as arrays [layers, tokens, 8]")
    layers = torch.cat([torch.from_numpy(part) for part in numpy.load(parser.parse_args().trace).values()]).long()
    for ranks in (2, 4, 8):
        source = torch.arange(layers.shape[1])[:, None] * ranks // layers.shape[1]
        row_for_each_assignment = int((layers // (EXPERTS // ranks) != source).sum()) * 2 * HIDDEN
        (total, combine), (total_in_fp8, _) = (forward_bytes(layers, ranks, fp8) for fp8 in (False, True))
        print(
            f"{ranks} ranks, against a row for each assignment: "
            f"dispatch with its headers and records {(total - combine) / row_for_each_assignment:.1%}, "
            f"combine {combine / row_for_each_assignment:.1%}; "
            f"fp8 makes the dispatch {(total_in_fp8 - combine) / (total - combine):.1%} as large",
            flush=True,
        )


if __name__ == "__main__":
    main()
