"""Pipeline 2 by data 2 by tensor 2, with the experts over each stage's 4 ranks, against one process.

usage: torchrun --nproc-per-node 8 three_dimensions.py FOLDER [CASE...]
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
from jobs import each_case

from ep_moe import MoE, MoEConfig, SharedExpertConfig, integrations, reference, training

X = torch.randn(8, 5, 16, generator=torch.Generator().manual_seed(0))


class Block(nn.Module):
    def __init__(self, group):
        super().__init__()
        self.up = nn.Linear(16, 8)
        self.down = nn.Linear(8, 16)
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
    # One stage has sequence parallelism, and the other has plain tensor parallelism.
    tokens = Shard(1) if PP.rank() else Replicate()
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
        if PP.rank():
            schedule.step(target=mine.flip(1))
        else:
            schedule.step(mine)
        norm = training.clip_grad_norm_(model, 0.01, pipeline_group=PP)
    optimizer.step()
    return norm


def assert_equal(model, plain, tolerance):
    want = {name: tensor for name, tensor in plain.state_dict().items() if f"layers.{PP.rank()}." in name}
    assert hosts.largest_error(model, want) <= tolerance


def build_whole(seed):
    return ready(Network(["0", "1"]), seed)


def first_weights(folder):
    assert_equal(build_stage(seed=1)[0], build_whole(seed=1)[0], 0)


def clipped_step(folder):
    staged = build_stage(seed=1)
    whole = build_whole(seed=1)
    norm = step(*staged)
    want = step(*whole)
    assert want > 0.02
    assert reference.relative_error(norm, want) < 1e-5
    assert_equal(staged[0], whole[0], 1e-5)


def missing_pipeline_group(folder):
    model, optimizer, schedule = build_stage(seed=1)
    step(model, optimizer, schedule)
    message = "one stage of a pipeline, so pass the stages' ranks as pipeline_group"
    with pytest.raises(ValueError, match=message):
        training.clip_grad_norm_(model, 1)
    with pytest.raises(ValueError, match=message):
        training.save_checkpoint(folder, model, optimizer)


def resumed_step(folder):
    """The checkpoint loads into stages, and into the whole model."""
    staged = build_stage(seed=1)
    whole = build_whole(seed=1)
    step(*staged)
    step(*whole)
    training.save_checkpoint(folder, *staged[:2], pipeline_group=PP)
    resumed = build_stage(seed=2)
    unsplit = build_whole(seed=2)
    training.load_checkpoint(folder, *resumed[:2], pipeline_group=PP)
    training.load_checkpoint(folder, *unsplit)
    for run in (whole, resumed, unsplit):
        step(*run)
    assert_equal(resumed[0], whole[0], 1e-5)
    assert hosts.largest_error(unsplit[0], whole[0].state_dict()) < 1e-5


CASES = {case.__name__: case for case in (first_weights, clipped_step, missing_pipeline_group, resumed_step)}

dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (2, 2, 2), mesh_dim_names=("pp", "dp", "tp"))
experts_mesh = init_device_mesh("cpu", (2, 1, 4), mesh_dim_names=("pp", "dp", "ep"))
PP = mesh.get_group("pp")
for (name,), folder in each_case(sys.argv[1], sys.argv[2:] or CASES):
    CASES[name](folder)
    if dist.get_rank() == 0:
        print(f"{name} passed", flush=True)
dist.destroy_process_group()
