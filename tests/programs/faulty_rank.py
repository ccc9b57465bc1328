"""Under torchrun: rank 1 raises or is killed between forward and backward. usage: faulty_rank.py raise|kill DIR KIND"""

import argparse
import os
import signal
import sys
from pathlib import Path

import torch

from ep_moe import MoE, MoEConfig, TransportConfig
from ep_moe.cli import ranks
from ep_moe.cli.options import add_rank_arguments


def step(rank):
    Path(sys.argv[2], str(os.getpid())).touch()
    out = MoE(MoEConfig(8, 4, 4, 2), rank.group, transport=TransportConfig(sys.argv[3], 5))(torch.randn(5, 8))
    if rank.group.rank() == 1:
        if sys.argv[1] == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        raise ZeroDivisionError("rank 1 broke")
    out.sum().backward()


parser = argparse.ArgumentParser()
add_rank_arguments(parser)
ranks.run_on_ranks(step, parser.parse_args(["--device=cpu", "--timeout=30"]))
