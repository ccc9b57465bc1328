"""Under torchrun: a step under DDP and FSDP2, then a checkpoint.

usage: torch_hosts.py FOLDER CASE... [ep-moe's options]. A case is a host and its count of expert ranks, such as ddp-2.
"""

import argparse
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parent.parent))
from hosts import CLIP, TOKENS, build, largest_error, loss, make_mesh, one_step, wrap
from jobs import each_case

from ep_moe.cli import ranks
from ep_moe.cli.options import add_rank_arguments
from ep_moe.training import clip_grad_norm_, load_checkpoint, save_checkpoint


def job(rank):
    want = one_step(build("own"))[0]
    for (host, ep), folder in each_case(args.folder, args.cases):
        mesh = make_mesh(rank.group, ep, rank.device.type)
        model, other = (wrap(build("own", mesh.get_group("ep")).to(rank.device), host, mesh) for _ in range(2))
        loss(model, TOKENS.chunk(2)[rank.group.rank()].to(rank.device)).backward()
        clip_grad_norm_(model, CLIP)
        optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.9)
        optimizer.step()
        save_checkpoint(folder, model, optimizer)
        load_checkpoint(folder, other, torch.optim.SGD(other.parameters()))
        error = largest_error(other, want)
        assert error < 1e-5, (host, ep, error)
        if rank.is_first:
            print(f"{host} at EP {ep} on {rank.setting} matches to {error:.0e}")
    return 0


parser = argparse.ArgumentParser()
parser.add_argument("folder")
parser.add_argument("cases", nargs="+")
add_rank_arguments(parser)
args = parser.parse_args([*sys.argv[1:], "--dtype=fp32"])
ranks.run_on_ranks(job, args)
