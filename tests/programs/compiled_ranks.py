"""A layer compiled by inductor, with moving experts and uneven token counts, beside the same layer in eager mode; and
compiled layers under DDP and FSDP2."""

import functools
import sys
from pathlib import Path

import torch
import torch.distributed as dist

sys.path.insert(0, str(Path(__file__).parent.parent))
import hosts
from stand_ins import LinkOfFiles, StreamedProcesses

from ep_moe import MoE, MoEConfig, Placement, RouterConfig, TransportConfig, TwoLevelAllToAll, plan_placement, training
from ep_moe.transport.borrowing import rule

dist.init_process_group("gloo")
torch.manual_seed(0)
config = MoEConfig(32, 16, 8, 2, transport=TransportConfig(waves=3))
layer = MoE(config, dist.group.WORLD, placement=Placement.contiguous(8, 2, spare_slots=2))
compiled = torch.compile(layer, fullgraph=True, dynamic=True)
for tokens in (5, 12, 30):
    training.rebalance(layer, {"experts": plan_placement(torch.arange(8).roll(tokens), 2, spare_slots=2)})
    x = torch.randn(tokens + 4 * dist.get_rank(), 32, requires_grad=True)
    results = [(out := run(x), torch.autograd.grad(out, (x, *layer.parameters()), x)) for run in (compiled, layer)]
    torch.testing.assert_close(*results)

# Past its limit of recompilations, dynamo runs a frame eagerly, and the ranks need not reach that limit together.
layer = MoE(MoEConfig(32, 16, 8, 2), dist.group.WORLD)
run = torch.compile(layer, backend="eager") if dist.get_rank() else layer
with torch.no_grad():
    torch.testing.assert_close(run(x), layer(x))

bounded = TransportConfig("static", 30, waves=2, max_imbalance=1.8)  # with top-1, fewer rows are kept than arrive
layer = MoE(MoEConfig(32, 16, 8, 1, RouterConfig(normalize=False), transport=bounded), dist.group.WORLD)
x, compiled = torch.randn(30, 32, requires_grad=True), torch.compile(layer, fullgraph=True, backend="aot_eager")
torch.testing.assert_close(*[torch.autograd.grad(run(x), (x, *layer.parameters()), x) for run in (compiled, layer)])

layer = MoE(MoEConfig(32, 16, 8, 2), transport=TwoLevelAllToAll(8, dist.group.WORLD, 1, waves=2))
compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
torch.testing.assert_close(*[torch.autograd.grad(run(x), (x, *layer.parameters()), x) for run in (compiled, layer)])

# The trial runs within the first compiled call. The second layer's rows are too narrow to stream.
LinkOfFiles.backend = "torch"
for hidden in (32, 33):
    layer = MoE(MoEConfig(hidden, 16, 8, 2), dist.group.WORLD, transport=StreamedProcesses)
    compiled = torch.compile(layer, fullgraph=True, backend="inductor" if hidden == 32 else "aot_eager")
    x = torch.randn(9 + dist.get_rank(), hidden, requires_grad=True)
    results = [torch.autograd.grad(run(x), (x, *layer.parameters()), x) for run in (compiled, layer)]
    torch.testing.assert_close(*results)
    assert layer.transport.handshake.choice.link is not None

# Under "auto", one graph serves the calls that borrow and those that do not.
rule.MACHINES["cpu"] = rule.Machine(flops=1e6, bytes_per_second=1e6, planning_seconds=0)
for transport, backend in (
    (TransportConfig(), "inductor"),
    (functools.partial(StreamedProcesses, borrow=True, fp8=True, waves=2), "aot_eager"),
    (TransportConfig("static", 400, borrow=True), "aot_eager"),
):
    torch.compiler.reset()
    layer = MoE(MoEConfig(32, 16, 8, 2), dist.group.WORLD, transport=transport)
    layer.router.weight.data[:2] += 0.1
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    for tokens in (300, 10, 400):
        x = (torch.randn(tokens, 32) + 1).requires_grad_()
        before = layer.transport.traffic
        results = [torch.autograd.grad(run(x), (x, *layer.parameters()), x) for run in (compiled, layer)]
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
        traffic = layer.transport.traffic - before
        assert (traffic.computed == traffic.assignments) == (tokens > 256 or layer.transport.borrow is True)

for host in ("ddp", "fsdp"):
    mesh = hosts.make_mesh(dist.group.WORLD, 2)
    model = hosts.build("own", mesh.get_group("ep"), transport=TransportConfig("static", 24))
    for block in model.layers:  # FSDP's hooks on the experts break the graph
        block.compile(fullgraph=host == "ddp", backend="aot_eager")
    wrapped = hosts.wrap(model, host, mesh)
    hosts.loss(wrapped, hosts.TOKENS.chunk(2)[dist.get_rank()]).backward()
    training.clip_grad_norm_(wrapped, hosts.CLIP)
    torch.optim.SGD(wrapped.parameters(), lr=1).step()
    assert hosts.largest_error(wrapped, hosts.one_step(hosts.build("own"))[0]) < 1e-5, host
print("equals eager", flush=True)
dist.destroy_process_group()
