"""Under torchrun: `ep_implementation="ep_moe"` against one process. usage: transformers_plugin.py FOLDER"""

import sys

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, DistributedConfig

from ep_moe.integrations.transformers import register
from ep_moe.reference import relative_error

dist.init_process_group("gloo")
tokens = torch.randint(3, 64, (2, 7), generator=torch.Generator().manual_seed(0))
plain = AutoModelForCausalLM.from_pretrained(sys.argv[1], experts_implementation="eager")
plain(tokens, labels=tokens).loss.backward()

for layout, mine in ((dict(tp_size=2), tokens), (dict(fsdp_size=2), tokens[dist.get_rank(), None])):
    parallel = DistributedConfig(**layout, ep_size=2, ep_implementation="ep_moe")
    model = AutoModelForCausalLM.from_pretrained(sys.argv[1], distributed_config=parallel).train()
    with torch.profiler.profile() as profile:
        model(mine, labels=mine).loss.backward()
    assert any(event.name == "_Layer" for event in profile.events())
    for name, parameter in model.named_parameters():
        gradient = parameter.grad.full_tensor() if hasattr(parameter.grad, "full_tensor") else parameter.grad
        assert relative_error(gradient, plain.get_parameter(name).grad) < 1e-5, (layout, name)
    if dist.get_rank() == 0:
        print(layout, "matches")

# With the options of `register`, the experts give the bits of one device.
register("invariant", invariant=True)
plain.set_experts_implementation("invariant")
parallel = DistributedConfig(tp_size=2, ep_size=2, ep_implementation="invariant")
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], distributed_config=parallel, dtype=torch.bfloat16)
generator = torch.Generator().manual_seed(1)
x = torch.randn(15, 32, generator=generator).bfloat16()
weights, ids = torch.rand(15, 6, generator=generator).topk(2)
got, want = (each.model.layers[0].mlp.experts(x, ids, weights) for each in (model, plain.bfloat16()))
assert torch.equal(got, want)
if dist.get_rank() == 0:
    print("invariant matches")
dist.destroy_process_group()
