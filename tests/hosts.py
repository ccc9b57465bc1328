"""Small models for training under a host, and what one process makes of the same batch."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from ep_moe import MoE, MoEConfig, RouterConfig, SharedExpertConfig, fused_experts, integrations, reference
from ep_moe.layer.model import expert_parameters, expert_shards
from ep_moe.training.state import named_tensors

TOKENS = torch.randint(3, 64, (8, 6), generator=torch.Generator().manual_seed(0))
CLIP = 0.1  # This is well under these models' gradient norms.


class Network(nn.Module):
    def __init__(self, group, experts=8, precision="full", invariant=False, **options):
        super().__init__()
        settings = dict(expert_bias=True, shared_expert=SharedExpertConfig(8), precision=precision, invariant=invariant)
        config = MoEConfig(16, 8, experts, 2, RouterConfig(selection_bias=True), **settings)
        self.embedding = nn.Embedding(64, 16)
        self.head = nn.Linear(16, 64)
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
    tensors = named_tensors(model)
    experts = expert_parameters(model)
    errors = []
    assert tensors.keys() == want.keys()
    for name, tensor in tensors.items():
        if hasattr(tensor, "full_tensor"):
            errors.append(reference.relative_error(tensor.full_tensor(), want[name]))
        else:
            mine = experts[tensor].local_experts if tensor in experts else ...
            errors.append(reference.relative_error(tensor, want[name][mine]))
    return max(errors)


def assert_even_loads(model):
    """In each layer, the ranks have computed as many assignments as each has sent."""
    traffics = [shard.transport.traffic for shard in expert_shards(model).values()]
    assert [traffic.computed for traffic in traffics] == [traffic.assignments for traffic in traffics]


def assert_runs_as_fused_experts(run, weights, group, dtype=None, **options):
    """`run(x, ids, weights)` on each rank must equal `fused_experts` with the `options`, on all ranks' tokens.

    `weights` has this rank's parameters, under the names that `fused_experts` gives them. Gate and up may be a pair, or
    lie along a dimension of their own. `dtype` is the one in which the host computes, if not theirs.
    """
    ranks = 1 if group is None else group.size()
    rank = 0 if group is None else group.rank()
    parameters = {name: value if isinstance(value, tuple) else (value,) for name, value in weights.items()}
    w2 = weights["w2"]
    dtype = dtype or w2.dtype

    def joined(tensors):
        tensor = torch.cat(list(tensors), 1).detach()
        return tensor.flatten(1, 2) if tensor.dim() == 4 else tensor

    def gathered(tensor):
        if group is None:
            return tensor
        parts = [torch.empty_like(tensor) for _ in range(ranks)]
        dist.all_gather(parts, tensor.contiguous(), group=group)
        return torch.cat(parts)

    generator = torch.Generator().manual_seed(0)
    x, grad = torch.randn(2, 10 * ranks, w2.shape[1], generator=generator).to(w2.device, dtype)
    scores, ids = torch.rand(10 * ranks, len(w2) * ranks, generator=generator).to(w2.device).topk(2)
    whole = {name: gathered(joined(parts)).to(dtype) for name, parts in parameters.items()}

    def on_one_device(**options):
        leaves = {name: tensor.clone().requires_grad_() for name, tensor in (whole | dict(x=x, weights=scores)).items()}
        # In fp8, the gradients of a pair are quantized in other blocks than that of one matrix.
        w13 = leaves["w13"].chunk(2, dim=1) if isinstance(weights["w13"], tuple) else leaves["w13"]
        out = fused_experts(ids=ids, **leaves | dict(w13=w13), **options)
        out.backward(grad)
        found = dict(out=out.detach()) | {name: leaf.grad for name, leaf in leaves.items()}
        return {name: tensor.chunk(ranks)[rank] for name, tensor in found.items()}

    my_x = x.chunk(ranks)[rank].clone().requires_grad_()
    my_scores = scores.chunk(ranks)[rank].clone().requires_grad_()
    for parts in parameters.values():
        for part in parts:
            part.grad = None
    out = run(my_x, ids.chunk(ranks)[rank], my_scores)
    out.backward(grad.chunk(ranks)[rank])
    got = dict(out=out.detach(), x=my_x.grad, weights=my_scores.grad)
    got |= {name: joined(part.grad for part in parts) for name, parts in parameters.items()}

    want = on_one_device(**options)
    errors = {name: reference.relative_error(got[name], want[name]) for name in want}
    assert max(errors.values()) < (1e-5 if dtype == torch.float32 else 0.01), errors
    if options.get("invariant"):
        assert torch.equal(got["out"], want["out"])
    if options.get("precision") == "fp8":  # Otherwise the comparison could not tell that the option took effect.
        unrounded = on_one_device(**options | dict(precision="full"))
        assert reference.relative_error(got["out"], unrounded["out"]) > 0.02
