"""How even the ranks are with borrowing and under planned placements, on a recorded routing. Needs no GPU.

Each layer is judged on the second half of its tokens, in a simulated run. A placement is planned on the first half.
"""

import argparse
from statistics import mean

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ep_moe import AllToAll, Placement, expert_parallel, plan_placement, simulate


def run(layers: Tensor, placements: list[Placement], borrow: bool) -> tuple[float, float]:
    """The busiest rank's assignments over the mean, and the rows sent for each token; both means over the layers."""

    def on_rank(group: ProcessGroup) -> list[tuple[int, int]]:
        found = []
        for ids, placement in zip(layers.chunk(group.size(), 1)[group.rank()], placements, strict=True):
            transport = AllToAll(placement.num_experts, group, placement=placement, borrow=borrow)
            w13, w2 = (torch.ones(len(transport.local_experts), rows, 1) for rows in (2, 1))
            expert_parallel(torch.ones(len(ids), 1), w13, w2, ids, torch.ones(ids.shape), transport)
            found.append((transport.traffic.computed, transport.traffic.rows))
        return found

    computed, sent = torch.tensor(simulate(on_rank, placements[0].world_size)).permute(2, 1, 0)
    busiest = mean(float(loads.max() / loads.float().mean()) for loads in computed)
    return busiest, int(sent.sum()) / layers[..., 0].numel()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", help="an .npz of expert ids, as arrays [layers, tokens, K]")
    for name, trace in np.load(parser.parse_args().trace).items():
        experts = int(trace.max()) + 1
        past, future = torch.from_numpy(trace).long().chunk(2, 1)
        for ranks in (8, 16):
            contiguous = [Placement.contiguous(experts, ranks)] * len(past)
            cases = {"contiguous": (contiguous, False), "borrowing": (contiguous, True)}
            for spare in (0, ranks):
                planned = [plan_placement(ids.flatten().bincount(minlength=experts), ranks, spare) for ids in past]
                cases[f"planned with {spare} spare slots"] = planned, False
            for how, (placements, borrow) in cases.items():
                peak, rows = run(future, placements, borrow)
                print(f"{name}, {ranks} ranks, {how}: busiest rank {peak:.3f} x the mean, {rows:.2f} rows a token")


if __name__ == "__main__":
    main()
