"""`generate` under CUDA graphs on real NCCL ranks, which may share one GPU. usage: torchrun ... gpu_generation.py"""

import copy
import functools
import logging
import logging.handlers
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from ep_moe import Placement, TransportConfig
from ep_moe.cli.ranks import claim_gpu
from ep_moe.integrations.transformers import generate, parallelize

sys.path.append(str(Path(__file__).parent.parent))
import families
from integrations.transformers.test_generation import GREEDY, PROMPTS, one_by_one

dist.init_process_group("nccl", device_id=claim_gpu(share=True))
log, said = logging.getLogger("ep_moe"), logging.handlers.BufferingHandler(100)
log.setLevel(logging.INFO)
log.addHandler(said)
torch.manual_seed(0)
plain, mine = families.tiny_model("granitemoe", num_hidden_layers=2).cuda(), PROMPTS[dist.get_rank() * 4 :][:4]
want = one_by_one(plain, mine)
for name, options in (
    ("PeerMemory", {}),
    ("StaticAllToAll", dict(transport=TransportConfig("static", 32))),
    ("PeerMemory", dict(placement=functools.partial(Placement.contiguous, spare_slots=2))),
):
    model = parallelize(copy.deepcopy(plain), dist.group.WORLD, **options)
    assert generate(model, mine, batch_size=3, **GREEDY) == want
    assert dist.get_rank() or said.buffer.pop().getMessage() == f"Each decode step is a CUDA graph, with {name}"
    print("passed\n", end="", flush=True)
dist.destroy_process_group()
