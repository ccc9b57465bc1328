"""Every way off the meta device leaves no garbage."""

import pytest
import torch

from ep_moe import MoE, MoEConfig, RouterConfig, SharedExpertConfig, TransportConfig, simulate
from ep_moe.testing import on_ranks

ROUTER = RouterConfig(selection_bias=True, logit_bias=True)
CONFIG = MoEConfig(16, 8, 4, 2, ROUTER, expert_bias=True, shared_expert=SharedExpertConfig(8, gated=True))
pytestmark = pytest.mark.usefixtures("poisoned_memory")


def after_a_step(layer):
    out = layer(torch.linspace(-1, 1, 80).sin().view(5, 16))
    layer.update_selection_bias(1.0)
    return out, dict(layer.named_buffers())


@pytest.mark.parametrize("way", ["to_empty", "assign", "to_empty again"])
def test_loaded_weights_count_from_zero(way):
    plain, layer = MoE(CONFIG), MoE(CONFIG, device="cpu" if way == "to_empty again" else "meta")
    if way != "assign":
        layer.to_empty(device="cpu")
    layer.load_state_dict({name: t.clone() for name, t in plain.state_dict().items()}, assign=way == "assign")
    torch.testing.assert_close(after_a_step(layer), after_a_step(plain))


@on_ranks(1, 2)
def test_each_module_can_initialize_itself(group):
    def build(group):
        torch.manual_seed(0)
        for module in (layer := MoE(CONFIG, group, device="meta")).modules():
            module.to_empty(device="cpu", recurse=False)
            module.reset_parameters()
        return layer

    whole, x = build(None), torch.randn(5, 16)
    assert all(tensor.abs().max() <= 8**-0.5 for tensor in (*whole.parameters(), *whole.buffers()))
    assert all(weight.any() for weight in whole.parameters() if weight.shape[-2:] in ((16, 16), (16, 8)))
    torch.testing.assert_close(build(group)(x), whole(x))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: TransportConfig(chunks=10**9), "chunks is 1000000000, over the limit of 1024"),
        (lambda: MoEConfig(16, 8, 10**9, 2), "num_experts is 1000000000, over the limit of 65536"),
        (lambda: simulate(print, 10**9), "world_size is 1000000000, over the limit of 1024"),
    ],
)
def test_sizes_past_a_limit_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()
