"""How even the ranks are under planned placements, on a recorded routing. Needs no GPU.

Each layer is planned on the first half of its tokens, and judged on the second, in a simulated run.
"""

import argparse
from statistics import mean

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ep_moe import AllToAll, Placement, expert_parallel, plan_placement, simulate


def run(layers: Tensor, placements: list[Placement]) -> tuple[float, float]:
    """The busiest rank's assignments over the mean, and the rows sent for each token; both means over the layers."""

    def on_rank(group: ProcessGroup) -> list[tuple[int, int]]:
        found = []
        for ids, placement in zip(layers.chunk(group.size(), 1)[group.rank()], placements, strict=True):
            transport, arrived = AllToAll(placement.num_experts, group, placement=placement), []
            w13, w2 = (torch.ones(len(transport.local_experts), rows, 1) for rows in (2, 1))

            def count(outputs: Tensor, _: Tensor, arrived: list[int] = arrived) -> Tensor:
                arrived.append(len(outputs))
                return outputs

            expert_parallel(torch.ones(len(ids), 1), w13, w2, ids, torch.ones(ids.shape), transport, post_expert=count)
            found.append((arrived[0], transport.traffic.rows))
        return found

    computed, sent = torch.tensor(simulate(on_rank, placements[0].world_size)).permute(2, 1, 0)
    for ids, placement, loads in zip(layers, placements, computed, strict=True):
        assert torch.equal(loads, placement.rank_loads(ids.flatten().bincount(minlength=placement.num_experts)))
    return mean(float(loads.max() / loads.float().mean()) for loads in computed), int(sent.sum()) / layers[
        ..., 0
    ].numel()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", help="an .npz of expert ids, as arrays [layers, tokens, K]")
    for name, trace in np.load(parser.parse_args().trace).items():
        experts, (past, future) = int(trace.max()) + 1, torch.from_numpy(trace).long().chunk(2, 1)
        for ranks, spare in ((8, None), (8, 0), (8, 8), (16, None), (16, 16)):
            if spare is None:
                placements = [Placement.contiguous(experts, ranks)] * len(past)
            else:
                placements = [plan_placement(ids.flatten().bincount(minlength=experts), ranks, spare) for ids in past]
            peak, rows = run(future, placements)
            how = "contiguous" if spare is None else f"planned with {spare} spare slots"
            print(f"{name}, {ranks} ranks, {how}: busiest rank {peak:.3f} x the mean, {rows:.2f} rows a token")


if __name__ == "__main__":
    main()
