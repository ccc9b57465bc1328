"""Tools as people write and borrow them, none of which knows of experts. Each also runs in one process."""

import copy
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim.swa_utils import AveragedModel

from ep_moe.training import clip_grad_norm_, load_checkpoint, save_checkpoint

RIGHT = None
TOOLS = {}


def tool(moment, outcome):
    """`moment` is "optimizer", "gradients" or "weights". `outcome` is RIGHT, or words of the error."""

    def register(function):
        TOOLS[function.__name__] = moment, outcome, function
        return function

    return register


def is_first():
    return not dist.is_initialized() or dist.get_rank() == 0


def barrier():
    if dist.is_initialized():
        dist.barrier()


def broadcast(tensor, source=0):
    if dist.is_initialized():
        dist.broadcast(tensor, source)


def average(tensor):
    if dist.is_initialized():
        dist.all_reduce(tensor)
        tensor /= dist.get_world_size()


def scramble(run):
    for tensor in (*run.model.parameters(), *(b for name, b in run.model.named_buffers() if "mask" in name)):
        tensor.data.uniform_()


# Broadcasting and averaging


@tool("weights", "made equal")
def broadcast_parameters(run):
    for parameter in run.model.parameters():
        broadcast(parameter.data)


@tool("weights", "made equal")
def broadcast_one_flat_bucket_from_the_last_rank(run):
    bucket = nn.utils.parameters_to_vector(run.model.parameters()).detach()
    broadcast(bucket, dist.get_world_size() - 1 if dist.is_initialized() else 0)
    nn.utils.vector_to_parameters(bucket, run.model.parameters())


@tool("weights", "made equal")
def broadcast_the_state_dict(run):
    for tensor in run.model.state_dict().values():
        broadcast(tensor)


@tool("weights", "made equal")
def average_parameters(run):
    for parameter in run.model.parameters():
        average(parameter.data)


@tool("weights", RIGHT)
def broadcast_dense_parameters(run):
    for name, parameter in run.model.named_parameters():
        if "experts" not in name:
            broadcast(parameter.data)


@tool("gradients", "reduced over ranks that hold different experts")
def average_gradients(run):
    for parameter in run.trained:
        average(parameter.grad)


# Clipping


@tool("gradients", "clip_grad_norm_")
def clip_by_torchs_norm(run):
    nn.utils.clip_grad_norm_(run.trained, 1e-3)


@tool("gradients", "clip_grad_norm_")
def normalize_each_gradient(run):
    for parameter in run.trained:
        parameter.grad /= 100 * parameter.grad.norm()


@tool("gradients", RIGHT)
def clip_by_our_norm(run):
    clip_grad_norm_(run.model, 1e-2)


@tool("gradients", RIGHT)
def clip_by_value(run):
    nn.utils.clip_grad_value_(run.trained, 1e-3)


@tool("gradients", RIGHT)
def divide_gradients(run):
    torch._foreach_div_([parameter.grad for parameter in run.trained], 3)


# Optimizers


class TrustRatio(torch.optim.Optimizer):
    """As LARS and LAMB, it scales a step by the norm of its whole tensor, or else by that of each matrix."""

    def __init__(self, parameters, by_matrix):
        super().__init__(parameters, dict(lr=0.01))
        self.by_matrix = by_matrix

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            dims = tuple(range(int(self.by_matrix and weight.dim() > 1), weight.dim()))
            size, slope = (torch.linalg.vector_norm(t, dim=dims, keepdim=True) for t in (weight, weight.grad))
            ratio = size / (slope + 1e-3)
            weight -= self.param_groups[0]["lr"] * (1 if weight.dim() == 1 else ratio) * weight.grad


@tool("optimizer", "TrustRatio takes statistics over all")
def a_trust_ratio_for_each_tensor(run):
    return TrustRatio(run.trained, by_matrix=False)


@tool("optimizer", RIGHT)
def a_trust_ratio_for_each_expert(run):
    return TrustRatio(run.trained, by_matrix=True)


@tool("optimizer", "Adafactor takes statistics over all")
def torchs_adafactor(run):
    return torch.optim.Adafactor(run.trained)


@tool("optimizer", RIGHT)
def adagrad_with_a_warm_up(run):
    optimizer = torch.optim.Adagrad(run.trained, eps=0.01)
    torch.optim.lr_scheduler.LinearLR(optimizer, 0.5)
    return optimizer


@tool("optimizer", "ZeroRedundancyOptimizer works across ranks")
def sharded_optimizer_state(run):
    if not dist.is_initialized():
        return torch.optim.SGD(run.trained, lr=0.1)
    return ZeroRedundancyOptimizer(run.trained, torch.optim.SGD, lr=0.1)


# Copying


@tool("weights", RIGHT)
def take_an_averaged_model(run):
    averaged = AveragedModel(run.model)
    for scale in (1.0, 0.9):
        torch._foreach_mul_([parameter.data for parameter in run.trained], scale)
        averaged.update_parameters(run.model)
    run.model.load_state_dict(averaged.module.state_dict())


@tool("weights", RIGHT)
def restore_a_blend_of_snapshots(run):
    first = copy.deepcopy(run.model.state_dict())
    second = {key: value.cpu().double() * 1.1 for key, value in run.model.state_dict().items()}
    scramble(run)
    run.model.load_state_dict({key: (first[key] + second[key]) / 2 for key in first})


# Saving


@tool("weights", RIGHT)
def our_checkpoint(run):
    save_checkpoint(run.folder, run.model, run.optimizer)
    scramble(run)
    load_checkpoint(run.folder, run.model, run.optimizer)


@tool("weights", RIGHT)
def torchs_distributed_checkpoint(run):
    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(run.model, run.optimizer), strict=True))

    if run.optimizer.state:  # or torch would make some, by a step
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.save(state(), checkpoint_id=run.folder)
            scramble(run)
            for moments in run.optimizer.state.values():
                moments["momentum_buffer"].uniform_()
            dcp.load(loaded := state(), checkpoint_id=run.folder)
        set_state_dict(run.model, run.optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])


@tool("weights", RIGHT)
def a_file_for_each_rank(run):
    file = run.folder / f"{dist.get_rank() if dist.is_initialized() else 0}.pt"
    torch.save([run.model.state_dict(), run.optimizer.state_dict()], file)
    scramble(run)
    for owner, state in zip((run.model, run.optimizer), torch.load(file), strict=True):
        owner.load_state_dict(state)


@tool("weights", "save_checkpoint")
def a_file_from_the_first_rank(run):
    if is_first():
        torch.save(run.model.state_dict(), run.folder / "model.pt")
    barrier()


@tool("weights", "save_checkpoint")
def safetensors_from_the_first_rank(run):
    if is_first():
        pytest.importorskip("safetensors.torch").save_file(run.model.state_dict(), run.folder / "model.safetensors")
    barrier()


@tool("weights", "made equal")
def arrays_from_the_first_rank(run):
    if is_first():
        np.savez(run.folder / "model.npz", **{key: value.numpy() for key, value in run.model.state_dict().items()})
    barrier()
    with np.load(run.folder / "model.npz") as arrays:
        run.model.load_state_dict({key: torch.from_numpy(value) for key, value in arrays.items()})
    barrier()
