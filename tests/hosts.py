"""Small models for training under a host, and what one process makes of the same batch."""

import copy

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from ep_moe import MoE, MoEConfig, RouterConfig, SharedExpertConfig, integrations, reference
from ep_moe.layer.model import expert_parameters
from ep_moe.training.state import named_tensors

TOKENS = torch.randint(3, 64, (8, 6), generator=torch.Generator().manual_seed(0))
CLIP = 0.1  # well under these models' gradient norms


class Network(nn.Module):
    def __init__(self, group, experts=8, **options):
        super().__init__()
        router, shared = RouterConfig(selection_bias=True), SharedExpertConfig(8)
        config = MoEConfig(16, 8, experts, 2, router, expert_bias=True, shared_expert=shared)
        self.embedding, self.head = nn.Embedding(64, 16), nn.Linear(16, 64)
        self.layers = nn.ModuleList(MoE(config, group, **options) for _ in range(2))

    def forward(self, tokens, use_cache):
        x = self.embedding(tokens)
        for layer in self.layers:
            x = x + layer(x)
        return (self.head(x),)


def build(kind, group=None, **options):
    """The same weights on any group. `kind` is "own" or a family of transformers."""
    torch.manual_seed(0)
    if kind == "own":
        return Network(group, **options)
    import families

    spread = {name: options.pop(name) for name in ("placement", "transport") if name in options}
    model = families.tiny_model(kind, num_hidden_layers=2, **options).train()
    return model if group is None else integrations.transformers.parallelize(model, group, **spread)


def loss(model, tokens):
    logits = model(tokens, use_cache=False)[0]
    return nn.functional.cross_entropy(logits.flatten(0, 1).float(), tokens.roll(1, 1).flatten())


def make_mesh(world, ep, device="cpu"):
    return init_device_mesh(device, (world.size() // ep, ep), mesh_dim_names=("dp", "ep"))


def wrap(model, host, mesh, **options):
    if host == "ddp":
        return integrations.ddp.DistributedDataParallel(model, mesh, **options)
    integrations.fsdp.shard_experts(model, mesh, **options)
    all_ranks = init_device_mesh(mesh.device_type, (mesh.size(),))
    for part in (*next(module.layers for module in model.modules() if hasattr(module, "layers")), model):
        fully_shard(part, mesh=all_ranks, **options)
    return model


def one_step(plain, tokens=TOKENS, clip=CLIP):
    """A copy's weights after a clipped SGD step at rate 1 on the whole batch, and its gradient norm."""
    plain = copy.deepcopy(plain)
    loss(plain, tokens).backward()
    norm = nn.utils.clip_grad_norm_(plain.parameters(), clip)
    assert norm > 2 * clip
    torch.optim.SGD(plain.parameters(), lr=1).step()
    return named_tensors(plain), norm


def largest_error(model, want):
    """Of this rank's weights, against those of a whole model."""
    tensors, experts, errors = named_tensors(model), expert_parameters(model), []
    assert tensors.keys() == want.keys()
    for name, tensor in tensors.items():
        if hasattr(tensor, "full_tensor"):
            errors.append(reference.relative_error(tensor.full_tensor(), want[name]))
        else:
            mine = experts[tensor].local_experts if tensor in experts else ...
            errors.append(reference.relative_error(tensor, want[name][mine]))
    return max(errors)
