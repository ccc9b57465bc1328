"""Pipeline 2 by data 2 by tensor 2, with the experts over each stage's 4 ranks, against one process.

usage: torchrun --nproc-per-node 8 three_dimensions.py FOLDER
"""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

sys.path.insert(0, str(Path(__file__).parent.parent))
import hosts

from ep_moe import MoE, MoEConfig, SharedExpertConfig, integrations, reference, training

FOLDER, X = Path(sys.argv[1]), torch.randn(8, 5, 16, generator=torch.Generator().manual_seed(0))


class Block(nn.Module):
    def __init__(self, group):
        super().__init__()
        self.up, self.down = nn.Linear(16, 8), nn.Linear(8, 16)
        self.moe = MoE(MoEConfig(16, 8, 8, 2, expert_bias=True, shared_expert=SharedExpertConfig(8)), group)

    def forward(self, x):
        out = self.moe(self.down(self.up(x).tanh()))
        return x + (out.full_tensor() if hasattr(out, "full_tensor") else out)


class Network(nn.Module):
    def __init__(self, names, group=None):
        super().__init__()
        with torch.device("meta"):
            self.layers = nn.ModuleDict({name: Block(group) for name in names})

    def forward(self, x):
        for layer in self.layers.values():
            x = layer(x)
        return x


def ready(model, seed):
    training.initialize(model.to_empty(device="cpu"), seed)
    return model, torch.optim.Adam(model.parameters(), 1e-2, eps=1e-4, foreach=False)


def build_stage(seed):
    model = Network([str(PP.rank())], experts_mesh.get_group("ep"))
    (block,) = model.layers.values()
    tokens = Shard(1) if PP.rank() else Replicate()  # sequence parallelism in one stage, and plain tensor in the other
    plan = dict(up=ColwiseParallel(), down=RowwiseParallel(output_layouts=tokens, use_local_output=False))
    parallelize_module(block, mesh["tp"], plan)
    integrations.fsdp.shard_experts(model, experts_mesh["dp", "ep"])
    fully_shard(model, mesh=mesh["dp"])
    model, optimizer = ready(model, seed)
    stage = PipelineStage(model, PP.rank(), 2, torch.device("cpu"), group=PP)
    return model, optimizer, ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss)


def step(model, optimizer, schedule=None):
    optimizer.zero_grad()
    if schedule is None:
        nn.functional.mse_loss(model(X), X.flip(1)).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    else:
        mine = X.chunk(2)[mesh.get_local_rank("dp")]
        schedule.step(target=mine.flip(1)) if PP.rank() else schedule.step(mine)
        norm = training.clip_grad_norm_(model, 0.01, pipeline_group=PP)
    optimizer.step()
    return norm


def assert_equal(model, plain, tolerance):
    want = {name: tensor for name, tensor in plain.state_dict().items() if f"layers.{PP.rank()}." in name}
    assert hosts.largest_error(model, want) <= tolerance


dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (2, 2, 2), mesh_dim_names=("pp", "dp", "tp"))
experts_mesh = init_device_mesh("cpu", (2, 1, 4), mesh_dim_names=("pp", "dp", "ep"))
PP = mesh.get_group("pp")
whole, staged = ready(Network(["0", "1"]), seed=1), build_stage(seed=1)
assert_equal(staged[0], whole[0], 0)

norm, want = step(*staged), step(*whole)
assert want > 0.02
assert reference.relative_error(norm, want) < 1e-5
assert_equal(staged[0], whole[0], 1e-5)
for call in (lambda: training.clip_grad_norm_(staged[0], 1), lambda: training.save_checkpoint(FOLDER, *staged[:2])):
    with pytest.raises(ValueError, match="one stage of a pipeline, so pass the stages' ranks as pipeline_group"):
        call()

training.save_checkpoint(FOLDER, *staged[:2], pipeline_group=PP)
resumed, unsplit = build_stage(seed=2), ready(Network(["0", "1"]), seed=2)
training.load_checkpoint(FOLDER, *resumed[:2], pipeline_group=PP)
training.load_checkpoint(FOLDER, *unsplit)
for run in (whole, resumed, unsplit):
    step(*run)
assert_equal(resumed[0], whole[0], 1e-5)
assert hosts.largest_error(unsplit[0], whole[0].state_dict()) < 1e-5
print("equals one process", flush=True)
dist.destroy_process_group()
